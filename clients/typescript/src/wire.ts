// Requests to a server, its errors, and JSON that loses no digit.

import { isInteger, isSafeNumber, parse as parseExactly } from "lossless-json";

export interface ClientOptions {
  /** The server's key. */
  token?: string;
  /** In place of the global one, as for a client's certificate. */
  fetch?: typeof fetch;
}

export class FreshetError extends Error {
  override name = "FreshetError";

  constructor(
    /** The place and the cause. */
    readonly detail: string,
    /** The HTTP status, if the server answered, and 0 if it couldn't be reached. */
    readonly status?: number,
    /** The likely fix. */
    readonly help?: string,
  ) {
    super(help ? `${detail}; ${help}` : detail);
  }

  /** Whether the same request may succeed later. */
  get mayPass(): boolean {
    return [0, 408, 429, 502, 503, 504].includes(this.status ?? -1);
  }
}

/** A number that no `number` holds exactly is a `bigint` or, if it has a fraction, its text. */
export function parse<T>(text: string): T {
  const exact = (it: string) => {
    if (isInteger(it)) {
      return Number.isSafeInteger(Number(it)) ? Number(it) : BigInt(it);
    }
    return isSafeNumber(it) ? Number(it) : it;
  };
  // Fifteen digits always fit.
  return (/\d[\d.]{15}/.test(text) ? parseExactly(text, null, exact) : JSON.parse(text)) as T;
}

export function problem(text: string, status?: number): FreshetError {
  try {
    const said: { detail: string; status: number; help?: string } = JSON.parse(text);
    return new FreshetError(said.detail.toString(), said.status, said.help);
  } catch {
    return new FreshetError(`the server answered ${status}`, status);
  }
}

export function unreachable(error: unknown): never {
  const cause = error instanceof Error ? (error.cause ?? error) : error;
  throw new FreshetError(`could not reach the server: ${cause}`, 0);
}

export function pause(failures: number, signal?: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    const end = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", end);
      resolve();
    };
    const timer = setTimeout(end, Math.min(100 * 2 ** failures, 5000) * (1 + Math.random()));
    signal?.addEventListener("abort", end);
  });
}

export class Server {
  readonly #url: string;
  readonly #options: ClientOptions;

  constructor(url: string, options: ClientOptions) {
    if (!/^https?:\/\/./.test(url)) {
      throw new FreshetError("the server's URL must be like http://127.0.0.1:8000");
    }
    this.#url = `${url.replace(/\/+$/, "")}/api/v1/`;
    this.#options = options;
  }

  async send(
    path: string,
    request: RequestInit & { headers: Record<string, string> },
  ): Promise<Response> {
    const { token, fetch: send = fetch } = this.#options;
    const headers = token
      ? { ...request.headers, authorization: `Bearer ${token}` }
      : request.headers;
    const response = await send(this.#url + path, {
      ...request,
      headers,
      redirect: "manual",
    }).catch(unreachable);
    if (!response.ok) {
      throw problem(await response.text().catch(unreachable), response.status);
    }
    return response;
  }
}
