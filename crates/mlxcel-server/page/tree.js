// The messages of a conversation, where every edit and every new try starts a branch.

/** @import { Message } from "./records.js" */

export class Tree {
  /** @type {Map<string, Message>} */
  #messages = new Map();
  /** @type {Map<string | null, string[]>} */
  #children = new Map();

  /** @param {Message} message Replaces the one with the same id. */
  put(message) {
    const isNew = !this.#messages.has(message.id);
    this.#messages.set(message.id, message);
    if (!isNew) return;
    const siblings = [...this.childrenOf(message.parent), message];
    siblings.sort((one, other) => one.created - other.created);
    const ids = siblings.map(({ id }) => id);
    this.#children.set(message.parent, ids);
  }

  /** @param {string | null} id */
  get(id) {
    return id === null ? undefined : this.#messages.get(id);
  }

  /**
   * @param {string | null} id
   * @returns {Message[]} The oldest first.
   */
  childrenOf(id) {
    return (this.#children.get(id) ?? []).flatMap((child) => this.get(child) ?? []);
  }

  /** Every message, each after its parent. */
  all() {
    const all = this.childrenOf(null);
    for (const message of all) all.push(...this.childrenOf(message.id));
    return all;
  }

  /**
   * A message, after those that lead to it.
   * @param {string | null} id
   */
  upTo(id) {
    const branch = [];
    for (let message = this.get(id); message; message = this.get(message.parent)) {
      branch.push(message);
    }
    return branch.reverse();
  }

  /**
   * The branch through a message, which goes on by the newest replies.
   * @param {string | null} id
   */
  through(id) {
    const branch = this.upTo(id);
    for (;;) {
      const next = this.childrenOf(branch.at(-1)?.id ?? null).at(-1);
      if (!next) return branch;
      branch.push(next);
    }
  }
}
