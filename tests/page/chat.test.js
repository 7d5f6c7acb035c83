import assert from "node:assert/strict";
import { test } from "node:test";
import { button, ended, eventually, shows, startSuite, turns } from "./support/suite.js";

const { script, open, ask, exchange } = await startSuite();

test("an answer shows as it streams, with its reasoning folded away", async (t) => {
  const page = await open(t);
  const reply = await ask(page, "Hello");
  reply.think("Let me *see*.");
  await shows(page.locator(".reasoning"), ["Thinking…"]);
  reply.say("Good **day");
  await shows(turns(page), ["Hello", "Good **day"]);
  reply.say("** to you.").end();
  await shows(page.locator(".assistant strong"), ["day"]);
  await shows(page.locator(".stats"), /^tiny · [\d.,]+ tokens\/s · 3 tokens · 7 of 12 prompt/);
  await shows(page.locator(".reasoning"), ["Reasoning"]);
  await page.getByText("Reasoning", { exact: true }).first().click();
  await shows(page.locator(".reasoning em"), ["see"]);
  const next = await exchange(page, "More", "Fine.");
  assert.deepEqual(next.texts, ["Hello", "Good **day** to you.", "More"]);
});

test("stopping hangs up and keeps the text", async (t) => {
  const page = await open(t);
  const reply = (await ask(page, "Count")).say("One, two");
  await shows(turns(page), ["Count", "One, two"]);
  await button(page, "Stop").click();
  await reply.closed;
  await shows(page.locator(".assistant > .note"), ["Stopped."]);
  await shows(turns(page), ["Count", "One, two"]);
});

test("an edit and another try keep the earlier versions", async (t) => {
  const page = await open(t);
  await exchange(page, "First", "A");
  await exchange(page, "Second", "B");
  const retried = await script.replyTo(() => button(page, "Try again").last().click());
  assert.deepEqual(retried.texts, ["First", "A", "Second"]);
  retried.say("C").end();
  await ended(page);

  await button(page, "Edit").first().click();
  await page.getByLabel("Edited message").fill("Other");
  const edited = await script.replyTo(() => page.keyboard.press("Enter"));
  assert.deepEqual(edited.texts, ["Other"]);
  edited.say("D").end();
  await shows(turns(page), ["Other", "D"]);

  await button(page, "Previous version").click();
  await shows(turns(page), ["First", "A", "Second", "C"]);
  await button(page, "Previous version").last().click();
  await shows(turns(page), ["First", "A", "Second", "B"]);
  await eventually(async () => {
    await page.reload();
    await page.locator(".assistant .blocks p").nth(1).waitFor();
    assert.equal(await turns(page).last().innerText(), "B");
  });
});

test("settings belong to a conversation unless they are made the default", async (t) => {
  const page = await open(t);
  await button(page, "System prompt and sampling").click();
  await page.getByRole("textbox", { name: "System prompt" }).fill("Be brief.");
  await page.getByLabel("Temperature").fill("0");
  await page.getByLabel("Reasoning").selectOption("off");
  await button(page, "Save").click();
  await page.locator("#open-settings.marked").waitFor();
  const { request } = await exchange(page, "Hi", "Ho");
  assert.deepEqual(request.messages[0], { role: "system", content: "Be brief." });
  assert.deepEqual([request.temperature, request.enable_thinking], [0, false]);
  assert.equal("top_p" in request, false);

  await page.click("#new-chat");
  await shows(turns(page), []);
  assert.deepEqual((await exchange(page, "Plain", "Ho")).texts, ["Plain"]);
  await page.getByRole("link", { name: "Hi" }).click();
  await shows(turns(page), ["Hi", "Ho"]);
  await button(page, "System prompt and sampling").click();
  await page.getByLabel("Start new conversations").check();
  await button(page, "Save").click();
  await page.click("#new-chat");
  await shows(turns(page), []);
  assert.deepEqual((await exchange(page, "New", "Ho")).texts, ["Be brief.", "New"]);
});

test("a failure keeps the text, says what to do, and leaves the roles alternating", async (t) => {
  const page = await open(t);
  const note = page.locator(".assistant > .note").last();
  (await ask(page, "One")).fail("the engine failed");
  await shows(note, /the engine failed\. Try again/);
  await ended(page);
  const reply = await ask(page, "Two");
  assert.deepEqual(reply.texts, ["One\n\nTwo"]);
  reply.say("Half");
  await shows(turns(page).last(), ["Half"]);
  reply.breakOff();
  await shows(note, /broke off.*still running/);
  await shows(turns(page).last(), ["Half"]);
});

test("a long load is named while it lasts", async (t) => {
  const page = await open(t);
  await page.route("**/status", async (route) => {
    await route.fulfill({ json: { models: [{ id: "tiny", state: "loading", adapters: [] }] } });
  });
  const reply = await ask(page, "Hello");
  await shows(page.locator(".waiting"), /Loading tiny\..*choose a smaller one\. \(\d+ s\)/);
  reply.say("Here");
  await shows(page.locator(".waiting"), []);
});

test("an answer goes on while another conversation is open", async (t) => {
  const page = await open(t);
  const reply = (await ask(page, "Slow")).say("Begun");
  await page.click("#new-chat");
  await shows(turns(page), []);
  await exchange(page, "Quick", "Done");
  reply.say(" and ended").end();
  await page.getByRole("link", { name: "Slow" }).click();
  await shows(turns(page), ["Slow", "Begun and ended"]);
});

test("the view follows an answer until the user scrolls away", async (t) => {
  const page = await open(t);
  const scroller = page.locator("#scroller");
  const below = () => scroller.evaluate((e) => e.scrollHeight - e.scrollTop - e.clientHeight);
  const reply = (await ask(page, "Go")).say("A line\n\n".repeat(80));
  await page.locator(".blocks p").nth(79).waitFor();
  await eventually(async () => assert.ok((await below()) < 2));
  await scroller.hover();
  await page.mouse.wheel(0, -10_000);
  await page.waitForFunction(() => document.getElementById("scroller")?.scrollTop === 0);
  reply.say("More\n\n".repeat(20));
  await page.locator(".blocks p").nth(99).waitFor();
  assert.equal(await scroller.evaluate((element) => element.scrollTop), 0);
  await button(page, "Go to the end").click();
  await eventually(async () => assert.ok((await below()) < 2));
});

test("the keyboard alone sends, stops, edits, searches and switches", async (t) => {
  const page = await open(t);
  const { keyboard } = page;
  await keyboard.type("One");
  await keyboard.press("Shift+Enter");
  await keyboard.type("line");
  const first = await script.replyTo(() => keyboard.press("Enter"));
  assert.deepEqual(first.texts, ["One\nline"]);
  await keyboard.press("Escape");
  await ended(page);

  await keyboard.press("ArrowUp");
  await keyboard.type(" more");
  (await script.replyTo(() => keyboard.press("Enter"))).say("Yes").end();
  await ended(page);
  await page.locator("#draft:focus").waitFor();
  await keyboard.press("Shift+Tab");
  (await script.replyTo(() => keyboard.press("Enter"))).say("Again").end();
  await shows(turns(page), ["One\nline more", "Again"]);

  await keyboard.press("Control+Shift+O");
  await shows(turns(page), []);
  await keyboard.press("Control+k");
  await keyboard.type("again");
  await keyboard.press("ArrowDown");
  await keyboard.press("Enter");
  await shows(turns(page), ["One\nline more", "Again"]);
  await page.locator("#draft:focus").waitFor();
});

test("on a phone nothing is wider than the screen, and the list is a drawer", async (t) => {
  const viewport = { width: 340, height: 640 };
  const page = await open(t, script.url, { viewport, isMobile: true, hasTouch: true });
  const wide = "w".repeat(200);
  await page.fill("#draft", wide);
  await page.press("#draft", "Enter");
  assert.equal(await page.inputValue("#draft"), `${wide}\n`);
  const reply = await script.replyTo(() => button(page, "Send").tap());
  reply.say(`${wide}\n\n\`\`\`\n${wide}\n\`\`\`\n\n| ${wide} |\n|-|\n\n$$${wide}$$`).end();
  await page.locator(".table").waitFor();
  for (const box of await page.locator("body, main, #scroller, #composer").all()) {
    assert.ok(await box.evaluate((element) => element.scrollWidth <= innerWidth));
  }
  assert.equal(await page.isVisible("#sidebar"), false);
  await page.tap("#toggle-sidebar");
  await page.tap("#open-status");
  await shows(page.locator("#title"), ["Status"]);
  assert.equal(await page.isVisible("#sidebar"), false);
});

test("the theme follows the system until one is chosen", async (t) => {
  const page = await open(t, script.url, { colorScheme: "dark" });
  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  assert.notEqual(await background(), "rgb(255, 255, 255)");
  await button(page, "Theme: system").click();
  await page.reload();
  await button(page, "Theme: light").waitFor();
  assert.equal(await background(), "rgb(255, 255, 255)");
});
