import { EVERY, type Row, useSystem } from "../api/queries";
import { count, path } from "../ui/format";
import { Graph } from "../ui/graph";
import { List } from "../ui/list";
import { Card, Empty, Loaded, Note, Page } from "../ui/page";

type Edge = Row<"lineage">;

const MAX_DRAWN = 60;

/** The nearest of those that a dataset comes from, and of those that come from it. */
function around(name: string, edges: Edge[]): Set<string> {
  const reach = (from: "source" | "target", to: "source" | "target") => {
    const found = new Set([name]);
    for (const own of found)
      for (const it of edges) if (it[from] === own && found.size <= MAX_DRAWN / 2) found.add(it[to]);
    return found;
  };
  return new Set([...reach("target", "source"), ...reach("source", "target")]);
}

function Drawn({ names, edges, focus }: { names: Set<string>; edges: Edge[]; focus?: string }) {
  const box = (name: string) => {
    const [, place = "", own = name] = name.match(/^([^.:]*):(.*)$/s) ?? name.match(/^(.*)\.([^.]*)$/s) ?? [];
    return (
      <a
        class="vertex dataset"
        href={path("lineage", name)}
        title={name}
        aria-current={name === focus ? "true" : undefined}
      >
        <b>{own}</b>
        <small>{place}</small>
      </a>
    );
  };
  const within = edges.filter(
    (it) => names.has(it.source) && names.has(it.target) && it.source !== it.target,
  );
  const arrows = new Map(
    within.map((it) => [JSON.stringify([it.source, it.target]), { from: it.source, to: it.target }]),
  );
  return (
    <Graph
      title="Lineage"
      boxes={new Map([...names].map((it) => [it, box(it)]))}
      arrows={[...arrows.values()]}
      width={196}
      heightOf={() => 52}
      direction="LR"
      focus={focus}
    />
  );
}

function Columns({ name }: { name: string }) {
  return (
    <Card title="Where its columns come from">
      <Loaded of={useSystem("lineage", { target: name }, EVERY.while)}>
        {(rows) => (
          <List
            what="sources"
            empty="Nothing that you may see has written it from another table."
            rows={rows
              .filter((it) => it.source_column)
              .sort((a, b) => Number(!a.target_column) - Number(!b.target_column))}
            fields={(field) => [
              field.clipped("Column", (it) => it.target_column ?? "(which rows)", "mono"),
              field.clipped("From", (it) => `${it.source}.${it.source_column}`, "wide mono"),
              { title: "How", value: (it) => it.relation.replace("_", " "), looks: "minor" },
              field.clipped(
                "By",
                (it) => it.pipeline ?? it.statement,
                "minor",
                (it) => (it.pipeline ? path("pipelines", it.pipeline) : undefined),
              ),
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}

export function Lineage({ name }: { name?: string }) {
  const body = (edges: Edge[]) => {
    if (name) {
      const names = around(name, edges);
      const isCut = edges.some(
        (it) =>
          (it.source === name && !names.has(it.target)) || (it.target === name && !names.has(it.source)),
      );
      return (
        <>
          {isCut && <Note tone="plain" title={`Only ${MAX_DRAWN / 2} datasets are drawn on each side`} />}
          <Drawn names={names} edges={edges} focus={name} />
          <Columns name={name} />
        </>
      );
    }
    const degrees = new Map<string, [Set<string>, Set<string>]>();
    const of = (own: string) =>
      degrees.get(own) ?? (degrees.set(own, [new Set(), new Set()]).get(own) as [Set<string>, Set<string>]);
    for (const it of edges) {
      of(it.target)[0].add(it.source);
      of(it.source)[1].add(it.target);
    }
    if (degrees.size === 0)
      return (
        <Card>
          <Empty title="No lineage yet">
            It appears when a pipeline or a statement writes one table from another.
          </Empty>
        </Card>
      );
    return (
      <>
        {degrees.size <= MAX_DRAWN ? (
          <Drawn names={new Set(degrees.keys())} edges={edges} />
        ) : (
          <Note
            tone="plain"
            title={`There are ${count(degrees.size)} datasets. Choose one to see its graph.`}
          />
        )}
        <Card>
          <List
            what="datasets"
            rows={[...degrees]}
            fields={(field) => [
              field.linked(
                "Dataset",
                (it) => it[0],
                (it) => path("lineage", it[0]),
              ),
              field.figure("Sources", (it) => it[1][0].size),
              field.figure("Feeds", (it) => it[1][1].size, count, ""),
            ]}
          />
        </Card>
      </>
    );
  };
  return (
    <Page title={name ?? "Lineage"} parent={name ? ["/lineage", "Lineage"] : undefined}>
      <Loaded of={useSystem("lineage", { relation: "table" }, EVERY.while)}>{body}</Loaded>
    </Page>
  );
}
