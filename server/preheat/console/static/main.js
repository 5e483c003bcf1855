// Switches between the views, and names the model and the key in the header.

import * as chat from "./chat.js";
import { currentKey } from "./key.js";
import * as next from "./next.js";
import { byId } from "./page.js";
import { call } from "./server.js";
import * as tokens from "./tokens.js";
import * as usage from "./usage.js";

const VIEWS = { chat, next, tokens, usage };

function showView() {
  const shownName = Object.keys(VIEWS).find((name) => location.hash === `#${name}`) ?? "chat";
  for (const link of document.querySelectorAll("nav a")) {
    const name = link.hash.slice(1);
    link.ariaCurrent = name === shownName ? "page" : null;
    byId(`${name}-view`).hidden = name !== shownName;
  }
  showHeader();
  VIEWS[shownName].show();
}

async function showHeader() {
  const keyButton = byId("change-key");
  if (currentKey()) keyButton.hidden = false;
  else keyButton.textContent = "Key";
  try {
    const key = await call("v1/key");
    keyButton.textContent = key.name ? `Key: ${key.name}` : "Key";
    const models = await call("v1/models");
    byId("model").textContent = models.data[0].id;
  } catch {
    // Each view reports a failure where it matters, beside what could not be done.
  }
}

addEventListener("hashchange", showView);
addEventListener("keychange", showView);
showView();
