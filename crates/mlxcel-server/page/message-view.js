// One message on the page, with its buttons.

import { sentView } from "./attachment-view.js";
import { copy } from "./clipboard.js";
import { fitHeight, iconButton, isSendKey, make, patch } from "./dom.js";
import { count, speed } from "./figures.js";
import { Markdown } from "./markdown.js";
import { chosenModel, shortName } from "./models.js";

/** @import { Chat } from "./chat.js" */
/** @import { Message } from "./records.js" */

const STATS_EVERY_MS = 250;

/** What both roles have: copying, and the way to a message's other versions. */
class MessageView {
  #position = make("span");
  #previous = iconButton("previous", "Previous version", () => this.#turn(-1));
  #next = iconButton("next", "Next version", () => this.#turn(1));
  #versions = make("span", { class: "versions" }, this.#previous, this.#position, this.#next);
  copyButton = iconButton("copy", "Copy", (button) => copy(this.message.content, button));
  actions = make("footer", {}, this.#versions, this.copyButton);

  /**
   * @param {Chat} chat
   * @param {Message} message
   */
  constructor(chat, message) {
    this.chat = chat;
    this.message = message;
    const label = message.role === "user" ? "You" : "Answer";
    this.element = make("article", { class: message.role, "aria-label": label });
  }

  /** @param {Message} message */
  update(message) {
    this.message = message;
    const siblings = this.chat.tree.childrenOf(message.parent);
    this.#versions.hidden = siblings.length < 2;
    setText(this.#position, `${siblings.indexOf(message) + 1}/${siblings.length}`);
  }

  /** @param {number} step */
  #turn(step) {
    const siblings = this.chat.tree.childrenOf(this.message.parent);
    const other = siblings.at((siblings.indexOf(this.message) + step) % siblings.length);
    if (other) this.chat.update({ leaf: this.chat.tree.through(other.id).at(-1)?.id });
  }
}

export class UserView extends MessageView {
  #bubble = make("div", { class: "bubble", dir: "auto" });
  #editButton = iconButton("edit", "Edit", () => this.edit());

  /**
   * @param {Chat} chat
   * @param {Message} message
   */
  constructor(chat, message) {
    super(chat, message);
    if (message.content) this.#bubble.append(message.content);
    const files = make(
      "div",
      { class: "attachments" },
      ...(message.attachments ?? []).map(sentView),
    );
    this.actions.append(this.#editButton);
    this.element.append(files, this.#bubble, this.actions);
  }

  /**
   * @override
   * @param {Message} message
   */
  update(message) {
    super.update(message);
    this.#editButton.disabled = this.chat.answer !== null;
  }

  edit() {
    const { chat, message } = this;
    if (!this.#bubble.isConnected) return;
    const field = make(
      "textarea",
      { "aria-label": "Edited message", dir: "auto" },
      message.content,
    );
    const cancel = make("button", { type: "button" }, "Cancel");
    const send = make("button", { class: "primary" }, "Send");
    const buttons = make("div", { class: "buttons" }, cancel, send);
    const form = make("form", { class: "editor" }, field, buttons);
    cancel.onclick = () => {
      form.replaceWith(this.#bubble);
      this.#editButton.focus();
    };
    form.onsubmit = (event) => {
      event.preventDefault();
      const attachments = message.attachments ?? [];
      if (chat.answer || (!field.value.trim() && attachments.length === 0)) return;
      const model = chosenModel();
      if (model) chat.send(field.value, attachments, model.id, message.parent);
    };
    field.oninput = () => fitHeight(field);
    field.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) cancel.click();
      if (!isSendKey(event)) return;
      event.preventDefault();
      form.requestSubmit();
    };
    this.#bubble.replaceWith(form);
    fitHeight(field);
    field.focus();
    field.setSelectionRange(field.value.length, field.value.length);
  }
}

export class AnswerView extends MessageView {
  #content = new Markdown();
  #thoughts = new Markdown();
  #summary = make("summary");
  #reasoning = make("details", { class: "reasoning" }, this.#summary, this.#thoughts.element);
  #note = make("p", { class: "note" });
  #stats = make("span", { class: "stats" });
  #statsDue = 0;
  #retry = iconButton("retry", "Try again", () => {
    const model = chosenModel();
    if (model) this.chat.reply(this.message.parent, model.id);
  });

  /**
   * @param {Chat} chat
   * @param {Message} message
   */
  constructor(chat, message) {
    super(chat, message);
    this.#reasoning.ontoggle = () => this.update(this.message);
    this.actions.append(this.#retry, this.#stats);
    this.element.append(this.#reasoning, this.#content.element, this.#note, this.actions);
  }

  /**
   * @override
   * @param {Message} message
   */
  update(message) {
    super.update(message);
    const { content, reasoning = "", state } = message;
    const { answer } = this.chat;
    const isLive = answer?.message === message;
    const hasEnded = state !== "writing";
    if (this.element.ariaBusy !== String(isLive)) this.element.ariaBusy = String(isLive);
    this.#content.show(content, hasEnded);
    this.#reasoning.hidden = !reasoning.trim();
    if (this.#reasoning.open) this.#thoughts.show(reasoning, hasEnded);
    setText(this.#summary, isLive && !content ? "Thinking…" : "Reasoning");

    const isWaiting = isLive && !hasEnded && !content && !reasoning;
    this.#note.classList.toggle("waiting", isWaiting);
    this.#note.classList.toggle("failed", state === "failed");
    setText(this.#note, isWaiting ? answer.waitingFor : noteOn(message, isLive));
    // Figures that change with every token cannot be read.
    if (hasEnded || performance.now() > this.#statsDue) {
      setText(this.#stats, statsOf(message));
      this.#statsDue = performance.now() + STATS_EVERY_MS;
    }
    this.copyButton.hidden = !content;
    this.#retry.disabled = answer !== null;
  }
}

/**
 * @param {HTMLElement} element
 * @param {string} text
 */
function setText(element, text) {
  if (element.textContent !== text) patch(element, text ? [new Text(text)] : []);
}

/**
 * @param {Message} message
 * @param {boolean} isLive
 */
function noteOn({ state, error, content }, isLive) {
  switch (state) {
    case "writing":
      return isLive ? "" : "Unfinished: another tab is writing this, or was closed while it did.";
    case "stopped":
      return "Stopped.";
    case "length":
      return "The answer reached its limit of tokens. Raise “Most tokens” in the settings or, if the context is full, start a new conversation.";
    case "failed":
      return error ?? "The answer failed.";
    case "done":
      return content.trim() ? "" : "The model gave no answer. Try again, or reword the message.";
  }
}

/** @param {Message} message */
function statsOf({ model = "", stats, state }) {
  const parts = [shortName(model)];
  if (stats?.timed && stats.seconds > 0)
    parts.push(`${speed(stats.timed / stats.seconds)} tokens/s`);
  if (stats) parts.push(`${count(stats.generated)} ${stats.generated === 1 ? "token" : "tokens"}`);
  // The server tells this with the answer's end.
  if (stats && (state === "done" || state === "length")) {
    parts.push(`${count(stats.cached)} of ${count(stats.prompt)} prompt tokens cached`);
  }
  return parts.join(" · ");
}
