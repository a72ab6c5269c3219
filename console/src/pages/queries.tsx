import { useState } from "preact/hooks";
import { api } from "../api/http";
import { EVERY, type Row, useSystem } from "../api/queries";
import { OWN } from "../api/sql";
import { Action } from "../ui/actions";
import { count, duration, inEditor, path } from "../ui/format";
import { List } from "../ui/list";
import { Badge, Card, Code, Empty, Figures, Loaded, Note, Page, Said, When } from "../ui/page";

export type Query = Row<"queries">;

const isGoing = (it: Query) => ["running", "queued"].includes(it.state);
const isOwn = (it: Query) => it.sql.startsWith(OWN) || (it.door === "rest" && it.sql.startsWith("SHOW LOGS"));

const Cancel = ({ id, looks }: { id: string; looks?: "small" }) => (
  <Action looks={looks} act={() => api.DELETE("/api/v1/queries/{id}", { params: { path: { id } } })}>
    Cancel
  </Action>
);

export function QueryList({ rows, empty }: { rows: Query[]; empty: string }) {
  return (
    <List
      what="statements"
      empty={empty}
      rows={rows.toReversed().sort((a, b) => Number(isGoing(b)) - Number(isGoing(a)))}
      id={(it) => it.id}
      fields={(field) => [
        field.clipped(
          "SQL",
          (it) => it.sql,
          "wide mono name",
          (it) => path("queries", it.id),
        ),
        field.badged("State", (it) => it.state),
        field.clipped("User", (it) => it.user_name, "minor"),
        field.figure("Rows", (it) => it.rows),
        field.figure("Took", (it) => it.seconds, duration),
        field.timed("Started", (it) => it.started_at),
        ...(rows.some(isGoing)
          ? [field.buttons((it) => isGoing(it) && <Cancel id={it.id} looks="small" />)]
          : []),
      ]}
    />
  );
}

export function Queries() {
  const [showsOwn, setShowsOwn] = useState(false);
  const toggle = (
    <label class="toggle">
      <input type="checkbox" checked={showsOwn} onChange={() => setShowsOwn(!showsOwn)} />
      Show the console's own
    </label>
  );
  return (
    <Page title="Queries" actions={toggle}>
      <Card>
        <Loaded of={useSystem("queries")}>
          {(rows) => (
            <QueryList
              rows={rows.filter((it) => showsOwn || !isOwn(it))}
              empty="Those since the server's start are listed here, by whatever door they came."
            />
          )}
        </Loaded>
      </Card>
    </Page>
  );
}

export function QueryPage({ id = "" }: { id?: string }) {
  const [found, plan] = [
    useSystem("queries", { id }, EVERY.second),
    useSystem("query_plans", { id }).data?.[0]?.plan,
  ];
  const query = found.data?.[0];
  const body = ([it]: Query[]) =>
    it ? (
      <>
        {it.error && <Note tone="bad" title={<Said>{it.error}</Said>} />}
        <Figures
          of={[
            ["Took", duration(it.seconds)],
            ["Rows", count(it.rows)],
            ["Started", <When key="at" at={it.started_at} />],
            ["User", it.user_name],
            ["Door", it.door],
          ]}
        />
        <Card title="SQL">
          <Code>{it.sql}</Code>
        </Card>
        <Card title="Plan">
          {plan ? (
            <Code>{plan}</Code>
          ) : (
            <Empty title="No plan">
              It computed nothing, or had parameters, or read rows that are partly hidden.
            </Empty>
          )}
        </Card>
      </>
    ) : (
      <Card>
        <Empty title="No such statement">The server keeps only the latest, and only until it restarts.</Empty>
      </Card>
    );
  const actions =
    query &&
    (isGoing(query) ? (
      <Cancel id={id} />
    ) : (
      <a class="button" href={inEditor(query.sql)}>
        Open in the editor
      </a>
    ));
  return (
    <Page
      title="Statement"
      parent={["/queries", "Queries"]}
      badge={query && <Badge>{query.state}</Badge>}
      actions={actions}
    >
      <Loaded of={found}>{body}</Loaded>
    </Page>
  );
}
