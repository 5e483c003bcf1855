// Building the page. Strings only ever become text nodes, so no text can be taken for markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const { style, ...others } = properties;
  const node = Object.assign(document.createElement(tag), others);
  Object.assign(node.style, style);
  node.append(...children.flat().filter(Boolean));
  return node;
}

export const empty = (message) => element("p", { className: "empty" }, message);

/** Runs an action, and shows its failure until the next one succeeds. */
export async function attempt(action) {
  const problem = byId("problem");
  try {
    await action();
    problem.hidden = true;
  } catch (error) {
    if (error.name === "AbortError") return;
    problem.textContent = error.message;
    problem.hidden = false;
  }
}

/** For work that follows typing or dragging: it waits for a pause, and a newer call cancels an older one. */
export function latestOnly(work) {
  let timer, controller;
  return () => {
    clearTimeout(timer);
    controller?.abort();
    const { signal } = (controller = new AbortController());
    timer = setTimeout(() => attempt(() => work(signal)), 120);
  };
}

export const count = (value) => value.toLocaleString("en");
export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const dollars = (amount) =>
  "$" + amount.toLocaleString("en", amount >= 1 ? { minimumFractionDigits: 2, maximumFractionDigits: 2 } : { maximumSignificantDigits: 3 });

/** A token's text, with its blanks made visible. */
export const visible = (text) => text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥");
