// The next token's distribution, before and after the server's sampler.

import { attempt, byId, element, empty, latestOnly, percent, visible } from "./page.js";
import { call } from "./server.js";

const SLIDERS = [
  { name: "temperature", label: "Temperature", max: 2, step: 0.05, value: 1 },
  { name: "top_k", label: "Top-k", max: 40, step: 1, value: 0, off: 0 },
  { name: "top_p", label: "Top-p", max: 1, step: 0.01, value: 1, off: 1 },
  { name: "min_p", label: "Min-p", max: 1, step: 0.01, value: 0, off: 0 },
];
const lead = byId("lead"), settings = {};
let tokenIds;  // once a token is drawn: text would tokenize anew, and cannot hold part of a character
let drawing = Promise.resolve();

async function predict(signal) {
  const request = { prompt: tokenIds ?? lead.value, max_tokens: 1, logprobs: 20, post_sampling_probs: true, repetition_penalty: 1 };
  return (await call("v1/completions", { ...request, ...settings }, signal)).choices[0].logprobs.draws[0];
}

export const show = latestOnly(async (signal) => {
  byId("odds").replaceChildren(lead.value ? table((await predict(signal)).rivals) : empty("Type the start of a sentence."));
});

function table(rivals) {
  const rest = (key) => Math.max(Number((1 - rivals.reduce((total, rival) => total + rival[key], 0)).toFixed(5)), 0);
  const rows = [...rivals.map((rival) => ({ ...rival, token: visible(rival.token) })), { token: "others", probability: rest("probability"), chance: rest("chance") }];
  const longest = Math.max(...rows.flatMap((row) => [row.probability, row.chance]));
  const bar = (kind, share) => element("div", { className: `bar ${kind}`, style: { width: percent(share / longest) } });
  const line = ({ token, probability, chance }) =>
    element(
      "tr",
      { className: chance === 0 ? "dropped" : "" },
      element("td", { title: token }, token),
      element("td", {}, bar("model", probability), bar("chance", chance)),
      element("td", {}, percent(probability)),
      element("td", {}, chance === 0 ? "out" : percent(chance)),
    );
  const headings = ["Token", "", "Model", "Chance"].map((heading) => element("th", {}, heading));
  return element("table", {}, element("thead", {}, element("tr", {}, headings)), element("tbody", {}, rows.map(line)));
}

async function draw() {
  if (!lead.value) return;
  const before = lead.value, earlier = (tokenIds ??= (await call("tokenize", { prompt: before })).tokens);
  const { id, rivals } = await predict();
  const { prompt } = await call("detokenize", { tokens: [...earlier, id] });
  if (lead.value !== before) return void (tokenIds = undefined);
  [tokenIds, lead.value] = [[...earlier, id], prompt];
  const rival = rivals.find((each) => each.id === id);
  byId("drawn").textContent = rival ? `Drew “${visible(rival.token)}”, a ${percent(rival.chance)} chance.` : "Drew one of the others.";
  show();
}

for (const { name, label, off, ...range } of SLIDERS) {
  const input = element("input", { type: "range", id: name, min: 0, ...range }), shown = element("output", { ariaHidden: true });
  const read = () => {
    settings[name] = input.valueAsNumber;
    shown.textContent = input.valueAsNumber === off ? "off" : input.value;
  };
  input.oninput = () => (read(), show());
  read();
  byId("sliders").append(element("label", { className: "slider" }, label, input, shown));
}
lead.oninput = () => ((tokenIds = undefined), show());
byId("draw").onclick = () => (drawing = drawing.then(() => attempt(draw)));
