// Calls to the server. The key lasts as long as the browser's tab.

import { byId } from "./page.js";

const KEY = "preheat key";
let asking;

/** Resolves to whether a key was given. Calls that overlap share one dialog. */
export function askForKey(reason = "It is kept until you close this tab.") {
  const dialog = byId("key-dialog"), field = byId("key");
  asking ??= new Promise((resolve) => {
    let isGiven = false;
    byId("key-reason").textContent = reason;
    dialog.onsubmit = () => {
      isGiven = true;
      sessionStorage.setItem(KEY, field.value.trim());
    };
    dialog.onclose = () => {
      asking = undefined;
      field.value = "";
      resolve(isGiven);
    };
    dialog.showModal();
  });
  return asking;
}

async function send(path, body, signal) {
  const key = sessionStorage.getItem(KEY);
  byId("change-key").hidden = !key;
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal }).catch(explain);
  if (response.ok) return response;
  const message = await response.json().then((reply) => reply.error.message).catch(() => `The server answered ${response.status}.`);
  if (response.status === 401 && (await askForKey(key ? "That key is wrong or revoked." : undefined))) return send(path, body, signal);
  throw new Error(message);
}

function explain(error) {
  throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
}

export const call = async (path, body, signal) => (await send(path, body, signal)).json();

export async function* stream(path, body, signal) {
  const reader = (await send(path, { ...body, stream: true }, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { done, value } = await reader.read().catch(explain);
    if (done) return;
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: {"))) {
      const data = JSON.parse(event.slice("data: ".length));
      if (data.error) throw new Error(data.error.message);
      yield data;
    }
  }
}
