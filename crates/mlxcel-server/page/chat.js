// A conversation that is open in this tab: what the user does to it, and its storing.

import { Answer } from "./answer.js";
import { announce, dismiss, messageOf, notify } from "./notices.js";
import { newId } from "./records.js";
import { chatRequest } from "./request.js";
import * as store from "./store.js";
import { Tree } from "./tree.js";

/** @import { Attachment, Conversation, Message, Whole } from "./records.js" */

const SAVE_EVERY_MS = 500;
const TITLE_LETTERS = 60;

export class Chat {
  tree = new Tree();
  /** @type {Answer | null} */
  answer = null;
  /** Whether this tab has something that the store lacks. */
  isUnsaved = false;
  /** @type {(only?: Message) => void} Called with a message if nothing but its text changed. */
  onChange = () => {};
  #isDeleted = false;
  #saving = Promise.resolve();

  /** @param {Whole} whole */
  constructor({ conversation, messages }) {
    this.conversation = conversation;
    for (const message of messages) this.tree.put(message);
  }

  get branch() {
    return this.tree.through(this.conversation.leaf);
  }

  get isEmpty() {
    return this.tree.childrenOf(null).length === 0;
  }

  /** @returns {Whole} */
  get whole() {
    return { conversation: this.conversation, messages: this.tree.all() };
  }

  /**
   * @param {string} content
   * @param {Attachment[]} attachments
   * @param {string} model
   * @param {string | null} parent
   */
  send(content, attachments, model, parent = this.branch.at(-1)?.id ?? null) {
    if (this.isEmpty) this.conversation.title = titleOf(content || (attachments[0]?.name ?? ""));
    const message = this.#add({ parent, role: "user", state: "done", content, attachments });
    this.reply(message.id, model);
  }

  /**
   * @param {string | null} parent
   * @param {string} model
   */
  async reply(parent, model) {
    const request = chatRequest(model, this.conversation.settings, this.tree.upTo(parent));
    const message = this.#add({ parent, role: "assistant", state: "writing", content: "", model });
    let saved = performance.now();
    const answer = new Answer(message, () => {
      this.onChange(message);
      if (performance.now() - saved < SAVE_EVERY_MS) return;
      saved = performance.now();
      this.#save(message);
    });
    this.answer = answer;
    this.update({ leaf: message.id, model, updated: Date.now() });
    announce("The model is answering.");
    await answer.write(request);
    await this.#save(message);
    this.answer = null;
    announce(message.error ?? "The answer has ended.");
    this.onChange();
  }

  /** @param {Partial<Conversation>} fields */
  update(fields) {
    Object.assign(this.conversation, fields);
    if (!this.isEmpty) this.#store(() => store.update(this.conversation.id, fields));
    this.onChange();
  }

  /**
   * Takes in what another tab wrote. This tab stays on its own branch.
   * @param {Partial<Whole>} news
   */
  absorb({ conversation, messages = [] }) {
    this.conversation.leaf = this.branch.at(-1)?.id ?? null;
    if (conversation) {
      this.conversation.title = conversation.title;
      this.conversation.settings = conversation.settings;
    }
    for (const message of messages) {
      const known = this.tree.get(message.id);
      if (!known || (known.state === "writing" && known !== this.answer?.message)) {
        this.tree.put(message);
      }
    }
    this.onChange();
  }

  /** Ends all work on a conversation that was deleted. */
  abandon() {
    this.#isDeleted = true;
    this.answer?.stop();
  }

  /** @param {Omit<Message, "conversation" | "id" | "created">} fields */
  #add(fields) {
    const { id: conversation } = this.conversation;
    const message = { conversation, id: newId(), created: Date.now(), ...fields };
    this.tree.put(message);
    this.#save(message);
    return message;
  }

  /** @param {Message} message */
  #save(message) {
    return this.#store(async () => {
      const isStored = await store.saveMessage(message);
      if (!isStored && message.role === "user") await store.merge([this.whole]);
    });
  }

  /**
   * Writes in order. The conversation goes on even if nothing can be stored.
   * @param {() => Promise<void>} write
   */
  #store(write) {
    this.#saving = this.#saving.then(async () => {
      if (this.#isDeleted) return;
      try {
        if (this.isUnsaved) {
          await store.merge([this.whole]);
          dismiss("storage");
        }
        await write();
        this.isUnsaved = false;
      } catch (error) {
        if (!this.isUnsaved) notify("storage", `This conversation is not saved. ${remedy(error)}`);
        this.isUnsaved = true;
      }
    });
    return this.#saving;
  }
}

/** @param {string} text */
function titleOf(text) {
  const letters = [...text.trim().slice(0, 500).replace(/\s+/g, " ")];
  if (letters.length <= TITLE_LETTERS) return letters.join("");
  const start = letters.slice(0, TITLE_LETTERS).join("");
  return `${start.replace(/ \S{0,15}$/, "")}…`;
}

/** @param {unknown} error */
function remedy(error) {
  const isFull = error instanceof Error && error.name === "QuotaExceededError";
  const cause = isFull ? "The browser's storage is full: delete some others." : messageOf(error);
  return `${cause} To keep it, export it before you close this tab.`;
}
