// What a column holds, at a glance: the spread of numbers and times, or how many values differ.

import type { Column, Values } from "../api/sql";
import { count, instant, isNumeric, isTemporal, short, text, timeOf } from "../ui/format";

const BINS = 20;

export interface Profile {
  bins: number[];
  said: string;
}

export function profile({ name, type }: Column, rows: Values[]): Profile {
  const values = rows.map((it) => it[name]).filter((it) => it != null);
  if (values.length === 0) return { bins: [], said: "all NULL" };
  const nulls =
    values.length < rows.length ? `, ${Math.ceil(100 - (100 * values.length) / rows.length)}% NULL` : "";
  const numbers = (
    isNumeric(type) ? values.map((it) => Number(String(it))) : isTemporal(type) ? values.map(timeOf) : []
  ).filter(Number.isFinite);
  if (numbers.length === 0) {
    const counts = new Map<string, number>();
    for (const value of values.map(text)) counts.set(value, (counts.get(value) ?? 0) + 1);
    return {
      bins: [...counts.values()].sort((a, b) => b - a).slice(0, BINS),
      said: `${count(counts.size)} distinct${nulls}`,
    };
  }
  const [least, most] = [numbers.reduce((a, b) => Math.min(a, b)), numbers.reduce((a, b) => Math.max(a, b))];
  const bins = Array<number>(BINS).fill(0);
  for (const it of numbers) {
    const bin = Math.min(BINS - 1, Math.floor(((it - least) / (most - least || 1)) * BINS)) || 0;
    bins[bin] = (bins[bin] ?? 0) + 1;
  }
  const ofTime = (it: number) =>
    instant(new Date(it * 1000).toISOString()).slice(
      ...(most - least < 86_400 && type !== "DATE" ? [11] : [0, 10]),
    );
  return {
    bins,
    said: `${[...new Set([least, most])].map(isNumeric(type) ? short : ofTime).join(" to ")}${nulls}`,
  };
}

export function Profiled({ bins, said }: Profile) {
  const most = Math.max(1, ...bins);
  return (
    <span class="profile">
      <svg viewBox={`0 0 ${BINS * 5} 20`} preserveAspectRatio="none" aria-hidden="true">
        {bins.map((it, nth) => {
          const height = it && Math.max(1, (20 * it) / most);
          return <rect key={nth} x={nth * 5} y={20 - height} width={4} height={height} />;
        })}
      </svg>
      <small title={said}>{said}</small>
    </span>
  );
}
