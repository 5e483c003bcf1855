import * as chat from "./chat.js";
import * as next from "./next.js";
import { attempt, byId } from "./page.js";
import { askForKey, call } from "./server.js";
import * as tokens from "./tokens.js";
import * as usage from "./usage.js";

const VIEWS = { chat, next, tokens, usage };

function showView() {
  const name = Object.keys(VIEWS).find((each) => location.hash === `#${each}`) ?? "chat";
  for (const link of document.querySelectorAll("nav a")) {
    const isShown = link.hash === `#${name}`;
    link.ariaCurrent = isShown ? "page" : null;
    byId(`${link.hash.slice(1)}-view`).hidden = !isShown;
  }
  attempt(async () => {
    byId("model").textContent = (await call("v1/models")).data[0].id;
    await VIEWS[name].show();
  });
}

addEventListener("hashchange", showView);
byId("change-key").onclick = async () => (await askForKey()) && location.reload();
showView();
