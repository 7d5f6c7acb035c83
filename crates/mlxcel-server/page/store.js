// Conversations in IndexedDB. Each message is a record of its own, and a conversation changes
// field by field, so no tab overwrites what another wrote.

import { VERSION } from "./records.js";

/** @import { Attachment, Conversation, Message, Whole } from "./records.js" */

/**
 * @typedef {{kind: "message", message: Message}
 *   | {kind: "conversation", conversation: Conversation}
 *   | {kind: "deleted", id: string}
 *   | {kind: "merged"}} Change
 * @typedef {Record<"conversations" | "messages" | "attachments", IDBObjectStore>} Tables
 */

const NEWER =
  "A newer mlxcel has stored conversations in this browser. They are left as they are: " +
  "reload the page, or update mlxcel, to see them.";

const otherTabs = new BroadcastChannel(`mlxcel.v${VERSION}`);
/** @type {((change: Change, isFromOtherTab: boolean) => void)[]} */
const listeners = [];
otherTabs.onmessage = (event) => {
  for (const listener of listeners) listener(event.data, true);
};

/** @param {typeof listeners[number]} listener */
export function onChange(listener) {
  listeners.push(listener);
}

/** @param {Change} change */
function publish(change) {
  otherTabs.postMessage(change);
  for (const listener of listeners) listener(change, false);
}

/** @type {Promise<IDBDatabase> | null} */
let opened = null;

async function open() {
  const request = indexedDB.open("mlxcel", VERSION);
  request.onupgradeneeded = () => {
    const keyPath = ["conversation", "id"];
    request.result.createObjectStore("conversations", { keyPath: "id" });
    request.result.createObjectStore("messages", { keyPath });
    // Apart from the messages, so that a search does not read them.
    request.result.createObjectStore("attachments", { keyPath });
  };
  const database = await result(request).catch((error) => {
    throw error?.name === "VersionError" ? new Error(NEWER) : error;
  });
  // Letting go allows a newer page to migrate. The next use then finds out.
  const letGo = () => {
    database.close();
    opened = null;
  };
  database.onversionchange = letGo;
  database.onclose = letGo;
  return database;
}

/**
 * @template T
 * @param {IDBRequest<T>} request
 * @returns {Promise<T>}
 */
function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/**
 * Does all of `work` or none, and resolves once it is stored.
 * @template T
 * @param {IDBTransactionMode} mode
 * @param {(tables: Tables) => Promise<T>} work
 */
async function transact(mode, work) {
  opened ??= open();
  const names = ["conversations", "messages", "attachments"];
  const transaction = (await opened).transaction(names, mode);
  const ended = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const working = work({
    conversations: transaction.objectStore("conversations"),
    messages: transaction.objectStore("messages"),
    attachments: transaction.objectStore("attachments"),
  });
  try {
    return (await Promise.all([working, ended]))[0];
  } catch (error) {
    if (!transaction.error) transaction.abort();
    throw transaction.error ?? error;
  }
}

/**
 * The keys of a conversation's messages. An array sorts after every string.
 * @param {string} id
 */
function within(id) {
  return IDBKeyRange.bound([id], [id, []]);
}

/** @returns {Promise<Conversation[]>} */
export function list() {
  return transact("readonly", (tables) => result(tables.conversations.getAll()));
}

/**
 * @param {string} id
 * @returns {Promise<Whole | null>}
 */
export function load(id) {
  return transact("readonly", async (tables) => {
    /** @type {[Conversation | undefined, Message[], {id: string, files: Attachment[]}[]]} */
    const [conversation, messages, attached] = await Promise.all([
      result(tables.conversations.get(id)),
      result(tables.messages.getAll(within(id))),
      result(tables.attachments.getAll(within(id))),
    ]);
    for (const { id, files } of attached) {
      const message = messages.find((message) => message.id === id);
      if (message) message.attachments = files;
    }
    messages.sort((one, other) => one.created - other.created);
    return conversation ? { conversation, messages } : null;
  });
}

/** Every message without its attachments, a few at a time so that the page stays alive. */
export async function* allMessages() {
  /** @type {IDBKeyRange | null} */
  let range = null;
  for (;;) {
    /** @type {Message[]} */
    const batch = await transact("readonly", ({ messages }) => result(messages.getAll(range, 500)));
    const last = batch.at(-1);
    if (!last) return;
    yield batch;
    range = IDBKeyRange.lowerBound([last.conversation, last.id], true);
  }
}

/**
 * A message that has ended is never changed, and one that is being written never gets shorter.
 * @param {Tables} tables
 * @param {Message} message
 */
async function putMessage(tables, message) {
  const { attachments: files, ...record } = message;
  const { conversation, id } = record;
  /** @type {Message | undefined} */
  const stored = await result(tables.messages.get([conversation, id]));
  /** @param {Message} one */
  const length = (one) => one.content.length + (one.reasoning?.length ?? 0);
  if (stored && (stored.state !== "writing" || length(stored) > length(record))) return false;
  tables.messages.put(record);
  if (files?.length) tables.attachments.put({ conversation, id, files });
  return true;
}

/**
 * Returns false if the message's conversation is not stored.
 * @param {Message} message
 */
export async function saveMessage(message) {
  const isChanged = await transact("readwrite", async (tables) => {
    const isKnown = await result(tables.conversations.count(message.conversation));
    return isKnown ? putMessage(tables, message) : null;
  });
  if (isChanged) publish({ kind: "message", message });
  return isChanged !== null;
}

/**
 * @param {string} id
 * @param {Partial<Conversation>} fields
 */
export async function update(id, fields) {
  const conversation = await transact("readwrite", async ({ conversations }) => {
    /** @type {Conversation | undefined} */
    const stored = await result(conversations.get(id));
    if (stored) conversations.put(Object.assign(stored, fields));
    return stored;
  });
  if (conversation) publish({ kind: "conversation", conversation });
}

/**
 * Adds what is not stored yet. Returns how many conversations gained something.
 * @param {Whole[]} wholes
 */
export async function merge(wholes) {
  const changed = await transact("readwrite", (tables) => {
    const merging = wholes.map(async ({ conversation, messages }) => {
      const isNew = !(await result(tables.conversations.count(conversation.id)));
      if (isNew) tables.conversations.put(conversation);
      const added = await Promise.all(messages.map((message) => putMessage(tables, message)));
      return isNew || added.includes(true);
    });
    return Promise.all(merging);
  });
  publish({ kind: "merged" });
  return changed.filter(Boolean).length;
}

/** @param {string} id */
export async function remove(id) {
  await transact("readwrite", async (tables) => {
    tables.conversations.delete(id);
    tables.messages.delete(within(id));
    tables.attachments.delete(within(id));
  });
  publish({ kind: "deleted", id });
}
