// The buttons that rename, export, import and delete conversations.

import { download, readArchive } from "./archive.js";
import { everything } from "./chats.js";
import { ask, byId } from "./dom.js";
import { count } from "./figures.js";
import { messageOf, notify } from "./notices.js";
import * as store from "./store.js";

/** @import { Chat } from "./chat.js" */

/**
 * @param {string} id
 * @param {string} failure
 * @param {() => Promise<void>} work
 */
function onClick(id, failure, work) {
  byId(id, HTMLElement).addEventListener("click", () => {
    work().catch((error) => notify("manage", `${failure} ${messageOf(error)}`));
  });
}

/** @param {() => Chat} shown */
export function setUpManaging(shown) {
  onClick("rename", "It was not renamed.", async () => {
    const chat = shown();
    const field = byId("new-title", HTMLInputElement);
    field.value = chat.conversation.title;
    const asking = ask(byId("rename-dialog", HTMLDialogElement));
    field.select();
    if (await asking) chat.update({ title: field.value.trim() });
  });
  onClick("delete", "It was not deleted.", async () => {
    const { id } = shown().conversation;
    if (await ask(byId("delete-dialog", HTMLDialogElement))) await store.remove(id);
  });
  onClick("export", "It was not exported.", async () => {
    download([shown().whole], shown().conversation.title);
  });
  onClick("export-all", "Nothing was exported.", async () => {
    const all = await everything();
    if (all.length === 0) throw new Error("There are no conversations yet.");
    download(all, `mlxcel-conversations-${new Date().toISOString().slice(0, 10)}`);
  });

  const picker = byId("import-file", HTMLInputElement);
  byId("import", HTMLElement).addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    const [file] = picker.files ?? [];
    picker.value = "";
    if (file) importFile(file);
  });
}

/** @param {File} file */
async function importFile(file) {
  try {
    const wholes = await readArchive(file);
    const added = await store.merge(wholes);
    const known = wholes.length - added;
    const rest = known ? ` Already here: ${count(known)}.` : "";
    notify("manage", `Conversations imported: ${count(added)}.${rest}`, "news");
  } catch (error) {
    notify("manage", `Nothing was imported from ${file.name}. ${messageOf(error)}`);
  }
}
