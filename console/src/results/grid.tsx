// Rows, however many: only those in sight are drawn. Arrow keys move through the cells, and Enter opens one.

import { elementScroll, observeElementOffset, observeElementRect, Virtualizer } from "@tanstack/virtual-core";
import { compareLosslessNumber, LosslessNumber, stringify } from "lossless-json";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Column, Values } from "../api/sql";
import { Dialog } from "../ui/actions";
import { count, isNumeric, text } from "../ui/format";
import { Heading, type Order } from "../ui/list";
import { Code } from "../ui/page";
import { Profiled, profile } from "./profile";

const ROW_HEIGHT = 28;
const MAX_SHOWN = 300;
/** Fewer rows can be read as they are. */
const MIN_PROFILED = 20;

function sorted(rows: Values[], name: string, sign: number): Values[] {
  const keyed = rows.map((row) => {
    const value = row[name];
    return { row, value, key: value instanceof LosslessNumber ? Number(value.value) : text(value) };
  });
  keyed.sort((a, b) => {
    if (a.value == null || b.value == null) return Number(a.value == null) - Number(b.value == null);
    if (a.key !== b.key) return a.key < b.key ? -sign : sign;
    const isClose =
      a.value instanceof LosslessNumber &&
      b.value instanceof LosslessNumber &&
      a.value.value !== b.value.value;
    return isClose ? sign * compareLosslessNumber(a.value as LosslessNumber, b.value as LosslessNumber) : 0;
  });
  return keyed.map((it) => it.row);
}

function useWindow(frame: { current: HTMLElement | null }, rows: number, head: number) {
  const [, redraw] = useState({});
  const options = {
    count: rows,
    getScrollElement: () => frame.current,
    estimateSize: () => ROW_HEIGHT,
    overscan: 8,
    scrollMargin: head,
    scrollPaddingStart: head,
    initialRect: { width: 0, height: 600 },
    observeElementRect,
    observeElementOffset,
    scrollToFn: elementScroll,
    onChange: () => redraw({}),
  };
  const [own] = useState(() => new Virtualizer<HTMLElement, Element>(options));
  own.setOptions(options);
  useLayoutEffect(() => own._didMount(), [own]);
  useLayoutEffect(() => own._willUpdate());
  return own;
}

export function Grid({
  columns,
  rows: given,
  isPlain,
}: {
  columns: Column[];
  rows: Values[];
  isPlain?: boolean;
}) {
  const frame = useRef<HTMLDivElement>(null);
  const [order, setOrder] = useState<Order>();
  const [[row, column], setCell] = useState([-1, 0]);
  const [opened, open] = useState<[string, unknown]>();
  const by = order && columns[order.at]?.name;
  const rows = useMemo(
    () => (order && by !== undefined ? sorted(given, by, order.sign) : given),
    [given, by, order],
  );
  const profiles = useMemo(
    () => (isPlain || given.length < MIN_PROFILED ? [] : columns.map((it) => profile(it, given))),
    [columns, given, isPlain],
  );
  const widths = useMemo(() => {
    const some = [...given.slice(0, 50), ...given.slice(-50)];
    const letters = (it: Column) =>
      Math.max(
        it.name.length + 2,
        it.type.length,
        profiles.length ? 16 : 4,
        ...some.map((own) => text(own[it.name]).length),
      );
    return columns.map((it) => Math.ceil(Math.min(it === columns.at(-1) ? 120 : 48, letters(it)) * 7.3 + 24));
  }, [columns, given, profiles]);
  const seen = useWindow(frame, rows.length, frame.current?.querySelector("thead")?.clientHeight ?? 0);
  const items = seen.getVirtualItems();
  const gutter = isPlain ? 0 : count(rows.length).length * 7.3 + 25;

  const show = (row: number, column: number) =>
    columns[column] && rows[row] && open([columns[column].name, rows[row][columns[column].name]]);
  const move = (event: KeyboardEvent) => {
    const down =
      { ArrowDown: 1, ArrowUp: -1, PageDown: 20, PageUp: -20, End: rows.length, Home: -rows.length }[
        event.key
      ] ?? 0;
    const right = { ArrowRight: 1, ArrowLeft: -1 }[event.key] ?? 0;
    if (event.target !== frame.current || !(down || right || event.key === "Enter")) return;
    event.preventDefault();
    if (event.key === "Enter") return void show(row, column);
    const within = (it: number, end: number) => Math.max(0, Math.min(end - 1, it));
    const next: [number, number] = [within(row + down, rows.length), within(column + right, columns.length)];
    setCell(next);
    seen.scrollToIndex(next[0]);
    const heading = frame.current?.querySelectorAll("th")[next[1]];
    if (right && heading)
      frame.current?.scrollTo({
        left: heading.offsetLeft + heading.offsetWidth / 2 - frame.current.clientWidth / 2,
      });
  };
  const gap = (rows: number) => rows > 0 && <tr inert style={{ height: `${rows * ROW_HEIGHT}px` }} />;

  return (
    // biome-ignore lint/a11y/noStaticElementInteractions: the frame scrolls, and takes the keys for its table
    <div class="grid" ref={frame} tabIndex={0} onKeyDown={move}>
      <table
        aria-label="Rows"
        aria-rowcount={rows.length + 1}
        style={{ width: `${widths.reduce((a, b) => a + b, gutter)}px` }}
      >
        <colgroup>
          {[...(isPlain ? [] : [gutter]), ...widths].map((it, nth) => (
            <col key={nth} style={{ width: `${it}px` }} />
          ))}
        </colgroup>
        <thead>
          <tr aria-rowindex={1}>
            {!isPlain && <td />}
            {columns.map((it, at) => (
              <Heading
                key={at}
                at={at}
                order={order}
                setOrder={setOrder}
                looks={isNumeric(it.type) ? "number" : undefined}
              >
                <span class="heading">
                  <b title={it.name}>{it.name || "(no name)"}</b>
                  {it.type && <small title={it.type}>{it.type}</small>}
                  {profiles[at] && <Profiled {...profiles[at]} />}
                </span>
              </Heading>
            ))}
          </tr>
        </thead>
        <tbody>
          {gap(items[0]?.index ?? 0)}
          {items.map(({ index }) => (
            <tr key={index} aria-rowindex={index + 2}>
              {!isPlain && <td class="gutter">{count(index + 1)}</td>}
              {columns.map(({ name, type }, at) => {
                const value = rows[index]?.[name];
                const looks = [
                  isNumeric(type) && "number",
                  value == null && "null",
                  index === row && at === column && "chosen",
                ];
                return (
                  // biome-ignore lint/a11y/useKeyWithClickEvents: the frame takes the keys
                  <td
                    key={at}
                    class={looks.filter(Boolean).join(" ")}
                    onClick={() => setCell([index, at])}
                    onDblClick={() => show(index, at)}
                  >
                    {text(value).slice(0, MAX_SHOWN)}
                  </td>
                );
              })}
            </tr>
          ))}
          {gap(rows.length - 1 - (items.at(-1)?.index ?? rows.length))}
        </tbody>
      </table>
      {opened && (
        <Dialog title={opened[0]} close={() => open(undefined)}>
          <Code>
            {text(opened[1]).match(/^[[{]/) && typeof opened[1] === "object"
              ? (stringify(opened[1], null, 2) ?? "")
              : text(opened[1])}
          </Code>
          <div class="actions">
            <button type="button" onClick={() => open(undefined)}>
              Close
            </button>
          </div>
        </Dialog>
      )}
    </div>
  );
}
