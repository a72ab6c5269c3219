// A lake table's files and snapshots, and what maintenance has made of them.

import { EVERY, type Row, useLook, useSystem } from "../../api/queries";
import { lookUp, quote } from "../../api/sql";
import { Chart } from "../../ui/chart";
import type { Field } from "../../ui/fields";
import { bytes, count, duration, NONE, timeOf } from "../../ui/format";
import { List } from "../../ui/list";
import { Card, Empty, Figures, Loaded, When } from "../../ui/page";

export type TableName = [catalog: string, namespace: string, name: string];

interface Snapshot {
  id: string;
  committed_at: string;
  operation: string;
  summary: Record<string, string>;
}

const metadata = ([catalog, namespace, name]: TableName, kind: string) =>
  quote(catalog, namespace, `${name}$${kind}`);
const total = (it: Snapshot, key: string) => (it.summary[key] === undefined ? null : Number(it.summary[key]));

/** The newest first. */
const useSnapshots = (table: TableName) =>
  useLook(
    ["snapshots", table],
    async () => {
      const sql = `SELECT snapshot_id::VARCHAR AS id, committed_at, operation, summary FROM ${metadata(table, "snapshots")} ORDER BY committed_at DESC LIMIT 2000`;
      const all = await lookUp<Omit<Snapshot, "summary"> & { summary: string }>(sql);
      return all.map((it): Snapshot => ({ ...it, summary: JSON.parse(it.summary) }));
    },
    EVERY.while,
  );

function Sizes({ table }: { table: TableName }) {
  const sql = `SELECT least(9, greatest(3, floor(log10(file_size_in_bytes + 1))))::INT AS power, count(*) AS files
    FROM ${metadata(table, "files")} WHERE content = 'data' GROUP BY 1`;
  const sizes = useLook(["sizes", table], () => lookUp<{ power: number; files: number }>(sql), EVERY.while);
  const powers = [3, 4, 5, 6, 7, 8, 9];
  const names = powers.map((it) => (it === 3 ? "small" : bytes(10 ** it)));
  return (
    <Card title="Data files, from each size up">
      <Loaded of={sizes}>
        {(rows) => (
          <Chart
            title="Files by size"
            x={names}
            format={(it) => (Number.isInteger(it) ? count(it) : "")}
            series={[["Files", powers.map((power) => rows.find((it) => it.power === power)?.files ?? 0)]]}
          />
        )}
      </Loaded>
    </Card>
  );
}

export function Health({ table, health }: { table: TableName; health: Row<"table_health"> }) {
  const trends = (newest: Snapshot[]) => {
    const all = newest.toReversed();
    const [x, of] = [
      all.map((it) => timeOf(it.committed_at)),
      (key: string) => all.map((it) => total(it, key)),
    ];
    if (all.length < 2)
      return (
        <Card title="Over time">
          <Empty title="No trend yet">It takes two snapshots.</Empty>
        </Card>
      );
    return (
      <>
        <Card title="Files over time">
          <Chart
            title="Files over time"
            isOverTime
            x={x}
            series={[
              ["Data", of("total-data-files")],
              ["Deletes", of("total-delete-files")],
            ]}
          />
        </Card>
        <Card title="Size over time">
          <Chart
            title="Size over time"
            isOverTime
            x={x}
            format={bytes}
            series={[["Size", of("total-files-size")]]}
          />
        </Card>
      </>
    );
  };
  return (
    <div class="pairs">
      <Loaded of={useSnapshots(table)}>{trends}</Loaded>
      <Sizes table={table} />
      <Card title="Upkeep">
        <Figures
          of={[
            ["Maintenance", health.maintenance],
            ["Optimized", <When key="at" at={health.last_optimized_at} />],
            ["Vacuumed", <When key="at" at={health.last_vacuumed_at} />],
            ["Median file", bytes(health.median_file_bytes)],
            ["Target file", bytes(health.target_file_bytes)],
            ["Small files", count(health.small_files)],
            ["Commits, last hour", count(health.commits_last_hour)],
            ["Partitions", count(health.partitions)],
            ["Deleted rows", count(health.deleted_rows)],
          ]}
        />
      </Card>
    </div>
  );
}

export function Snapshots({ table }: { table: TableName }) {
  return (
    <Card>
      <Loaded of={useSnapshots(table)}>
        {(rows) => (
          <List
            what="snapshots"
            rows={rows}
            fields={(field) => [
              field.stamped("Committed, UTC", (it) => it.committed_at),
              field.badged("Operation", (it) => it.operation),
              field.clipped("Id", (it) => it.id, "wide mono minor"),
              field.figure("Rows added", (it) => total(it, "added-records")),
              field.figure("Files added", (it) => total(it, "added-data-files")),
              field.figure("Files removed", (it) => total(it, "deleted-data-files")),
              field.figure("Rows", (it) => total(it, "total-records")),
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}

type Run = Row<"maintenance_runs">;

const change = (
  title: string,
  key: "data_files" | "delete_files" | "bytes" | "snapshots",
  format = count,
  looks = "minor",
): Field<Run> => ({
  title,
  show: (it) =>
    it[`${key}_before`] === it[`${key}_after`]
      ? NONE
      : `${format(it[`${key}_before`])} → ${format(it[`${key}_after`])}`,
  looks: `number ${looks}`,
});

export function Maintenance({ name }: { name: string }) {
  return (
    <Card>
      <Loaded of={useSystem("maintenance_runs", { table_name: name }, EVERY.while)}>
        {(rows) => (
          <List
            what="maintenance runs"
            empty="The server compacts a table and expires its snapshots when they call for it."
            rows={rows.toReversed()}
            fields={(field) => [
              field.timed("When", (it) => it.started_at, ""),
              field.clipped(
                "What",
                (it) => `${it.action}${it.is_automatic ? "" : ", by hand"}${it.error ? `: ${it.error}` : ""}`,
              ),
              change("Data files", "data_files", count, ""),
              change("Delete files", "delete_files"),
              change("Size", "bytes", bytes),
              change("Snapshots", "snapshots"),
              field.figure("Files deleted", (it) => it.files_deleted),
              field.figure("Took", (it) => it.seconds, duration),
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}
