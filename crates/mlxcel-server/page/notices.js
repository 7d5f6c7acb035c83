// Messages to the user that belong to no turn of a conversation.

import { byId, iconButton, make } from "./dom.js";

const notices = byId("notices", HTMLElement);

/**
 * Shows a message until it is dismissed. It replaces the last one on the same subject.
 * @param {string} subject
 * @param {string} text
 * @param {"problem" | "news"} tone
 */
export function notify(subject, text, tone = "problem") {
  dismiss(subject);
  const close = iconButton("close", "Dismiss", () => dismiss(subject));
  const attributes = { class: `notice ${tone}`, role: "alert", "data-subject": subject };
  notices.append(make("div", attributes, make("span", {}, text), close));
}

/** @param {string} subject */
export function dismiss(subject) {
  notices.querySelector(`[data-subject="${subject}"]`)?.remove();
}

/**
 * Tells a screen reader.
 * @param {string} text
 */
export function announce(text) {
  byId("announcer", HTMLElement).textContent = text;
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message || error.name : String(error);
}
