// Building the page. Strings become text nodes here, so no text can be taken for markup.

export const byId = (id) => document.getElementById(id);

/** Children may be nested in arrays. Those that are false or empty are left out. */
export function element(tag, properties = {}, ...children) {
  const { style, dataset, ...others } = properties;
  const node = Object.assign(document.createElement(tag), others);
  Object.assign(node.style, style);
  Object.assign(node.dataset, dataset);
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

export const quiet = (text) => element("span", { className: "quiet" }, text);
export const empty = (...children) => element("div", { className: "empty" }, children);
export const problem = (...children) => element("div", { className: "problem", role: "alert" }, children);
export const button = (label, onclick) => element("button", { type: "button", className: "plain", onclick }, label);
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Each entry has a `label`, and the `className` that gives its colour. */
export function legend(entries) {
  const swatch = (className) => element("i", { className: `swatch ${className}` });
  const items = entries.map(({ className, label }) => element("li", {}, swatch(className), ` ${label}`));
  return element("ul", { className: "legend" }, items);
}

/** Scrolls a box, and not the page, so that one of its nodes is in the middle. */
export function scrollWithin(box, node) {
  const distance = node.getBoundingClientRect().top - box.getBoundingClientRect().top;
  box.scrollTop += distance - box.clientHeight / 2;
}
