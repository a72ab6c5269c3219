// The rows of a copy, their indexes, and how changes are applied to them.

import { stringify } from "lossless-json";
import { FreshetError } from "./wire.js";

export type Row = Record<string, unknown>;

/** An insert has no `old` row, and a delete no `new` one. */
export interface Change<T> {
  old: T | undefined;
  new: T | undefined;
}

export interface Shape {
  columns: { name: string; type: string }[];
  key: string[] | null;
}

function spell(row: Row, names: readonly string[]): string {
  return stringify(names.map((it) => row[it])) ?? "";
}

function within<K, V>(map: Map<K, V>, key: K, empty: () => V): V {
  const found = map.get(key) ?? empty();
  map.set(key, found);
  return found;
}

export class Rows {
  position: string | undefined;
  size = 0;
  readonly #identity: string[];
  /** By identity. Only a view without a key has several copies of a row. */
  readonly #held = new Map<string, Row[]>();
  /** By the spelling of their columns' names. */
  readonly #indexes = new Map<string, { names: string[]; rows: Map<string, Set<Row>> }>();

  constructor({ columns, key }: Shape, indexes: readonly (readonly string[])[]) {
    const all = columns.map((it) => it.name);
    this.#identity = key ?? all;
    for (const names of [...indexes, ...(key ? [key] : [])].map((it) => it.toSorted())) {
      const missing = names.find((it) => !all.includes(it));
      if (missing !== undefined) {
        throw new FreshetError(`the view has no column \`${missing}\` to index`);
      }
      this.#indexes.set(JSON.stringify(names), { names, rows: new Map() });
    }
  }

  all(): Row[] {
    return [...this.#held.values()].flat();
  }

  find(values: Row): Row[] {
    const names = Object.keys(values).sort();
    const index = this.#indexes.get(JSON.stringify(names));
    if (!index) {
      throw new FreshetError(
        `the copy has no index on ${names.join(", ")}`,
        undefined,
        "add one with `indexes`",
      );
    }
    return [...(index.rows.get(spell(values, names)) ?? [])];
  }

  apply(rows: Row[]): Change<Row>[] {
    const gone = new Map<string, Row[]>();
    const changes: Change<Row>[] = [];
    for (const { _op, ...row } of rows) {
      const identity = spell(row, this.#identity);
      const copies = within(this.#held, identity, () => []);
      if (_op !== "delete") {
        copies.push(row);
        changes.push({ old: gone.get(identity)?.pop(), new: row });
        this.#index(row, true);
        continue;
      }
      const old = copies.pop();
      if (!old) {
        throw new FreshetError("a change deletes a row that the copy lacks");
      }
      if (copies.length === 0) {
        this.#held.delete(identity);
      }
      within(gone, identity, () => []).push(old);
      this.#index(old, false);
    }
    const deletes = [...gone.values()].flat().map((old): Change<Row> => ({ old, new: undefined }));
    return deletes.concat(changes);
  }

  #index(row: Row, comes: boolean): void {
    this.size += comes ? 1 : -1;
    for (const { names, rows } of this.#indexes.values()) {
      const values = spell(row, names);
      const own = within(rows, values, () => new Set());
      if (comes) {
        own.add(row);
      } else if (own.delete(row) && own.size === 0) {
        rows.delete(values);
      }
    }
  }

  /** What leads from `earlier` to these, deletes first. */
  since(earlier: Rows | undefined): Change<Row>[] {
    const before = earlier ? earlier.#held : new Map<string, Row[]>();
    const changes: Change<Row>[] = [];
    for (const [identity, copies] of before) {
      for (const old of copies.slice(this.#held.get(identity)?.length ?? 0)) {
        changes.push({ old, new: undefined });
      }
    }
    for (const [identity, copies] of this.#held) {
      copies.forEach((row, nth) => {
        const old = before.get(identity)?.[nth];
        if (!old || stringify(old) !== stringify(row)) {
          changes.push({ old, new: row });
        }
      });
    }
    return changes;
  }
}
