// A result as a chart: lines over a time or a number, and bars for anything else.

import { useMemo, useState } from "preact/hooks";
import type { Result } from "../api/sql";
import { Input } from "../ui/actions";
import { Chart } from "../ui/chart";
import { isNumeric, isTemporal, text, timeOf } from "../ui/format";
import { Empty } from "../ui/page";

const MAX_BARS = 60;
const MAX_SERIES = 6;

const number = (value: unknown) => (Number.isFinite(Number(String(value))) ? Number(String(value)) : null);

export function Plot({ columns, rows }: Result) {
  const usual =
    columns.find((it) => isTemporal(it.type)) ?? columns.find((it) => !isNumeric(it.type)) ?? columns[0];
  const [across, setAcross] = useState(usual?.name);
  const [up, setUp] = useState("");
  const x = columns.find((it) => it.name === across) ?? usual;
  const numeric = useMemo(
    () => columns.filter((it) => isNumeric(it.type) && it !== x).map((it) => it.name),
    [columns, x],
  );
  const drawn = useMemo(() => {
    if (!x || numeric.length === 0) return undefined;
    const names = numeric.includes(up) ? [up] : numeric.slice(0, MAX_SERIES);
    const place = isTemporal(x.type) ? timeOf : isNumeric(x.type) ? number : undefined;
    const placed = rows.map((row) => ({ row, at: place?.(row[x.name]) ?? Number.NaN }));
    const points = place
      ? placed.filter((it) => Number.isFinite(it.at)).sort((a, b) => a.at - b.at)
      : placed.slice(0, MAX_BARS);
    const gaps = names.some((name) =>
      points.some((it) => it.row[name] != null && number(it.row[name]) === null),
    );
    return {
      gaps,
      title: `${names.join(", ")} by ${x.name}`,
      x: place ? points.map((it) => it.at) : points.map((it) => text(it.row[x.name])),
      series: names.map((name): [string, (number | null)[]] => [
        name,
        points.map((it) => number(it.row[name])),
      ]),
      isOverTime: isTemporal(x.type),
    };
  }, [rows, x, numeric, up]);
  return (
    <div class="plot">
      <div class="plot-bar">
        <Input
          label="Across"
          name="x"
          value={x?.name}
          choices={columns.map((it) => it.name)}
          onChange={setAcross}
        />
        <Input
          label="Up"
          name="y"
          value={up}
          isOptional
          choices={[["", "all numbers"], ...numeric]}
          onChange={setUp}
        />
        {drawn && typeof drawn.x[0] === "string" && rows.length > MAX_BARS && (
          <small>The first {MAX_BARS} rows</small>
        )}
        {drawn?.gaps && <small>NaN and infinities are left out</small>}
      </div>{" "}
      {drawn ? (
        <Chart {...drawn} height={260} />
      ) : (
        <Empty title="Nothing to chart">A chart needs a column of numbers, and another to go across.</Empty>
      )}
    </div>
  );
}
