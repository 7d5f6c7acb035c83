// Starts the page, and shows the view that its address names.

import { findChat, hold, newChat } from "./chats.js";
import { composeFor, focusDraft, stop } from "./composer.js";
import { byId } from "./dom.js";
import { closeDrawer, showSidebar } from "./frame.js";
import { setUpManaging } from "./manage.js";
import { preferModel, refreshModels, serverEvents } from "./models.js";
import { dismiss, messageOf, notify } from "./notices.js";
import { recover } from "./rescue.js";
import { loadList, markCurrent } from "./sidebar.js";
import { showStatus } from "./status.js";
import * as store from "./store.js";
import { showBranch, showMessage } from "./transcript.js";

const chatView = byId("chat", HTMLElement);
let chat = newChat();

function render() {
  const { id, title } = chat.conversation;
  const isChat = !chatView.hidden;
  const heading = isChat ? title || "New conversation" : "Status";
  byId("title", HTMLElement).textContent = heading;
  document.title = `${heading} · mlxcel`;
  byId("conversation-actions", HTMLElement).hidden = !isChat || chat.isEmpty;
  byId("open-status", HTMLElement).ariaCurrent = isChat ? null : "page";
  markCurrent(isChat ? id : "");
  showBranch(chat);
  composeFor(chat);
}

/** @param {typeof chat} next */
function open(next) {
  if (next !== chat) preferModel(next.conversation.model);
  chat = next;
  hold(chat);
  let wasEmpty = chat.isEmpty;
  chat.onChange = (only) => {
    if (only) return showMessage(only);
    if (wasEmpty && !chat.isEmpty) history.replaceState(null, "", `#/c/${chat.conversation.id}`);
    wasEmpty = chat.isEmpty;
    render();
  };
}

async function route() {
  const { hash } = location;
  const id = hash.match(/^#\/c\/(.+)$/)?.[1];
  const found = id ? await findChat(id).catch(() => null) : null;
  if (hash !== location.hash) return;
  dismiss("address");
  if (id && !found) {
    notify("address", "That conversation is not stored in this browser. Here is a new one.");
    history.replaceState(null, "", "#/");
  }
  const isStatus = hash === "#/status";
  open(found ?? (isStatus || chat.isEmpty ? chat : newChat()));
  chatView.hidden = isStatus;
  showStatus(isStatus);
  render();
  if (!isStatus && byId("needs-key", HTMLElement).hidden) focusDraft();
}

store.onChange((change, isFromOtherTab) => {
  if (change.kind !== "deleted" || change.id !== chat.conversation.id) return;
  if (isFromOtherTab) notify("manage", "Another tab deleted the conversation.", "news");
  open(newChat());
  if (!chatView.hidden) history.replaceState(null, "", "#/");
  route();
});

addEventListener("keydown", (event) => {
  if (event.isComposing || document.querySelector("dialog[open]")) return;
  const key = (event.ctrlKey || event.metaKey) && event.key.toLowerCase();
  if (event.key === "Escape" && !closeDrawer() && event.target !== byId("search", Element)) stop();
  if (key === "k") {
    event.preventDefault();
    showSidebar(true);
    byId("search", HTMLElement).focus();
  } else if (key === "o" && event.shiftKey) {
    event.preventDefault();
    byId("new-chat", HTMLElement).click();
  }
});

// Answers that could not be rendered get another chance.
serverEvents.addEventListener("connected", render);
byId("new-chat", HTMLElement).addEventListener("click", focusDraft);
setUpManaging(() => chat);
open(chat);
composeFor(chat);
refreshModels();
try {
  await recover();
  await loadList();
} catch (error) {
  notify("storage", `Conversations cannot be stored here. ${messageOf(error)}`);
}
addEventListener("hashchange", route);
route();
