// Turns files into attachments, and fits them to what a model can take.

import { transcribe } from "./api.js";
import { readText } from "./text-file.js";

/** @import { Model } from "./api.js" */
/** @import { Attachment } from "./records.js" */

export const MAX_FILES = 20;
const MAX_TEXT_MIB = 1;
const MAX_MEDIA_MIB = 32;

/**
 * @param {File} file
 * @returns {Promise<Attachment>}
 */
export async function readAttachment(file) {
  const kind = kindOf(file);
  const limit = kind === "text" ? MAX_TEXT_MIB : MAX_MEDIA_MIB;
  if (file.size === 0) throw new Error("It is empty.");
  if (file.size > limit * 2 ** 20) {
    throw new Error(`It is larger than ${limit} MiB, the limit for ${kind} files.`);
  }
  return { kind, name: file.name, data: await (kind === "text" ? readText : readDataUrl)(file) };
}

/**
 * @param {File} file
 * @returns {Attachment["kind"]}
 */
function kindOf({ name, type }) {
  if (/\.(pdf|docx?|xlsx?|pptx?|od[tsp]|pages)$/i.test(name)) {
    throw new Error("Such documents cannot be read. Save it as plain text, or paste its text.");
  }
  if (/\.(hei[cf]|avif)$/i.test(name)) {
    throw new Error("The server cannot read this kind of image. Save it as JPEG or PNG.");
  }
  // Systems take TypeScript for an MPEG stream, and go.mod for music.
  if (/\.(svg|m?ts|mod)$/i.test(name)) return "text";
  // Not every system knows these.
  if (/\.(aiff?|caf|flac|m4a|ogg|opus)$/i.test(name)) return "audio";
  if (/\.mkv$/i.test(name)) return "video";
  const [family] = type.split("/");
  return family === "image" || family === "audio" || family === "video" ? family : "text";
}

/**
 * @param {File} file
 * @returns {Promise<string>}
 */
function readDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/** @param {Attachment} attachment */
export function base64Of({ data }) {
  return data.slice(data.indexOf(",") + 1);
}

/**
 * Refuses what `model` cannot take. A recording that it cannot hear gets a transcript.
 * @param {Attachment} attachment
 * @param {Model} model
 * @param {Model | undefined} transcriber
 * @param {AbortSignal} signal
 * @returns {Promise<Attachment>}
 */
export async function fitTo(attachment, model, transcriber, signal) {
  const { kind, name } = attachment;
  if (kind === "text" || takes(model, kind)) return attachment;
  if (kind !== "audio") {
    throw new Error(`${model.id} takes no ${kind}s. Choose a model that does, or remove ${name}.`);
  }
  if (!transcriber) {
    throw new Error(
      `${model.id} cannot hear ${name}, and the server has no model to transcribe it. ` +
        "Run “mlxcel models pull openai/whisper-base”, or choose a model that hears.",
    );
  }
  const bytes = Uint8Array.from(atob(base64Of(attachment)), (byte) => byte.charCodeAt(0));
  const transcript = await transcribe(new File([bytes], name), transcriber.id, signal);
  return { ...attachment, transcript };
}

/**
 * @param {Model} model
 * @param {"image" | "audio" | "video"} kind
 */
export function takes(model, kind) {
  return model.capabilities[`${kind}_input`].supported;
}
