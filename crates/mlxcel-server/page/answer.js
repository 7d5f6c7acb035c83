// Writes one answer into its message as it streams in, and tells why it is waiting.

import { readStatus, streamChat } from "./api.js";
import { messageOf } from "./notices.js";

/** @import { Chunk, ModelStatus } from "./api.js" */
/** @import { Message } from "./records.js" */

// Firefox and WebKit cut a leaving page's requests off, which then looks like a failure.
let leftAt = Number.NEGATIVE_INFINITY;
addEventListener("beforeunload", () => {
  leftAt = performance.now();
});
const isLeaving = () => performance.now() - leftAt < 5000;

export class Answer {
  /** What the server is doing, until the first text comes. */
  waitingFor = "";
  #stopper = new AbortController();
  #onChange;
  /** @type {{time: number, tokens: number} | null} */
  #first = null;

  /**
   * @param {Message} message
   * @param {() => void} onChange
   */
  constructor(message, onChange) {
    this.message = message;
    this.#onChange = onChange;
  }

  stop() {
    this.#stopper.abort();
  }

  /** @param {object} request */
  async write(request) {
    const { message } = this;
    const { signal } = this.#stopper;
    let isCutShort = false;
    this.#explainWait();
    try {
      await streamChat(request, signal, (chunk) => {
        isCutShort ||= chunk.choices[0]?.finish_reason === "length";
        this.#take(chunk);
      });
      message.state = isCutShort ? "length" : "done";
    } catch (error) {
      message.state = signal.aborted || isLeaving() ? "stopped" : "failed";
      if (message.state === "failed") message.error = messageOf(error);
      this.stop();
    }
  }

  /** @param {Chunk} chunk */
  #take({ choices, usage }) {
    const { message } = this;
    const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
    if (content) message.content += content;
    if (reasoning) message.reasoning = (message.reasoning ?? "") + reasoning;
    const time = performance.now();
    const tokens = usage?.completion_tokens ?? 0;
    if (content || reasoning) this.#first ??= { time, tokens };
    if (usage && this.#first) {
      message.stats = {
        generated: tokens,
        prompt: usage.prompt_tokens,
        cached: usage.prompt_tokens_details?.cached_tokens ?? 0,
        seconds: (time - this.#first.time) / 1000,
        timed: tokens - this.#first.tokens,
      };
    }
    this.#onChange();
  }

  async #explainWait() {
    const started = performance.now();
    for (;;) {
      await new Promise((resolve) => setTimeout(resolve, 1000));
      if (this.#first || this.message.state !== "writing") return;
      const status = await readStatus().catch(() => null);
      const name = this.message.model ?? "";
      const model = status?.models.find(({ id, adapters }) => [id, ...adapters].includes(name));
      const seconds = Math.round((performance.now() - started) / 1000);
      this.waitingFor = `${causeOfWait(name, model)} (${seconds} s)`;
      this.#onChange();
    }
  }
}

/**
 * @param {string} name
 * @param {ModelStatus | undefined} model
 */
function causeOfWait(name, model) {
  if (!model) return "Waiting for the server.";
  if (model.state === "loading") {
    return `Loading ${name}. A large model can take minutes: wait, or stop and choose a smaller one.`;
  }
  if (model.state !== "ready") {
    return `${name} waits for memory that other models hold. Status shows them.`;
  }
  return model.waiting > 0 ? "Waiting behind other requests." : "Reading the conversation.";
}
