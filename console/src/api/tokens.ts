// What this browser is signed in with. All its tabs share that.

import { Problem } from "./problem";

const KEY = "freshet.tokens";

export interface Tokens {
  access_token: string;
  refresh_token?: string;
}

export const tokens = (): Tokens | null => JSON.parse(localStorage.getItem(KEY) ?? "null");

export const keep = (given: Tokens) => localStorage.setItem(KEY, JSON.stringify(given));

/** The editor's drafts go too. */
export function forget(): void {
  for (const key of Object.keys(localStorage)) {
    if (key.startsWith("freshet.") && key !== "freshet.theme") localStorage.removeItem(key);
  }
}

export async function redeem(refresh_token: string): Promise<void> {
  const response = await fetch("/api/v1/auth/refresh", {
    method: "POST",
    body: JSON.stringify({ refresh_token }),
  });
  if (!response.ok) throw await Problem.of(response);
  keep(await response.json());
}

let renewal: Promise<boolean> | undefined;

/** Whether there is another token than the one that was `refused`. A refresh token works once, so callers share a renewal. */
export function renew(refused: Tokens): Promise<boolean> {
  const isReplaced = () => Boolean(tokens()) && tokens()?.access_token !== refused.access_token;
  const attempt = async () => {
    if (!isReplaced() && refused.refresh_token) await redeem(refused.refresh_token).catch(() => {});
    return isReplaced();
  };
  // Only a secure context has locks between tabs.
  renewal ??= Promise.resolve(navigator.locks?.request(KEY, attempt) ?? attempt()).finally(() => {
    renewal = undefined;
  });
  return renewal;
}
