// Lists of small labels, such as tokens or bytes.

import { count, spelling } from "./format.js";
import { button, element } from "./page.js";

const NUM_TINTS = 5;
// The browser takes seconds to lay out tens of thousands of chips.
const FIRST_CHIPS = 1000;

export const chip = (text, className = "") => element("span", { className: `chip ${className}` }, text);
export const tint = (index) => `tint-${index % NUM_TINTS}`;

/** For a token that ends a character which earlier tokens began: that character. */
export function completionHint({ completes }) {
  return completes ? element("small", {}, ` ends ${spelling(completes)}`) : "";
}

/** A long list shows its start, and a button for the rest. */
export function chipList(items, makeChip) {
  const list = element("div", { className: "chips" }, items.slice(0, FIRST_CHIPS).map(makeChip));
  if (items.length <= FIRST_CHIPS) return list;
  const showAll = button(`Show all ${count(items.length)}`, () => {
    const rest = document.createDocumentFragment();
    for (let index = FIRST_CHIPS; index < items.length; index++) rest.append(makeChip(items[index], index));
    showAll.replaceWith(rest);
  });
  list.append(showAll);
  return list;
}

/** A list of buttons that is one stop for Tab. The arrow keys move within it. */
export function buttonList(label, items, makeButton) {
  const list = chipList(items, (item, index) => Object.assign(makeButton(item, index), { tabIndex: index ? -1 : 0 }));
  list.role = "toolbar";
  list.ariaLabel = label;
  list.addEventListener("focusin", ({ target }) => {
    if (!target.matches(".chip")) return;
    list.querySelector(".chip[tabindex='0']").tabIndex = -1;
    target.tabIndex = 0;
  });
  list.onkeydown = (event) => {
    const destinations = {
      ArrowLeft: event.target.previousSibling,
      ArrowUp: event.target.previousSibling,
      ArrowRight: event.target.nextSibling,
      ArrowDown: event.target.nextSibling,
      Home: list.firstChild,
      End: list.lastChild,
    };
    if (!(event.key in destinations)) return;
    event.preventDefault();
    destinations[event.key]?.focus();
  };
  return list;
}
