// The dialog for the system prompt and sampling.

import { ask, byId } from "./dom.js";
import { inBrowser } from "./preferences.js";
import { isSettings, SAMPLING } from "./records.js";

/** @import { Settings } from "./records.js" */

const form = byId("settings-form", HTMLFormElement);

/** @returns {Settings} */
export function defaultSettings() {
  const stored = inBrowser.get("settings");
  return isSettings(stored) ? /** @type {Settings} */ (stored) : {};
}

/**
 * @param {Settings} settings
 * @returns {Promise<Settings | null>}
 */
export async function editSettings(settings) {
  form.reset();
  form.system.value = settings.system ?? "";
  if (settings.thinking !== undefined) form.thinking.value = settings.thinking ? "on" : "off";
  for (const name of SAMPLING) form[name].value = settings[name] ?? "";
  if (!(await ask(byId("settings", HTMLDialogElement)))) return null;

  /** @type {Settings} */
  const edited = {};
  if (form.system.value.trim()) edited.system = form.system.value;
  if (form.thinking.value) edited.thinking = form.thinking.value === "on";
  for (const name of SAMPLING) if (form[name].value) edited[name] = form[name].valueAsNumber;
  if (form.as_default.checked) inBrowser.set("settings", edited);
  return edited;
}
