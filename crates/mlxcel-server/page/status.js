// The view of what is loaded, of memory and of speed.

import { readStatus, unload } from "./api.js";
import { byId, make, makeSvg, patch, targetOf } from "./dom.js";
import { bytes, count, duration, speed } from "./figures.js";
import { messageOf, notify } from "./notices.js";

/** @import { ModelStatus, Status } from "./api.js" */

const POLL_MS = 1000;
const POINTS = 60;

const view = byId("status", HTMLElement);

/** @type {number[]} */
let speeds = [];
/** @type {{time: number, tokens: number} | null} */
let last = null;
let visits = 0;

/** @param {boolean} isShown */
export async function showStatus(isShown) {
  const visit = ++visits;
  view.hidden = !isShown;
  speeds = [];
  last = null;
  while (isShown && visit === visits) {
    if (!document.hidden) await refresh();
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

async function refresh() {
  try {
    const status = await readStatus();
    measure(status.totals.generated_tokens);
    patch(view, [
      make("div", { class: "cards" }, speedCard(), memoryCard(status), totalsCard(status)),
      make("h2", {}, "Models in memory"),
      modelList(status.models),
      make("p", { class: "note" }, `mlxcel ${status.version}`),
    ]);
  } catch (error) {
    last = null;
    patch(view, [make("p", { class: "note failed" }, messageOf(error))]);
  }
}

/** @param {number} tokens */
function measure(tokens) {
  const time = performance.now();
  // A server that was restarted counts from zero.
  if (last && tokens >= last.tokens) {
    speeds = [...speeds, ((tokens - last.tokens) * 1000) / (time - last.time)].slice(-POINTS);
  }
  last = { time, tokens };
}

/**
 * @param {string} title
 * @param {string} figure
 * @param {string} unit
 * @param {Node} detail
 */
function card(title, figure, unit, detail) {
  const value = make("p", {}, make("strong", {}, figure), ` ${unit}`);
  return make(
    "section",
    { class: "card", "aria-label": title },
    make("h2", {}, title),
    value,
    detail,
  );
}

function speedCard() {
  const top = Math.max(1, ...speeds);
  const start = POINTS - speeds.length;
  const line = speeds
    .map((value, index) => `${start + index},${30 - (28 * value) / top}`)
    .join(" ");
  const chart = makeSvg(
    "svg",
    { viewBox: `0 0 ${POINTS - 1} 31`, preserveAspectRatio: "none", "aria-hidden": "true" },
    makeSvg("polygon", { points: `${start},31 ${line} ${POINTS - 1},31` }),
    makeSvg("polyline", { points: line }),
  );
  const now = speeds.at(-1);
  return card("Speed", now === undefined ? "–" : speed(now), "tokens/s", chart);
}

/** @param {Status} status */
function memoryCard({ memory: { used_bytes: used, budget_bytes: budget } }) {
  const bar = make("progress", { value: `${used}`, max: `${budget}`, "aria-label": "Memory used" });
  return card("Memory", bytes(used), `of ${bytes(budget)}`, bar);
}

/** @param {Status} status */
function totalsCard({ totals }) {
  const read = `${count(totals.cached_tokens)} of ${count(totals.prompt_tokens)} prompt tokens cached`;
  return card(
    "Since the start",
    count(totals.generated_tokens),
    "tokens written",
    make("p", {}, read),
  );
}

/** @param {ModelStatus[]} models */
function modelList(models) {
  if (models.length === 0) {
    return make("p", { class: "card" }, "None. A model is loaded when a request first needs it.");
  }
  return make("div", { class: "models" }, ...models.map(modelCard));
}

/** @param {ModelStatus} model */
function modelCard(model) {
  const { id, state, pinned, unloads_in_seconds: seconds } = model;
  const head = make(
    "header",
    {},
    make("h3", {}, id),
    make("span", { class: `state ${state}` }, state),
  );
  if (state === "ready" && !pinned) {
    const attributes = { type: "button", "data-model": id, "aria-label": `Unload ${id}` };
    head.append(make("button", attributes, "Unload"));
  }
  const leaves = seconds === null ? "When room is needed" : `In ${duration(seconds)}`;
  const facts = {
    Purpose: model.purpose,
    Weights: bytes(model.weights_bytes),
    "Prefix cache": bytes(model.prefix_cache_bytes),
    Context: model.context_length ? `${count(model.context_length)} tokens` : "",
    Sequences: `${model.running} running, ${model.waiting} waiting`,
    Unloads: pinned ? "Never" : leaves,
    Adapters: model.adapters.join(", "),
  };
  const terms = Object.entries(facts)
    .filter(([, value]) => value)
    .map(([name, value]) => make("div", {}, make("dt", {}, name), make("dd", {}, value)));
  return make("section", { class: "card", "aria-label": id }, head, make("dl", {}, ...terms));
}

view.addEventListener("click", (event) => {
  const model = targetOf(event, "[data-model]")?.dataset.model;
  if (!model) return;
  unload(model).catch((error) =>
    notify("unload", `${model} was not unloaded. ${messageOf(error)}`),
  );
});
