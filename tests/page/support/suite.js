// What the tests of one file share, and the steps that a user takes.

import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { after } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { startBrowser } from "./browser.js";
import { startScript } from "./script.js";
import { models, startServer } from "./server.js";

/** @import { BrowserContextOptions, Locator, Page } from "playwright-core" */
/** @import { TestContext } from "node:test" */

const PATIENCE_MS = 20_000;

export async function startSuite(flags = models({ tiny: "checkpoints/llama" })) {
  const [browser, server] = await Promise.all([startBrowser(), startServer(flags)]);
  const script = await startScript(server.port);
  after(async () => {
    await browser.close();
    script.stop();
    await server.stop();
  });

  /**
   * Opens the page with empty storage. The test fails if any of its tabs has an uncaught error,
   * runs into the security policy, or asks another origin for anything.
   * @param {TestContext} test
   * @param {BrowserContextOptions} [options]
   */
  async function open(test, url = script.url, options = {}) {
    const context = await browser.newContext(options);
    context.setDefaultTimeout(PATIENCE_MS);
    /** @type {string[]} */
    const faults = [];
    context.on("weberror", (error) => faults.push(String(error.error().stack)));
    context.on("console", (line) => {
      if (line.text().includes("Content Security Policy")) faults.push(line.text());
    });
    context.on("request", (request) => {
      if (![url, "data:"].some((own) => request.url().startsWith(own))) faults.push(request.url());
    });
    test.after(async () => {
      await context.close();
      assert.deepEqual(faults, []);
    });
    return visit(await context.newPage(), url);
  }

  /**
   * Sends a message, and returns the model's part for the test to play.
   * @param {Page} page
   * @param {string} text
   */
  const ask = (page, text) => script.replyTo(() => send(page, text));

  /**
   * @param {Page} page
   * @param {string} text
   * @param {string} answer
   */
  async function exchange(page, text, answer) {
    const reply = await ask(page, text);
    reply.say(answer).end();
    await ended(page);
    return reply;
  }

  return { browser, server, script, open, ask, exchange };
}

/**
 * @param {Page} page
 * @param {string} url
 */
export async function visit(page, url) {
  await page.goto(url);
  await page.locator("#model option, .panel:visible").first().waitFor({ state: "attached" });
  await page.waitForFunction(() => document.title !== "mlxcel");
  return page;
}

/** @param {Page} page */
export async function secondTab(page) {
  return visit(await page.context().newPage(), page.url());
}

/**
 * @param {Page} page
 * @param {string} text
 */
export async function send(page, text) {
  await page.locator("#draft").fill(text);
  await page.locator("#draft").press("Enter");
}

/** @param {Page} page */
export async function ended(page) {
  await page.locator(".assistant").last().waitFor();
  await page.locator("#send").waitFor();
}

/**
 * @param {Page | Locator} within
 * @param {string} name
 */
export function button(within, name) {
  return within.getByRole("button", { name, exact: true });
}

/**
 * Repeats `check` until it passes.
 * @param {() => Promise<void>} check
 */
export async function eventually(check) {
  const deadline = Date.now() + PATIENCE_MS;
  for (;;) {
    try {
      return await check();
    } catch (error) {
      if (Date.now() > deadline) throw error;
      await sleep(25);
    }
  }
}

/**
 * Waits until what `locator` finds has these texts, or one text that matches.
 * @param {Locator} locator
 * @param {string[] | RegExp} expected
 */
export function shows(locator, expected) {
  return eventually(async () => {
    const texts = (await locator.filter({ visible: true }).allInnerTexts()).map((text) =>
      text.trim(),
    );
    if (expected instanceof RegExp) assert.match(texts.join("\n"), expected);
    else assert.deepEqual(texts, expected);
  });
}

/**
 * The text of each message on show.
 * @param {Page} page
 */
export function turns(page) {
  return page.locator(".bubble, .assistant > .markdown");
}

/**
 * Presses a button that opens the file picker, and picks files.
 * @param {Page} page
 * @param {string} id
 * @param {string[] | Record<string, Buffer | string>} files Paths, or contents by name.
 */
export async function pick(page, id, files) {
  const [chooser] = await Promise.all([page.waitForEvent("filechooser"), page.click(id)]);
  if (Array.isArray(files)) return chooser.setFiles(files);
  const made = Object.entries(files).map(([name, content]) => {
    return { name, mimeType: "application/octet-stream", buffer: Buffer.from(content) };
  });
  return chooser.setFiles(made);
}

/**
 * Presses a button that saves a file, and returns its text.
 * @param {Page} page
 * @param {string} id
 */
export async function saved(page, id) {
  const [download] = await Promise.all([page.waitForEvent("download"), page.click(id)]);
  return readFile(await download.path(), "utf8");
}
