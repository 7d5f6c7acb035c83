// The branch of the conversation that is on show. It follows a growing answer unless the user
// has scrolled away.

import { byId, targetOf } from "./dom.js";
import { AnswerView, UserView } from "./message-view.js";

/** @import { Chat } from "./chat.js" */
/** @import { Message } from "./records.js" */

const NEAR_END_PX = 40;
const GESTURE_MS = 500;

const scroller = byId("scroller", HTMLElement);
const list = byId("messages", HTMLElement);
const toEnd = byId("to-end", HTMLButtonElement);

/** @type {Map<string, UserView | AnswerView>} */
let views = new Map();
/** @type {Chat | null} */
let shown = null;
/** @type {Chat["answer"]} */
let lastAnswer = null;
let isFollowing = true;
let lastTop = 0;
let lastHeight = 0;
let lastGesture = Number.NEGATIVE_INFINITY;

/** @param {Chat} chat */
export function showBranch(chat) {
  const { branch, answer } = chat;
  if (chat !== shown || (answer && answer !== lastAnswer)) {
    isFollowing = true;
    lastTop = 0;
  }
  const kept = chat === shown ? views : new Map();
  const focused = list.contains(document.activeElement) ? document.activeElement : null;
  const focusedAt = [...list.children].findIndex((element) => element.contains(focused));
  shown = chat;
  lastAnswer = answer;
  views = new Map();
  for (const message of branch) {
    const View = message.role === "user" ? UserView : AnswerView;
    views.set(message.id, kept.get(message.id) ?? new View(chat, message));
  }
  const elements = new Set([...views.values()].map(({ element }) => element));
  for (const element of list.querySelectorAll("article")) {
    if (!elements.has(element)) element.remove();
  }
  list.append(...[...elements].filter((element) => !element.isConnected));
  // From the end, since that is what is seen first.
  for (const message of branch.toReversed()) showMessage(message);
  byId("welcome", HTMLElement).hidden = branch.length > 0;
  if (focused && !focused.isConnected) moveFocus(focused, answer ? -1 : focusedAt);
}

/**
 * Hands the focus of a button that is gone to its like in the message that took the place.
 * @param {Element} gone
 * @param {number} index
 */
function moveFocus(gone, index) {
  const buttons = [...(list.children[index]?.querySelectorAll("button") ?? [])];
  const heir = buttons.find(({ title }) => title === gone.getAttribute("title"));
  (heir ?? byId("draft", HTMLElement)).focus({ preventScroll: true });
}

/** @param {Message} message */
export function showMessage(message) {
  views.get(message.id)?.update(message);
}

export function editLastMessage() {
  const last = [...views.values()].findLast((view) => view instanceof UserView);
  if (!shown?.answer) last?.edit();
}

function follow() {
  // The scroll event for the user's last move may not have come yet.
  noteScroll();
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  const distance = scrollHeight - scrollTop - clientHeight;
  // Content that shrinks for a moment also moves the view up.
  const isByUser = scrollHeight === lastHeight || performance.now() - lastGesture < GESTURE_MS;
  if (scrollTop < lastTop && distance > 1 && isByUser) isFollowing = false;
  else if (scrollTop > lastTop && distance < NEAR_END_PX) isFollowing = true;
  lastTop = scrollTop;
  lastHeight = scrollHeight;
  toEnd.hidden = isFollowing || distance < NEAR_END_PX;
}

const sizes = new ResizeObserver(follow);
sizes.observe(list);
sizes.observe(scroller);
scroller.addEventListener("scroll", noteScroll, { passive: true });
for (const gesture of ["wheel", "touchmove", "keydown"]) {
  const note = () => {
    lastGesture = performance.now();
  };
  scroller.addEventListener(gesture, note, { passive: true });
}
// What the user unfolds is to be read from its start.
list.addEventListener("click", (event) => {
  if (targetOf(event, "summary") && !shown?.answer) isFollowing = false;
});
toEnd.addEventListener("click", () => {
  isFollowing = true;
  follow();
  byId("draft", HTMLElement).focus();
});
