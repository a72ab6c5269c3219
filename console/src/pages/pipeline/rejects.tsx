import { api, named } from "../../api/http";
import { hasStatus, Problem } from "../../api/problem";
import { EVERY, useLook, useSystem } from "../../api/queries";
import { literal, lookUp } from "../../api/sql";
import { Ask, Input } from "../../ui/actions";
import { List } from "../../ui/list";
import { Card, Empty, Loaded, Note, Said } from "../../ui/page";

const MOST = 500;

interface Reject {
  source: string | null;
  position: string;
  reason: string;
  error: string;
  payload: string;
  rejected_at: string;
}

const canReplay = (it: Pick<Reject, "source" | "reason">) =>
  Boolean(it.source) && ["decode", "expression"].includes(it.reason);

async function rejectsOf(name: string): Promise<Reject[]> {
  const sql = `SELECT source, position, reason, error, payload, rejected_at FROM lake.freshet.rejects
    WHERE pipeline = $1 ORDER BY rejected_at DESC LIMIT ${MOST}`;
  // The table is made by the first pipeline that may need it.
  return lookUp<Reject>(sql, name).catch((it) =>
    it instanceof Problem && it.message.startsWith("there is no table") ? [] : Promise.reject(it),
  );
}

export function Rejects({ name }: { name: string }) {
  const [pipeline] = useSystem("pipelines", { name }, EVERY.second).data ?? [];
  const rejects = useLook(
    ["rejects", name, pipeline?.rows_rejected, pipeline?.rows_late],
    () => rejectsOf(name),
    EVERY.while,
  );
  const replay = (query?: string) =>
    api.POST("/api/v1/pipelines/{name}/replay", { ...named(name), body: { query } });
  const mend = ({ source, position, error, payload, reason }: Reject) =>
    !source || !canReplay({ source, reason }) ? (
      <small>{reason === "late" ? "too late to replay" : "not one record's"}</small>
    ) : (
      <Ask
        label="Replay"
        looks="small"
        title={`Replay ${position}`}
        act={({ record = "" }) =>
          replay(
            `SELECT ${literal(source)} AS source, ${literal(position)} AS position, ${literal(record)} AS payload`,
          )
        }
      >
        <Note tone="bad" title={<Said>{error}</Said>} />
        <Input
          label="Record"
          name="record"
          type="lines"
          value={payload}
          hint="Mend it here if it is what is wrong. It goes through once, and stays in this list."
        />
      </Ask>
    );
  const all = (
    <Ask label="Replay all" looks="small" title="Replay all rejects?" act={() => replay()}>
      <p>
        Each that has not been replayed goes through the pipeline once more, as it is. That helps once you
        have mended the SQL.
      </p>
    </Ask>
  );
  return (
    <Card
      title={rejects.data?.length === MOST ? `The latest ${MOST} rejects` : "Rejects"}
      actions={rejects.data?.some(canReplay) && all}
    >
      {hasStatus(rejects.error, 403) ? (
        <Empty title="You have no access to these">
          They take <code>SELECT ON lake.freshet.rejects</code> and <code>MONITOR ON SYSTEM</code>.
        </Empty>
      ) : (
        <Loaded of={rejects}>
          {(rows) => (
            <List
              what="rejects"
              empty="A record that can't be decoded or computed, or that comes late, is listed here after the next checkpoint."
              rows={rows}
              id={(it) => `${it.source} ${it.position} ${it.reason} ${it.rejected_at} ${it.payload}`}
              fields={(field) => [
                field.timed("When", (it) => it.rejected_at),
                field.clipped("Position", (it) => it.position, "minor"),
                field.badged("Reason", (it) => it.reason),
                field.clipped("Error", (it) => it.error),
                field.clipped("Record", (it) => it.payload, "wide mono minor"),
                field.buttons(mend),
              ]}
            />
          )}
        </Loaded>
      )}
    </Card>
  );
}
