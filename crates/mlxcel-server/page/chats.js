// The conversations that this tab holds: the one on show, and those still answering or unsaved.

import { Chat } from "./chat.js";
import { newId } from "./records.js";
import { leaveBehind, recover } from "./rescue.js";
import { defaultSettings } from "./settings.js";
import * as store from "./store.js";

/** @type {Map<string, Chat>} */
const held = new Map();

export function newChat() {
  const settings = defaultSettings();
  const conversation = { id: newId(), title: "", updated: Date.now(), model: "", settings };
  return new Chat({ conversation: { ...conversation, leaf: null }, messages: [] });
}

/** @param {string} id */
export async function findChat(id) {
  const chat = held.get(id);
  if (chat) return chat;
  const whole = await store.load(id);
  return whole && new Chat(whole);
}

/** @param {Chat} shown */
export function hold(shown) {
  for (const [id, chat] of held) {
    chat.onChange = () => {};
    if (!chat.answer && !chat.isUnsaved) held.delete(id);
  }
  held.set(shown.conversation.id, shown);
}

/** Every conversation, with what could not be stored. */
export async function everything() {
  const ids = new Set([...(await store.list()).map(({ id }) => id), ...held.keys()]);
  const chats = await Promise.all([...ids].map(findChat));
  return chats.flatMap((chat) => (chat && !chat.isEmpty ? [chat.whole] : []));
}

store.onChange(async (change, isFromOtherTab) => {
  if (change.kind === "deleted") {
    held.get(change.id)?.abandon();
    held.delete(change.id);
  } else if (change.kind === "message") {
    const chat = held.get(change.message.conversation);
    const isOwn = chat?.tree.get(change.message.id) === change.message;
    if (!isOwn) chat?.absorb({ messages: [change.message] });
  } else if (change.kind === "merged") {
    for (const [id, chat] of held) chat.absorb({ messages: (await store.load(id))?.messages });
  } else if (isFromOtherTab) {
    held.get(change.conversation.id)?.absorb(change);
  }
});

addEventListener("pagehide", () => {
  for (const { answer } of held.values()) if (answer) leaveBehind(answer.message);
});
addEventListener("beforeunload", (event) => {
  if ([...held.values()].some((chat) => chat.isUnsaved)) event.preventDefault();
});
// What cannot be stored now stays where it was left.
addEventListener("storage", () => recover().catch(() => {}));
// A page that comes back from the browser's history has missed what other tabs did.
addEventListener("pageshow", (event) => {
  if (event.persisted) location.reload();
});
