// The last turn's rendered prompt, coloured by what the cache did with it or by where it came from.

import { count, counted } from "./format.js";
import { byId, element, empty, legend, scrollWithin } from "./page.js";
import { Panel } from "./panel.js";
import { call } from "./server.js";

const node = byId("prompt");
const panel = new Panel(node, load, draw);
let shown;

export function showPrompt(turn, request) {
  shown = { turn, request };
  if (turn?.receipt) panel.refresh();
  else if (turn) panel.replace(empty("The prompt appears here once the turn has its receipt."));
  else panel.replace(empty("After a turn, this shows its whole prompt, template included."));
}

async function load() {
  const { turn, request } = shown;
  const { tokens } = await call("tokens/sources", request);
  return { turn, tokens };
}

function draw({ turn, tokens }) {
  const miss = reportedMiss(turn, tokens) ?? missOfEdit(turn, tokens);
  const isBySource = byId("colouring").querySelector(":checked").value === "source";
  const totals = new Map();
  const text = element("div", { id: "rendered", tabIndex: 0, role: "region", ariaLabel: "Rendered prompt" });
  for (const [index, token] of tokens.entries()) {
    const className = isBySource ? token.source : cacheState(turn, index);
    totals.set(className, (totals.get(className) ?? 0) + 1);
    if (index === miss?.index) text.append(element("mark", {}, "miss"));
    if (text.lastChild?.className !== className) text.append(element("span", { className, title: className }));
    text.lastChild.append(token.text);
  }
  text.normalize();

  const entries = [...totals].map(([className, total]) => ({ className, label: `${className} ${count(total)}` }));
  node.replaceChildren(legend(entries), text);
  if (miss) text.before(element("p", { id: "miss" }, element("b", {}, `Miss (${miss.reason})`), miss.explanation));
  const mark = text.querySelector("mark");
  if (mark) scrollWithin(text, mark);
  else text.scrollTop = text.scrollHeight;
}

function reportedMiss(turn, tokens) {
  const miss = turn.report?.miss;
  if (!miss) return null;
  const index = tokens.findLastIndex((token) => token.path === miss.path && token.offset <= miss.offset);
  const place = `${miss.path}, character ${count(miss.offset)}`;
  return {
    index: index < 0 ? turn.receipt.cachedTokens : index,
    reason: miss.reason,
    explanation: ` at ${place}: ${counted(miss.tokens_lost, "token")} lost. ${miss.hint}`,
  };
}

/** The server reports a change only if much text recurs after it. The page knows of every edit. */
function missOfEdit(turn, tokens) {
  const wasReadWhole = turn.receipt.promptTokens >= tokens.length;
  if (!turn.changesSystemPrompt || !wasReadWhole) return null;
  const index = turn.receipt.cachedTokens;
  const questionPath = tokens.findLast((token) => token.source === "user")?.path;
  const lost = tokens.findIndex((token) => token.path === questionPath) - index;
  const hasLostHistory = tokens.slice(index).some((token) => token.source === "user" && token.path !== questionPath);
  if (!hasLostHistory) return null;
  return {
    index,
    reason: "changed",
    explanation: ` in the system prompt: ${counted(lost, "token")} from there to your message had to be computed.`,
  };
}

function cacheState(turn, index) {
  if (turn.report?.pins?.some((pin) => pin.status === "pinned" && index < pin.tokens)) return "pinned";
  if (index < turn.receipt.cachedTokens) return "cached";
  // A turn that was stopped early is billed only for the part of its prompt that the model had reached.
  return index < turn.receipt.promptTokens ? "computed" : "unread";
}

byId("colouring").onchange = () => showPrompt(shown.turn, shown.request);
