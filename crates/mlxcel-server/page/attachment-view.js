// An attachment, in the composer and in a message.

import { icon, iconButton, make } from "./dom.js";

/** @import { Attachment } from "./records.js" */

/**
 * @param {Attachment} attachment
 * @param {() => void} onRemove
 */
export function pendingView({ kind, name, data }, onRemove) {
  const picture = kind === "image" ? make("img", { src: data, alt: "" }) : icon(kind);
  const remove = iconButton("close", `Remove ${name}`, onRemove);
  return make("div", { class: "chip" }, picture, make("span", {}, name), remove);
}

/** @param {Attachment} attachment */
export function sentView({ kind, name, data, transcript }) {
  if (kind === "image") return make("img", { src: data, alt: name, title: name });
  const summary = make("summary", { class: "chip" }, icon(kind), make("span", {}, name));
  const details = make("details", {}, summary);
  const fill = () => {
    if (kind !== "text") details.append(make(kind, { src: data, controls: "" }));
    const text = kind === "text" ? data : transcript;
    if (text) details.append(make("pre", {}, text));
  };
  details.addEventListener("toggle", fill, { once: true });
  return details;
}
