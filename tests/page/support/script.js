// A proxy in front of the real server, through which a test plays the model.

import { once } from "node:events";
import { createServer, request as forward } from "node:http";
import { json } from "node:stream/consumers";
import { HOST } from "./server.js";

/** One chat completion, which sends only what the test tells it to. */
export class Reply {
  #response;
  #tokens = 0;

  /**
   * @param {any} request
   * @param {import("node:http").ServerResponse} response
   */
  constructor(request, response) {
    this.request = request;
    this.#response = response;
    this.closed = once(response, "close");
    response.writeHead(200, { "content-type": "text/event-stream" });
    response.write(": waiting\n\n");
  }

  /** The text of each message of the request. */
  get texts() {
    return this.request.messages.map((/** @type {any} */ message) => message.content);
  }

  /** @param {string} content */
  say(content) {
    return this.#token({ content });
  }

  /** @param {string} text */
  think(text) {
    return this.#token({ reasoning_content: text });
  }

  end(reason = "stop") {
    this.#send({ choices: [{ delta: {}, finish_reason: reason }] });
    this.#send({ choices: [], usage: this.#usage(7) });
    this.#response.end("data: [DONE]\n\n");
  }

  /** @param {string} message */
  fail(message) {
    this.#send({ error: { message, code: null } });
    this.#response.end();
  }

  breakOff() {
    this.#response.destroy();
  }

  /** @param {object} delta */
  #token(delta) {
    this.#tokens += 1;
    this.#send({ choices: [{ delta }], usage: this.#usage(0) });
    return this;
  }

  /** @param {number} cached */
  #usage(cached) {
    const details = { cached_tokens: cached };
    return { prompt_tokens: 12, completion_tokens: this.#tokens, prompt_tokens_details: details };
  }

  /** @param {object} chunk */
  #send(chunk) {
    this.#response.write(`data: ${JSON.stringify(chunk)}\n\n`);
  }
}

/** @param {number} port The real server's. */
export async function startScript(port) {
  /** @type {(reply: Reply) => void} */
  let onReply = () => {};
  const proxy = createServer(async (request, response) => {
    const { url: path, method, headers } = request;
    if (path === "/v1/chat/completions") return onReply(new Reply(await json(request), response));
    const onward = forward({ host: "127.0.0.1", port, path, method, headers }, (answer) => {
      answer.pipe(response.writeHead(answer.statusCode ?? 502, answer.headers));
    });
    request.pipe(onward).on("error", () => response.destroy());
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  const address = /** @type {import("node:net").AddressInfo} */ (proxy.address());
  return {
    url: `http://${HOST}:${address.port}/`,
    /**
     * The reply to the request that `act` causes.
     * @param {() => Promise<unknown>} act
     * @returns {Promise<Reply>}
     */
    replyTo(act) {
      return new Promise((resolve, reject) => {
        onReply = resolve;
        act().catch(reject);
        setTimeout(() => reject(new Error("The page sent no request.")), 30_000).unref();
      });
    },
    stop() {
      proxy.close();
      proxy.closeAllConnections();
    },
  };
}
