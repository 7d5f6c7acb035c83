// Finds conversations by the words in their titles and messages.

import * as store from "./store.js";

/** @import { Conversation } from "./records.js" */

/** @type {Promise<Map<string, string>> | null} Each conversation's text, until any changes. */
let texts = null;
store.onChange((change) => {
  if (change.kind !== "conversation") texts = null;
});

/** @param {string} text */
function fold(text) {
  return text
    .normalize("NFD")
    .replace(/[\u0300-\u036f]/g, "")
    .toLowerCase();
}

async function readTexts() {
  /** @type {Map<string, string>} */
  const read = new Map();
  for await (const batch of store.allMessages()) {
    for (const { conversation, content } of batch) {
      read.set(conversation, `${read.get(conversation) ?? ""}\n${fold(content)}`);
    }
  }
  return read;
}

/**
 * Those that have every word of the query, in any case and with or without accents.
 * @param {Conversation[]} conversations
 * @param {string} query
 */
export async function search(conversations, query) {
  const words = fold(query).match(/\S+/g);
  if (!words || conversations.length === 0) return conversations;
  texts ??= readTexts();
  const read = await texts;
  return conversations.filter(({ id, title }) => {
    const places = [fold(title), read.get(id) ?? ""];
    return words.every((word) => places.some((place) => place.includes(word)));
  });
}
