// A table of objects, with a search, an order and pages.

import { ChevronDown, ChevronLeft, ChevronRight, ChevronUp } from "lucide-preact";
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { type Field, Fields, type Value } from "./fields";
import { count } from "./format";
import { Empty } from "./page";

const compare = (a: Value, b: Value) =>
  typeof a === "string" || typeof b === "string"
    ? String(a ?? "").localeCompare(String(b ?? ""), "en", { numeric: true })
    : Number(a ?? -1) - Number(b ?? -1);

export type Order = { at: number; sign: 1 | -1 } | undefined;

export function Heading(props: {
  at: number;
  order: Order;
  setOrder: (order: Order) => void;
  looks?: string;
  children: ComponentChildren;
}) {
  const sign = props.order?.at === props.at ? props.order.sign : 0;
  const next = (): Order => (sign < 0 ? undefined : { at: props.at, sign: sign ? -1 : 1 });
  return (
    <th
      scope="col"
      class={props.looks}
      aria-sort={sign ? (sign > 0 ? "ascending" : "descending") : undefined}
    >
      <button type="button" onClick={() => props.setOrder(next())}>
        {props.children}
        {sign !== 0 && (sign > 0 ? <ChevronUp /> : <ChevronDown />)}
      </button>
    </th>
  );
}

export function Search({ what, value, set }: { what: string; value: string; set: (value: string) => void }) {
  const label = `Search ${what}`;
  return (
    <input
      type="search"
      aria-label={label}
      placeholder={label}
      value={value}
      onInput={(it) => set(it.currentTarget.value)}
    />
  );
}

export function List<T>(props: {
  /** In the plural. */
  what: string;
  rows: T[];
  fields: (field: Fields<T>) => Field<T>[];
  empty?: ComponentChildren;
  size?: number;
  /** A row keeps its open dialog while others come and go. */
  id?: (row: T) => string;
}) {
  const { what, rows, size = 50 } = props;
  const fields = props.fields(new Fields());
  const [search, setSearch] = useState("");
  const [order, setOrder] = useState<Order>();
  const [wanted, setPage] = useState(0);
  if (rows.length === 0) return <Empty title={`No ${what}`}>{props.empty}</Empty>;

  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  const has = (row: T, word: string) =>
    fields.some((it) =>
      String(it.value?.(row) ?? "")
        .toLowerCase()
        .includes(word),
    );
  const found = rows.filter((row) => words.every((word) => has(row, word)));
  const by = order && fields[order.at]?.value;
  if (by) found.sort((a, b) => order.sign * compare(by(a), by(b)));
  const page = Math.max(0, Math.min(wanted, Math.ceil(found.length / size) - 1));
  const [first, end] = [page * size, Math.min(found.length, (page + 1) * size)];

  return (
    <div class="list">
      {(rows.length > 10 || search) && (
        <div class="list-bar">
          <Search what={what} value={search} set={setSearch} />
          <span>
            {found.length > size
              ? `${count(first + 1)}–${count(end)} of ${count(found.length)}`
              : count(found.length)}
          </span>
          {found.length > size && (
            <>
              <button
                type="button"
                class="icon"
                aria-label={`Earlier ${what}`}
                disabled={page === 0}
                onClick={() => setPage(page - 1)}
              >
                <ChevronLeft />
              </button>
              <button
                type="button"
                class="icon"
                aria-label={`More ${what}`}
                disabled={end === found.length}
                onClick={() => setPage(page + 1)}
              >
                <ChevronRight />
              </button>
            </>
          )}
        </div>
      )}
      <div class="scrolls" tabIndex={0}>
        <table aria-label={what}>
          <thead>
            <tr>
              {fields.map((it, at) =>
                it.value ? (
                  <Heading key={at} at={at} order={order} setOrder={setOrder} looks={it.looks}>
                    {it.title}
                  </Heading>
                ) : (
                  <th key={at} scope="col" class={it.looks}>
                    <span class={it.looks?.includes("buttons") ? "unseen" : undefined}>{it.title}</span>
                  </th>
                ),
              )}
            </tr>
          </thead>
          <tbody>
            {found.slice(first, end).map((row, nth) => (
              <tr key={props.id?.(row) ?? nth}>
                {fields.map((it, at) => (
                  <td key={at} class={it.looks}>
                    {it.show ? it.show(row) : it.value?.(row)}
                  </td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      {found.length === 0 && <Empty title="Nothing matches" />}
    </div>
  );
}
