// Long answers and long histories, for the tests and the benchmark.

/** @type {Record<string, [head: string, line: (number: number) => string]>} */
const SHAPES = {
  prose: [
    "",
    (n) =>
      `## Part ${n}\n\nSome **bold** words, \`code\` and $x_{${n}}^2$ in a sentence that goes on ` +
      `for a while, as they do.\n\n- one point\n- another\n\n\`\`\`python\nprint(${n})\n\`\`\`\n\n`,
  ],
  code: ["```python\n", (n) => `value_${n} = compute("item", ${n})  # step\n`],
  list: ["", (n) => `${n}. The **item** with the number ${n}\n`],
  table: [
    "| Number | Name | Note |\n|--:|---|---|\n",
    (n) => `| ${n} | Row ${n} | Some *note* |\n`,
  ],
  paragraph: ["", (n) => `Sentence ${n} has a *few* words. `],
  "code in a list": ["1. Run this:\n\n   ```python\n", (n) => `   value_${n} = compute(${n})\n`],
};

export const SHAPE_NAMES = Object.keys(SHAPES);

/**
 * An answer of about `count` tokens of four letters, which ends with a whole line.
 * @param {string} shape
 * @param {number} count
 */
export function longAnswer(shape, count) {
  const [head, line] = SHAPES[shape];
  let text = head;
  for (let number = 1; text.length < count * 4; number++) text += line(number);
  return { text, tokens: text.match(/[\s\S]{1,4}/g) ?? [] };
}

/**
 * An export with `count` conversations, the newest first.
 * @param {number} count
 * @param {number} length Messages in each.
 */
export function history(count, length) {
  const conversations = Array.from({ length: count }, (_, index) => {
    const id = `c${index}`;
    const updated = Date.now() - index * 3_600_000;
    const messages = Array.from({ length }, (_, turn) => ({
      conversation: id,
      id: `m${turn}`,
      parent: turn ? `m${turn - 1}` : null,
      created: updated + turn,
      role: turn % 2 ? "assistant" : "user",
      state: "done",
      content: `${"Some **words** of a message. ".repeat(turn % 2 ? 40 : 3)}needle${index}x`,
    }));
    const conversation = { id, title: `Topic ${index}`, updated, model: "", settings: {} };
    return { conversation: { ...conversation, leaf: null }, messages };
  });
  return JSON.stringify({ format: "mlxcel-conversations", version: 1, conversations });
}
