// The server's routes, and what to tell the user when one fails.

import { inBrowser, inTab } from "./preferences.js";

/**
 * @typedef {object} Model
 * @property {string} id
 * @property {string} purpose
 * @property {boolean} loaded
 * @property {string | null} parent
 * @property {Record<`${"image" | "audio" | "video"}_input`, {supported: boolean}>} capabilities
 *
 * @typedef {object} ModelStatus
 * @property {string} id
 * @property {"queued" | "loading" | "ready" | "unloading"} state
 * @property {string} purpose
 * @property {number} weights_bytes
 * @property {number | null} context_length
 * @property {number} running
 * @property {number} waiting
 * @property {number} prefix_cache_bytes
 * @property {string[]} adapters
 * @property {boolean} pinned
 * @property {number | null} unloads_in_seconds
 *
 * @typedef {object} Status
 * @property {string} version
 * @property {{used_bytes: number, budget_bytes: number}} memory
 * @property {{prompt_tokens: number, cached_tokens: number, generated_tokens: number}} totals
 * @property {ModelStatus[]} models
 *
 * @typedef {object} Chunk
 * @property {{delta: {content?: string, reasoning_content?: string}, finish_reason?: string}[]} choices
 * @property {{prompt_tokens: number, completion_tokens: number,
 *   prompt_tokens_details?: {cached_tokens: number}}} [usage]
 *
 * @typedef {{settled: string, open: string, rest: string, continues: boolean}} Rendered
 */

const CHECK_SERVER = "Check that “mlxcel serve” is still running.";
/** @type {Record<string, string>} */
const ADVICE = {
  context_length_exceeded: "Start a new conversation, or edit a message to make it shorter.",
  401: "Enter the key at the top of the page, and try again.",
  404: "Choose another model, and try again.",
  413: "Send smaller files, or start the server with a larger --max-request-size.",
  500: "Try again, or choose another model.",
};

export class ApiError extends Error {
  /**
   * @param {number} status 0 if there was no answer.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Fires "refused" whenever the server wants another key. */
export const keyEvents = new EventTarget();
let key = inTab.getText("key") || inBrowser.getText("key");

/**
 * @param {string} newKey
 * @param {boolean} isRemembered
 */
export function setKey(newKey, isRemembered) {
  key = newKey;
  inTab.set("key", key);
  inBrowser.set("key", isRemembered ? key : null);
}

/**
 * Paths are relative, so that a proxy may serve all this below a prefix.
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 */
async function call(path, body, signal) {
  /** @type {Record<string, string>} */
  const headers = {};
  // A header's value is bytes.
  if (key) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(key));
  /** @type {RequestInit} */
  const request = { headers, signal, cache: "no-store", method: body ? "POST" : "GET" };
  if (body instanceof FormData) request.body = body;
  else if (body) {
    headers["content-type"] = "application/json";
    request.body = JSON.stringify(body, wellFormed);
  }
  const response = await fetch(path, request).catch(() => {
    throw new ApiError(0, `The server does not answer. ${CHECK_SERVER}`);
  });
  if (response.ok) return response;
  if (response.status === 401) keyEvents.dispatchEvent(new Event("refused"));
  const reply = await response.json().catch(() => null);
  throw failure(response.status, reply?.error);
}

/** @type {(name: string, value: unknown) => unknown} */
const wellFormed = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);

/**
 * @param {number} status
 * @param {string | {message: string, code?: string} | undefined} error
 */
function failure(status, error = `an error with the status ${status}`) {
  const { message, code = "" } = typeof error === "string" ? { message: error } : error;
  const advice = ADVICE[code] ?? ADVICE[status] ?? "";
  return new ApiError(status, `The server says: ${message.replace(/\.$/, "")}. ${advice}`.trim());
}

/** @returns {Promise<Model[]>} */
export async function listModels() {
  return (await (await call("v1/models")).json()).data;
}

/** @returns {Promise<Status>} */
export async function readStatus() {
  return (await call("status")).json();
}

/** @param {string} model */
export async function unload(model) {
  await call("api/generate", { model, keep_alive: 0 });
}

/**
 * @param {string} text
 * @param {boolean} partial Whether more text will follow.
 * @returns {Promise<Rendered>}
 */
export async function renderMarkdown(text, partial) {
  return (await call("page/markdown", { text, partial })).json();
}

/**
 * @param {File} file
 * @param {string} model
 * @param {AbortSignal} signal
 * @returns {Promise<string>}
 */
export async function transcribe(file, model, signal) {
  const form = new FormData();
  form.set("model", model);
  form.set("file", file);
  return (await (await call("v1/audio/transcriptions", form, signal)).json()).text.trim();
}

/**
 * @param {object} body
 * @param {AbortSignal} signal
 * @param {(chunk: Chunk) => void} onChunk
 */
export async function streamChat(body, signal, onChunk) {
  const response = await call("v1/chat/completions", body, signal);
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const piece = await reader?.read().catch(() => null);
    if (!piece || piece.done) throw new ApiError(0, `The answer broke off. ${CHECK_SERVER}`);
    const lines = (unread + piece.value).split("\n");
    unread = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw failure(500, chunk.error);
      onChunk(chunk);
    }
  }
}
