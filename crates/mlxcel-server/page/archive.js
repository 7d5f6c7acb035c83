// Conversations as a file, out and in.

import { make } from "./dom.js";
import { messageOf } from "./notices.js";
import { CONVERSATION, MESSAGE, VERSION, wrongField } from "./records.js";
import { readText } from "./text-file.js";

/** @import { Whole } from "./records.js" */

const FORMAT = "mlxcel-conversations";
/** Browsers hold no longer string. */
const MAX_BYTES = 500 * 2 ** 20;

/**
 * @param {Whole[]} conversations
 * @param {string} name
 */
export function download(conversations, name) {
  const json = JSON.stringify({ format: FORMAT, version: VERSION, conversations }, null, 1);
  const href = URL.createObjectURL(new Blob([json], { type: "application/json" }));
  const stem = name.replace(/[^\p{L}\p{N}]+/gu, "-").replace(/^-|-$/g, "");
  make("a", { href, download: `${stem.slice(0, 60) || "conversation"}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * @param {File} file
 * @returns {Promise<Whole[]>}
 */
export async function readArchive(file) {
  if (file.size > MAX_BYTES) throw new Error("It is larger than 500 MiB.");
  const archive = parse(await readText(file));
  if (archive?.format === FORMAT && archive.version > VERSION) {
    throw new Error(
      `It has version ${archive.version} of the format, and this page reads version ${VERSION}. ` +
        "Update mlxcel.",
    );
  }
  const { format, version, conversations } = archive ?? {};
  if (format !== FORMAT || version !== VERSION || !Array.isArray(conversations)) {
    throw new Error("It is not an export of mlxcel's conversations.");
  }
  for (const [index, whole] of conversations.entries()) {
    const fault = faultOf(whole);
    if (fault) throw new Error(`Conversation ${index + 1} ${fault}.`);
  }
  return conversations;
}

/** @param {string} text */
function parse(text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`It is not JSON: ${messageOf(error)}.`);
  }
}

/** @param {Whole} whole As yet unchecked. */
function faultOf(whole) {
  const field = wrongField(whole?.conversation, CONVERSATION);
  if (field) return `has no valid "${field}"`;
  if (!Array.isArray(whole.messages)) return 'has no valid "messages"';
  const earlier = new Set();
  for (const [index, message] of whole.messages.entries()) {
    const field =
      wrongField(message, MESSAGE) ??
      wrongField(message, {
        conversation: (id) => id === whole.conversation.id,
        id: (id) => !earlier.has(id),
        parent: (id) => id === null || earlier.has(id),
      });
    if (field) return `has no valid "${field}" in message ${index + 1}`;
    earlier.add(message.id);
  }
  return null;
}
