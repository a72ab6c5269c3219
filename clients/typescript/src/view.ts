// A local copy of a view, and the loop that keeps it current.

import { createParser } from "eventsource-parser";
import { type Fetch, load } from "./archive.js";
import { type Change, type Row, Rows, type Shape } from "./rows.js";
import { FreshetError, parse, pause, problem, type Server, unreachable } from "./wire.js";

type Value = string | number | bigint | boolean;

export interface ViewOptions<T> {
  /** Columns, or lists of them, for `get` and `find`. The view's key needs none. */
  indexes?: readonly ((keyof T & string) | readonly (keyof T & string)[])[];
  /** Only some rows: `{ region: ["eu", "us"], "total.gte": 10 }`. */
  where?: Record<string, Value | readonly [Value, ...Value[]]>;
  /** Is called with whole transactions, once the copy has them. */
  onChange?: (changes: Change<T>[]) => void;
  /** Begin with an archive, and so be ready without the server. */
  archive?: Fetch;
  /** Connect again after hearing nothing for so many milliseconds; by default, 30,000. */
  silenceTimeout?: number;
}

interface Data extends Shape {
  first?: boolean;
  rows?: Row[];
  position?: string | null;
  stale?: boolean;
}

/** It changes only between turns of the event loop, and by whole transactions. Don't change its rows. */
export class View<T extends object> {
  /** Resolves once it has its first rows, and rejects if it never will. */
  readonly ready: Promise<void>;
  /** True unless it is connected to a view that is current. */
  stale = true;
  /** Why it isn't connected. */
  error: Error | undefined;
  readonly #options: ViewOptions<T>;
  readonly #indexes: string[][];
  readonly #closing = new AbortController();
  #rows: Rows | undefined;
  /** The snapshot so far, while one is coming. */
  #coming: Rows | undefined;
  #onReady = () => {};

  constructor(server: Server, name: string, options: ViewOptions<T>) {
    const pairs = Object.entries(options.where ?? {}).flatMap(([key, given]) => {
      const values = [given].flat();
      if (values.length === 0 || values.some((it) => it === null || it === undefined)) {
        throw new FreshetError(
          `the condition on ${key} needs a value`,
          undefined,
          `for NULL, write "${key}.is": "null"`,
        );
      }
      return values.map((it) => [key, String(it)]);
    });
    if (pairs.length > 0 && options.archive) {
      throw new FreshetError("a copy that has a filter can't begin with an archive");
    }
    this.#options = options;
    this.#indexes = (options.indexes ?? []).map((it) => (typeof it === "string" ? [it] : [...it]));
    this.ready = new Promise((resolve, reject) => {
      this.#onReady = resolve;
      this.#follow(
        server,
        name,
        `views/${encodeURIComponent(name)}/changes?${new URLSearchParams(pairs)}`,
      )
        .catch((error) => {
          this.error = error;
        })
        .finally(() => {
          this.stale = true;
          reject(this.error ?? new FreshetError("the copy was closed"));
        });
    });
    // Nobody need wait for it.
    this.ready.catch(() => {});
  }

  /** Stops following. The rows stay. */
  close(): void {
    this.#closing.abort();
  }

  get position(): string | undefined {
    return this.#rows?.position;
  }

  get size(): number {
    return this.#readyRows().size;
  }

  [Symbol.iterator](): Iterator<T> {
    return this.rows()[Symbol.iterator]();
  }

  rows(): T[] {
    return this.#readyRows().all() as T[];
  }

  /** The rows that have these values, in the columns of the view's key or of one index. */
  find(values: Partial<T>): T[] {
    return Object.keys(values).length ? (this.#readyRows().find(values) as T[]) : this.rows();
  }

  get(values: Partial<T>): T | undefined {
    return this.find(values)[0];
  }

  #readyRows(): Rows {
    if (!this.#rows) {
      throw (
        this.error ?? new FreshetError("the copy is not ready", undefined, "await `ready` first")
      );
    }
    return this.#rows;
  }

  async #follow(server: Server, name: string, path: string): Promise<void> {
    const closing = this.#closing.signal;
    if (this.#options.archive) {
      this.#replace(await load(this.#options.archive, name, this.#indexes));
    }
    for (let failures = 0; !closing.aborted; await pause(failures, closing)) {
      const error = await this.#listen(server, path).catch((it: Error) => it);
      if (closing.aborted) {
        return;
      }
      if (!(error instanceof FreshetError && error.mayPass)) {
        throw error;
      }
      failures = this.error ? failures + 1 : 0;
      [this.error, this.stale] = [error, true];
    }
  }

  async #listen(server: Server, path: string): Promise<never> {
    const attempt = new AbortController();
    const hangUp = () => attempt.abort(new Error("it has fallen silent"));
    const inTime = <V>(work: Promise<V>) => {
      const timer = setTimeout(hangUp, this.#options.silenceTimeout ?? 30_000);
      return work.finally(() => clearTimeout(timer));
    };
    this.#closing.signal.addEventListener("abort", hangUp);
    try {
      const headers = this.position ? { "last-event-id": this.position } : {};
      const response = await inTime(server.send(path, { headers, signal: attempt.signal }));
      const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
      const parser = createParser({ onEvent: (it) => this.#take(it.event, it.data) });
      for (;;) {
        const text = reader && (await inTime(reader.read()).catch(unreachable)).value;
        parser.feed(text ?? unreachable("it has closed the connection"));
      }
    } finally {
      this.#closing.signal.removeEventListener("abort", hangUp);
      this.#coming = undefined;
      hangUp();
    }
  }

  #take(name: string | undefined, text: string): void {
    if (name === "error") {
      throw problem(text);
    }
    if (
      this.#closing.signal.aborted ||
      !["snapshot", "ready", "changes", "heartbeat"].includes(name ?? "")
    ) {
      return;
    }
    const data = parse<Data>(text);
    if (data.stale !== undefined) {
      [this.stale, this.error] = [data.stale, undefined];
    }
    this.#coming = data.first ? new Rows(data, this.#indexes) : this.#coming;
    const rows = this.#coming ?? this.#rows;
    const changes = rows?.apply(data.rows ?? []) ?? [];
    if (!rows || !data.position) {
      return;
    }
    rows.position = data.position;
    if (rows === this.#rows) {
      this.#tell(changes);
    } else {
      this.#replace(rows);
    }
  }

  #replace(rows: Rows): void {
    const changes = this.#options.onChange ? rows.since(this.#rows) : [];
    [this.#rows, this.#coming] = [rows, undefined];
    this.#onReady();
    this.#tell(changes);
  }

  #tell(changes: Change<Row>[]): void {
    try {
      if (changes.length > 0) {
        this.#options.onChange?.(changes as Change<T>[]);
      }
    } catch (error) {
      console.error("freshet: `onChange` has failed:", error);
    }
  }
}
