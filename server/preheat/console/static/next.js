// The next token's distribution, before and after the server's sampler.

import { counted, dollars, percent, spelling } from "./format.js";
import { byId, element, empty } from "./page.js";
import { Panel } from "./panel.js";
import { call } from "./server.js";
import { keepField } from "./storage.js";

const SLIDERS = [
  { name: "temperature", label: "Temperature", max: 2, step: 0.05, value: 1 },
  { name: "top_k", label: "Top-k", max: 40, step: 1, value: 0, off: 0 },
  { name: "top_p", label: "Top-p", max: 1, step: 0.01, value: 1, off: 1 },
  { name: "min_p", label: "Min-p", max: 1, step: 0.01, value: 0, off: 0 },
];
// Each prediction is a billed request, so the pause is long enough to span most keystrokes.
const PAUSE_MILLISECONDS = 400;

const lead = keepField(byId("lead"));
const panel = new Panel(byId("odds"), predict, showPrediction);
const sampling = {};
const bill = { requests: 0, cost: 0 };
// The prompt's ids are kept once a token is drawn: text would tokenize anew, and cannot hold part of a character.
let promptIds = null;
let decoder = new TextDecoder();
// The prediction for the current text and sliders, if it has arrived.
let prediction = null;
let drawsWanted = 0;

export function show() {
  if (!prediction && !panel.isStale) update();
}

async function update(pauseMilliseconds) {
  prediction = null;
  byId("draw").disabled = !lead.value;
  if (!lead.value) {
    panel.replace(empty("Type the start of a sentence."));
    return;
  }
  await panel.refresh(pauseMilliseconds);
  const hasFailed = !prediction && !panel.isStale;
  if (hasFailed) drawsWanted = 0;
}

/** One request gives both the distribution and a token drawn from it, which "Draw one" then reveals. */
async function predict() {
  const ids = promptIds ?? (await describe({ prompt: lead.value })).map((token) => token.id);
  const options = { max_tokens: 1, logprobs: 20, post_sampling_probs: true, repetition_penalty: 1 };
  const completion = await call("v1/completions", { prompt: ids, ...options, ...sampling });
  addToBill(completion.usage.cost);
  const [draw] = completion.choices[0].logprobs.draws;
  const [drawn, ...described] = await describe({ tokens: [draw, ...draw.rivals].map((token) => token.id) });
  const candidates = draw.rivals.map((candidate, index) => ({ ...candidate, label: spelling(described[index].text) }));
  return { ids, drawn, candidates };
}

const describe = async (what) => (await call("tokens/describe", what)).tokens;

function addToBill(cost) {
  bill.requests++;
  bill.cost += cost;
  byId("next-bill").textContent = `So far: ${counted(bill.requests, "request")}, ${dollars(bill.cost)}.`;
}

function showPrediction(latest) {
  prediction = latest;
  byId("odds").replaceChildren(table(latest.candidates));
  if (drawsWanted) appendDrawnToken();
}

function appendDrawnToken() {
  const { ids, drawn, candidates } = prediction;
  drawsWanted--;
  promptIds = [...ids, drawn.id];
  // The decoder holds back part of a character until later tokens complete it.
  lead.value += decoder.decode(Uint8Array.from(drawn.bytes), { stream: true });
  lead.scrollTop = lead.scrollHeight;
  const candidate = candidates.find(({ id }) => id === drawn.id);
  const odds = candidate ? `a ${percent(candidate.chance)} chance` : "one of the others";
  byId("drawn").textContent = `Drew “${spelling(drawn.text)}”, ${odds}.`;
  update();
}

function table(candidates) {
  const remainder = (field) => {
    const listed = candidates.reduce((total, candidate) => total + candidate[field], 0);
    return Math.max(Number((1 - listed).toFixed(5)), 0);
  };
  const others = { label: "all others", probability: remainder("probability"), chance: remainder("chance") };
  const rows = [...candidates, others];
  const longest = Math.max(...rows.flatMap((row) => [row.probability, row.chance]));
  const headings = ["Token", "", "Model", "Chance"].map((heading) => element("th", {}, heading));
  const lines = rows.map((row) => line(row, longest));
  return element("table", {}, element("thead", {}, element("tr", {}, headings)), element("tbody", {}, lines));
}

function line({ label, probability, chance }, longest) {
  const bar = (kind, share) => element("div", { className: `bar ${kind}`, style: { scale: `${share / longest} 1` } });
  const isDropped = chance === 0;
  const cells = [
    label,
    [bar("model", probability), bar("chance", chance)],
    percent(probability),
    isDropped ? "out" : percent(chance),
  ];
  const row = element("tr", {}, cells.map((cell) => element("td", {}, cell)));
  row.classList.toggle("dropped", isDropped);
  return row;
}

function addSlider({ name, label, off, ...range }) {
  const input = keepField(element("input", { type: "range", id: name, min: 0, ...range }));
  const output = element("output", { ariaHidden: true });
  const read = () => {
    sampling[name] = input.valueAsNumber;
    output.textContent = input.valueAsNumber === off ? "off" : input.value;
  };
  input.oninput = () => {
    read();
    takeNewInput();
  };
  read();
  byId("sliders").append(element("label", { className: "slider" }, label, input, output));
}

function takeNewInput() {
  drawsWanted = 0;
  byId("drawn").textContent = "";
  update(PAUSE_MILLISECONDS);
}

SLIDERS.forEach(addSlider);
lead.oninput = () => {
  promptIds = null;
  decoder = new TextDecoder();
  takeNewInput();
};
byId("draw").onclick = () => {
  drawsWanted++;
  if (prediction) appendDrawnToken();
  else show();
};
