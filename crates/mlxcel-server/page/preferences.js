// Small values in the browser's storage. Their keys carry the format's version.

import { VERSION } from "./records.js";

const PREFIX = `mlxcel.v${VERSION}.`;

/** Where the browser refuses storage, a shelf is empty and forgets what it is given. */
class Shelf {
  #storage;

  /** @param {() => Storage} storage */
  constructor(storage) {
    this.#storage = storage;
  }

  /**
   * @param {string} name
   * @returns {unknown}
   */
  get(name) {
    try {
      return JSON.parse(this.#storage().getItem(PREFIX + name) ?? "null");
    } catch {
      return null;
    }
  }

  /** @param {string} name */
  getText(name) {
    const value = this.get(name);
    return typeof value === "string" ? value : "";
  }

  /**
   * @param {string} name
   * @param {unknown} value `null` removes it.
   */
  set(name, value) {
    try {
      if (value === null) this.#storage().removeItem(PREFIX + name);
      else this.#storage().setItem(PREFIX + name, JSON.stringify(value));
    } catch {}
  }

  names() {
    try {
      const keys = Object.keys(this.#storage()).filter((key) => key.startsWith(PREFIX));
      return keys.map((key) => key.slice(PREFIX.length));
    } catch {
      return [];
    }
  }
}

export const inBrowser = new Shelf(() => localStorage);
export const inTab = new Shelf(() => sessionStorage);
