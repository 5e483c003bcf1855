// A streamed conversation, with a receipt for each turn.

import { attempt, byId, count, dollars, element, empty } from "./page.js";
import { showPrompt } from "./prompt.js";
import { call, stream } from "./server.js";

const turns = byId("turns"), field = byId("message");
let history = [], running;

export function show() {
  if (!history.length && !running) restart();
}

function restart() {
  running?.abort();
  history = [];
  turns.replaceChildren(empty("Ask something, then ask more. Edit the system prompt to see a miss."));
  showPrompt(null);
}

async function ask(question) {
  const conversation = history;
  const system = { role: "system", content: byId("system").value };
  if (byId("pin").checked) system.cache_control = { type: "ephemeral" };
  const asked = { role: "user", content: question };
  const request = {
    messages: [...(system.content ? [system] : []), ...conversation, asked],
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: byId("heat").value ? byId("heat").valueAsNumber : null,
  };

  const thoughts = element("p"), text = element("p");
  const reasoning = element("details", { hidden: true }, element("summary", {}, "Reasoning"), thoughts);
  const bubble = element("div", { className: "turn question" }, element("p", {}, question));
  const answer = element("div", { className: "turn answer", ariaBusy: true }, reasoning, text);
  turns.querySelector(".empty")?.remove();
  turns.append(bubble, answer);

  const sentAt = performance.now();
  let firstAt, lastAt, last;
  try {
    for await (last of stream("v1/chat/completions", { ...request, stream_options: { include_usage: true } }, running.signal)) {
      const { content = "", reasoning_content: thought = "" } = last.choices[0]?.delta ?? {};
      if (!content && !thought) continue;
      firstAt ??= performance.now();
      lastAt = performance.now();
      const follows = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 120;
      text.append(content);
      thoughts.append(thought);
      reasoning.hidden &&= !thought;
      if (follows || firstAt === lastAt) turns.scrollTop = turns.scrollHeight;
    }
  } finally {
    answer.ariaBusy = false;
    if (firstAt || last?.usage) {
      conversation.push(asked, { role: "assistant", content: text.textContent });
    } else {  // nothing came of it, so the question can be sent again
      bubble.remove();
      answer.remove();
      field.value ||= question;
    }
  }
  if (!last?.usage) throw new Error("The reply was cut off.");
  answer.append(receipt(last.usage, (firstAt ?? performance.now()) - sentAt, lastAt - firstAt));
  turns.scrollTop = turns.scrollHeight;
  showPrompt({ ...(await call("tokens/sources", request, running.signal)), usage: last.usage, report: last.cache_report });
}

function receipt(usage, firstMilliseconds, decodeMilliseconds) {
  const figure = (value, label) => element("span", {}, element("b", {}, value), ` ${label}`);
  const speed = ((usage.completion_tokens - 1) / decodeMilliseconds) * 1000;
  return element(
    "div",
    { className: "receipt" },
    figure(`${count(usage.prompt_cache_hit_tokens)} of ${count(usage.prompt_tokens)}`, "cached"),
    figure(count(usage.completion_tokens), "out"),
    figure(dollars(usage.cost), "cost"),
    figure(dollars(usage.cost_details.saved), "saved"),
    figure(`${count(Math.round(firstMilliseconds))} ms`, "to first token"),
    Number.isFinite(speed) && figure(count(Math.round(speed)), "tokens/s"),
  );
}

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  const question = field.value.trim();
  if (!question || running) return;
  [running, field.value, byId("send").hidden, byId("stop").hidden] = [new AbortController(), "", true, false];
  field.focus();
  await attempt(() => ask(question));
  if (document.activeElement === byId("stop")) field.focus();
  [running, byId("send").hidden, byId("stop").hidden] = [undefined, false, true];
};
field.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => running?.abort();
byId("restart").onclick = restart;
