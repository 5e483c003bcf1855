// A text's tokens beside other ways to split it, and a token's embedding.

import { buttonList, chip, chipList, completionHint, tint } from "./chips.js";
import { count, spelling } from "./format.js";
import { mergeStepper } from "./merges.js";
import { byId, element, empty, quiet } from "./page.js";
import { Panel } from "./panel.js";
import { call } from "./server.js";
import { keepField } from "./storage.js";

const PAUSE_MILLISECONDS = 150;
const PLOT_HEIGHT = 112;

const sample = keepField(byId("sample"));
const splits = byId("splits");
const detail = byId("token-detail");
const splitsPanel = new Panel(splits, explain, showSplits);
const detailPanel = new Panel(detail, () => call(`tokens/${chosenId}`), showDetail);
let chosenId;
let shownText = null;

export function show() {
  if (sample.value !== shownText) update();
}

async function update(pauseMilliseconds) {
  shownText = null;
  detailPanel.replace(empty("Choose a token to see its id, its embedding and its neighbours."));
  if (sample.value) await splitsPanel.refresh(pauseMilliseconds);
  else splitsPanel.replace(empty("Type some text."));
  const hasNoTokens = shownText === null && !splitsPanel.isStale;
  if (hasNoTokens) byId("merges").replaceChildren(empty("The merges appear with the tokens."));
}

async function explain() {
  const text = sample.value;
  const { tokens, piece_texts: pieceTexts } = await call("tokens/explain", { text });
  const decoder = new TextDecoder();
  for (const token of tokens) {
    const [firstCharacter] = decoder.decode(Uint8Array.from(token.bytes), { stream: true });
    // In UTF-8, a byte of the form 10xxxxxx continues a character.
    if (token.bytes[0] >> 6 === 0b10) token.completes = firstCharacter;
  }
  return { text, tokens, pieceTexts };
}

function showSplits({ text, tokens, pieceTexts }) {
  shownText = text;
  const segments = (granularity) => [...new Intl.Segmenter(undefined, { granularity }).segment(text)];
  const words = segments("word").filter((segment) => segment.isWordLike);
  const characters = segments("grapheme");
  const bytes = [...new TextEncoder().encode(text)];
  const tokenChip = (token, index) => tokenButton(token, tint(index), completionHint(token));
  splits.replaceChildren(
    section("Tokens", tokens.length, buttonList("Tokens", tokens, tokenChip)),
    section("Words", words.length, chipList(words, ({ segment }) => chip(segment))),
    section("Characters", characters.length, chipList(characters, ({ segment }) => characterChip(segment))),
    section("Bytes", bytes.length, chipList(bytes, (byte) => chip(byte.toString(16).padStart(2, "0")))),
  );
  byId("merges").replaceChildren(mergeStepper(tokens, pieceTexts));
}

/** A character of several code points, such as an emoji of a family, would fall apart if its joiners were escaped. */
function characterChip(character) {
  const isComposed = [...character].length > 1;
  return chip(isComposed ? character : spelling(character));
}

const heading = (title, remark) => element("h3", {}, title, " ", quiet(remark));

function section(title, length, list) {
  return element("div", { id: `by-${title.toLowerCase()}` }, heading(title, count(length)), list);
}

function tokenButton(token, className, ...extras) {
  const properties = { className: `chip ${className}`, dataset: { id: token.id }, onclick: () => choose(token.id) };
  return element("button", properties, spelling(token.text), extras);
}

function choose(id) {
  if (splitsPanel.isStale) return;
  chosenId = id;
  for (const each of splits.querySelectorAll("button.chip")) each.ariaPressed = Number(each.dataset.id) === id;
  detailPanel.refresh();
}

function showDetail(token) {
  const hadFocus = detail.contains(document.activeElement);
  const firstValues = token.embedding.slice(0, 4).map((value) => value.toFixed(3));
  const similarity = (neighbour) => element("small", {}, ` ${neighbour.similarity.toFixed(2)}`);
  const neighbours = buttonList("Neighbours", token.neighbours, (each) => tokenButton(each, "", similarity(each)));
  detail.replaceChildren(
    element("p", {}, chip(spelling(token.text)), " has the id ", element("b", {}, String(token.id))),
    heading("Embedding", `${count(token.embedding.length)} numbers: ${firstValues.join(", ")}, …`),
    plot(token.embedding),
    heading("Neighbours", "by cosine similarity"),
    neighbours,
  );
  if (hadFocus) neighbours.firstChild.focus();
  detail.scrollIntoView({ block: "nearest" });
}

function plot(values) {
  const size = { width: values.length, height: PLOT_HEIGHT };
  const canvas = element("canvas", { ...size, role: "img", ariaLabel: "The embedding's values" });
  const context = canvas.getContext("2d");
  const largest = Math.max(...values.map(Math.abs));
  const middle = PLOT_HEIGHT / 2;
  for (const [index, value] of values.entries()) {
    context.fillStyle = value > 0 ? "#ea580c" : "#0d9488";
    context.fillRect(index, middle, 1, (-value / largest) * middle);
  }
  return canvas;
}

sample.oninput = () => update(PAUSE_MILLISECONDS);
