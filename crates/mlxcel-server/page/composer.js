// The field for the next message, with its files.

import { pendingView } from "./attachment-view.js";
import { fitTo, MAX_FILES, readAttachment } from "./attachments.js";
import { byId, fitHeight, isSendKey } from "./dom.js";
import { chosenModel, transcriber } from "./models.js";
import { dismiss, messageOf, notify } from "./notices.js";
import { inTab } from "./preferences.js";
import { editSettings } from "./settings.js";
import { editLastMessage } from "./transcript.js";

/** @import { Chat } from "./chat.js" */
/** @import { Attachment } from "./records.js" */

const form = byId("composer", HTMLFormElement);
const draft = byId("draft", HTMLTextAreaElement);
const picker = byId("files", HTMLInputElement);
const sendButton = byId("send", HTMLButtonElement);
const stopButton = byId("stop", HTMLButtonElement);
const settingsButton = byId("open-settings", HTMLButtonElement);

/** @type {Chat | null} */
let chat = null;
/** @type {Attachment[]} */
let attachments = [];
let reading = Promise.resolve();
/** @type {AbortController | null} Set while a message's files are made ready. */
let preparing = null;

/** @param {Chat} shown */
export function composeFor(shown) {
  if (chat !== shown) preparing?.abort();
  chat = shown;
  settingsButton.classList.toggle("marked", Object.keys(chat.conversation.settings).length > 0);
  showButtons();
}

export function stop() {
  preparing?.abort();
  chat?.answer?.stop();
}

export function focusDraft() {
  fitHeight(draft);
  // On a phone the keyboard would cover the conversation.
  if (!matchMedia("(pointer: coarse)").matches) draft.focus();
}

function showButtons() {
  const isBusy = Boolean(preparing || chat?.answer);
  const leaving = isBusy ? sendButton : stopButton;
  if (document.activeElement === leaving) focusDraft();
  sendButton.hidden = isBusy;
  stopButton.hidden = !isBusy;
  const isTranscribing = preparing && attachments.some(({ kind }) => kind === "audio");
  byId("composer-note", HTMLElement).textContent = isTranscribing ? "Transcribing…" : "";
}

/** @param {string} text */
function setDraft(text) {
  if (draft.value !== text) draft.value = text;
  inTab.set("draft", text);
  fitHeight(draft);
}

/** @param {Attachment[]} list */
function setAttachments(list) {
  attachments = list;
  const views = list.map((attachment) =>
    pendingView(attachment, () => {
      preparing?.abort();
      setAttachments(attachments.filter((other) => other !== attachment));
      focusDraft();
    }),
  );
  byId("pending", HTMLElement).replaceChildren(...views);
}

/** @param {File[]} files */
function attach(files) {
  reading = reading.then(async () => {
    const problems = [];
    for (const file of files) {
      try {
        if (attachments.length >= MAX_FILES) throw new Error(`A message takes ${MAX_FILES} files.`);
        const attachment = await readAttachment(file);
        setAttachments([...attachments, attachment]);
      } catch (error) {
        problems.push(`${file.name} was not attached. ${messageOf(error)}`);
      }
    }
    if (problems.length) notify("files", problems.join("\n"));
    else dismiss("files");
  });
}

/** The draft is cleared only once it has become a message. */
async function send() {
  if (!chat || chat.answer || preparing) return;
  const target = chat;
  preparing = new AbortController();
  const { signal } = preparing;
  try {
    await reading;
    const model = (draft.value.trim() || attachments.length > 0) && chosenModel();
    if (!model) return;
    showButtons();
    const given = attachments;
    const fitted = [];
    for (const file of given) fitted.push(await fitTo(file, model, transcriber(), signal));
    if (signal.aborted || target.answer) return;
    target.send(draft.value.trimEnd(), fitted, model.id);
    setDraft("");
    setAttachments(attachments.filter((attachment) => !given.includes(attachment)));
    dismiss("files");
  } catch (error) {
    if (!signal.aborted) notify("files", messageOf(error));
  } finally {
    preparing = null;
    showButtons();
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
stopButton.addEventListener("click", stop);
settingsButton.addEventListener("click", async () => {
  const target = chat;
  const settings = target && (await editSettings(target.conversation.settings));
  if (settings) target.update({ settings });
});

draft.addEventListener("input", () => setDraft(draft.value));
draft.addEventListener("keydown", (event) => {
  if (isSendKey(event)) send();
  else if (event.key === "ArrowUp" && !draft.value) editLastMessage();
  else return;
  event.preventDefault();
});
draft.addEventListener("paste", (event) => {
  const { files = [], types = [] } = event.clipboardData ?? {};
  // Office programs put a picture of the copied text beside the text.
  if (files.length === 0 || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
});

byId("attach", HTMLElement).addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  attach([...(picker.files ?? [])]);
  picker.value = "";
  focusDraft();
});

addEventListener("dragover", (event) => {
  if (!event.dataTransfer?.types.includes("Files")) return;
  event.preventDefault();
  form.classList.add("dropping");
});
addEventListener("dragleave", () => form.classList.remove("dropping"));
addEventListener("drop", (event) => {
  form.classList.remove("dropping");
  if (!event.dataTransfer?.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});

setDraft(inTab.getText("draft"));
