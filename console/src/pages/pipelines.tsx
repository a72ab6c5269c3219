import { Plus } from "lucide-preact";
import { type Row, useSystem } from "../api/queries";
import { bytes, count, duration, path, rate, short } from "../ui/format";
import { List } from "../ui/list";
import { Card, Loaded, Page } from "../ui/page";
import { useRates } from "../ui/rates";
import { NoPipelines } from "./demo";

export type Pipeline = Row<"pipelines">;

const BEHIND_SECONDS = 60;

export const isBehind = (it: Pipeline) => it.state === "running" && (it.lag_seconds ?? 0) >= BEHIND_SECONDS;
export const isFailing = (it: Pipeline) =>
  it.state === "failed" || (it.state !== "stopped" && it.error !== null);

export const stateOf = (it: Pipeline) =>
  isFailing(it) && it.state !== "failed" ? "failing" : isBehind(it) ? "behind" : it.state;

/** With how fast each reads. */
export function usePipelines() {
  const [all, sources, read] = [useSystem("pipelines"), useSystem("sources"), new Map<string, number>()];
  for (const it of sources.data ?? []) read.set(it.pipeline, (read.get(it.pipeline) ?? 0) + it.records);
  const rates = useRates(Object.fromEntries(read), sources.dataUpdatedAt, 10);
  return { all, rateOf: (it: Pipeline) => (it.state === "running" ? rates(it.name) : undefined) };
}

export function PipelineList({
  rows,
  rateOf,
  size,
}: {
  rows: Pipeline[];
  rateOf: (it: Pipeline) => number | undefined;
  size?: number;
}) {
  return (
    <List
      what="pipelines"
      rows={rows}
      size={size}
      fields={(field) => [
        field.linked(
          "Name",
          (it) => it.name,
          (it) => path("pipelines", it.name),
        ),
        field.badged("State", stateOf),
        field.figure("Reading", rateOf, rate),
        field.figure("Lag", (it) => it.lag_seconds, duration, ""),
        field.figure("Written", (it) => it.rows_written, short),
        field.figure("Rejected", (it) => it.rows_rejected, count),
        field.figure("State size", (it) => it.state_bytes, bytes),
        field.timed("Started", (it) => it.started_at),
      ]}
    />
  );
}

export function Pipelines() {
  const { all, rateOf } = usePipelines();
  return (
    <Page
      title="Pipelines"
      actions={
        <a class="button primary" href="/sql">
          <Plus />
          New pipeline
        </a>
      }
    >
      <Loaded of={all}>
        {(rows) =>
          rows.length ? (
            <Card>
              <PipelineList rows={rows} rateOf={rateOf} />
            </Card>
          ) : (
            <NoPipelines />
          )
        }
      </Loaded>
    </Page>
  );
}
