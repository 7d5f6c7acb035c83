// A page that is closing cannot wait for IndexedDB. It leaves the answer it was writing in
// localStorage, which is written at once, and the next page or another tab stores it.

import { inBrowser } from "./preferences.js";
import { MESSAGE, wrongField } from "./records.js";
import { saveMessage } from "./store.js";

/** @import { Message } from "./records.js" */

const PREFIX = "unsaved.";

/** @param {Message} message */
export function leaveBehind(message) {
  const state = message.state === "writing" ? "stopped" : message.state;
  inBrowser.set(PREFIX + message.id, { ...message, state });
}

export async function recover() {
  for (const name of inBrowser.names().filter((name) => name.startsWith(PREFIX))) {
    const message = inBrowser.get(name);
    if (!wrongField(message, MESSAGE)) await saveMessage(/** @type {Message} */ (message));
    inBrowser.set(name, null);
  }
}
