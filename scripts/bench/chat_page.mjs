// Times the chat page in Chromium: the first text, long answers, and a long list of conversations.
//
//     npm ci --prefix tests/page && node scripts/bench/chat_page.mjs
//
// A script plays the model, so that the page is all that is measured. The real server renders the
// Markdown. TOKENS and TOKENS_PER_SECOND change the long answers.

import { availableParallelism, cpus, loadavg } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { startBrowser } from "../../tests/page/support/browser.js";
import { history, longAnswer, SHAPE_NAMES } from "../../tests/page/support/samples.js";
import { startScript } from "../../tests/page/support/script.js";
import { models, startServer } from "../../tests/page/support/server.js";
import { ended, pick, send, visit } from "../../tests/page/support/suite.js";

/** @typedef {Parameters<typeof visit>[0]} Page */

const TOKENS = Number(process.env.TOKENS ?? 20_000);
const TOKENS_PER_SECOND = Number(process.env.TOKENS_PER_SECOND ?? 1000);
const ROUNDS = 15;

/**
 * @param {number[]} values
 * @param {number} share
 */
function quantile(values, share) {
  return values.toSorted((one, other) => one - other)[Math.round((values.length - 1) * share)];
}

/** @param {(string | number)[]} cells */
function row(...cells) {
  const texts = cells.map((cell) => (typeof cell === "number" ? cell.toFixed(0) : cell));
  console.log(`| ${texts.join(" | ")} |`);
}

/** @param {string[]} names */
function table(...names) {
  console.log(`\n| ${names.join(" | ")} |\n|---|${"--:|".repeat(names.length - 1)}`);
}

/**
 * Returns a function that gives the times between the frames since it was last called.
 * @param {Page} page
 */
async function watchFrames(page) {
  const handle = await page.evaluateHandle(() => {
    /** @type {number[]} */
    const gaps = [];
    let last = performance.now();
    requestAnimationFrame(function tick() {
      gaps.push(performance.now() - last);
      last = performance.now();
      requestAnimationFrame(tick);
    });
    return gaps;
  });
  return () => handle.evaluate((gaps) => gaps.splice(0));
}

/**
 * The time of day just after the first frame in which the last match of `selector` has `text`.
 * @param {Page} page
 * @param {string} selector
 * @param {string} text
 * @returns {Promise<number>}
 */
function painted(page, selector, text) {
  return page.evaluate(
    ([selector, text]) =>
      new Promise((resolve) => {
        requestAnimationFrame(function look() {
          const found = [...document.querySelectorAll(selector)].at(-1);
          if (found?.textContent.includes(text)) setTimeout(() => resolve(Date.now()));
          else requestAnimationFrame(look);
        });
      }),
    [selector, text],
  );
}

/**
 * Milliseconds from the start of `act` until `text` is painted.
 * @param {Page} page
 * @param {() => unknown} act
 * @param {string} selector
 * @param {string} text
 */
async function timeTo(page, act, selector, text) {
  const painting = painted(page, selector, text);
  await sleep(50 + Math.random() * 17);
  const start = Date.now();
  await act();
  return (await painting) - start;
}

async function firstText() {
  const page = await visit(await browser.newPage(), script.url);
  const [toRequest, toText, sums] = /** @type {number[][]} */ ([[], [], []]);
  for (let round = 0; round < ROUNDS; round++) {
    await page.fill("#draft", "Hello");
    const start = Date.now();
    const reply = await script.replyTo(() => page.keyboard.press("Enter"));
    toRequest.push(Date.now() - start);
    const word = `Word${round}`;
    toText.push(await timeTo(page, () => reply.say(word), ".assistant", word));
    sums.push(toRequest[round] + toText[round]);
    reply.end();
    await ended(page);
  }
  table(`The first text, ${ROUNDS} rounds`, "Median, ms", "Most, ms");
  const measures = {
    "From Enter to the request": toRequest,
    "From the API's first text to its frame": toText,
    "Both, which is all that the page adds": sums,
  };
  for (const [name, times] of Object.entries(measures)) {
    row(name, quantile(times, 0.5), quantile(times, 1));
  }
  await page.close();
}

/** @param {string} shape */
async function longStream(shape) {
  const page = await visit(await browser.newPage(), script.url);
  const session = await page.context().newCDPSession(page);
  await session.send("Performance.enable", { timeDomain: "threadTicks" });
  const busy = async () => {
    const { metrics } = await session.send("Performance.getMetrics");
    return 1000 * (metrics.find(({ name }) => name === "TaskDuration")?.value ?? Number.NaN);
  };
  const { tokens } = longAnswer(shape, TOKENS);
  const reply = await script.replyTo(() => send(page, "Go"));
  const frames = await watchFrames(page);
  const marks = [await busy()];
  for (let quarter = 0; quarter < 4; quarter++) {
    const part = tokens.slice((quarter * tokens.length) / 4, ((quarter + 1) * tokens.length) / 4);
    const start = performance.now();
    for (const [index, token] of part.entries()) {
      const early = start + (1000 * index) / TOKENS_PER_SECOND - performance.now();
      if (early > 0) await sleep(early);
      reply.say(token);
    }
    marks.push(await busy());
  }
  const gaps = await frames();
  reply.end();
  await sleep(3000);
  const atEnd = quantile(await frames(), 1);
  const work = [marks[1] - marks[0], marks[4] - marks[3]];
  row(shape, quantile(gaps, 0.5), quantile(gaps, 0.99), quantile(gaps, 1), atEnd, ...work);
  await page.close();
}

async function longList() {
  const page = await visit(await browser.newPage(), script.url);
  table("1,000 conversations of 10 messages", "ms");
  const archive = { "history.json": history(1000, 10) };
  row("Import", await timeTo(page, () => pick(page, "#import", archive), "nav", "Topic 0"));
  const start = Date.now();
  await page.reload({ waitUntil: "commit" });
  row("Reload, until the list shows", (await painted(page, "nav", "Topic 0")) - start);

  const frames = await watchFrames(page);
  await page.locator("#conversations").evaluate(async (list) => {
    while (list.scrollTop + list.clientHeight < list.scrollHeight - 1) {
      list.scrollTop += 100;
      await new Promise(requestAnimationFrame);
    }
  });
  const gaps = await frames();
  row("Scrolling through all: median frame", quantile(gaps, 0.5));
  row("Scrolling through all: longest frame", quantile(gaps, 1));
  const last = page.locator("#conversations a").last();
  row(
    "Opening one",
    await timeTo(page, () => last.dispatchEvent("click"), ".blocks", "needle999x"),
  );
  for (const [name, number] of Object.entries({ first: 777, next: 555 })) {
    const type = () => page.fill("#search", `needle${number}x`);
    row(`The ${name} search`, await timeTo(page, type, "#conversations a", `Topic ${number}`));
  }
  await page.close();
}

const server = await startServer(models({ tiny: "checkpoints/llama" }));
const script = await startScript(server.port);
const browser = await startBrowser();
try {
  const machine = `${availableParallelism()} cores of ${cpus()[0].model}`;
  console.log(`Chromium ${browser.version()}, ${machine}, load ${loadavg()[0].toFixed(1)}`);
  await firstText();
  table(
    `${TOKENS} tokens at ${TOKENS_PER_SECOND} a second`,
    "Median frame, ms",
    "99th percentile",
    "Longest",
    "Longest at the end",
    "Main thread in the first quarter, ms",
    "In the last",
  );
  for (const shape of SHAPE_NAMES) await longStream(shape);
  await longList();
} finally {
  await browser.close();
  script.stop();
  await server.stop();
}
