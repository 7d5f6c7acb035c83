import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { history } from "./support/samples.js";
import { fixture } from "./support/server.js";
import {
  button,
  ended,
  eventually,
  pick,
  saved,
  secondTab,
  shows,
  startSuite,
  turns,
} from "./support/suite.js";

/** @import { Page } from "playwright-core" */

const { script, open, ask, exchange } = await startSuite();
/** @param {Page} page */
const titles = (page) => page.locator("#conversations a");
/** @param {Page} page */
const notice = (page) => page.locator(".notice");

test("conversations outlive a reload, and are searched, renamed and deleted", async (t) => {
  const page = await open(t);
  await exchange(page, "Where is it?", "In the Café.");
  await page.click("#new-chat");
  await shows(turns(page), []);
  await exchange(page, "Who is it?", "Ada.");
  await page.fill("#draft", "Half a thought");
  await page.reload();
  await shows(turns(page), ["Who is it?", "Ada."]);
  assert.equal(await page.inputValue("#draft"), "Half a thought");

  await page.click("#rename");
  await page.keyboard.type("A name");
  await page.keyboard.press("Enter");
  await shows(titles(page), ["A name", "Where is it?"]);
  await page.fill("#search", "cafe WHERE");
  await shows(titles(page), ["Where is it?"]);
  await page.fill("#search", "");

  await page.click("#delete");
  await button(page, "Cancel").click();
  await page.click("#delete");
  await button(page, "Delete").click();
  await shows(turns(page), []);
  await page.goto(`${script.url}#/c/gone`);
  await shows(notice(page), /not stored in this browser/);
  await page.reload();
  await shows(titles(page), ["Where is it?"]);
});

test("a reload or a closed tab in mid-answer keeps every word that was shown", async (t) => {
  const page = await open(t);
  (await ask(page, "Go")).say("So far");
  await shows(turns(page), ["Go", "So far"]);
  await shows(titles(page), ["Go"]);
  await page.reload();
  await shows(turns(page), ["Go", "So far"]);
  await shows(page.locator(".assistant > .note"), ["Stopped."]);

  const other = await secondTab(page);
  (await ask(page, "On")).say("Further");
  await shows(turns(page).last(), ["Further"]);
  await page.close({ runBeforeUnload: true });
  await shows(turns(other), ["Go", "So far", "On", "Further"]);
});

test("two tabs that write to one conversation keep both answers and a new name", async (t) => {
  const one = await open(t);
  await exchange(one, "Start", "A");
  const two = await secondTab(one);
  await shows(turns(two), ["Start", "A"]);
  const first = await script.replyTo(() => button(one, "Try again").click());
  const second = await ask(two, "From two");
  assert.deepEqual(second.texts, ["Start", "A", "From two"]);
  first.say("B");
  await two.click("#rename");
  await two.keyboard.type("Shared");
  await two.keyboard.press("Enter");
  second.say("C").end();
  await shows(one.locator("#title"), ["Shared"]);
  first.end();
  await Promise.all([ended(one), ended(two)]);
  await shows(turns(one), ["Start", "B"]);
  await shows(turns(two), ["Start", "A", "From two", "C"]);

  const three = await secondTab(one);
  const [{ conversation, messages }] = JSON.parse(await saved(three, "#export")).conversations;
  assert.equal(conversation.title, "Shared");
  const contents = messages.map((/** @type {any} */ message) => message.content);
  assert.deepEqual(contents.sort(), ["A", "B", "C", "From two", "Start"]);
});

test("a deletion ends the answer in another tab, and keeps its draft", async (t) => {
  const one = await open(t);
  const reply = await ask(one, "Go");
  await shows(titles(one), ["Go"]);
  await one.fill("#draft", "Next");
  const two = await secondTab(one);
  await two.click("#delete");
  await button(two, "Delete").click();
  await reply.closed;
  await shows(notice(one), /Another tab deleted/);
  await one.reload();
  await shows(one.locator("#conversations"), ["No conversations yet."]);
  assert.equal(await one.inputValue("#draft"), "Next");
});

test("an export of version 1 is imported whole, once, and exported the same", async (t) => {
  const page = await open(t);
  const file = fixture("page-export-v1.json");
  await pick(page, "#import", [file]);
  await shows(notice(page), ["Conversations imported: 1."]);
  await titles(page).click();
  await shows(turns(page), ["What do these say?", "They say hello."]);
  await page.getByAltText("dot.png").waitFor();
  assert.deepEqual(
    JSON.parse(await saved(page, "#export-all")),
    JSON.parse(readFileSync(file, "utf8")),
  );

  await exchange(page, "Later", "Kept");
  await pick(page, "#import", [file]);
  await shows(notice(page), ["Conversations imported: 0. Already here: 1."]);
  await page.reload();
  await shows(turns(page), ["What do these say?", "They say hello.", "Later", "Kept"]);
});

test("a file that cannot be imported changes nothing, and the message names why", async (t) => {
  const page = await open(t);
  const good = readFileSync(fixture("page-export-v1.json"), "utf8");
  /** @type {[string, RegExp][]} */
  const cases = [
    [good.replace('"version": 1', '"version": 2'), /version 2 .* Update mlxcel/],
    [good.slice(0, 100), /not JSON/],
    ["[]", /not an export/],
    [good.replace(/data:image[^"]*/, script.url), /"attachments" in message 1/],
    [good.replace('"parent": null', '"parent": "second"'), /"parent" in message 1/],
  ];
  for (const [text, cause] of cases) {
    await pick(page, "#import", { "old.json": text });
    await shows(notice(page), cause);
  }
  await page.reload();
  await shows(page.locator("#conversations"), ["No conversations yet."]);
});

test("what a newer version stored is left alone, and chatting goes on", async (t) => {
  const page = await open(t);
  await exchange(page, "Old", "Kept");
  const upgrade = () =>
    new Promise((resolve) => {
      const request = indexedDB.open("mlxcel", 2);
      request.onsuccess = () => {
        const read = request.result.transaction("messages").objectStore("messages").getAll();
        read.onsuccess = () => resolve(read.result);
        request.result.close();
      };
    });
  const before = await page.evaluate(upgrade);
  await exchange(page, "New", "Unsaved");
  await shows(notice(page), /not saved\. A newer mlxcel.*export it/);
  assert.match(await saved(page, "#export"), /Unsaved/);
  const other = await secondTab(page);
  await shows(notice(other), /A newer mlxcel/);
  assert.deepEqual(await other.evaluate(upgrade), before);
});

test("when storage is full the user is told, and all is stored once there is room", async (t) => {
  const page = await open(t);
  await page.evaluate(() => {
    const { put } = IDBObjectStore.prototype;
    IDBObjectStore.prototype.put = function (...record) {
      if (document.body.dataset.hasRoom) return put.apply(this, record);
      throw new DOMException("", "QuotaExceededError");
    };
  });
  await exchange(page, "One", "A");
  await shows(notice(page), /storage is full/);
  await page.evaluate(() => document.body.setAttribute("data-has-room", "yes"));
  await exchange(page, "Two", "B");
  await shows(notice(page), []);
  await page.reload();
  await shows(turns(page), ["One", "A", "Two", "B"]);
});

test("all of 1,000 conversations are reached by scrolling and by search", async (t) => {
  const page = await open(t);
  await pick(page, "#import", { "many.json": history(1000, 2) });
  await shows(titles(page).first(), ["Topic 0"]);
  assert.ok((await titles(page).count()) <= 100);
  await eventually(async () => {
    await titles(page).last().scrollIntoViewIfNeeded();
    assert.equal(await titles(page).count(), 1000);
  });
  await page.fill("#search", "needle999x");
  await shows(titles(page), ["Topic 999"]);
});
