// Starts Chromium with an empty home folder and no network but loopback.

import { existsSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { delimiter, join } from "node:path";
import { chromium } from "playwright-core";
import { HOST } from "./server.js";

function findChromium() {
  const folders = (process.env.PATH ?? "").split(delimiter);
  const names = ["google-chrome", "chromium", "chromium-browser"];
  const paths = names.flatMap((name) => folders.map((folder) => join(folder, name)));
  paths.push("/Applications/Google Chrome.app/Contents/MacOS/Google Chrome");
  const found = process.env.CHROMIUM ?? paths.find(existsSync);
  if (!found) throw new Error("Chromium is not on the PATH. Install it, or name it in CHROMIUM.");
  return found;
}

export async function startBrowser() {
  const home = mkdtempSync(join(tmpdir(), "mlxcel-browser-"));
  process.on("exit", () => rmSync(home, { recursive: true, force: true }));
  return chromium.launch({
    executablePath: findChromium(),
    env: { PATH: process.env.PATH ?? "", HOME: home },
    args: [
      "--disable-gpu",
      "--disable-quic",
      "--no-proxy-server",
      `--host-resolver-rules=MAP ${HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1`,
    ],
  });
}
