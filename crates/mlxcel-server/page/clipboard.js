// Copying, also over plain HTTP, where browsers have no `navigator.clipboard`.

import { announce, notify } from "./notices.js";

/**
 * @param {string} text
 * @param {HTMLElement} button Shows a tick for a moment.
 */
export async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    if (!copyByCommand(text)) {
      notify("copy", "The browser refused to copy. Select the text, and copy it yourself.");
      return;
    }
  }
  announce("Copied");
  const picture = button.querySelector("use");
  picture?.setAttribute("href", "#i-done");
  setTimeout(() => picture?.setAttribute("href", "#i-copy"), 1500);
}

/** @param {string} text */
function copyByCommand(text) {
  const focused = document.activeElement;
  const field = document.createElement("textarea");
  field.className = "unseen";
  field.readOnly = true;
  field.value = text;
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  if (focused instanceof HTMLElement) focused.focus();
  return isCopied;
}
