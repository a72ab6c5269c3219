// A pipeline's graph, live.

import { ArrowDownToLine, ArrowUpFromLine, Cog } from "lucide-preact";
import { useState } from "preact/hooks";
import { api, data } from "../../api/http";
import { EVERY, useLook, useSystem, useViewer } from "../../api/queries";
import { bytes, instant, rate, short } from "../../ui/format";
import { type Arrow, Graph } from "../../ui/graph";
import { Card, Code, Loaded, Loading, Note, Said } from "../../ui/page";
import { useRates } from "../../ui/rates";
import type { Pipeline } from "../pipelines";
import { diagnose, inputsOf, LATE, titleOf, type Vertex } from "./diagnosis";
import { Inspector } from "./inspector";

const RATE_SECONDS = 10;

export interface Load {
  rate?: number;
  /** The share of its workers' time that it takes. */
  busy: number;
  isHeld: boolean;
}

/** It has no state and no time of its own, so one line says all. */
const isSlight = (it: Vertex) => it.kind === "operator" && /^(Project|Filter)\b/.test(it.label);

function Box(props: {
  vertex: Vertex;
  load: Load;
  isChosen: boolean;
  isAtFault: boolean;
  choose: () => void;
}) {
  const { vertex, load } = props;
  const Icon = vertex.kind === "source" ? ArrowUpFromLine : vertex.kind === "sink" ? ArrowDownToLine : Cog;
  const [title, rest] = titleOf(vertex);
  const facts = [
    vertex.rows !== null && (vertex.rows === 1 ? "1 row" : `${short(vertex.rows)} rows`),
    vertex.memory_bytes > 0 && `${bytes(vertex.memory_bytes)} state`,
    vertex.watermark && `watermark ${instant(vertex.watermark).slice(11)}`,
    Boolean(vertex.backlog_bytes) && `${bytes(vertex.backlog_bytes)} waiting`,
  ];
  return (
    <button
      type="button"
      class={`vertex ${vertex.kind} ${props.isAtFault ? "at-fault" : ""}`}
      aria-pressed={props.isChosen}
      onClick={props.choose}
    >
      <span class="vertex-head">
        <Icon />
        <b>{title}</b>
        {isSlight(vertex) && <span class="vertex-rest">{rest}</span>}
        {load.isHeld ? (
          <small class="warn">held back</small>
        ) : (
          load.busy >= 0.01 && <small>{Math.round(load.busy * 100)}% busy</small>
        )}
      </span>
      {!isSlight(vertex) && (
        <>
          <span class="vertex-rest">{rest}</span>
          <small>{facts.filter(Boolean).join(" · ")}</small>
        </>
      )}
      <i style={{ width: `${Math.min(1, load.busy) * 100}%` }} />
    </button>
  );
}

/** One that doesn't run has no graph. */
function Plan({ name }: { name: string }) {
  const sql = useSystem("versions", { pipeline: name }, EVERY.while).data?.find((it) => it.is_current)?.sql;
  const plan = useLook(
    ["plan", sql],
    () => data(api.POST("/api/v1/validate", { body: { sql: sql ?? "" } })),
    undefined,
    Boolean(sql),
  );
  return plan.data ? (
    <Card title="Plan">
      <Code>{plan.data.lines.map((it) => it.plan).join("\n")}</Code>
    </Card>
  ) : null;
}

export function Flow({ pipeline }: { pipeline: Pipeline }) {
  const where = { pipeline: pipeline.name };
  const [seen, now] = [useSystem("graph", where, EVERY.second), useViewer()?.now ?? ""];
  const [graph, partitions] = [
    seen.data ?? [],
    useSystem("source_partitions", where, EVERY.second).data ?? [],
  ];
  const [chosen, choose] = useState<string>();
  const counters = graph.flatMap((it) => [
    [it.id, it.rows ?? (it.kind === "source" ? pipeline.rows_read : pipeline.rows_written) ?? 0],
    [`${it.id} seconds`, it.seconds],
    [`${it.id} stalls`, it.stalls],
  ]);
  const rates = useRates(
    { ...Object.fromEntries(counters), [LATE]: pipeline.rows_late ?? 0 },
    seen.dataUpdatedAt,
    RATE_SECONDS,
  );
  const finding = diagnose({ pipeline, graph, partitions, rate: rates, now });
  const loadOf = (it: Vertex): Load => ({
    rate: rates(it.id),
    busy: (rates(`${it.id} seconds`) ?? 0) / (pipeline.parallelism ?? 1),
    isHeld: Boolean(rates(`${it.id} stalls`)) || (it.kind === "source" && graph.some((own) => own.is_full)),
  });

  const drawn = () => {
    const last = graph.findLast((it) => it.kind === "sink");
    const shown = [chosen, finding?.at, last?.id]
      .map((id) => graph.find((it) => it.id === id))
      .find(Boolean) as Vertex;
    const box = (it: Vertex) => (
      <Box
        vertex={it}
        load={loadOf(it)}
        isChosen={it === shown}
        isAtFault={it.id === finding?.at && finding.tone !== "plain"}
        choose={() => choose(it.id)}
      />
    );
    const arrow = (from: Vertex, to: Vertex): Arrow => ({
      from: from.id,
      to: to.id,
      looks: rates(from.id) ? "flows" : undefined,
      label: (
        <button
          type="button"
          aria-label={`${rate(rates(from.id))} from ${titleOf(from)[0]}: show its rows`}
          onClick={() => choose(from.id)}
        >
          {rate(rates(from.id))}
        </button>
      ),
    });
    const arrows = graph.flatMap((to) =>
      graph.filter((from) => inputsOf(to).includes(from.id)).map((from) => arrow(from, to)),
    );
    const feeder = shown.kind === "sink" ? graph.find((it) => inputsOf(shown).includes(it.id)) : shown;
    return (
      <div class="flow">
        <Graph
          title="The pipeline's graph"
          boxes={new Map(graph.map((it) => [it.id, box(it)]))}
          arrows={arrows}
          width={340}
          heightOf={(id) => (graph.some((it) => it.id === id && isSlight(it)) ? 34 : 74)}
          direction="TB"
        />
        <Inspector
          vertex={shown}
          load={loadOf(shown)}
          sampled={feeder ?? shown}
          partitions={partitions.filter((it) => it.id === shown.id)}
        />
      </div>
    );
  };
  return (
    <>
      <div role="status" class="finding">
        {finding && (
          <Note tone={finding.tone} title={finding.title}>
            <Said>{finding.detail}</Said>
          </Note>
        )}
      </div>
      <Loaded of={seen}>
        {() =>
          graph.length ? drawn() : pipeline.state === "running" ? <Loading /> : <Plan name={pipeline.name} />
        }
      </Loaded>
    </>
  );
}
