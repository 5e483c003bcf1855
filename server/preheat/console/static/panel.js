// A part of the page that shows the server's answer to the current input, and never an older one as if it were that.

import { button, problem, sleep } from "./page.js";

export class Panel {
  #node;
  #load;
  #draw;
  #version = 0;
  #loading = Promise.resolve();

  /** `load()` asks the server. `draw(answer)` puts the answer into the node, and is called only while it is current. */
  constructor(node, load, draw) {
    this.#node = node;
    this.#load = load;
    this.#draw = draw;
  }

  get isStale() {
    return this.#node.classList.contains("stale");
  }

  /** Greys out what is shown, waits for typing to pause, and loads anew. Resolves when there is nothing left to do. */
  async refresh(pauseMilliseconds = 0) {
    const version = ++this.#version;
    this.#setStale(true);
    await sleep(pauseMilliseconds);
    // A load that has begun is left to finish, since it may be billed, and then its cost must be counted.
    this.#loading = this.#loading.then(() => this.#update(version));
    await this.#loading;
  }

  /** Shows these nodes at once, in place of any answer that is on its way. */
  replace(...nodes) {
    this.#version++;
    this.#node.replaceChildren(...nodes);
    this.#setStale(false);
  }

  async #update(version) {
    if (version !== this.#version) return;
    try {
      const answer = await this.#load();
      if (version !== this.#version) return;
      this.#setStale(false);
      this.#draw(answer);
    } catch (error) {
      if (version !== this.#version) return;
      const retry = button("Try again", () => this.refresh());
      this.replace(problem(error.message), retry);
    }
  }

  #setStale(isStale) {
    this.#node.ariaBusy = isStale;
    this.#node.classList.toggle("stale", isStale);
  }
}
