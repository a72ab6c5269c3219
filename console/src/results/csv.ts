import { LosslessNumber } from "lossless-json";
import Papa from "papaparse";
import type { Result } from "../api/sql";
import { text } from "../ui/format";

/** A text that a spreadsheet would compute gets a `'` in front. A number stays as it is. */
export function download({ columns, rows }: Result): void {
  const cell = (value: unknown) => (value == null || value instanceof LosslessNumber ? value : text(value));
  const table = [columns.map((it) => it.name), ...rows.map((row) => columns.map((it) => cell(row[it.name])))];
  const csv = Papa.unparse(table, {
    escapeFormulae: /^\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|^[\t\r]/,
    quotes: (it) => typeof it === "string",
  });
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([Papa.BYTE_ORDER_MARK, csv, "\r\n"], { type: "text/csv" }));
  link.download = "result.csv";
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
