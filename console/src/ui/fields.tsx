// The kinds of column that lists have.

import type { ComponentChildren } from "preact";
import { count, instant } from "./format";
import { Badge, Clip, When } from "./page";

export type Value = string | number | boolean | null | undefined;

export interface Field<T> {
  title: string;
  /** What it is searched and ordered by, and shown as by default. */
  value?: (row: T) => Value;
  show?: (row: T) => ComponentChildren;
  /** `wide` takes the room that is left, and `minor` goes on a narrow screen. */
  looks?: string;
}

type Text<T> = (row: T) => string | null | undefined;

export class Fields<T> {
  clipped(title: string, value: Text<T>, looks = "wide", href?: (row: T) => string | undefined): Field<T> {
    return { title, value, looks, show: (row) => <Clip href={href?.(row)}>{value(row)}</Clip> };
  }

  linked(title: string, value: Text<T>, href: (row: T) => string | undefined): Field<T> {
    return this.clipped(title, value, "wide name", href);
  }

  figure(
    title: string,
    value: (row: T) => number | null | undefined,
    format = count,
    looks = "minor",
  ): Field<T> {
    return { title, value, looks: `number ${looks}`, show: (row) => format(value(row)) };
  }

  badged(title: string, value: Text<T>): Field<T> {
    return { title, value, show: (row) => value(row) && <Badge>{value(row) ?? ""}</Badge> };
  }

  timed(title: string, value: Text<T>, looks = "minor"): Field<T> {
    return { title, value, looks, show: (row) => <When at={value(row)} /> };
  }

  stamped(title: string, value: Text<T>, looks = ""): Field<T> {
    return { title, value, looks, show: (row) => instant(value(row)) };
  }

  buttons(show: Field<T>["show"]): Field<T> {
    return { title: "Actions", show, looks: "buttons" };
  }
}
