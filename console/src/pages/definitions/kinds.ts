import { useLook } from "../../api/queries";
import { lookUp, quote } from "../../api/sql";

/** Each by its part of the path. */
export const KINDS = {
  "semantic-views": {
    kind: "semantic view",
    title: "Semantic views",
    about: "One says what your metrics mean, so that they can be asked for by name.",
    example:
      "CREATE SEMANTIC VIEW sales\n  TABLES (orders)\n  DIMENSIONS (orders.country)\n  METRICS (orders.revenue AS sum(total))",
  },
  retrievers: {
    kind: "retriever",
    title: "Retrievers",
    about: "One is a named search, by keywords, by a vector or by both.",
    example:
      "CREATE RETRIEVER help (question VARCHAR)\n  KEYWORD body MATCHES $question\nAS SELECT id, body FROM articles",
  },
  "object-types": {
    kind: "object type",
    title: "Object types",
    about: "One gives a table's rows as things that have a key and properties.",
    example: "CREATE OBJECT TYPE customer FROM people KEY (id) PROPERTIES (name, city)",
  },
  "link-types": {
    kind: "link type",
    title: "Link types",
    about: "One leads from the objects of one type to those of another.",
    example: "CREATE LINK TYPE placed FROM customer (id) TO purchase (buyer)",
  },
  actions: {
    kind: "action",
    title: "Actions",
    about: "One is a declared write, which applications and agents may call.",
    example:
      "CREATE ACTION close_ticket (ticket BIGINT)\nAS UPDATE tickets SET is_open = false WHERE id = $ticket",
  },
  functions: {
    kind: "function",
    title: "Functions",
    about: "One is your own logic inside SQL, written in SQL, Python or Rust.",
    example: "CREATE FUNCTION triple(n BIGINT) RETURNS BIGINT LANGUAGE sql AS $$ n * 3 $$",
  },
};

export type Tab = keyof typeof KINDS;

export const isTab = (text: string): text is Tab => Object.hasOwn(KINDS, text);

export interface Part {
  name: string;
  role: string;
  type: string | null;
  default: string | null;
  comment: string | null;
}

export const useParts = (kind: string, name: string) =>
  useLook(["parts", kind, name], () => lookUp<Part>(`DESCRIBE ${kind} ${quote(name)}`));
