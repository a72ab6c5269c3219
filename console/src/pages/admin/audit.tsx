import { useState } from "preact/hooks";
import { useLook } from "../../api/queries";
import { lookUp } from "../../api/sql";
import { Action } from "../../ui/actions";
import { count, inEditor } from "../../ui/format";
import { List } from "../../ui/list";
import { Card, Loaded } from "../../ui/page";

interface Entry {
  at: string;
  user_name: string;
  door: string;
  kind: string;
  detail: string;
  outcome: string;
  error: string | null;
}

const latest = (
  hasReads: boolean,
) => `SELECT at, user_name, door, kind, detail, outcome, error FROM system.audit
${hasReads ? "" : "WHERE kind <> 'read' OR outcome <> 'done'\n"}ORDER BY sequence DESC LIMIT 1000`;

async function verify() {
  const [found] = await lookUp<{ entries: number }>("VERIFY AUDIT");
  return { notices: [`All ${count(found?.entries)} entries are as they were written`] };
}

export function Audit() {
  const [hasReads, setHasReads] = useState(false);
  const actions = (
    <>
      <label class="toggle">
        <input type="checkbox" checked={hasReads} onChange={() => setHasReads(!hasReads)} />
        With reads
      </label>
      <a class="button small" href={inEditor(latest(hasReads))}>
        Query
      </a>
      <Action looks="small" act={verify}>
        Verify
      </Action>
    </>
  );
  return (
    <Card title="The latest entries" actions={actions}>
      <Loaded of={useLook(["audit", hasReads], () => lookUp<Entry>(latest(hasReads)))}>
        {(rows) => (
          <List
            what="entries"
            rows={rows}
            fields={(field) => [
              field.stamped("Time, UTC", (it) => it.at, "minor"),
              field.clipped("User", (it) => it.user_name, ""),
              { title: "Kind", value: (it) => it.kind, looks: "minor" },
              field.badged("Outcome", (it) => it.outcome),
              field.clipped("What", (it) => `${it.detail}${it.error ? ` -- ${it.error}` : ""}`, "wide mono"),
              { title: "Door", value: (it) => it.door, looks: "minor" },
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}
