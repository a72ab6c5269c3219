import { EVERY, useSystem, useViewer } from "../../api/queries";
import { run } from "../../api/sql";
import { Action, Ask } from "../../ui/actions";
import { List } from "../../ui/list";
import { Card, Figures, Loaded, When } from "../../ui/page";

export function Settings() {
  const server = useViewer();
  const turn = (how: string) => () => run(`ALTER SYSTEM MAINTENANCE ${how}`);
  const maintenance = server?.is_in_maintenance ? (
    <Action looks="small" act={turn("OFF")}>
      End maintenance mode
    </Action>
  ) : (
    <Ask
      label="Enter maintenance mode"
      looks="small"
      title="Enter maintenance mode?"
      verb="Enter"
      act={turn("ON")}
    >
      <p>
        Statements that write and records for streams are refused, and no schedule starts a job, until it is
        ended. Queries are answered, and pipelines go on.
      </p>
    </Ask>
  );
  return (
    <>
      <Card title="Server" actions={server?.is_admin && maintenance}>
        <Figures
          of={[
            ["Version", server?.version],
            ["Started", <When key="at" at={server?.started_at} />],
            [
              "Licences",
              <a key="own" href="/assets/licences.txt">
                Of libraries
              </a>,
            ],
          ]}
        />
      </Card>
      <Card title="Settings, those that were set first">
        <Loaded of={useSystem("settings", {}, EVERY.minute)}>
          {(rows) => (
            <List
              what="settings"
              rows={rows.toSorted((a, b) => Number(a.origin === "default") - Number(b.origin === "default"))}
              fields={(field) => [
                field.clipped("Key", (it) => it.key, "wide mono"),
                field.clipped("Value", (it) => it.value, "wide mono"),
                field.clipped("Origin", (it) => it.origin, "minor"),
              ]}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}
