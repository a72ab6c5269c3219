// Why a pipeline gives no output.

import type { Row } from "../../api/queries";
import { bytes, duration, instant, secondsBetween, several, sum } from "../../ui/format";
import type { Tone } from "../../ui/page";
import type { Pipeline } from "../pipelines";

export type Vertex = Row<"graph">;
type Partition = Row<"source_partitions">;

export interface Finding {
  tone: Tone;
  title: string;
  /** It may have code between backticks. */
  detail: string;
  /** The vertex that is at fault. */
  at?: string;
}

export interface Seen {
  pipeline: Pipeline;
  graph: Vertex[];
  partitions: Partition[];
  /** Of a vertex's rows. Unknown at first. */
  rate: (id: string) => number | undefined;
  now: string;
}

/** Stands for the late rows among the rates. */
export const LATE = "late rows";

export const inputsOf = (it: Vertex) => it.inputs.split("\n").filter(Boolean);

/** Its first word or words, and the rest of its first line. */
export function titleOf({ label }: Vertex): [string, string] {
  const [, title = "", rest = ""] = label.match(/^(Read \S+?(?=:? )|[^\s:]+):?\s*(.*)/) ?? [];
  const target = title === "Write" && rest.match(/ (?:table|view|stream|topic) ([^\s,]+)/)?.[1];
  return [target ? `Write ${target}` : title, rest];
}

function ofState({ state, error, restarts }: Pipeline): Finding | undefined {
  if (state === "failed")
    return { tone: "bad", title: "It has failed", detail: error ?? "Its logs say why." };
  if (state === "stopped")
    return {
      tone: "plain",
      title: "It is stopped",
      detail: "It goes on from its last checkpoint when it is started.",
    };
  if (state === "finished")
    return {
      tone: "good",
      title: "It has finished",
      detail: "Its input has ended, and all of it is committed.",
    };
  if (error)
    return {
      tone: "bad",
      title: restarts ? `It is failing, and has restarted ${several(restarts, "time")}` : "It is failing",
      detail: error,
    };
  return state === "starting"
    ? {
        tone: "plain",
        title: "It is starting",
        detail: "It is restoring its state, and reaching its sources.",
      }
    : undefined;
}

function heldBack({ partitions, now }: Seen): Finding | undefined {
  const time = (it: Partition) => (it.latest ? Date.parse(it.latest) : Number.NEGATIVE_INFINITY);
  const [holder] = partitions.filter((it) => it.holds_watermark).sort((a, b) => time(a) - time(b) || 0);
  const ahead = partitions.filter((it) => it.latest).sort((a, b) => time(b) - time(a))[0];
  if (!holder || !ahead?.latest || time(ahead) <= time(holder)) return undefined;
  const own = holder.latest
    ? `Its latest event is of ${instant(holder.latest)}, ${duration(secondsBetween(holder.latest, ahead.latest))} before that of \`${ahead.partition}\`.`
    : "It has given no event yet.";
  const next = holder.idle_at
    ? `It is silent, and stops counting in ${duration(Math.max(1, Math.round(secondsBetween(now, holder.idle_at))))}. A shorter \`idle_timeout\` ends such waits sooner.`
    : `It has ${bytes(holder.lag_bytes)} yet to be read.`;
  const title = `The partition ${holder.partition} of ${holder.source} holds the watermark back`;
  return {
    tone: "warn",
    title,
    detail: `${own} No window closes until it gets further. ${next}`,
    at: holder.id,
  };
}

/** Whether it keeps rows until the watermark passes them. */
const waits = ({ label }: Vertex) =>
  label.startsWith("Join")
    ? label.startsWith("Join: ASOF")
    : /freed (as the watermark|only when the input ends)/.test(label);

/** In the graph's order, which has inputs first. */
function upstream(graph: Vertex[], sink: Vertex): Vertex[] {
  const ids = new Set([sink.id]);
  for (const id of ids)
    for (const input of graph.filter((it) => it.id === id).flatMap(inputsOf)) ids.add(input);
  return graph.filter((it) => ids.has(it.id));
}

function ofRejects({ pipeline, rate }: Seen, hasWritten: boolean): Finding | undefined {
  if (rate(LATE)) {
    const detail =
      "Their windows have closed, so they are dropped. A longer delay in `WATERMARK` keeps windows open for longer.";
    return { tone: "warn", title: "Its rows come too late", detail };
  }
  if (hasWritten || !pipeline.rows_rejected) return undefined;
  const isAll = pipeline.rows_rejected >= (pipeline.rows_read ?? 0);
  return isAll
    ? {
        tone: "bad",
        title: "Every record has been rejected",
        detail: "The tab Rejects says what is wrong with them.",
      }
    : undefined;
}

/** Why a sink takes no rows. */
function ofSink(seen: Seen, sink: Vertex): Finding | undefined {
  const { pipeline, rate } = seen;
  const own = upstream(seen.graph, sink);
  const sources = own.filter((it) => it.kind === "source");
  const isReading = sources.some((it) => rate(it.id));
  const rejected = ofRejects(seen, Boolean(sink.rows || pipeline.rows_written));
  if (rejected) return rejected;
  if (sum(sources, (it) => it.rows) === 0 && !pipeline.rows_read) {
    return {
      tone: "plain",
      title: "Nothing has arrived yet",
      detail: "Its sources can be reached, and have no records for it.",
    };
  }

  const feeders = (it: Vertex) => own.filter((other) => inputsOf(it).includes(other.id));
  const isDam = (it: Vertex) =>
    feeders(it).some((from) => (from.rows && !it.rows) || (rate(from.id) && !rate(it.id)));
  const dam = own.find((it) => it.kind === "operator" && isDam(it));
  if (dam && !waits(dam)) {
    const hint = pipeline.rows_rejected ? ". The tab Rejects has those on which an expression failed." : "";
    const detail = `It has taken ${several(
      sum(feeders(dam), (it) => it.rows),
      "row",
    )}: \`${titleOf(dam).join(" ")}\`${hint}`;
    return {
      tone: "warn",
      title: `No row ${dam.rows ? "is getting" : "has got"} past ${titleOf(dam)[0]}`,
      detail,
      at: dam.id,
    };
  }
  const window = dam ?? own.find(waits);
  if (!window)
    return isReading
      ? undefined
      : { tone: "good", title: "It is caught up", detail: "No new records have come in the last seconds." };
  const watermark = sources.flatMap((it) => it.watermark ?? []).sort()[0];
  const advice = isReading
    ? ""
    : " No events are coming. With `idle_advance = true`, the clock closes windows then.";
  const detail = `A window closes once the watermark passes its end, and ${watermark ? `that is at ${instant(watermark)}` : "there is none yet"}.${advice}`;
  const partitions = seen.partitions.filter((it) => sources.some((source) => source.id === it.id));
  return (
    heldBack({ ...seen, partitions }) ?? {
      tone: "plain",
      title: "Its windows are waiting for later events",
      detail,
      at: window.id,
    }
  );
}

/** Nothing, while rows come out. */
export function diagnose(seen: Seen): Finding | undefined {
  const { pipeline, graph, rate } = seen;
  const early = ofState(pipeline);
  if (early) return early;
  const full = graph.find((it) => it.is_full);
  if (full) {
    const detail = `It has ${bytes(full.backlog_bytes)} yet to send, and nothing is read until that is less.`;
    return { tone: "warn", title: "A sink is holding it up", detail, at: full.id };
  }
  if (pipeline.warning)
    return { tone: "warn", title: "Its database needs attention", detail: pipeline.warning };
  const sinks = graph.filter((it) => it.kind === "sink" && it.rows !== null);
  const findings = sinks.filter((it) => rate(it.id) === 0).map((it) => ofSink(seen, it));
  const isTrouble = (it?: Finding) => it?.tone === "warn" || it?.tone === "bad";
  return findings.find(isTrouble) ?? (findings.length === sinks.length ? findings[0] : undefined);
}
