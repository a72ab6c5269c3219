import createClient from "openapi-fetch";
import { Problem, unreachable } from "./problem";
import type { paths } from "./schema";
import { renew, tokens } from "./tokens";

/** Gives only a response that went well. */
export async function send(request: Request, mayRenew = true): Promise<Response> {
  const own = tokens();
  const attempt = request.clone();
  if (own) attempt.headers.set("authorization", `Bearer ${own.access_token}`);
  const response = await fetch(attempt).catch((error) =>
    request.signal.aborted ? Promise.reject(error) : unreachable(),
  );
  if (response.status === 401 && own && mayRenew && (await renew(own))) return send(request, false);
  if (!response.ok) throw await Problem.of(response);
  return response;
}

export const get = (path: string, init?: RequestInit) => send(new Request(`/api/v1${path}`, init));

export const post = (path: string, body: unknown, signal?: AbortSignal) =>
  get(path, { method: "POST", body: JSON.stringify(body), signal });

export const api = createClient<paths>({ baseUrl: location.origin, fetch: (request) => send(request) });

/** The options of a call on one object. */
export const named = (name: string) => ({ params: { path: { name } } });

export async function data<T>(call: Promise<{ data?: T }>): Promise<T> {
  return (await call).data as T;
}
