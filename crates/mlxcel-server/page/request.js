// Builds the body of a chat completion from a branch of a conversation.

import { base64Of } from "./attachments.js";
import { SAMPLING } from "./records.js";

/** @import { Attachment, Message, Settings } from "./records.js" */

/**
 * @param {string} model
 * @param {Settings} settings
 * @param {Message[]} branch
 */
export function chatRequest(model, settings, branch) {
  const system = settings.system ? [{ role: "system", content: settings.system }] : [];
  return {
    model,
    messages: [...system, ...turnsOf(branch).map(toWire)],
    ...Object.fromEntries(SAMPLING.map((name) => [name, settings[name]])),
    enable_thinking: settings.thinking,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
}

/**
 * Leaves out answers without text. Many templates want the roles to alternate, so the user's
 * messages around such an answer become one.
 * @param {Message[]} branch
 */
function turnsOf(branch) {
  /** @type {Message[]} */
  const turns = [];
  for (const message of branch.filter(({ role, content }) => role === "user" || content)) {
    const last = turns.at(-1);
    if (last?.role === message.role) {
      last.content = paragraphs([last.content, message.content]);
      last.attachments = [...(last.attachments ?? []), ...(message.attachments ?? [])];
    } else {
      turns.push({ ...message });
    }
  }
  return turns;
}

/** @param {Message} message */
function toWire({ role, content, reasoning, attachments = [] }) {
  if (role === "assistant") return { role, content, reasoning_content: reasoning };
  const text = paragraphs([...attachments.map(textOf), content]);
  const media = attachments.filter((attachment) => !textOf(attachment)).map(partOf);
  if (media.length === 0) return { role, content: text };
  return { role, content: text ? [...media, { type: "text", text }] : media };
}

/** @param {string[]} texts */
function paragraphs(texts) {
  return texts.filter(Boolean).join("\n\n");
}

/** @param {Attachment} attachment */
function textOf({ kind, name, data, transcript }) {
  if (transcript !== undefined) return `Transcript of ${name}:\n${transcript}`;
  if (kind !== "text") return "";
  let fence = "```";
  for (const [run] of data.matchAll(/`{3,}/g)) if (run.length >= fence.length) fence = `${run}\``;
  return `File ${name}:\n${fence}\n${data.replace(/\n$/, "")}\n${fence}`;
}

/** @param {Attachment} attachment */
function partOf(attachment) {
  if (attachment.kind === "audio") {
    // The server tells the format from the content.
    return { type: "input_audio", input_audio: { data: base64Of(attachment), format: "wav" } };
  }
  const type = `${attachment.kind}_url`;
  return { type, [type]: { url: attachment.data } };
}
