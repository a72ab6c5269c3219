// A streaming query's result so far.

import { stringify } from "lossless-json";
import { follow } from "../api/events";
import { post } from "../api/http";
import { Problem } from "../api/problem";
import { type Column, exactly, parse, type Result, type Values } from "../api/sql";

export const MAX_ROWS = 100_000;
const LATEST = 1000;
const DRAW_EVERY = 250;
const POLL_EVERY = 2000;

export type Show = (result: Result, how: string) => void;

/** It ends with the query's input, or when it is aborted. */
export async function preview(sql: string, signal: AbortSignal, show: Show): Promise<void> {
  const response = await post("/preview/live", { sql }, signal).catch((error) => {
    if (!(error instanceof Problem && error.help?.includes("`LIVE`"))) throw error;
  });
  if (!response) return poll(sql, signal, show);

  let [columns, latest, isUpdating, isDue, hasEnded] = [[] as Column[], [] as Values[], false, false, false];
  const current = new Map<string, Values[]>();
  const draw = () => {
    if (isDue && isUpdating) show({ columns, rows: [...current.values()].flat() }, "as they are now");
    else if (isDue) show({ columns, rows: latest.toReversed() }, "the latest first");
    isDue = false;
  };
  const change = ({ _op, ...row }: Values) => {
    const key = stringify(row) ?? "";
    const copies = current.get(key) ?? [];
    if (_op === "delete") copies.pop();
    else copies.push(row);
    if (copies.length) current.set(key, copies);
    else current.delete(key);
  };
  const drawing = setInterval(draw, DRAW_EVERY);
  try {
    await follow(response, ({ event, data }) => {
      [isDue, hasEnded] = [true, event === "end"];
      if (event === "columns") {
        const said: { columns: Column[]; is_updating: boolean } = JSON.parse(data);
        isUpdating = said.is_updating;
        columns = isUpdating ? said.columns.slice(0, -1) : said.columns;
      } else if (event === "rows" && isUpdating) {
        (parse(data) as Values[]).forEach(change);
        if (current.size > MAX_ROWS)
          throw new Error("the result has more than 100,000 rows, which is too many to follow here");
      } else if (event === "rows") {
        latest = [...latest, ...(parse(data) as Values[])].slice(-LATEST);
      }
    });
    if (!hasEnded) throw new Error("the server has ended the preview");
  } finally {
    clearInterval(drawing);
    draw();
  }
}

/** For a source that only a pipeline can follow. */
async function poll(sql: string, signal: AbortSignal, show: Show): Promise<void> {
  for (;;) {
    show(
      await exactly<Result>(post("/preview", { sql, limit: LATEST }, signal)),
      "run again every few seconds",
    );
    await new Promise((resolve) => setTimeout(resolve, POLL_EVERY));
  }
}
