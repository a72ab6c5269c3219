import { LosslessNumber } from "lossless-json";
import Papa from "papaparse";
import type { Result } from "../api/sql";
import { text } from "../ui/format";

const FORMULA = /^\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|^[\t\r]/;

/** A text that a spreadsheet would compute gets a `'` in front. Papa's own escaping would take a negative `LosslessNumber` for one. */
function cell(value: unknown) {
  if (value == null || value instanceof LosslessNumber) return value;
  return FORMULA.test(text(value)) ? `'${text(value)}` : text(value);
}

export function download({ columns, rows }: Result): void {
  const table = [
    columns.map((it) => cell(it.name)),
    ...rows.map((row) => columns.map((it) => cell(row[it.name]))),
  ];
  const csv = Papa.unparse(table, { quotes: (it) => typeof it === "string" });
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([Papa.BYTE_ORDER_MARK, csv, "\r\n"], { type: "text/csv" }));
  link.download = "result.csv";
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
