import { Pause, Play, Plus } from "lucide-preact";
import { useEffect, useState } from "preact/hooks";
import { follow } from "../api/events";
import { get } from "../api/http";
import { hasStatus } from "../api/problem";
import { EVERY, type Row, useSystem } from "../api/queries";
import { parse, spell, type Values } from "../api/sql";
import { Rows } from "../results/result";
import { bytes, count, inEditor, path, rate, sum } from "../ui/format";
import { List } from "../ui/list";
import { Badge, Card, Empty, Failure, Figures, Loaded, Loading, Note, Page } from "../ui/page";
import { useRates } from "../ui/rates";

const KEPT = 500;
const RECORD = Object.entries({
  partition: "INT",
  offset: "BIGINT",
  timestamp: "TIMESTAMPTZ",
  key: "VARCHAR",
  value: "",
}).map(([name, type]) => ({ name, type }));

function useStreams(where = {}, every = EVERY.moment) {
  const all = useSystem("streams", where, every);
  const written = Object.fromEntries((all.data ?? []).map((it) => [it.name, it.records_written]));
  return { all, rateOf: useRates(written, all.dataUpdatedAt, 10) };
}

export function Streams() {
  const { all, rateOf } = useStreams();
  const add = (
    <a class="button primary" href={inEditor("CREATE STREAM clicks (user_id BIGINT, url VARCHAR)")}>
      <Plus />
      New stream
    </a>
  );
  return (
    <Page title="Streams" actions={add}>
      <Card>
        <Loaded of={all}>
          {(rows) => (
            <List
              what="streams"
              empty="A stream takes events over HTTP and from Kafka clients."
              rows={rows}
              fields={(field) => [
                field.linked(
                  "Name",
                  (it) => it.name,
                  (it) => path("streams", it.name),
                ),
                field.figure("Arriving", (it) => rateOf(it.name), rate),
                field.figure("Records", (it) => it.records, count, ""),
                field.figure("Size", (it) => it.bytes, bytes),
                field.figure("Partitions", (it) => it.partitions),
                field.timed("Last record", (it) => it.last_arrived_at),
              ]}
            />
          )}
        </Loaded>
      </Card>
    </Page>
  );
}

/** The latest records. It connects again by itself, and skips ahead rather than fall behind. */
function useTail(name: string, isPaused: boolean) {
  const [state, setState] = useState<{ rows?: Values[]; error?: unknown }>({});
  useEffect(() => {
    if (isPaused) return;
    const ending = new AbortController();
    let [latest, isDue] = [[] as string[], false];
    const draw = () => {
      latest = latest.slice(-KEPT);
      if (isDue) setState({ rows: latest.map((it) => parse(it) as Values).reverse() });
      isDue = false;
    };
    const drawing = setInterval(draw, 300);
    const keepOn = async () => {
      while (!ending.signal.aborted) {
        try {
          const response = await get(`${path("streams", name)}/tail?offset=-20`, { signal: ending.signal });
          [latest, isDue] = [[], true];
          await follow(response, ({ data }) => {
            isDue ||= Boolean(data);
            if (data) latest.push(data);
          });
        } catch (error) {
          if (hasStatus(error, 400, 403, 404, 422)) return setState({ error });
        }
        await new Promise((resolve) => setTimeout(resolve, EVERY.second));
      }
    };
    void keepOn();
    return () => {
      ending.abort();
      clearInterval(drawing);
    };
  }, [name, isPaused]);
  return state;
}

function Tail({ name }: { name: string }) {
  const [isPaused, setPaused] = useState(false);
  const { rows, error } = useTail(name, isPaused);
  const toggle = (
    <button type="button" class="small" onClick={() => setPaused(!isPaused)}>
      {isPaused ? (
        <>
          <Play />
          Resume
        </>
      ) : (
        <>
          <Pause />
          Pause
        </>
      )}
    </button>
  );
  return (
    <Card title="Latest records" actions={toggle}>
      {error ? (
        <Failure error={error} />
      ) : !rows ? (
        <Loading />
      ) : (
        <Rows result={{ columns: RECORD, rows }} empty="Waiting for records" isPlain>
          <Badge>{isPaused ? "paused" : "live"}</Badge>
        </Rows>
      )}
    </Card>
  );
}

function Cursors({ name }: { name: string }) {
  const list = (rows: Row<"cursors">[]) => {
    const cursors = [...new Set(rows.map((it) => it.cursor))].map((cursor) =>
      rows.filter((it) => it.cursor === cursor),
    );
    return (
      <List
        what="cursors"
        empty="Each pipeline and consumer group that reads it has one."
        rows={cursors}
        size={10}
        fields={(field) => [
          field.clipped("Name", (it) => it[0]?.cursor),
          field.figure("Lag", (it) => sum(it, (own) => own.lag), count, ""),
          field.timed("Moved", (it) =>
            it
              .map((own) => own.moved_at)
              .sort()
              .at(-1),
          ),
        ]}
      />
    );
  };
  return (
    <Card title="Cursors">
      <Loaded of={useSystem("cursors", { stream: name })}>{list}</Loaded>
    </Card>
  );
}

function Partitions({ name }: { name: string }) {
  return (
    <Card title="Partitions">
      <Loaded of={useSystem("stream_partitions", { stream: name })}>
        {(rows) => (
          <List
            what="partitions"
            rows={rows}
            size={10}
            fields={(field) => [
              { title: "Number", value: (it) => it.partition, looks: "wide" },
              field.figure("From", (it) => it.start_offset),
              field.figure("To", (it) => it.end_offset, count, ""),
              field.figure("Size", (it) => it.bytes, bytes, ""),
              field.timed("Last record", (it) => it.last_arrived_at),
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}

export function StreamPage({ name = "" }: { name?: string }) {
  const { all, rateOf } = useStreams({ name }, EVERY.second);
  const body = ([it]: Row<"streams">[]) =>
    it ? (
      <>
        {it.error && (
          <Note tone="bad" title="It is out of use">
            {it.error}
          </Note>
        )}
        <Figures
          of={[
            ["Arriving", rate(rateOf(name))],
            ["Records", count(it.records)],
            ["Size", bytes(it.bytes)],
            ["In the tier", bytes(it.tiered_bytes)],
          ]}
        />
        <Tail name={name} />
        <div class="pairs">
          <Partitions name={name} />
          <Cursors name={name} />
        </div>
      </>
    ) : (
      <Card>
        <Empty title="No such stream">It has been dropped, or you may not read all of it.</Empty>
      </Card>
    );
  return (
    <Page
      key={name}
      title={name}
      parent={["/streams", "Streams"]}
      actions={
        <a class="button" href={inEditor(`SELECT * FROM ${spell(name)} LIMIT 100`)}>
          Query
        </a>
      }
    >
      <Loaded of={all}>{body}</Loaded>
    </Page>
  );
}
