// What is stored and exported. A change to these shapes needs a new VERSION, and a migration.

export const VERSION = 1;

export const SAMPLING = /** @type {const} */ ([
  "temperature",
  "top_p",
  "top_k",
  "min_p",
  "repetition_penalty",
  "max_tokens",
  "seed",
]);

/**
 * @typedef {{system?: string, thinking?: boolean} & {[K in typeof SAMPLING[number]]?: number}} Settings
 *
 * @typedef {object} Conversation
 * @property {string} id
 * @property {string} title
 * @property {number} updated Milliseconds since 1970.
 * @property {string} model
 * @property {Settings} settings
 * @property {string | null} leaf The message whose branch was last shown.
 *
 * @typedef {object} Attachment
 * @property {"text" | "image" | "audio" | "video"} kind
 * @property {string} name
 * @property {string} data The text, or a data URL.
 * @property {string} [transcript]
 *
 * @typedef {object} Stats
 * @property {number} generated
 * @property {number} prompt
 * @property {number} cached
 * @property {number} seconds From the first text to the last.
 * @property {number} timed The tokens that came in those seconds.
 *
 * @typedef {object} Message A node of a tree: an edit or another try is a sibling.
 * @property {string} conversation
 * @property {string} id
 * @property {string | null} parent
 * @property {number} created
 * @property {"user" | "assistant"} role
 * @property {"writing" | "done" | "stopped" | "length" | "failed"} state
 * @property {string} content
 * @property {Attachment[]} [attachments]
 * @property {string} [reasoning]
 * @property {string} [model]
 * @property {string} [error]
 * @property {Stats} [stats]
 *
 * @typedef {{conversation: Conversation, messages: Message[]}} Whole
 */

export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** @typedef {(value: unknown) => boolean} Check */

/** @type {Check} */
const isText = (value) => typeof value === "string";
/** @type {Check} */
const isId = (value) => typeof value === "string" && /^[\w-]{1,64}$/.test(value);
/** @type {Check} */
const isTime = (value) => typeof value === "number" && !Number.isNaN(new Date(value).getTime());
/** @type {(check: Check) => Check} */
const optional = (check) => (value) => value === undefined || check(value);
/** @type {(...values: unknown[]) => Check} */
const oneOf =
  (...values) =>
  (value) =>
    values.includes(value);
/** @type {Check} */
const isIdOrNull = (value) => value === null || isId(value);
/** @type {(names: readonly string[], check: Check) => Record<string, Check>} */
const each = (names, check) => Object.fromEntries(names.map((name) => [name, check]));

/**
 * The name of the first field that is missing or wrong.
 * @param {unknown} record
 * @param {Record<string, Check>} shape
 */
export function wrongField(record, shape) {
  return Object.entries(shape).find(([name, check]) => !check(Object(record)[name]))?.[0];
}

/** @type {(shape: Record<string, Check>) => Check} */
const fits = (shape) => (value) => value instanceof Object && !wrongField(value, shape);

export const isSettings = fits({
  system: optional(isText),
  thinking: oneOf(undefined, true, false),
  ...each(SAMPLING, optional(Number.isFinite)),
});

/** @type {Check} */
function isAttachment(value) {
  // Any other address would be fetched when the message is shown.
  /** @type {Check} */
  const isDataUrl = (data) => typeof data === "string" && /^data:[^,]*;base64,/.test(data);
  return fits({
    kind: oneOf("text", "image", "audio", "video"),
    name: isText,
    data: Object(value).kind === "text" ? isText : isDataUrl,
    transcript: optional(isText),
  })(value);
}

/** @type {Record<keyof Conversation, Check>} */
export const CONVERSATION = {
  id: isId,
  title: isText,
  updated: isTime,
  model: isText,
  settings: isSettings,
  leaf: isIdOrNull,
};

/** @type {Record<keyof Message, Check>} */
export const MESSAGE = {
  conversation: isId,
  id: isId,
  parent: isIdOrNull,
  created: isTime,
  role: oneOf("user", "assistant"),
  state: oneOf("writing", "done", "stopped", "length", "failed"),
  content: isText,
  attachments: optional((value) => Array.isArray(value) && value.every(isAttachment)),
  reasoning: optional(isText),
  model: optional(isText),
  error: optional(isText),
  stats: optional(
    fits(each(["generated", "prompt", "cached", "seconds", "timed"], Number.isFinite)),
  ),
};
