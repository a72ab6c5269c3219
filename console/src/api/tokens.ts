// What this browser is signed in with. All its tabs share that.

import { hasStatus, Problem, unreachable } from "./problem";

const [KEY, OWNER] = ["freshet.tokens", "freshet.owner"];

export interface Tokens {
  access_token: string;
  refresh_token?: string;
}

export const tokens = (): Tokens | null => JSON.parse(localStorage.getItem(KEY) ?? "null");

export const keep = (given: Tokens) => localStorage.setItem(KEY, JSON.stringify(given));

/** The editor's drafts go too. */
export function forget(kept: string[] = []): void {
  for (const key of Object.keys(localStorage)) {
    if (key.startsWith("freshet.") && !["freshet.theme", ...kept].includes(key)) localStorage.removeItem(key);
  }
}

/** A session may end without a sign-out, and the next may be another user's. */
export function belongTo(user: string): void {
  if (localStorage.getItem(OWNER) === user) return;
  forget([KEY]);
  localStorage.setItem(OWNER, user);
}

export async function redeem(refresh_token: string): Promise<void> {
  const response = await fetch("/api/v1/auth/refresh", {
    method: "POST",
    body: JSON.stringify({ refresh_token }),
  }).catch(unreachable);
  if (!response.ok) throw await Problem.of(response);
  keep(await response.json());
}

let renewal: Promise<boolean> | undefined;

/** Whether there is another token than the one that was `refused`. A refresh token works once, so callers share a renewal. */
export function renew(refused: Tokens): Promise<boolean> {
  const isReplaced = () => Boolean(tokens()) && tokens()?.access_token !== refused.access_token;
  const attempt = async () => {
    if (!isReplaced() && refused.refresh_token)
      await redeem(refused.refresh_token).catch((it) => hasStatus(it, 400, 401, 403) || Promise.reject(it));
    return isReplaced();
  };
  // Only a secure context has locks between tabs.
  renewal ??= Promise.resolve(navigator.locks?.request(KEY, attempt) ?? attempt()).finally(() => {
    renewal = undefined;
  });
  return renewal;
}
