import { LosslessNumber, stringify } from "lossless-json";

const WHOLE = new Intl.NumberFormat("en");
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const NONE = "–";

type Maybe<T> = T | null | undefined;

export const count = (n: Maybe<number>) => (n == null ? NONE : WHOLE.format(n));
export const short = (n: Maybe<number>) => (n == null ? NONE : SHORT.format(n));
export const rate = (n: Maybe<number>) =>
  n == null ? NONE : `${short(n < 10 ? Math.round(n * 10) / 10 : Math.round(n))}/s`;
export const several = (n: number, noun: string) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export function bytes(n: Maybe<number>): string {
  if (n == null) return NONE;
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, n)) / 3));
  return `${Number((n / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds: Maybe<number>): string {
  if (seconds == null) return NONE;
  if (seconds === 0) return "0 s";
  if (seconds < 1) return `${Number((seconds * 1000).toPrecision(seconds < 0.1 ? 2 : 3))} ms`;
  if (seconds < 90) return `${Number(seconds.toPrecision(2))} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800
    ? `${Math.round(seconds / 3600)} h`
    : `${count(Math.round(seconds / 86_400))} days`;
}

/** In UTC, as event times and logs are. */
export const instant = (time: Maybe<string>) => time?.replace("T", " ").replace(/(\.\d+)?Z?$/, "") ?? NONE;

export const secondsBetween = (from: string, to: string) => (Date.parse(to) - Date.parse(from)) / 1000;

/** A text that may begin with a name is left as it is. */
export const sentence = (text: string) =>
  text.replace(
    /^(an?|the|th(?:is|at|ere)|its?|no|only|did|column|give|write|check|set|use|you|all|each|one)(?= )/,
    (it) => it.charAt(0).toUpperCase() + it.slice(1),
  );

/** A value of a row, with every digit. */
export function text(value: unknown): string {
  if (value == null) return "NULL";
  return typeof value === "object" && !(value instanceof LosslessNumber)
    ? (stringify(value) ?? "")
    : String(value);
}

export const isNumeric = (type: string) =>
  /^(TINYINT|SMALLINT|INT|BIGINT|REAL|FLOAT|DOUBLE|DECIMAL)\b(?!.*\[)/.test(type);
export const isTemporal = (type: string) => /^(TIMESTAMP(TZ)?|DATE)$/.test(type);

/** In seconds. One without a zone is taken for UTC. */
export const timeOf = (value: unknown) =>
  Date.parse(/T[\d:.]+$/.test(String(value)) ? `${value}Z` : String(value)) / 1000;

export const sum = <T>(all: T[], of: (it: T) => Maybe<number>) =>
  all.reduce((total, it) => total + (of(it) ?? 0), 0);

export const path = (page: string, ...names: string[]) =>
  `/${[page, ...names.map(encodeURIComponent)].join("/")}`;

export const inEditor = (sql: string) => `/sql?q=${encodeURIComponent(sql)}`;

export const randomWord = (bytes: number) =>
  Array.from(crypto.getRandomValues(new Uint8Array(bytes)), (it) => it.toString(16).padStart(2, "0")).join(
    "",
  );
