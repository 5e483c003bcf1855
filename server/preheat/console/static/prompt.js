// The last turn's rendered prompt, coloured by what the cache did with it or by where it came from.

import { byId, count, element, empty } from "./page.js";

let turn;

export function showPrompt(latest) {
  turn = latest;
  const miss = turn?.report.miss;
  byId("miss").hidden = !miss;
  if (!turn) {
    byId("legend").replaceChildren();
    byId("rendered").replaceChildren(empty("After a turn, this shows its whole prompt, template included."));
    return;
  }
  if (miss) {
    const place = `${miss.path}, character ${count(miss.offset)}`;
    byId("miss").replaceChildren(element("b", {}, `Miss (${miss.reason})`), ` at ${place}: ${count(miss.tokens_lost)} tokens lost. ${miss.hint}`);
  }
  const missed = miss ? turn.tokens.findLastIndex((token) => token.path === miss.path && token.offset <= miss.offset) : -1;
  const totals = new Map(), nodes = [];
  turn.tokens.forEach((token, index) => {
    const className = byId("colouring").querySelector(":checked").value === "source" ? token.source : cacheState(index);
    totals.set(className, (totals.get(className) ?? 0) + 1);
    if (index === missed) nodes.push(element("mark", {}, "miss"));
    if (nodes.at(-1)?.className !== className) nodes.push(element("span", { className, title: className }));
    nodes.at(-1).append(token.text);
  });
  byId("rendered").replaceChildren(...nodes);
  const entry = ([name, total]) => element("li", {}, element("i", { className: `swatch ${name}` }), ` ${name} ${count(total)}`);
  byId("legend").replaceChildren(...[...totals].map(entry));
}

function cacheState(index) {
  if (turn.report.pins?.some((pin) => pin.status === "pinned" && index < pin.tokens)) return "pinned";
  return index < turn.usage.prompt_cache_hit_tokens ? "cached" : "computed";
}

byId("colouring").onchange = () => showPrompt(turn);
