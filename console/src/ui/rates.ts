import { useRef } from "preact/hooks";

type Counts = Record<string, number>;

/** How fast each counter has grown over the last `seconds`. It is unknown until there have been two looks, and after a restart. */
export function useRates(counts: Counts, at: number, seconds: number): (key: string) => number | undefined {
  const looks = useRef<[number, Counts][]>([]);
  if (at > (looks.current.at(-1)?.[0] ?? 0)) {
    const recent = looks.current.filter(
      (it, nth, all) => at - it[0] <= seconds * 1000 || nth === all.length - 1,
    );
    looks.current = [...recent, [at, counts]];
  }
  return (key) => {
    const [now, count] = [at, counts[key]];
    const [then, before] = looks.current.find((it) => it[1][key] !== undefined) ?? [at, {}];
    const growth = (count ?? Number.NaN) - (before[key] ?? Number.NaN);
    return now - then > 500 && growth >= 0 ? (growth * 1000) / (now - then) : undefined;
  };
}
