// Draws a turn: the question, the reply, why it ended, and its receipt.

import { count, counted, dollars } from "./format.js";
import { MarkdownView } from "./markdown.js";
import { button, element } from "./page.js";
import { receiptFromLedger } from "./turn.js";

const ENDINGS = {
  stopped: "Stopped by you.",
  length: "Cut off at the length limit. Raise Max tokens for a longer reply.",
  budget: "Cut off: the key's budget ran out.",
  context: "Cut off: the model's context is full. Start a new chat.",
  interrupted: "Interrupted: the connection was lost, or the page was reloaded.",
};
const PIN_REFUSALS = {
  too_short: "Not pinned: the system prompt is shorter than this server's minimum.",
  no_room: "Not pinned: the system prompt does not fit into your share of the room for pins.",
  not_recorded: "Not pinned: the server could not record the pin.",
};

export class TurnView {
  #turn;
  #applyChange;
  #passages;
  #thoughts;
  #footer = element("div", { className: "footer" });
  #reply;
  #onReceipt;
  #isSeekingReceipt = false;

  /** `applyChange` is as for a MarkdownView. `onReceipt()` is called when a receipt was found in the ledger. */
  constructor(turn, applyChange, onReceipt) {
    this.#turn = turn;
    this.#applyChange = applyChange;
    this.#onReceipt = onReceipt;
    const reasoning = new MarkdownView(turn.reasoning, applyChange);
    const answer = new MarkdownView(turn.answer, applyChange);
    this.#passages = [reasoning, answer];
    this.#thoughts = element("details", { open: true }, element("summary", {}, "Reasoning"), reasoning.node);
    this.#reply = element("div", { className: "turn answer" }, this.#thoughts, answer.node, this.#footer);
    this.nodes = [element("div", { className: "turn question" }, turn.question), this.#reply];
  }

  update() {
    const turn = this.#turn;
    this.#applyChange(() => {
      for (const passage of this.#passages) passage.update();
      this.#reply.ariaBusy = !turn.ending;
      this.#thoughts.hidden = !turn.reasoning.text;
      // The reasoning is open while there is nothing else to read. It is closed only once, so that it can be reopened.
      if (turn.answer.text && !this.#reply.classList.contains("begun")) {
        this.#reply.classList.add("begun");
        this.#thoughts.open = false;
      }
      if (turn.ending) this.#showFooter(turn.receipt ? receipt(turn) : "Fetching the receipt…");
    });
    if (turn.ending && !turn.receipt && !this.#isSeekingReceipt) this.#seekReceipt();
  }

  #showFooter(...ending) {
    const notes = notesOf(this.#turn).map((note) => element("p", { className: "remark" }, note));
    this.#footer.replaceChildren(...notes, ...ending);
  }

  async #seekReceipt() {
    let complaint = "The ledger has no row for this turn.";
    this.#isSeekingReceipt = true;
    try {
      this.#turn.receipt = await receiptFromLedger(this.#turn);
    } catch (error) {
      complaint = `The receipt could not be fetched. ${error.message}`;
    }
    this.#isSeekingReceipt = false;
    if (this.#turn.receipt) {
      this.update();
      this.#onReceipt();
    } else {
      const retry = button("Try again", () => this.update());
      this.#applyChange(() => this.#showFooter(element("p", {}, complaint), retry));
    }
  }
}

function notesOf(turn) {
  const notes = [ENDINGS[turn.ending]];
  if (turn.failure) notes.push(`Failed: ${turn.failure}`);
  if (turn.asksForPin && !turn.report) notes.push("The turn ended before the server said whether it made the pin.");
  for (const pin of turn.report?.pins ?? []) {
    if (pin.status !== "pinned") notes.push(PIN_REFUSALS[pin.status] ?? `Not pinned: ${pin.status}.`);
  }
  return notes.filter(Boolean);
}

function receipt(turn) {
  const { promptTokens, cachedTokens, outputTokens, cost, saved } = turn.receipt;
  const figure = (value, label) => element("span", {}, element("b", {}, value), ` ${label}`);
  const figures = [
    figure(`${count(cachedTokens)} of ${count(promptTokens)}`, "cached"),
    figure(count(outputTokens), "out"),
    figure(dollars(cost), "cost"),
    figure(dollars(saved), "saved"),
  ];
  const pin = turn.report?.pins?.find(({ status }) => status === "pinned");
  if (pin) figures.push(figure(count(pin.tokens), `pinned for ${counted(pin.ttl_seconds / 60, "minute")}`));
  if (turn.firstTextMilliseconds) {
    figures.push(figure(`${count(Math.round(turn.firstTextMilliseconds))} ms`, "to first token"));
  }
  const decodeSeconds = (turn.lastTextMilliseconds - turn.firstTextMilliseconds) / 1000;
  // After a hang-up, the ledger may count tokens that the browser never saw.
  if (decodeSeconds > 0 && turn.report) {
    figures.push(figure(count(Math.round((outputTokens - 1) / decodeSeconds)), "tokens/s"));
  }
  return element("div", { className: "receipt" }, figures);
}
