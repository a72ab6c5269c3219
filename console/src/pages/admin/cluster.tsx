import { useSystem } from "../../api/queries";
import { List } from "../../ui/list";
import { Card, Empty, Loaded } from "../../ui/page";

export function Cluster() {
  return (
    <Card title="Servers and workers">
      <Loaded of={useSystem("workers")}>
        {(rows) =>
          rows.length === 0 ? (
            <Empty title="This server is on its own">
              Servers form a cluster by sharing <code>database.postgres</code>, <code>checkpoint-url</code>{" "}
              and <code>lake.warehouse</code>.
            </Empty>
          ) : (
            <List
              what="members"
              rows={rows}
              fields={(field) => [
                field.clipped("Name", (it) => it.name, "mono"),
                field.clipped("Role", (it) => it.role, ""),
                field.badged("State", (it) => it.state),
                field.clipped("Address", (it) => it.address, "minor mono"),
                field.clipped("Version", (it) => it.version, "minor"),
                field.clipped(
                  "Slots used",
                  (it) => (it.slots == null ? `${it.slots_used}` : `${it.slots_used} of ${it.slots}`),
                  "",
                ),
                field.clipped("Pipelines", (it) => it.pipelines, "wide"),
                field.timed("Heartbeat", (it) => it.heartbeat_at),
              ]}
            />
          )
        }
      </Loaded>
    </Card>
  );
}
