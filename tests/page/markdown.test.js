import assert from "node:assert/strict";
import { test } from "node:test";
import { longAnswer, SHAPE_NAMES } from "./support/samples.js";
import { button, eventually, shows, startSuite, turns, visit } from "./support/suite.js";

const { browser, server, script, open, ask, exchange } = await startSuite();

test("tables, formulas and coloured code are rendered, and code is copied", async (t) => {
  const page = await open(t);
  assert.equal(await page.evaluate(() => isSecureContext), false);
  const code = Array.from({ length: 120 }, (_, n) => `if n < ${n}:\n\treturn "&"`).join("\n");
  const text = `| a | b |\n|-|-:|\n| 1 | 2 |\n\n\\(x^2\\) costs $5 and $10.\n\n~~~python\n${code}\n~~~`;
  await exchange(page, "Show", text);
  await shows(page.locator(".table td"), ["1", "2"]);
  const cell = page.locator("td").last();
  assert.equal(await cell.evaluate((element) => getComputedStyle(element).textAlign), "right");
  await page.locator("math msup").waitFor();
  await shows(page.locator(".blocks > p"), /costs \$5 and \$10\.$/);
  await shows(page.locator(".code .keyword").first(), ["if"]);
  await button(page, "Copy the code").click();
  await page.press("#draft", "ControlOrMeta+v");
  assert.equal(await page.inputValue("#draft"), code);
});

test("markup from a user or a model stays text, and nothing is fetched", async (t) => {
  const page = await open(t);
  const target = `${script.url}fetched`;
  /** @type {string[]} */
  const fetched = [];
  page.on("request", (request) => request.url().startsWith(target) && fetched.push(request.url()));
  const html = [
    `<img src="${target}" onerror="document.title='ran'">`,
    "<script>document.title='ran'</script>",
    `<link rel="prefetch" href="${target}">`,
    `<meta http-equiv="refresh" content="0;url=${target}">`,
    `<style>@import "${target}";</style>`,
  ];
  const reply = await ask(page, html[0]);
  reply
    .think(html[0])
    .say(`${html.join("\n\n")}\n\n![cat](${target})\n\n[go](javascript:alert(1))`);
  reply.end();
  await page.click(".reasoning summary");
  await shows(page.locator(".blocks > p"), [html[0], ...html, "Image: cat", "go"]);
  await shows(page.locator(".bubble"), [html[0]]);
  await shows(page.locator("#conversations a"), /^<img src=/);
  await shows(page.locator("#messages a[href]"), ["Image: cat"]);
  assert.equal(await page.locator("#messages :is(img, script, link, meta, style)").count(), 0);
  assert.deepEqual(fetched, []);
});

test("the policy stops what gets past the sanitizer, and the page cannot be framed", async (t) => {
  const page = await visit(await browser.newPage(), script.url);
  t.after(() => page.close());
  const blocked = await page.evaluate((elsewhere) => {
    const directives = new Set();
    document.body.insertAdjacentHTML("beforeend", `<img src="${elsewhere}" onerror="0">`);
    return new Promise((resolve) => {
      setTimeout(resolve, 20_000, [...directives]);
      addEventListener("securitypolicyviolation", ({ effectiveDirective }) => {
        if (directives.add(effectiveDirective).size === 2) resolve([...directives].sort());
      });
    });
  }, server.url);
  assert.deepEqual(blocked, ["img-src", "script-src-attr"]);

  await page.goto(`${server.url}health`);
  await page.setContent(`<iframe src="${script.url}"></iframe>`);
  assert.match(page.frames()[1].url(), /^chrome-error:/);
});

for (const shape of SHAPE_NAMES) {
  test(`a long answer (${shape}) is rendered piece by piece, and loses nothing`, async (t) => {
    const page = await open(t);
    let sent = 0;
    page.on("request", (request) => {
      if (request.url().endsWith("/markdown")) sent += request.postDataJSON().text.length;
    });
    const { text } = longAnswer(shape, 20_000);
    const blocks = page.locator(".assistant > .markdown");
    /** Its letters and digits, without the heads that only a table's pieces have. */
    const words = () =>
      blocks.evaluate((e) =>
        e.textContent.replace(/NumberNameNote|[^a-z\d]/gi, "").replaceAll("NumberNameNote", ""),
      );

    const reply = await ask(page, "Go");
    for (const piece of text.match(/[\s\S]{1,2501}/g) ?? []) {
      const before = await blocks.evaluate((element) => element.textContent.length);
      reply.say(piece);
      await page.waitForFunction((least) => {
        return (document.querySelector(".assistant > .markdown")?.textContent.length ?? 0) > least;
      }, before);
    }
    // Sending all the text each time would be 16 times its length.
    assert.ok(sent < text.length * 10, `${sent} letters were sent for ${text.length}`);
    if (["code", "list", "table"].includes(shape)) {
      assert.ok(sent < text.length * 1.5);
      assert.equal(await blocks.locator(".blocks > *").count(), 1);
    }
    const streamed = await words();
    await Promise.all([page.waitForResponse("**/markdown"), reply.end()]);
    await shows(page.locator(".stats"), /cached/);
    await page.reload();
    await blocks.locator(".blocks > *").first().waitFor();
    assert.ok(streamed === (await words()));
  });
}

test("a link that is defined at the end works once the answer is whole", async (t) => {
  const page = await open(t);
  const reply = (await ask(page, "Go")).say("See [this][1].\n\nNext\n\nLast\n\n");
  await shows(page.locator(".blocks p"), ["See [this][1].", "Next", "Last"]);
  reply.say("[1]: http://lan.test/\n").end();
  await shows(page.locator(".blocks a[href]"), ["this"]);
});

test("an answer too long for Markdown is shown as text, and deep nesting is rendered", async (t) => {
  const page = await open(t);
  await exchange(
    page,
    "Nest",
    `${"> ".repeat(50_000)}core $${"{".repeat(2000)}x${"}".repeat(2000)}$`,
  );
  await page.locator("blockquote math").waitFor();
  await exchange(page, "Long", `${`${"word ".repeat(20)}\n`.repeat(10_500)}end`);
  await shows(page.locator(".markdown > .note"), /without formatting.*longer than 1 MiB/);
  await eventually(async () =>
    assert.match((await turns(page).last().textContent()) ?? "", /\nend/),
  );
});
