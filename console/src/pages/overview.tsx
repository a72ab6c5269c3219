import { EVERY, useSystem } from "../api/queries";
import { count, duration, path, rate, sentence, several, sum } from "../ui/format";
import { List } from "../ui/list";
import { Badge, Card, Figures, Loaded, Note, Page, type Tone } from "../ui/page";
import { NoPipelines } from "./demo";
import { isBehind, isFailing, type Pipeline, PipelineList, usePipelines } from "./pipelines";

interface Concern {
  tone: Tone;
  kind: string;
  name: string;
  href: string;
  why: string;
}

/** The worst first. What the viewer may not see is left out. */
function useConcerns(pipelines: Pipeline[]): Concern[] {
  const [views, streams, jobs] = [
    useSystem("views", {}, EVERY.while),
    useSystem("streams", {}, EVERY.while),
    useSystem("jobs", {}, EVERY.while),
  ];
  const [tables, all] = [useSystem("lake_tables", {}, EVERY.while), [] as Concern[]];
  const add = (
    tone: Tone,
    kind: string,
    name: string,
    why: string | null | false,
    ...href: Parameters<typeof path>
  ) => why && all.push({ tone, kind, name, why: sentence(why), href: path(...href) });
  for (const it of pipelines) {
    const rejected = it.state === "running" && it.rows_rejected;
    add("bad", "pipeline", it.name, isFailing(it) && (it.error ?? "it has failed"), "pipelines", it.name);
    add(
      "warn",
      "pipeline",
      it.name,
      isBehind(it) ? `it is ${duration(it.lag_seconds)} behind` : it.warning,
      "pipelines",
      it.name,
    );
    add(
      "warn",
      "pipeline",
      it.name,
      rejected ? `it has rejected ${several(rejected, "record")}` : null,
      "pipelines",
      it.name,
      "rejects",
    );
  }
  for (const it of views.data ?? [])
    add("warn", "view", it.name, it.state === "stale" && (it.error ?? "it is stale"), "views", it.name);
  for (const it of streams.data ?? []) add("bad", "stream", it.name, it.error, "streams", it.name);
  for (const it of jobs.data ?? [])
    add(
      "bad",
      "job",
      it.name,
      it.state === "failed" && (it.error ?? "its last run has failed"),
      "jobs",
      it.name,
    );
  for (const it of tables.data ?? []) {
    const isLeft = it.status === "unavailable" || it.maintenance !== "auto";
    add(
      it.status === "unavailable" ? "bad" : "warn",
      "table",
      it.table_name,
      it.maintenance_error ?? (isLeft && it.advice),
      "lake",
      it.table_name,
    );
  }
  return all.sort((a, b) => Number(b.tone === "bad") - Number(a.tone === "bad"));
}

export function Overview() {
  const { all, rateOf } = usePipelines();
  const concerns = useConcerns(all.data ?? []);
  const body = (rows: Pipeline[]) => {
    const [running, behind, failing] = [
      rows.filter((it) => it.state === "running"),
      rows.filter(isBehind),
      rows.filter(isFailing),
    ];
    const attention = concerns.length > 0 && (
      <Card title="Needs attention">
        <List
          what="concerns"
          rows={concerns}
          size={8}
          fields={(field) => [
            { title: "Kind", value: (it) => it.kind, show: (it) => <Badge tone={it.tone}>{it.kind}</Badge> },
            {
              ...field.linked(
                "Name",
                (it) => it.name,
                (it) => it.href,
              ),
              looks: "name",
            },
            field.clipped("Why", (it) => it.why),
          ]}
        />
      </Card>
    );
    if (rows.length === 0) {
      return (
        <>
          <NoPipelines />
          {attention}
        </>
      );
    }
    const busiest = rows.toSorted((a, b) => Number(b.state === "running") - Number(a.state === "running"));
    return (
      <>
        <Figures
          of={[
            ["Running", `${count(running.length)} of ${count(rows.length)}`],
            ["Behind", count(behind.length), behind.length > 0 && "warn"],
            ["Failing", count(failing.length), failing.length > 0 && "bad"],
            [
              "Rows read",
              rate(running.some((it) => rateOf(it) !== undefined) ? sum(running, rateOf) : undefined),
            ],
          ]}
        />
        {attention || <Note tone="good" title="Nothing needs attention" />}
        <Card title="Pipelines">
          <PipelineList rows={busiest} rateOf={rateOf} size={10} />
        </Card>
      </>
    );
  };
  return (
    <Page title="Overview">
      <Loaded of={all}>{body}</Loaded>
    </Page>
  );
}
