import assert from "node:assert/strict";
import { test } from "node:test";
import { fixture, models } from "./support/server.js";
import { button, ended, pick, send, shows, startSuite } from "./support/suite.js";

/** @import { Page } from "playwright-core" */

const { server, open, exchange } = await startSuite([
  ...models({ text: "checkpoints/llama", senses: "checkpoints/gemma4-audio" }),
  ...models({ whisper: "speech/whisper" }),
  ...["--max-tokens", "3"],
]);
/** @param {Page} page */
const pending = (page) => page.locator("#pending .chip");

/**
 * Sends a message to the real model. Returns its content as it was sent.
 * @param {Page} page
 */
async function sendForReal(page) {
  const sending = page.waitForResponse("**/chat/completions");
  await send(page, "What is it?");
  const response = await sending;
  await ended(page);
  assert.deepEqual(await page.locator(".note.failed").allInnerTexts(), []);
  return response.request().postDataJSON().messages[0].content;
}

test("a text file gives the same prompt however it was saved", async (t) => {
  const page = await open(t);
  const clean = "Grüße 😀\n```\nend\n";
  const windows = `\ufeff${clean.replaceAll("\n", "\r\n")}`;
  const files = {
    "clean.ts": clean,
    "mark.txt": windows,
    "little.txt": Buffer.from(windows, "utf16le"),
    "big.txt": Buffer.from(windows, "utf16le").swap16(),
    "mac.txt": clean.replaceAll("\n", "\r"),
  };
  await pick(page, "#attach", files);
  const fence = "````";
  const expected = Object.keys(files).map((name) => `File ${name}:\n${fence}\n${clean}${fence}`);
  assert.deepEqual((await exchange(page, "Read", "Done")).texts, [
    [...expected, "Read"].join("\n\n"),
  ]);
  await shows(pending(page), []);
  await page.reload();
  await page.getByText("big.txt").click();
  await shows(page.locator(".attachments pre"), [clean.trim()]);
});

test("a file that cannot be read is named with the cause, and the others stay", async (t) => {
  const page = await open(t);
  await pick(page, "#attach", {
    "latin.txt": Buffer.from("Grüße", "latin1"),
    "unmarked.txt": Buffer.from("plain", "utf16le"),
    "paper.pdf": "%PDF",
    "empty.txt": "",
    "huge.log": "x".repeat(2 ** 20 + 1),
    "good.txt": "good",
  });
  const causes = [
    "latin.txt .*save it as UTF-8",
    "unmarked.txt .*byte order mark",
    "paper.pdf .*plain text",
    "empty.txt .*empty",
    "huge.log .*1 MiB",
  ];
  await shows(page.locator(".notice"), new RegExp(causes.join(".*\n")));
  await shows(pending(page), ["good.txt"]);
  await button(page, "Remove good.txt").click();
  await shows(pending(page), []);
});

test("files are pasted and dropped", async (t) => {
  const page = await open(t);
  await page.locator("#draft").evaluate((field) => {
    /** @param {string} name */
    const holding = (name) => {
      const transfer = new DataTransfer();
      transfer.items.add(new File(["text"], name));
      return transfer;
    };
    field.dispatchEvent(new ClipboardEvent("paste", { clipboardData: holding("pasted.md") }));
    field.dispatchEvent(
      new DragEvent("drop", { dataTransfer: holding("dropped.md"), bubbles: true }),
    );
  });
  await shows(pending(page), ["pasted.md", "dropped.md"]);
});

test("an image and a recording wait for a model that takes them", async (t) => {
  const page = await open(t, server.url);
  await shows(page.locator("#model"), ["text\nsenses (image, audio, video)"]);
  await page.selectOption("#model", "text");
  await pick(page, "#attach", [fixture("cat.png"), fixture("media/chirp.wav")]);
  await send(page, "What is it?");
  await shows(page.locator(".notice"), /text takes no images.*remove cat\.png/);
  assert.equal(await page.inputValue("#draft"), "What is it?");
  await page.selectOption("#model", "senses");
  const parts = (await sendForReal(page)).map((/** @type {any} */ part) => part.type);
  assert.deepEqual(parts, ["image_url", "input_audio", "text"]);
  await page.getByText("chirp.wav").click();
  await page.waitForFunction(() => document.querySelector("audio")?.duration);
});

test("a recording is transcribed for a model that cannot hear", async (t) => {
  const page = await open(t, server.url);
  await page.selectOption("#model", "text");
  await pick(page, "#attach", [fixture("media/chirp.wav")]);
  const transcribing = page.waitForResponse("**/transcriptions");
  const content = await sendForReal(page);
  const { text } = await (await transcribing).json();
  assert.equal(content, `Transcript of chirp.wav:\n${text.trim()}\n\nWhat is it?`);
});
