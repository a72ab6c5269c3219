// SQL, streams, and the way to views.

import { stringify } from "lossless-json";
import type { Row } from "./rows.js";
import { View, type ViewOptions } from "./view.js";
import { type ClientOptions, FreshetError, parse, pause, Server, unreachable } from "./wire.js";

const PUBLISH_ATTEMPTS = 10;
const PUBLISH_TIMEOUT = 60_000;

export interface Produced {
  records: number;
  /** An earlier attempt had stored them, so their offsets aren't known. */
  duplicate: boolean;
  offsets: { partition: number; first: number; last: number }[];
}

export class Client {
  readonly #server: Server;

  /** `url` is like `http://127.0.0.1:8000`. Nothing is sent yet. */
  constructor(url: string, options: ClientOptions = {}) {
    this.#server = new Server(url, options);
  }

  async #post<T>(
    path: string,
    body: unknown,
    own: Record<string, string>,
    signal: AbortSignal | null,
  ): Promise<T> {
    const headers = { "content-type": "application/json", ...own };
    const response = await this.#server.send(path, {
      method: "POST",
      headers,
      body: stringify(body) ?? "",
      signal,
    });
    return parse(await response.text().catch(unreachable));
  }

  /** Runs SQL, with values for `$1` and so on. It is not sent again if it fails. */
  async sql<T = Row>(sql: string, ...params: unknown[]): Promise<T[]> {
    return (await this.#post<{ rows: T[] }>("sql", { sql, params }, {}, null)).rows;
  }

  /** Stores records, all or none. It tries again for about half a minute, and never stores them twice. */
  async publish(stream: string, records: readonly object[]): Promise<Produced> {
    const path = `streams/${encodeURIComponent(stream)}/records`;
    const headers = { "idempotency-key": crypto.getRandomValues(new Uint32Array(4)).join("-") };
    for (let failures = 0; ; failures++) {
      try {
        return await this.#post(path, records, headers, AbortSignal.timeout(PUBLISH_TIMEOUT));
      } catch (error) {
        if (
          !(error instanceof FreshetError && error.mayPass) ||
          failures + 1 === PUBLISH_ATTEMPTS
        ) {
          throw error;
        }
      }
      await pause(failures);
    }
  }

  /** Starts a local copy of a materialized view, whose rows are taken to be `T`s. */
  view<T extends object = Row>(name: string, options: ViewOptions<T> = {}): View<T> {
    return new View(this.#server, name, options);
  }
}
