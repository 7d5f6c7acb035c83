// Runs the real `mlxcel serve`, with an empty home folder.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

const ROOT = fileURLToPath(new URL("../../..", import.meta.url));
const BINARY = process.env.MLXCEL_BINARY ?? join(ROOT, "target/release/mlxcel");
/** A name for loopback that the browser does not trust, as it does not trust an address on a LAN. */
export const HOST = "lan.test";

/** @param {string} path */
export function fixture(path) {
  return join(ROOT, "tests/fixtures", path);
}

/**
 * The flags that serve fixtures under their names.
 * @param {Record<string, string>} folders
 */
export function models(folders) {
  const flags = Object.entries(folders);
  return flags.flatMap(([name, path]) => ["-m", fixture(path), "--served-model-name", name]);
}

/** @param {string[]} flags */
export async function startServer(flags) {
  const home = mkdtempSync(join(tmpdir(), "mlxcel-page-"));
  const child = spawn(BINARY, ["serve", "--port", "0", "--allow-host", HOST, ...flags], {
    env: { PATH: process.env.PATH, HOME: home, HF_HUB_OFFLINE: "1" },
    stdio: ["ignore", "pipe", "pipe"],
  });
  const exited = once(child, "exit");
  /** @type {string[]} */
  const log = [];
  /** @type {number} */
  const port = await new Promise((resolve, reject) => {
    for (const input of [child.stdout, child.stderr]) {
      createInterface({ input }).on("line", (line) => {
        log.push(line);
        const port = line.match(/listening on http:\S+:(\d+)/)?.[1];
        if (port) resolve(Number(port));
      });
    }
    exited.then(() => reject(new Error(`mlxcel ended:\n${log.join("\n")}`)), reject);
  });
  const stop = async () => {
    child.kill();
    await exited;
    rmSync(home, { recursive: true, force: true });
  };
  return { port, url: `http://${HOST}:${port}/`, home, stop };
}
