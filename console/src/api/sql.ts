import * as lossless from "lossless-json";
import { post } from "./http";

export interface Column {
  name: string;
  type: string;
}

/** Each number in it is a `LosslessNumber`. */
export type Values = Record<string, unknown>;

export interface Result {
  columns: Column[];
  rows: Values[];
  notices?: string[];
}

/** It begins each statement that the console runs for itself. */
export const OWN = "/* console */ ";

/** Of a key that a stream's record repeats, the last value counts. */
export const parse = (json: string) => lossless.parse(json, null, { onDuplicateKey: (it) => it.newValue });

export const exactly = async <T>(response: Promise<Response>) => parse(await (await response).text()) as T;

export function run(sql: string, more: { max_rows?: number; file?: string } = {}, signal?: AbortSignal) {
  return exactly<Result>(post("/sql", { sql, ...more }, signal));
}

/** For the console's own look-ups, whose numbers needn't be exact. */
export async function lookUp<T>(sql: string, ...params: (string | number)[]): Promise<T[]> {
  return (await (await post("/sql", { sql: OWN + sql, params })).json()).rows;
}

export const quote = (...parts: string[]) => parts.map((it) => `"${it.replaceAll('"', '""')}"`).join(".");

/** The same, but that a plain name stays as people write it. */
export const spell = (...parts: string[]) =>
  parts.map((it) => (/^[a-z_][a-z0-9_]*$/.test(it) && !RESERVED.has(it) ? it : quote(it))).join(".");

const RESERVED = new Set(
  "all and as asc by case create cross desc distinct end except from full group having in inner intersect into is join left like limit not null offset on or order outer right select set table then to union user using values view when where window with".split(
    " ",
  ),
);

export const literal = (text: string) => `'${text.replaceAll("'", "''")}'`;

export type Options = Record<string, string | boolean>;

export const withOptions = (options: Options) =>
  Object.entries(options)
    .map(([key, value]) => `${spell(key)} = ${typeof value === "string" ? literal(value) : value}`)
    .join(", ");
