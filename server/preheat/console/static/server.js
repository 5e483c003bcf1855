// Calls to the server.

import { authorization, currentKey, requireKey } from "./key.js";
import { byId } from "./page.js";

const DATA_PREFIX = "data: ";

/** The server said why it would not or could not answer. Any other error leaves open whether it did. */
export class ServerError extends Error {}

/** Resolves once the server has accepted the request. */
export async function send(path, body, signal) {
  const key = currentKey();
  const options = {
    method: body ? "POST" : "GET",
    headers: { "content-type": "application/json", ...authorization() },
    // Half of a character, as a paste can leave, is not valid in a request.
    body: JSON.stringify(body, (_, value) => value?.toWellFormed?.() ?? value),
    signal,
  };
  const response = await fetch(path, options).catch(explainAs("The server cannot be reached."));
  if (response.ok) return response;
  if (response.status === 401) {
    byId("change-key").hidden = false;
    if (key !== currentKey() || (await requireKey())) return send(path, body, signal);
    throw new ServerError("This server needs a key. Enter one with the Key button at the top.");
  }
  const reply = await response.json().catch(() => ({}));
  throw new ServerError(reply.error?.message ?? `The server answered ${response.status}.`);
}

export async function call(path, body) {
  const response = await send(path, body);
  return response.json();
}

/** The JSON of each server-sent event. */
export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { done, value } = await reader.read().catch(explainAs("The connection was lost."));
    if (done) return;
    const blocks = (unread + value).split("\n\n");
    unread = blocks.pop();
    const lines = blocks.flatMap((block) => block.split("\n"));
    for (const line of lines.filter((each) => each.startsWith(`${DATA_PREFIX}{`))) {
      const event = JSON.parse(line.slice(DATA_PREFIX.length));
      if (event.error) throw new ServerError(event.error.message);
      yield event;
    }
  }
}

function explainAs(message) {
  return (error) => {
    throw error.name === "AbortError" ? error : new Error(message);
  };
}
