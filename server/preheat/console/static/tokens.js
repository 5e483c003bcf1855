// A text's tokens beside other ways to split it, the merges that built them, and their embeddings.

import { attempt, byId, count, element, empty, latestOnly, visible } from "./page.js";
import { call } from "./server.js";

const slider = byId("merge-step"), detail = byId("token-detail");
let tokens = [], steps = [], chosen;

const chip = (text, className = "") => element("span", { className: `chip ${className}` }, text);
const chips = (nodes) => element("div", { className: "chips" }, nodes);
const heading = (title, remark) => element("h3", {}, title, " ", element("span", { className: "quiet" }, remark));

function tokenButton(token, className, ...extras) {
  const properties = { className: `chip ${className}`, title: `Token ${token.id}`, onclick: () => attempt(() => showToken(token.id)) };
  const button = element("button", properties, visible(token.text), extras);
  button.dataset.id = token.id;
  return button;
}

export const show = latestOnly(async (signal) => {
  const text = byId("sample").value.toWellFormed();
  ({ tokens } = await call("tokens/explain", { text }, signal));
  const segments = (granularity) => [...new Intl.Segmenter(undefined, { granularity }).segment(text)].map((each) => each.segment);
  const splits = {
    Tokens: tokens.map((token, index) => tokenButton(token, `tint-${index % 5}`)),
    Words: segments("word").filter((word) => word.trim()).map((word) => chip(word)),
    Characters: segments("grapheme").map((character) => chip(visible(character))),
    Bytes: [...new TextEncoder().encode(text)].map((byte) => chip(byte.toString(16).padStart(2, "0"))),
  };
  const sections = Object.entries(splits).map(([title, nodes]) => element("div", { id: `by-${title.toLowerCase()}` }, heading(title, count(nodes.length)), chips(nodes)));
  byId("splits").replaceChildren(...(text ? sections : [empty("Type some text.")]));
  steps = inRuleOrder(tokens);
  Object.assign(slider, { max: steps.length, value: 0 });
  showMerges();
});

/** Each step is the index of the token whose next merge has the earliest rule. */
function inRuleOrder(all) {
  const done = all.map(() => 0), order = [];
  for (;;) {
    const rules = all.map((token, index) => token.merges[done[index]]?.rule ?? Infinity);
    const earliest = Math.min(...rules);
    if (earliest === Infinity) return order;
    order.push(rules.flatMap((rule, index) => (rule === earliest ? [index] : [])));
    for (const index of order.at(-1)) done[index]++;
  }
}

function showMerges() {
  const done = tokens.map(() => 0), taken = steps.slice(0, slider.valueAsNumber);
  for (const index of taken.flat()) done[index]++;
  const changed = taken.at(-1) ?? [], merge = tokens[changed[0]]?.merges[done[changed[0]] - 1];
  const pieces = tokens.flatMap((token, index) => {
    const parts = token.merges.length ? (token.merges[done[index] - 1]?.pieces ?? [...token.name]) : [token.name];
    const isFresh = (part) => changed.includes(index) && part === merge.left + merge.right;
    return parts.map((part) => chip(part, `tint-${index % 5} ${isFresh(part) ? "fresh" : ""}`));
  });
  byId("merge-pieces").replaceChildren(...pieces);
  byId("stepper").hidden = !steps.length;
  byId("merge-rule").textContent = merge
    ? `Merge ${taken.length} of ${steps.length}: rule ${count(merge.rule)} joins ${merge.left} and ${merge.right}.`
    : `${count(steps.length)} merges, earliest rule first. Pieces are written as in the vocabulary, where Ġ or ▁ is a space.`;
}

async function showToken(id) {
  chosen = id;
  for (const button of byId("splits").querySelectorAll("button")) button.ariaPressed = Number(button.dataset.id) === id;
  const token = await call(`tokens/${id}`);
  if (chosen !== id) return;
  if (detail.contains(document.activeElement)) detail.focus();  // the button that has the focus is about to go
  const firstValues = token.embedding.slice(0, 4).map((value) => value.toFixed(3)).join(", ");
  detail.replaceChildren(
    element("p", {}, chip(visible(token.text)), " has the id ", element("b", {}, String(token.id))),
    heading("Embedding", `${count(token.embedding.length)} numbers: ${firstValues}, …`),
    plot(token.embedding),
    heading("Neighbours", "by cosine similarity"),
    chips(token.neighbours.map((each) => tokenButton(each, "", " ", element("small", {}, each.similarity.toFixed(2))))),
  );
  detail.scrollIntoView({ block: "nearest" });
}

function plot(values) {
  const canvas = element("canvas", { width: values.length, height: 112, role: "img", ariaLabel: "The embedding's values" });
  const context = canvas.getContext("2d"), largest = Math.max(...values.map(Math.abs));
  values.forEach((value, index) => {
    context.fillStyle = value > 0 ? "#ea580c" : "#0d9488";
    context.fillRect(index, canvas.height / 2, 1, (-value / largest) * (canvas.height / 2));
  });
  return canvas;
}

byId("sample").oninput = show;
slider.oninput = showMerges;
byId("merge-back").onclick = () => (slider.stepDown(), showMerges());
byId("merge-on").onclick = () => (slider.stepUp(), showMerges());
detail.append(empty("Choose a token to see its id, its embedding and its neighbours."));
