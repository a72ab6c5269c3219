import {
  EVERY,
  type Row,
  useColumns,
  useDeclaration,
  useLook,
  useRelations,
  useRights,
  useSystem,
} from "../../api/queries";
import { OWN, quote, run, spell } from "../../api/sql";
import { Rows } from "../../results/result";
import { Action, Ask } from "../../ui/actions";
import { bytes, count, inEditor, path } from "../../ui/format";
import { List } from "../../ui/list";
import {
  Badge,
  Card,
  Code,
  Empty,
  Figures,
  Loaded,
  Loading,
  Note,
  Page,
  Said,
  Tabs,
  When,
} from "../../ui/page";
import { Health, Maintenance, Snapshots, type TableName } from "./health";

/** A namespace may have dots, as a table's own name may. */
function useParts(name: string): TableName | undefined {
  const { data, error } = useRelations();
  const known = data?.find((it) => `lake.${it.namespace}.${it.name}` === name);
  const [, catalog = "", namespace = "", own = ""] = name.match(/^([^.]*)\.(.*)\.([^.]*)$/s) ?? [];
  return known
    ? ["lake", known.namespace, known.name]
    : data || error
      ? [catalog, namespace, own]
      : undefined;
}

function Sample({ table }: { table: TableName }) {
  const sample = useLook(
    ["sample", table],
    () => run(`${OWN}SELECT * FROM ${quote(...table)} LIMIT 1000`),
    EVERY.while,
  );
  return (
    <Card>
      <Loaded of={sample}>
        {(it) => (
          <Rows result={it} empty="It has no rows">
            {it.rows.length === 1000 && "of more"}
          </Rows>
        )}
      </Loaded>
    </Card>
  );
}

function Schema({ table }: { table: TableName }) {
  const declaration = useDeclaration("TABLE", ...table).data;
  return (
    <>
      <Card>
        <Loaded of={useColumns(...table)}>
          {(rows) => (
            <List
              what="columns"
              rows={rows}
              fields={(field) => [
                field.clipped("Name", (it) => it.name, "wide mono"),
                field.clipped("Type", (it) => it.type, "wide mono"),
                { title: "NULL", value: (it) => (it.nullable ? "allowed" : "never") },
              ]}
            />
          )}
        </Loaded>
      </Card>
      {declaration && (
        <Card title="Declaration">
          <Code>{declaration}</Code>
        </Card>
      )}
    </>
  );
}

function Part({ tab, table, health }: { tab: string; table: TableName; health: Row<"table_health"> }) {
  switch (tab) {
    case "":
      return <Health table={table} health={health} />;
    case "rows":
      return <Sample table={table} />;
    case "schema":
      return <Schema table={table} />;
    case "snapshots":
      return <Snapshots table={table} />;
    case "maintenance":
      return <Maintenance name={health.table_name} />;
    default:
      return <Empty title="There is no such page" />;
  }
}

function Upkeep({ name, table }: { name: string; table: TableName }) {
  if (!useRights("ALTER", "TABLE", ...table)("ALTER")) return null;
  return (
    <>
      {" "}
      <Action act={() => run(`OPTIMIZE ${quote(...table)}`)} done="It has been optimized">
        Optimize
      </Action>
      <Ask
        label="Vacuum"
        title={`Vacuum ${name}?`}
        act={() => run(`VACUUM ${quote(...table)}`)}
        done="It has been vacuumed"
      >
        <p>
          Snapshots that are past the table's retention expire, and the files that only they have are deleted.
        </p>
      </Ask>
    </>
  );
}

export function TablePage({ name = "", tab = "" }: { name?: string; tab?: string }) {
  const [found, table] = [useSystem("table_health", { table_name: name }), useParts(name)];
  const href = (part: string) => (part ? path("lake", name, part) : path("lake", name));
  const titles = {
    "": "Health",
    rows: "Rows",
    schema: "Schema",
    snapshots: "Snapshots",
    maintenance: "Maintenance",
  };
  const actions = table && found.data?.[0] && (
    <>
      <a class="button" href={path("lineage", name)}>
        Lineage
      </a>
      <a class="button" href={inEditor(`SELECT * FROM ${spell(...table)} LIMIT 100`)}>
        Query
      </a>
      <Upkeep name={name} table={table} />
    </>
  );
  const body = ([it]: Row<"table_health">[]) => {
    if (!it)
      return (
        <Card>
          <Empty title="No such table">It has been dropped, or you may not read all of it.</Empty>
        </Card>
      );
    const trouble = it.maintenance_error ?? it.advice;
    return (
      <>
        {trouble && (
          <Note
            tone={it.maintenance_error || it.status === "unavailable" ? "bad" : "warn"}
            title={<Said>{trouble}</Said>}
          />
        )}
        <Figures
          of={[
            ["Rows", count(it.rows)],
            ["Size", bytes(it.bytes)],
            ["Data files", count(it.data_files)],
            ["Delete files", count(it.delete_files)],
            ["Snapshots", count(it.snapshots)],
            ["Last commit", <When key="at" at={it.last_commit_at} />],
          ]}
        />
        <Tabs tabs={Object.entries(titles).map(([part, title]) => [href(part), title])} current={href(tab)} />
        {table ? <Part tab={tab} table={table} health={it} /> : <Loading />}
      </>
    );
  };
  return (
    <Page
      key={name}
      title={name}
      parent={["/lake", "Lake"]}
      badge={found.data?.[0] && <Badge>{found.data[0].status}</Badge>}
      actions={actions}
    >
      <Loaded of={found}>{body}</Loaded>
    </Page>
  );
}
