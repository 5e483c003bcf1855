// One turn of the chat: its request, its stream and its receipt. A turn is plain data, so that it can be stored.

import { newPassage } from "./markdown.js";
import { sleep } from "./page.js";
import { ServerError, call, eventsOf, send } from "./server.js";

// A request that was hung up on gets its row in the ledger once the model has finished its current step.
const LEDGER_PAUSES_MILLISECONDS = [50, 150, 300, 500, 1000, 2000, 4000, 8000];
const ID_WAIT_MILLISECONDS = 10_000;

export function newTurn(question) {
  return {
    question,
    reasoning: newPassage(),
    answer: newPassage(),
    // The id is set once the server has accepted the request. From then on, the turn is billed.
    id: null,
    ending: null,
    receipt: null,
    report: null,
    failure: null,
    firstTextMilliseconds: undefined,
    lastTextMilliseconds: undefined,
  };
}

export function requestFor(turns, { system, isPinned, maxTokens, temperature }) {
  const messages = turns.flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.answer.text },
  ]);
  messages.pop();
  if (system) {
    const marker = isPinned && { cache_control: { type: "ephemeral" } };
    messages.unshift({ role: "system", content: system, ...marker });
  }
  return { messages, max_tokens: maxTokens, temperature };
}

/** Fills in the turn as its reply arrives. Throws only if the request was not accepted, and so costs nothing. */
export async function run(turn, request, stopSignal, onProgress) {
  const model = (await call("v1/models")).data[0];
  stopSignal.throwIfAborted();

  // Stop waits for the id: without it, the turn would be billed and its receipt could not be found.
  const connection = new AbortController();
  stopSignal.onabort = () => setTimeout(() => connection.abort(), turn.id ? 0 : ID_WAIT_MILLISECONDS);
  const sentAt = performance.now();
  const streamed = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await send("v1/chat/completions", streamed, connection.signal);
  turn.id = response.headers.get("request-id");
  if (stopSignal.aborted) connection.abort();
  onProgress();

  try {
    let finishReason;
    for await (const chunk of eventsOf(response)) {
      const [choice] = chunk.choices;
      if (choice) takeDelta(turn, choice.delta, performance.now() - sentAt);
      finishReason = choice?.finish_reason ?? finishReason;
      if (chunk.usage) {
        turn.receipt = receiptOfUsage(chunk.usage);
        turn.report = chunk.cache_report;
        turn.ending = endingOf(finishReason, chunk.usage, request.max_tokens, model.context_length);
      }
      onProgress();
    }
  } catch (error) {
    if (error instanceof ServerError) turn.failure = error.message;
  }
  if (turn.failure) turn.ending = "failed";
  turn.ending ??= stopSignal.aborted ? "stopped" : "interrupted";
  onProgress();
}

function takeDelta(turn, delta, milliseconds) {
  if (!delta.content && !delta.reasoning_content) return;
  turn.reasoning.text += delta.reasoning_content ?? "";
  turn.answer.text += delta.content ?? "";
  turn.firstTextMilliseconds ??= milliseconds;
  turn.lastTextMilliseconds = milliseconds;
}

/** The API says "length" for three limits. The counts tell which was reached, and only a budget ends a reply sooner. */
function endingOf(finishReason, usage, maxTokens, contextLength) {
  if (finishReason !== "length") return "finished";
  if (usage.total_tokens >= contextLength) return "context";
  return usage.completion_tokens >= maxTokens ? "length" : "budget";
}

function receiptOfUsage(usage) {
  return {
    promptTokens: usage.prompt_tokens,
    cachedTokens: usage.prompt_cache_hit_tokens,
    outputTokens: usage.completion_tokens,
    cost: usage.cost,
    saved: usage.cost_details.saved,
  };
}

/** For a turn whose stream ended before its receipt. Null if the ledger has no row for it. */
export async function receiptFromLedger(turn) {
  for (const pause of LEDGER_PAUSES_MILLISECONDS) {
    await sleep(pause);
    const { data } = await call(`v1/usage?request=${turn.id}`);
    const [row] = data;
    if (!row) continue;
    return {
      promptTokens: row.plain_tokens + row.cached_tokens + row.written_tokens,
      cachedTokens: row.cached_tokens,
      outputTokens: row.output_tokens,
      cost: row.cost,
      saved: row.saved,
    };
  }
  return null;
}
