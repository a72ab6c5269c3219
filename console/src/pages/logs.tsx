import { api, data } from "../api/http";
import { EVERY, useLook } from "../api/queries";
import { List } from "../ui/list";
import { Loaded } from "../ui/page";

export function Logs({ of, name }: { of: "pipelines" | "jobs"; name: string }) {
  const look = () =>
    data(api.GET(`/api/v1/${of}/{name}/logs`, { params: { path: { name }, query: { limit: 1000 } } }));
  const logs = useLook(["logs", of, name], look, EVERY.while);
  return (
    <Loaded of={logs}>
      {({ lines }) => (
        <List
          what="log lines"
          rows={lines.toReversed()}
          fields={(field) => [
            field.stamped("Time, UTC", (it) => it.time, "minor"),
            field.badged("Level", (it) => it.level),
            { title: "Message", value: (it) => it.message, looks: "wide wraps mono" },
          ]}
        />
      )}
    </Loaded>
  );
}
