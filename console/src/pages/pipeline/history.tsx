// What a pipeline has done: over time, by checkpoint, by version, and by mirrored table.

import { api, named } from "../../api/http";
import { EVERY, type Row, useLook, useSystem } from "../../api/queries";
import { lookUp, quote } from "../../api/sql";
import { Ask, Input } from "../../ui/actions";
import { Chart } from "../../ui/chart";
import { bytes, count, duration, path, rate, timeOf } from "../../ui/format";
import { List } from "../../ui/list";
import { Badge, Card, Code, Empty, Loaded, When } from "../../ui/page";

type Named = { name: string };

export function Rates({ name }: Named) {
  const rows = useSystem("pipeline_trends", { pipeline: name }).data ?? [];
  if (rows.length < 3) return null;
  const x = rows.map((it) => timeOf(it.at));
  const growth = (key: "rows_read" | "rows_written") =>
    rows.map((it, nth) => {
      const more = it[key] - (rows[nth - 1]?.[key] ?? Number.NaN);
      return more >= 0 ? more / ((x[nth] ?? 0) - (x[nth - 1] ?? 0)) : null;
    });
  return (
    <Card title="Rows a second">
      <Chart
        title="Rows a second"
        isOverTime
        x={x}
        format={rate}
        series={[
          ["Read", growth("rows_read")],
          ["Written", growth("rows_written")],
        ]}
      />
    </Card>
  );
}

export function Trends({ name }: Named) {
  const charts = (rows: Row<"pipeline_trends">[]) => {
    if (rows.length < 3)
      return (
        <Card>
          <Empty title="Too early to tell">
            A point is taken every five seconds while it runs, and kept for half an hour.
          </Empty>
        </Card>
      );
    const x = rows.map((it) => timeOf(it.at));
    return (
      <div class="pairs">
        <Card title="Lag">
          <Chart
            title="Lag over time"
            isOverTime
            x={x}
            format={duration}
            series={[["Lag", rows.map((it) => it.lag_seconds)]]}
          />
        </Card>
        <Rates name={name} />
        <Card title="Unread input">
          <Chart
            title="Unread bytes"
            isOverTime
            x={x}
            format={(it) => (Number.isInteger(it) ? bytes(it) : "")}
            series={[["Unread", rows.map((it) => it.lag_bytes)]]}
          />
        </Card>
      </div>
    );
  };
  return <Loaded of={useSystem("pipeline_trends", { pipeline: name })}>{charts}</Loaded>;
}

export function Checkpoints({ name }: Named) {
  return (
    <Card>
      <Loaded of={useSystem("checkpoints", { pipeline: name })}>
        {(rows) => (
          <List
            what="checkpoints"
            empty="One is taken only after a change, and those from before the server's start aren't listed."
            rows={rows.toReversed()}
            fields={(field) => [
              field.figure("Number", (it) => it.checkpoint, count, ""),
              field.timed("Taken", (it) => it.started_at, "wide"),
              field.figure("Took", (it) => it.seconds, duration, ""),
              field.figure("State", (it) => it.state_bytes, bytes),
              field.figure("Read", (it) => it.rows_read),
              field.figure("Written", (it) => it.rows_written),
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}

function RollBack({
  name,
  to,
  what,
}: Named & { to: { version?: number; savepoint?: string }; what: string }) {
  const act = () => api.POST("/api/v1/pipelines/{name}/rollback", { ...named(name), body: to });
  return (
    <Ask
      label="Roll back"
      looks="small danger"
      title={`Roll back to ${what}?`}
      act={act}
      done={`Rolled back to ${what}`}
    >
      <p>
        Its SQL, its state and its lake tables go back to then, and it reads its input again from there. What
        it has sent to other systems stays.
      </p>
    </Ask>
  );
}

export function Versions({ name }: Named) {
  const save = ({ savepoint = "" }) =>
    api.POST("/api/v1/pipelines/{name}/savepoints", { ...named(name), body: { name: savepoint } });
  const version = (it: Row<"versions">) => (
    <Card
      key={it.version}
      title={`Version ${it.version}`}
      actions={
        <>
          <small>
            by {it.deployed_by}, <When at={it.deployed_at} />
          </small>
          {it.is_current && <Badge>current</Badge>}
          {it.can_roll_back_to && !it.is_current && (
            <RollBack name={name} to={{ version: it.version }} what={`version ${it.version}`} />
          )}
        </>
      }
    >
      <Code>{it.sql}</Code>
    </Card>
  );
  const take = (
    <Ask
      label="Take a savepoint"
      looks="small"
      title="Take a savepoint"
      act={save}
      done="The savepoint is taken"
    >
      <Input label="Name" name="savepoint" />
    </Ask>
  );
  return (
    <>
      <Loaded of={useSystem("versions", { pipeline: name }, EVERY.while)}>
        {(rows) => rows.toSorted((a, b) => b.version - a.version).map(version)}
      </Loaded>
      <Card title="Savepoints" actions={take}>
        <Loaded of={useSystem("savepoints", { pipeline: name }, EVERY.while)}>
          {(rows) => (
            <List
              what="savepoints"
              rows={rows}
              id={(it) => it.name ?? ""}
              fields={(field) => [
                field.clipped("Name", (it) => it.name),
                field.figure("Version", (it) => it.version),
                field.timed("Taken", (it) => it.created_at),
                field.buttons(
                  (it) => it.name && <RollBack name={name} to={{ savepoint: it.name }} what={it.name} />,
                ),
              ]}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}

interface Mirrored {
  source: string;
  table: string;
  state: string;
  detail: string | null;
}

export function MirroredTables({ name }: Named) {
  const tables = useLook(
    ["mirrored", name],
    () => lookUp<Mirrored>(`SHOW TABLES OF PIPELINE ${quote(name)}`),
    EVERY.moment,
  );
  return (
    <Card>
      <Loaded of={tables}>
        {(rows) => (
          <List
            what="tables"
            empty="They are listed from the first checkpoint on."
            rows={rows}
            fields={(field) => [
              field.linked(
                "Table",
                (it) => it.table,
                (it) => path("lake", it.table),
              ),
              field.clipped("From", (it) => it.source, "minor"),
              field.badged("State", (it) => it.state),
              field.clipped("Detail", (it) => it.detail, "minor"),
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}
