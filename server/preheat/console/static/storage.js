// What the page remembers across a reload. It lasts as long as the tab, so a shared computer keeps no prompts.

import { byId } from "./page.js";

const PREFIX = "preheat ";
const unsavedNames = new Set();

export function recall(name, fallback) {
  try {
    return JSON.parse(sessionStorage.getItem(PREFIX + name)) ?? fallback;
  } catch {
    return fallback;
  }
}

export function remember(name, value) {
  try {
    sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
    unsavedNames.delete(name);
  } catch {
    unsavedNames.add(name);
  }
  byId("unsaved").hidden = !unsavedNames.size;
}

/** Restores a field, and saves it whenever it changes. */
export function keepField(field) {
  const property = field.type === "checkbox" ? "checked" : "value";
  const name = `field ${field.id}`;
  field[property] = recall(name, field[property]);
  const save = () => remember(name, field[property]);
  field.addEventListener("input", save);
  addEventListener("pagehide", save);
  return field;
}

addEventListener("beforeunload", (event) => {
  if (unsavedNames.size) event.preventDefault();
});
