// The conversation, and the box that adds to it.

import { button, byId, empty, problem } from "./page.js";
import { showPrompt } from "./prompt.js";
import { keepField, recall, remember } from "./storage.js";
import { newTurn, requestFor, run } from "./turn.js";
import { TurnView } from "./turn-view.js";

const INVITATION = "Ask something, then ask more. Then edit the system prompt and ask again, to see a miss.";
// Someone who has scrolled up further than this is reading, and is not pulled down by new text.
const FOLLOWING_PIXELS = 40;

const log = byId("turns");
const message = keepField(byId("message"));
for (const id of ["system", "pin", "chat-temperature", "max-tokens"]) keepField(byId(id));

// `request` is that of the last turn.
const newChat = () => ({ turns: [], request: null });
let chat = restored(recall("chat", newChat()));
let clearedChat = restored(recall("cleared chat", newChat()));
let stopper = null;
let logHeight = 0;
const views = new WeakMap();

/** A reload ends a running turn. One that the server had not yet accepted goes back into the box. */
function restored(stored) {
  const last = stored.turns.at(-1);
  if (last && !last.id) takeBack(stored, last);
  else if (last) last.ending ??= "interrupted";
  return stored;
}

function save() {
  remember("chat", chat);
  remember("cleared chat", clearedChat);
}

export function show() {
  byId("chat-problem").replaceChildren();
  drawChat();
  showLastPrompt();
}

function drawChat() {
  const turnViews = chat.turns.map(viewOf);
  log.replaceChildren(...turnViews.flatMap((view) => view.nodes));
  for (const view of turnViews) view.update();
  if (!chat.turns.length) {
    const canUndo = clearedChat.turns.length > 0;
    log.append(empty(INVITATION, canUndo && button("Bring back the last chat", swapChats)));
  }
  logHeight = log.clientHeight;
  log.scrollTop = log.scrollHeight;
}

function viewOf(turn) {
  if (!views.has(turn)) views.set(turn, new TurnView(turn, followingTheEnd, showLastPrompt));
  return views.get(turn);
}

function followingTheEnd(change) {
  const isFollowing = log.scrollHeight - log.scrollTop - logHeight < FOLLOWING_PIXELS;
  change();
  if (isFollowing) log.scrollTop = log.scrollHeight;
}

function showLastPrompt() {
  showPrompt(chat.turns.at(-1), chat.request);
}

function readSettings() {
  const temperature = byId("chat-temperature");
  return {
    system: byId("system").value,
    isPinned: byId("pin").checked,
    maxTokens: byId("max-tokens").valueAsNumber,
    temperature: temperature.value ? temperature.valueAsNumber : null,
  };
}

function systemPromptOf(request) {
  return request.messages.find(({ role }) => role === "system")?.content ?? "";
}

async function ask(question) {
  // New chat can replace `chat` while the reply runs.
  const ownChat = chat;
  const settings = readSettings();
  const turn = newTurn(question);
  turn.asksForPin = settings.isPinned && Boolean(settings.system);
  turn.changesSystemPrompt = Boolean(ownChat.request) && systemPromptOf(ownChat.request) !== settings.system;
  ownChat.turns.push(turn);
  const request = requestFor(ownChat.turns, settings);
  show();
  byId("composer").scrollIntoView({ block: "nearest" });
  save();
  try {
    await run(turn, request, stopper.signal, () => {
      ownChat.request = request;
      viewOf(turn).update();
    });
  } catch (error) {
    takeBack(ownChat, turn);
    drawChat();
    if (error.name !== "AbortError") byId("chat-problem").replaceChildren(problem(`Not sent. ${error.message}`));
    byId("composer").scrollIntoView({ block: "nearest" });
  }
  showLastPrompt();
  save();
}

/** Puts the question back into the box, ahead of anything that has been typed since. */
function takeBack(owner, turn) {
  owner.turns.pop();
  const separator = message.value ? "\n\n" : "";
  message.setRangeText(turn.question + separator, 0, 0, separator ? "preserve" : "end");
}

function setRunning(isRunning) {
  stopper = isRunning ? new AbortController() : null;
  // Neither button moves or takes the other's place, so that a double click on Send cannot land on Stop.
  byId("send").disabled = isRunning;
  byId("stop").disabled = !isRunning;
}

function swapChats() {
  stopper?.abort();
  const shownChat = chat;
  chat = shownChat.turns.length ? newChat() : clearedChat;
  clearedChat = shownChat;
  save();
  show();
  message.focus();
}

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  const question = message.value;
  if (!question.trim() || stopper) return;
  message.value = "";
  message.focus();
  setRunning(true);
  await ask(question);
  setRunning(false);
};
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => {
  stopper.abort();
  byId("stop").disabled = true;
  message.focus();
};
byId("restart").onclick = () => (chat.turns.length ? swapChats() : show());
addEventListener("pagehide", save);
// The log shrinks as the boxes around it grow, which would hide its end.
new ResizeObserver(() => followingTheEnd(() => (logHeight = log.clientHeight))).observe(log);
