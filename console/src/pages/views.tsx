import { Plus } from "lucide-preact";
import { get } from "../api/http";
import { EVERY, type Row, useColumns, useDeclaration, useLook, useSystem } from "../api/queries";
import { exactly, spell, type Values } from "../api/sql";
import { Rows } from "../results/result";
import { bytes, count, inEditor, path } from "../ui/format";
import { List } from "../ui/list";
import { Badge, Card, Code, Empty, Figures, Loaded, Loading, Note, Page } from "../ui/page";

const EXAMPLE = "CREATE MATERIALIZED VIEW visits AS\nSELECT url, count(*) AS clicks FROM clicks GROUP BY url";

export function Views() {
  return (
    <Page
      title="Views"
      actions={
        <a class="button primary" href={inEditor(EXAMPLE)}>
          <Plus />
          New view
        </a>
      }
    >
      <Card>
        <Loaded of={useSystem("views")}>
          {(rows) => (
            <List
              what="materialized views"
              empty="One keeps a query's result current in memory, to be looked up by key."
              rows={rows}
              fields={(field) => [
                field.linked(
                  "Name",
                  (it) => it.name,
                  (it) => path("views", it.name),
                ),
                field.badged("State", (it) => it.state),
                field.figure("Rows", (it) => it.rows, count, ""),
                field.figure("Memory", (it) => it.memory_bytes, bytes),
                field.figure("Subscribers", (it) => it.subscribers),
              ]}
            />
          )}
        </Loaded>
      </Card>
    </Page>
  );
}

function Current({ view: { name, rows: all, state } }: { view: Row<"views"> }) {
  const columns = useColumns(name).data;
  const page = useLook(
    ["rows", name],
    () => exactly<{ rows: Values[] }>(get(`${path("views", name)}/rows`)),
    EVERY.second,
    state !== "loading",
  );
  return (
    <Card title="Result">
      <Loaded of={page}>
        {({ rows }) =>
          columns ? (
            <Rows result={{ columns, rows }} empty="It has no rows">
              {all > rows.length && `the first of ${count(all)}`} <Badge>live</Badge>
            </Rows>
          ) : (
            <Loading />
          )
        }
      </Loaded>
    </Card>
  );
}

export function ViewPage({ name = "" }: { name?: string }) {
  const [found, declaration] = [
    useSystem("views", { name }, EVERY.second),
    useDeclaration("MATERIALIZED VIEW", name).data,
  ];
  const body = ([it]: Row<"views">[]) =>
    it ? (
      <>
        {it.error && (
          <Note tone="bad" title="It isn't following its sources">
            {it.error}
          </Note>
        )}
        <Figures
          of={[
            ["Rows", count(it.rows)],
            ["Memory", bytes(it.memory_bytes)],
            ["Subscribers", count(it.subscribers)],
            ["Key", it.key || "none"],
          ]}
        />
        <Current view={it} />
        {declaration && (
          <Card title="Declaration">
            <Code>{declaration}</Code>
          </Card>
        )}
      </>
    ) : (
      <Card>
        <Empty title="No such view">It has been dropped, or you may not read all of it.</Empty>
      </Card>
    );
  const actions = (
    <>
      <a class="button" href={path("pipelines", name)}>
        Pipeline
      </a>
      <a class="button" href={inEditor(`SELECT * FROM ${spell(name)} LIMIT 100`)}>
        Query
      </a>
    </>
  );
  return (
    <Page
      key={name}
      title={name}
      parent={["/views", "Views"]}
      badge={found.data?.[0] && <Badge>{found.data[0].state}</Badge>}
      actions={actions}
    >
      <Loaded of={found}>{body}</Loaded>
    </Page>
  );
}
