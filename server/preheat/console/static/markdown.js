// Shows a text that may still be growing, as Markdown. The server renders it, without the model's own HTML.

import { element, sleep } from "./page.js";
import { call } from "./server.js";

const PAUSE_MILLISECONDS = 250;
const BLOCKS = "p, li, td, th, pre > code, h1, h2, h3, h4, h5, h6";

/** `html` stands for the first `renderedLength` characters of `text`. */
export const newPassage = () => ({ text: "", html: "", renderedLength: 0 });

export class MarkdownView {
  node = element("div", { className: "markdown" });
  #unrendered = element("span", { className: "unrendered" });
  #passage;
  #applyChange;
  #isRendering = false;

  /** `applyChange(change)` is given each change of the node to run, so that its owner can keep the scroll position. */
  constructor(passage, applyChange) {
    this.#passage = passage;
    this.#applyChange = applyChange;
    this.#draw();
  }

  /** New text shows at once as it is, and as Markdown a moment later. */
  update() {
    this.#unrendered.textContent = this.#passage.text.slice(this.#passage.renderedLength);
    if (!this.#isRendering) this.#catchUp();
  }

  async #catchUp() {
    const passage = this.#passage;
    this.#isRendering = true;
    while (passage.renderedLength < passage.text.length) {
      const { text } = passage;
      // If the server cannot render it, the text stays readable as it is.
      const rendered = await call("markdown", { text }).catch(() => null);
      if (rendered) {
        passage.html = rendered.html;
        passage.renderedLength = text.length;
        this.#applyChange(() => this.#draw());
      }
      await sleep(PAUSE_MILLISECONDS);
      if (!rendered && text === passage.text) break;
    }
    this.#isRendering = false;
  }

  #draw() {
    const { text, html, renderedLength } = this.#passage;
    this.node.innerHTML = html;
    this.#unrendered.textContent = text.slice(renderedLength);
    const lastBlock = [...this.node.querySelectorAll(BLOCKS)].at(-1) ?? this.node;
    lastBlock.append(this.#unrendered);
  }
}
