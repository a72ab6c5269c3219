// One vertex of a pipeline's graph, with the rows that leave it.

import { useMemo } from "preact/hooks";
import type { Row } from "../../api/queries";
import { Grid } from "../../results/grid";
import { bytes, count, instant, rate } from "../../ui/format";
import { List } from "../../ui/list";
import { Badge, Card, Code, Empty, Figures, When } from "../../ui/page";
import { titleOf, type Vertex } from "./diagnosis";
import type { Load } from "./flow";
import { Rates } from "./history";

function Sample({ json }: { json: string }) {
  const { columns, rows } = useMemo(() => {
    const given: { columns: string[]; rows: (string | null)[][] } = JSON.parse(json);
    // A join's two sides may share names.
    const names = given.columns.map((it, at, all) => (all.indexOf(it) === at ? it : `${it} (${at + 1})`));
    const rows = given.rows.map((row) => Object.fromEntries(names.map((it, at) => [it, row[at]])));
    return { columns: names.map((name) => ({ name, type: "" })), rows };
  }, [json]);
  return <Grid columns={columns} rows={rows} isPlain />;
}

/** A sink's rows are those of the vertex that is `sampled`. */
export function Inspector(props: {
  vertex: Vertex;
  sampled: Vertex;
  load: Load;
  partitions: Row<"source_partitions">[];
}) {
  const { vertex, sampled, load, partitions } = props;
  return (
    <div class="inspector">
      <Card
        title={`Latest rows ${vertex.kind === "sink" ? "into" : "from"} ${titleOf(vertex)[0].replace(/^(Read|Write) /, "")}`}
        actions={
          sampled.sampled_at && (
            <small>
              <When at={sampled.sampled_at} />
            </small>
          )
        }
      >
        {sampled.sample ? (
          <Sample json={sampled.sample} />
        ) : (
          <Empty
            title={vertex.rows === null ? "A mirror's rows are in its tables" : "No rows in this run yet"}
          />
        )}
      </Card>
      {partitions.length > 0 && (
        <Card title="Partitions, the furthest behind first">
          <List
            what="partitions"
            rows={partitions}
            size={10}
            fields={(field) => [
              field.clipped("Partition", (it) => it.partition),
              {
                title: "Status",
                value: (it) => it.status,
                show: (it) => (
                  <Badge tone={it.holds_watermark ? "warn" : "plain"}>
                    {it.holds_watermark ? `${it.status}, sets the watermark` : it.status}
                  </Badge>
                ),
              },
              field.stamped("Latest event", (it) => it.latest, "minor"),
              field.figure("Unread", (it) => it.lag_bytes, bytes),
            ]}
          />
        </Card>
      )}
      <Card title="Details">
        <Figures
          of={[
            ["Rate", rate(load.rate)],
            ["Rows in this run", count(vertex.rows)],
            ["Busy", `${Math.round(load.busy * 100)}%`],
            ["State in memory", bytes(vertex.memory_bytes)],
            ["Times held back", count(vertex.stalls)],
            ["Watermark", instant(vertex.watermark)],
          ]}
        />
        <Code>{vertex.label}</Code>{" "}
      </Card>
      <Rates name={vertex.pipeline} />
    </div>
  );
}
