import type { CompletionContext, CompletionResult } from "@codemirror/autocomplete";
import { PostgreSQL, SQLDialect, sql } from "@codemirror/lang-sql";
import { syntaxTree } from "@codemirror/language";
import { cache, columnsOf, type Relation } from "../api/queries";
import { lookUp, spell } from "../api/sql";

const KEYWORDS = `all alter and as asc asof between by case cast connection copy create cross delete desc describe distinct drop else end
  except exists explain filter for from full generated always grant group having if in index inner insert intersect interval into is job join
  key left like limit materialized merge metadata mirror not offset on optimize or order outer over partition partitioned pipeline primary
  qualify replace revoke right secret select set show stream table then to type union update using vacuum values view watermark when where with`;
const TYPES =
  "bigint boolean bytea date decimal double int real smallint struct text time timestamp timestamptz varchar";
const MAX_DESCRIBED = 12;

const dialect = SQLDialect.define({
  ...PostgreSQL.spec,
  keywords: KEYWORDS.replace(/\s+/g, " "),
  types: TYPES,
  builtin: "tumble hop session changes",
  doubleDollarQuotedStrings: false,
});

/** Where the last statement of a script begins, and its first word. */
export function lastStatement(script: string): { at: number; word: string } {
  const at =
    dialect.language.parser
      .parse(script)
      .topNode.getChildren("Statement")
      .findLast((it) => it.to - it.from > 1)?.from ?? 0;
  return {
    at,
    word:
      script
        .slice(at)
        .match(/^[(\s]*(\w+)/)?.[1]
        ?.toLowerCase() ?? "",
  };
}

/** The columns of the tables that the script names, and the functions. */
async function complete(context: CompletionContext, relations: Relation[]): Promise<CompletionResult | null> {
  const word = context.matchBefore(/\w*/);
  const isInText = /String|Comment/.test(syntaxTree(context.state).resolveInner(context.pos, -1).name);
  if (!word || isInText || (word.from === word.to && !context.explicit)) return null;
  const words = new Set(context.state.doc.toString().split(/\W+/));
  const named = relations.filter(
    (it) => words.has(it.name) && (it.namespace === "public" || words.has(it.namespace)),
  );
  const described = named
    .slice(0, MAX_DESCRIBED)
    .map((it) => cache.fetchQuery(columnsOf([it.namespace, it.name])).catch(() => []));
  const listing = {
    queryKey: ["functions"],
    queryFn: () => lookUp<{ name: string }>("SHOW FUNCTIONS"),
    staleTime: Number.POSITIVE_INFINITY,
  };
  const functions = context.matchBefore(/\.\w*/) ? [] : await cache.fetchQuery(listing).catch(() => []);
  const columns = (await Promise.all(described))
    .flat()
    .map((it) => ({ label: it.name, apply: spell(it.name), detail: it.type, boost: 2 }));
  return {
    from: word.from,
    options: [...columns, ...functions.map((it) => ({ label: it.name, detail: "function", boost: -1 }))],
    validFor: /^\w*$/,
  };
}

export function language(relations: Relation[]) {
  const tables = (namespace: string) =>
    relations
      .filter((it) => it.namespace === namespace)
      .map((it) => ({ label: it.name, apply: spell(it.name), detail: "table" }));
  const plain = [...new Set(relations.map((it) => it.namespace))].filter((it) => /^[a-z]\w*$/.test(it));
  const namespaces = Object.fromEntries(plain.map((it) => [it, tables(it)]));
  return [
    sql({
      dialect,
      upperCaseKeywords: true,
      schema: { ...namespaces, lake: namespaces },
      defaultSchema: "public",
    }),
    dialect.language.data.of({ autocomplete: (context: CompletionContext) => complete(context, relations) }),
  ];
}
