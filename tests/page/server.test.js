import assert from "node:assert/strict";
import { cpSync, mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { fixture, models, startServer } from "./support/server.js";
import { button, ended, secondTab, send, shows, startSuite } from "./support/suite.js";

const two = models({ first: "checkpoints/llama", second: "checkpoints/qwen3" });
const { server, open } = await startSuite(two);

test("the chosen model answers with every setting, and the cache is counted", async (t) => {
  const page = await open(t, server.url);
  await page.selectOption("#model", "second");
  await page.click("#open-settings");
  const settings = {
    system: "Be brief. ".repeat(9),
    temperature: 0.5,
    top_p: 0.9,
    top_k: 5,
    min_p: 0.1,
  };
  const more = { repetition_penalty: 1.1, max_tokens: 6, seed: 1 };
  for (const [name, value] of Object.entries({ ...settings, ...more })) {
    await page.fill(`[name=${name}]`, String(value));
  }
  await page.selectOption("[name=thinking]", "off");
  await button(page, "Save").click();
  await page.locator("#open-settings.marked").waitFor();
  await send(page, "Hello");
  await shows(page.locator(".stats"), /^second · .*6 tokens · 0 of \d+ prompt tokens cached$/);
  await shows(page.locator(".assistant > .note"), /limit of tokens/);
  await ended(page);
  await send(page, "Again");
  await shows(page.locator(".stats").nth(1), / [1-9]\d* of \d+ prompt tokens cached$/);
  await page.reload();
  await page.locator(".assistant").first().waitFor();
  await page.locator("#model option:checked", { hasText: "second" }).waitFor({ state: "attached" });
});

test("a conversation that is too long says what to do", async (t) => {
  const page = await open(t, server.url);
  await send(page, "word ".repeat(2000));
  await shows(page.locator(".note.failed"), /tokens.*Start a new conversation/);
});

test("the status shows memory, speed and the models, and unloads one", async (t) => {
  const page = await open(t, server.url);
  await page.click("#open-status");
  await shows(page.getByRole("region", { name: "Memory" }), /[\d.]+ .B of [\d.]+ .B/);
  const body = JSON.stringify({ model: "first", prompt: "a", max_tokens: 200, ignore_eos: true });
  const speeding = shows(page.getByRole("region", { name: "Speed" }), /\n[1-9][\d.,]* tokens\/s/);
  await fetch(`http://127.0.0.1:${server.port}/v1/completions`, { method: "POST", body });
  await speeding;
  const model = page.getByRole("region", { name: "first" });
  await shows(model, /ready[\s\S]*1,024 tokens/);
  await button(page, "Unload first").click();
  await shows(model, []);
});

test("an empty server names the command, and finds the model when it is there", async (t) => {
  const empty = await startServer([]);
  t.after(empty.stop);
  const page = await open(t, empty.url);
  await shows(page.locator(".panel"), /mlxcel models pull/);
  await send(page, "Hello");
  await shows(page.locator(".notice"), /no model/);
  assert.equal(await page.inputValue("#draft"), "Hello");

  const folder = join(empty.home, ".cache/huggingface/hub/models--some--model");
  const revision = "0".repeat(40);
  cpSync(fixture("checkpoints/llama"), join(folder, "snapshots", revision), { recursive: true });
  mkdirSync(join(folder, "refs"));
  writeFileSync(join(folder, "refs/main"), revision);
  await shows(page.locator("#model"), ["model"]);
  await shows(page.locator(".panel, .notice"), []);

  await empty.stop();
  await send(page, "Hello");
  await shows(page.locator(".note.failed"), /does not answer.*mlxcel serve/);
});

test("a key is asked for, checked, and remembered only on request", async (t) => {
  const locked = await startServer([...two, "--api-key", "made-up", "--max-tokens", "3"]);
  t.after(locked.stop);
  const page = await open(t, locked.url, { viewport: { width: 340, height: 640 } });
  await shows(page.locator(".panel"), /needs its API key/);
  assert.ok(await page.locator("#needs-key").evaluate((e) => e.scrollWidth <= e.clientWidth));
  await page.keyboard.type("wröng€");
  await page.keyboard.press("Enter");
  await shows(page.locator(".panel"), /refused this key/);
  await page.fill("#key", "made-up");
  await page.keyboard.press("Enter");
  await shows(page.locator(".panel"), []);
  await send(page, "Hello");
  await shows(page.locator(".stats"), /cached/);

  const other = await secondTab(page);
  await other.getByLabel("Remember it").check();
  await other.fill("#key", "made-up");
  await button(other, "Connect").click();
  await shows(other.locator(".panel, .markdown > .note"), []);
  await shows((await secondTab(page)).locator("#model"), ["first\nsecond"]);
});
