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

/** Nothing, while rows come out. */
export function diagnose(seen: Seen): Finding | undefined {
  const { pipeline, graph, rate } = seen;
  const early = ofState(pipeline);
  if (early) return early;
  const full = graph.find((it) => it.is_full);
  if (full)
    return {
      tone: "warn",
      title: "A sink is holding it up",
      detail: `It has ${bytes(full.backlog_bytes)} yet to send, and nothing is read until that is less.`,
      at: full.id,
    };
  if (pipeline.warning)
    return { tone: "warn", title: "Its database needs attention", detail: pipeline.warning };

  const counted = (kind: string) => graph.filter((it) => it.kind === kind && it.rows !== null);
  const [sources, sinks] = [counted("source"), counted("sink")];
  if (sinks.length === 0 || sinks.some((it) => rate(it.id) !== 0)) return undefined;
  const isReading = sources.some((it) => rate(it.id));
  const held = heldBack(seen);
  if (held) return held;
  if (sum(sources, (it) => it.rows) === 0 && !pipeline.rows_read) {
    return {
      tone: "plain",
      title: "Nothing has arrived yet",
      detail: "Its sources can be reached, and have no records for it.",
    };
  }
  if (pipeline.rows_rejected && pipeline.rows_rejected === pipeline.rows_read) {
    return {
      tone: "bad",
      title: "Every record has been rejected",
      detail: "The tab Rejects says what is wrong with them.",
    };
  }
  const given = (it: Vertex) =>
    sum(
      graph.filter((own) => inputsOf(it).includes(own.id)),
      (own) => own.rows,
    );
  const isTimed = (it: Vertex) => it.watermark !== null && it.kind === "operator";
  const dam = graph.find((it) => it.kind === "operator" && it.rows === 0 && given(it) > 0);
  const timed = sources.find((it) => it.watermark !== null);
  if (timed && (!dam || isTimed(dam) || /window/i.test(dam.label))) {
    const advice = isReading
      ? ""
      : " No events are coming. With `idle_advance = true`, the clock closes windows then.";
    const detail = `A window closes once the watermark passes its end, and that is at ${instant(timed.watermark)}.${advice}`;
    return { tone: "plain", title: "Its windows are waiting for later events", detail, at: dam?.id };
  }
  if (dam)
    return {
      tone: "warn",
      title: `No row has got past ${titleOf(dam)[0]}`,
      detail: `It has taken ${several(given(dam), "row")}: \`${titleOf(dam).join(" ")}\``,
      at: dam.id,
    };
  return isReading
    ? undefined
    : { tone: "good", title: "It is caught up", detail: "No new records have come in the last seconds." };
}
