// The list of conversations. It grows as it is scrolled, so its length costs nothing up front.

import { byId, make, patch, targetOf } from "./dom.js";
import { messageOf, notify } from "./notices.js";
import { search } from "./search.js";
import * as store from "./store.js";

/** @import { Conversation } from "./records.js" */

const BATCH = 100;
const DAY_MS = 86_400_000;
const MONTH = new Intl.DateTimeFormat("en", { month: "long", year: "numeric" });

const list = byId("conversations", HTMLElement);
const query = byId("search", HTMLInputElement);

/** @type {Map<string, Conversation>} */
let conversations = new Map();
/** @type {Conversation[]} */
let found = [];
let limit = BATCH;
let currentId = "";
let searches = 0;

export async function loadList() {
  conversations = new Map((await store.list()).map((one) => [one.id, one]));
  await filter();
}

/** @param {string} id */
export function markCurrent(id) {
  if (id === currentId) return;
  currentId = id;
  show();
}

async function filter() {
  const ticket = ++searches;
  const newestFirst = [...conversations.values()].sort((one, other) => other.updated - one.updated);
  try {
    const result = await search(newestFirst, query.value);
    if (ticket !== searches) return;
    found = result;
    show();
  } catch (error) {
    notify("storage", `The search failed. ${messageOf(error)}`);
  }
}

function show() {
  const shown = found.slice(0, limit);
  const today = new Date().setHours(0, 0, 0, 0);
  // The list is one stop for Tab, and the arrow keys move within it.
  const tabStop = shown.find(({ id }) => id === currentId) ?? shown[0];
  const rows = [];
  let heading = "";
  for (const conversation of shown) {
    const { id, title, updated } = conversation;
    const period = periodOf(updated, today);
    if (period !== heading) rows.push(make("h2", {}, period));
    heading = period;
    const tabindex = conversation === tabStop ? "0" : "-1";
    const link = make("a", { href: `#/c/${id}`, title, tabindex }, title || "Untitled");
    if (id === currentId) link.setAttribute("aria-current", "page");
    rows.push(link);
  }
  const nothing = query.value.trim() ? "No conversation has those words." : "No conversations yet.";
  patch(list, rows.length ? rows : [make("p", {}, nothing)]);
}

/**
 * @param {number} time
 * @param {number} today
 */
function periodOf(time, today) {
  if (time >= today) return "Today";
  if (time >= today - DAY_MS) return "Yesterday";
  return time >= today - 7 * DAY_MS ? "Last 7 days" : MONTH.format(time);
}

store.onChange((change) => {
  if (change.kind === "message") return;
  if (change.kind === "conversation")
    conversations.set(change.conversation.id, change.conversation);
  if (change.kind === "deleted") conversations.delete(change.id);
  if (change.kind === "merged") loadList();
  else filter();
});

query.addEventListener("input", () => {
  limit = BATCH;
  list.scrollTop = 0;
  filter();
});
list.addEventListener("scroll", () => {
  if (limit >= found.length || list.scrollHeight - list.scrollTop > 3 * list.clientHeight) return;
  limit += BATCH;
  show();
});
byId("sidebar", HTMLElement).addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const from = targetOf(event, "#search, #conversations a");
  if (!step || !from) return;
  event.preventDefault();
  /** @type {HTMLElement[]} */
  const stops = [query, ...list.querySelectorAll("a")];
  stops[stops.indexOf(from) + step]?.focus();
});
