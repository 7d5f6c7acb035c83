// The choice of a model, and what to do when there is none: no key, no model or no server.

import { ApiError, keyEvents, listModels, setKey } from "./api.js";
import { takes } from "./attachments.js";
import { copy } from "./clipboard.js";
import { byId, make, patch } from "./dom.js";
import { dismiss, messageOf, notify } from "./notices.js";
import { inBrowser } from "./preferences.js";

/** @import { Model } from "./api.js" */

const RETRY_MS = 3000;

const select = byId("model", HTMLSelectElement);
const keyForm = byId("needs-key", HTMLFormElement);
const keyField = byId("key", HTMLInputElement);
const panels = {
  key: keyForm,
  model: byId("needs-model", HTMLElement),
  server: byId("needs-server", HTMLElement),
};

/** @type {Model[]} */
let models = [];
let preferred = inBrowser.getText("model");
let retry = 0;

/** Fires "connected" when the server can be used again. */
export const serverEvents = new EventTarget();

/** The model to answer with. If there is none, the user is told. */
export function chosenModel() {
  const model = models.find(({ id }) => id === select.value);
  if (model) dismiss("model");
  else notify("model", "Nothing was sent, since there is no model to answer yet.");
  return model;
}

/** @param {string} id */
export function shortName(id) {
  return id.match(/([^/]+)\/*$/)?.[1] ?? id;
}

export function transcriber() {
  const able = models.filter(({ purpose }) => purpose === "transcription");
  return able.find(({ loaded }) => loaded) ?? able[0];
}

/** @param {string} id */
export function preferModel(id) {
  if (id) preferred = id;
  showChoices();
}

export async function refreshModels() {
  /** @type {keyof typeof panels | null} */
  let need = null;
  try {
    models = await listModels();
    if (!showChoices()) need = "model";
  } catch (error) {
    need = error instanceof ApiError && error.status === 401 ? "key" : "server";
    byId("server-problem", HTMLElement).textContent = messageOf(error);
  }
  const wasCutOff = !panels.key.hidden || !panels.server.hidden;
  showPanel(need);
  if (!need) dismiss("model");
  if (wasCutOff && !need) serverEvents.dispatchEvent(new Event("connected"));
  clearTimeout(retry);
  if (need && need !== "key" && !document.hidden) retry = setTimeout(refreshModels, RETRY_MS);
}

/** Returns whether there is any. */
function showChoices() {
  const choices = models.filter(({ purpose }) => purpose === "generation");
  const options = choices.map((model) => make("option", { value: model.id }, labelOf(model)));
  const chosen =
    choices.find(({ id }) => id === preferred) ??
    choices.find(({ id }) => id === select.value) ??
    choices.find(({ loaded }) => loaded) ??
    choices[0];
  patch(select, options);
  select.value = chosen?.id ?? "";
  select.hidden = !chosen;
  return Boolean(chosen);
}

/**
 * A phone has no room for the publisher, so it is named only where it tells two models apart.
 * @param {Model} model
 */
function labelOf(model) {
  const short = shortName(model.id);
  const isShared = models.some(({ id }) => id !== model.id && shortName(id) === short);
  const name = isShared ? model.id : short;
  const kinds = /** @type {const} */ (["image", "audio", "video"]);
  const senses = kinds.filter((kind) => takes(model, kind));
  return senses.length ? `${name} (${senses.join(", ")})` : name;
}

/** @param {keyof typeof panels | null} need */
function showPanel(need) {
  const isNewlyLocked = need === "key" && keyForm.hidden;
  for (const [name, panel] of Object.entries(panels)) panel.hidden = name !== need;
  if (isNewlyLocked) keyField.focus();
}

select.addEventListener("change", () => {
  preferred = select.value;
  inBrowser.set("model", preferred);
});
keyEvents.addEventListener("refused", () => showPanel("key"));
keyForm.addEventListener("submit", async (event) => {
  event.preventDefault();
  setKey(keyField.value.trim(), byId("remember-key", HTMLInputElement).checked);
  await refreshModels();
  const problem = keyForm.hidden ? "" : "The server refused this key. Check it for a typo.";
  byId("key-problem", HTMLElement).textContent = problem;
  if (!keyForm.hidden) return;
  keyField.value = "";
  byId("draft", HTMLElement).focus();
});
const copyCommand = byId("copy-command", HTMLElement);
copyCommand.onclick = () => copy(byId("pull-command", HTMLElement).textContent, copyCommand);
// The user may come back from a terminal with a new model.
addEventListener("focus", refreshModels);
document.addEventListener("visibilitychange", () => document.hidden || refreshModels());
