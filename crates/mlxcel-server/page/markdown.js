// Shows a text that may still be growing, as the server renders it. Only the end that is not
// settled goes to the server and changes on the page, so the work grows with the length alone.

import { renderMarkdown } from "./api.js";
import { copy } from "./clipboard.js";
import { iconButton, make, patch, targetOf } from "./dom.js";
import { messageOf } from "./notices.js";

/** With the round trip, this gives about 25 updates a second. */
const PAUSE_MS = 35;
/** An end that the server could not cut below this is rendered only once it has grown by a share. */
const LONG_REST = 10_000;
const GROWTH = 1 / 8;
const LONG_TABLE_ROWS = 300;

export class Markdown {
  #blocks = make("div", { class: "blocks" });
  /** The text that is not rendered yet, where waiting for the server would show. */
  #plain = make("p", { class: "raw", dir: "auto" });
  #problem = make("p", { class: "note" });
  element = make("div", { class: "markdown" }, this.#blocks, this.#plain, this.#problem);

  #text = "";
  #isWhole = false;
  #isBusy = false;
  #isFinished = false;
  /** How much of the text is rendered, and the Markdown of its unsettled end. */
  #taken = 0;
  #rest = "";
  /** How many blocks are settled, and how many children of the last if the end carries it on. */
  #settledBlocks = 0;
  /** @type {number | null} */
  #settledParts = null;

  constructor() {
    this.element.addEventListener("click", (event) => {
      const button = targetOf(event, ".code button");
      if (!button) return;
      const runs = button.closest(".code")?.querySelectorAll("pre") ?? [];
      const code = Array.from(runs, (run) => run.textContent).join("");
      copy(code.replace(/\n$/, ""), button);
    });
  }

  /**
   * @param {string} text Begins with the text of the last call.
   * @param {boolean} isWhole
   */
  show(text, isWhole) {
    if (isWhole && !this.#text) this.#plain.classList.add("late");
    this.#text = text;
    this.#isWhole = isWhole;
    this.#showPlain();
    if (!this.#isBusy) this.#catchUp();
  }

  #showPlain() {
    const isNeeded =
      !this.#blocks.firstChild || this.#rest.length > LONG_REST || this.#problem.firstChild;
    const text = isNeeded ? this.#text.slice(this.#taken).trimStart() : "";
    patch(this.#plain, text ? [new Text(text)] : []);
  }

  #isDue() {
    if (this.#isFinished || !this.#text) return false;
    if (this.#isWhole) return true;
    const least = this.#rest.length > LONG_REST ? this.#rest.length * GROWTH : 0;
    return this.#text.length - this.#taken > least;
  }

  async #catchUp() {
    this.#isBusy = true;
    while (this.#isDue()) {
      const isWhole = this.#isWhole;
      let pause = PAUSE_MS;
      try {
        await (isWhole ? this.#renderWhole() : this.#renderEnd());
        this.#problem.textContent = "";
      } catch (error) {
        this.#problem.textContent = `Shown without formatting. ${messageOf(error)}`;
        pause = 1000;
      }
      this.#showPlain();
      if (isWhole) break;
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
    this.#isBusy = false;
  }

  async #renderEnd() {
    const text = this.#text;
    const rendered = await renderMarkdown(this.#rest + text.slice(this.#taken), true);
    if (rendered.settled) {
      this.#place(rendered.settled);
      const last = this.#blocks.lastChild;
      this.#settledBlocks = this.#blocks.childNodes.length;
      this.#settledParts = rendered.continues && last ? last.childNodes.length : null;
    }
    this.#place(rendered.open);
    this.#taken = text.length;
    this.#rest = rendered.rest;
  }

  /** A link's definition or a comment in code may span pieces, so the whole is rendered once. */
  async #renderWhole() {
    const { settled } = await renderMarkdown(this.#text, false);
    this.#settledBlocks = 0;
    this.#settledParts = null;
    this.#place(settled);
    this.#taken = this.#text.length;
    this.#isFinished = true;
  }

  /** @param {string} html Sanitised by the server. It replaces all that is not settled. */
  #place(html) {
    const template = make("template");
    template.innerHTML = html;
    // Pieces then have the same children as the whole, which leaves little to change at the end.
    const lists = template.content.querySelectorAll("ul, ol");
    for (const parent of [template.content, ...lists]) removeLineEnds(parent);
    const last = this.#blocks.childNodes[this.#settledBlocks - 1];
    const first = template.content.firstElementChild;
    if (last && first && this.#settledParts !== null) {
      first.remove();
      decorate(first);
      patch(last, [...first.childNodes], this.#settledParts);
    }
    decorate(template.content);
    for (const block of template.content.children) block.setAttribute("dir", "auto");
    if (this.#settledBlocks === 0) keepLongTables(this.#blocks, template.content);
    patch(this.#blocks, [...template.content.childNodes], this.#settledBlocks);
  }
}

/** @param {ParentNode} parent */
function removeLineEnds(parent) {
  for (const node of [...parent.childNodes]) if (node.nodeValue === "\n") node.remove();
}

/**
 * Leaves a long table in its pieces, since laying it out as one would stall the page.
 * @param {ParentNode} present
 * @param {ParentNode} wanted
 */
function keepLongTables(present, wanted) {
  const wholes = wanted.querySelectorAll(".table");
  for (const [index, table] of present.querySelectorAll(".table").entries()) {
    const rows = table.querySelectorAll("tbody > tr");
    const wantedRows = wholes[index]?.querySelectorAll("tbody > tr");
    if (rows.length < LONG_TABLE_ROWS || rows.length !== wantedRows?.length) continue;
    if ([...rows].every((row, at) => row.isEqualNode(wantedRows.item(at)))) {
      wholes[index]?.replaceWith(table.cloneNode(true));
    }
  }
}

/** @param {ParentNode} parent */
function decorate(parent) {
  for (const code of parent.querySelectorAll(".code")) {
    const language = make("span", {}, code.getAttribute("data-language") ?? "");
    code.prepend(make("header", {}, language, iconButton("copy", "Copy the code")));
  }
}
