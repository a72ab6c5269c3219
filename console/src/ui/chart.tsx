import { useEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import { short } from "./format";
import { useIsDark } from "./theme";

export interface ChartProps {
  title: string;
  /** Seconds or numbers in order; or names, for bars. */
  x: number[] | string[];
  series: [name: string, values: (number | null)[]][];
  isOverTime?: boolean;
  format?: (value: number) => string;
  height?: number;
}

const FONT = '11px "Inter Variable", sans-serif';

/** A canvas knows no CSS variables. */
function colour(within: HTMLElement, name: string): string {
  within.style.color = `var(--${name})`;
  const found = getComputedStyle(within).color;
  within.style.color = "";
  return found;
}

function options(box: HTMLElement, props: ChartProps, names?: string[]): uPlot.Options {
  const { series, isOverTime = false, format = short, height = 170 } = props;
  const axis = {
    stroke: colour(box, "faint"),
    font: FONT,
    ticks: { show: false },
    grid: { stroke: colour(box, "line-soft"), width: 1 },
  };
  const share = 0.7 / series.length;
  const bars = (nth: number) =>
    uPlot.paths.bars?.({
      radius: 0.1,
      disp: {
        x0: { unit: 1, values: (plot) => Array.from(plot.data[0], (it) => it - 0.35 + nth * share) },
        size: { unit: 1, values: () => [share] },
      },
    });
  const line = ([label]: ChartProps["series"][number], nth: number): uPlot.Series => {
    const stroke = colour(box, `series-${nth % 6}`);
    const own = { label, stroke, value: (_: uPlot, it: number | null) => (it == null ? "–" : format(it)) };
    const wash = series.length === 1 ? stroke.replace("rgb", "rgba").replace(")", ", 0.1)") : undefined;
    return names
      ? { ...own, fill: stroke, width: 0, paths: bars(nth), points: { show: false } }
      : { ...own, fill: wash, width: 1.5, points: { size: 4 } };
  };
  const room = (plot: uPlot) => Math.max(4, Math.floor(plot.width / 7 / (names?.length ?? 1)));
  const cut = (name: string, most: number) => (name.length > most ? `${name.slice(0, most - 1)}…` : name);
  const ofNames: uPlot.Axis = {
    incrs: [1, 2, 5, 10, 20],
    space: 36,
    values: (plot, places, _axis, _space, step) =>
      places.map((it) => cut(names?.[it] ?? "", room(plot) * step)),
  };
  return {
    width: box.clientWidth,
    height,
    padding: [12, 16, 0, 0],
    tzDate: (seconds) => uPlot.tzDate(new Date(seconds * 1000), "UTC"),
    fmtDate: (template) =>
      uPlot.fmtDate(
        template
          .replace("{h}", "{HH}")
          .replace("{aa}", "")
          .replace(/(\{HH\})$/, "$1:00")
          .replace("{M}/{D}/{YY}", "{YYYY}-{MM}-{DD}")
          .replace("{M}/{D}", "{MM}-{DD}"),
      ),
    cursor: { y: false, drag: { x: false } },
    scales: {
      x: names ? { time: false, range: [-0.6, names.length - 0.4] } : { time: isOverTime },
      y: { range: (_, least, most) => [Math.min(0, least), most > 0 ? most * 1.08 : least < 0 ? 0 : 1] },
    },
    axes: [
      {
        ...axis,
        grid: { show: false },
        ...(names ? { ...ofNames, size: 28 } : { space: 70, size: isOverTime ? 38 : 28 }),
      },
      { ...axis, size: 58, space: 34, values: (_, all) => all.map(format) },
    ],
    series: [
      names
        ? { label: " ", value: (_, it) => names[it] ?? "" }
        : {
            label: isOverTime ? "UTC" : " ",
            value: isOverTime ? "{YYYY}-{MM}-{DD} {HH}:{mm}:{ss}" : undefined,
          },
      ...series.map(line),
    ],
  };
}

export function Chart(props: ChartProps) {
  const [box, plot, latest] = [useRef<HTMLDivElement>(null), useRef<uPlot | null>(null), useRef(props)];
  latest.current = props;
  const names = typeof props.x[0] === "string" ? (props.x as string[]) : undefined;
  const shape = JSON.stringify([useIsDark(), names, props.isOverTime, props.series.map((it) => it[0])]);
  // It is made anew only when its shape changes.
  useEffect(() => {
    const own = box.current as HTMLDivElement;
    const made = new uPlot(options(own, latest.current, names), [[]], own);
    const sizes = new ResizeObserver(() => made.setSize({ width: own.clientWidth, height: made.height }));
    sizes.observe(own);
    plot.current = made;
    return () => {
      sizes.disconnect();
      made.destroy();
    };
  }, [shape]);
  useEffect(() =>
    plot.current?.setData([
      names ? names.map((_, nth) => nth) : (props.x as number[]),
      ...props.series.map((it) => it[1]),
    ]),
  );
  return <div class="chart" role="img" aria-label={props.title} ref={box} />;
}
