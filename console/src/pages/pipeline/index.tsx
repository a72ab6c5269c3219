import { lazy } from "preact-iso";
import { EVERY, useSystem } from "../../api/queries";
import { bytes, count, duration, path } from "../../ui/format";
import { Badge, Card, Empty, Figures, Loaded, Page, Tabs } from "../../ui/page";
import { Logs } from "../logs";
import { type Pipeline, stateOf } from "../pipelines";
import { Controls } from "./controls";
import { Flow } from "./flow";
import { Checkpoints, MirroredTables, Trends, Versions } from "./history";
import { Rejects } from "./rejects";

const Edit = lazy(() => import("./edit").then((it) => it.Edit));

function Part({ tab, pipeline }: { tab: string; pipeline: Pipeline }) {
  const { name } = pipeline;
  switch (tab) {
    case "":
      return <Flow pipeline={pipeline} />;
    case "lag":
      return <Trends name={name} />;
    case "tables":
      return <MirroredTables name={name} />;
    case "checkpoints":
      return <Checkpoints name={name} />;
    case "rejects":
      return <Rejects name={name} />;
    case "logs":
      return (
        <Card>
          <Logs of="pipelines" name={name} />
        </Card>
      );
    case "versions":
      return <Versions name={name} />;
    case "sql":
      return <Edit name={name} />;
    default:
      return <Empty title="There is no such page" />;
  }
}

export function PipelinePage({ name = "", tab = "" }: { name?: string; tab?: string }) {
  const found = useSystem("pipelines", { name }, EVERY.second);
  const graph = useSystem("graph", { pipeline: name }, EVERY.while).data;
  const pipeline = found.data?.[0];
  const hasMirror = tab === "tables" || graph?.some((it) => it.label.startsWith("Mirror"));
  const href = (part: string) => (part ? path("pipelines", name, part) : path("pipelines", name));
  const titles = {
    "": "Flow",
    lag: "Lag",
    ...(hasMirror && { tables: "Tables" }),
    checkpoints: "Checkpoints",
    rejects: "Rejects",
    logs: "Logs",
    versions: "Versions",
    sql: "SQL",
  };
  return (
    <Page
      key={name}
      title={name}
      parent={["/pipelines", "Pipelines"]}
      badge={pipeline && <Badge>{stateOf(pipeline)}</Badge>}
      actions={pipeline && <Controls pipeline={pipeline} />}
    >
      <Loaded of={found}>
        {([it]) =>
          it ? (
            <>
              <Figures
                of={[
                  ["Read", count(it.rows_read)],
                  ["Written", count(it.rows_written)],
                  ["Rejected", count(it.rows_rejected), Boolean(it.rows_rejected) && "warn"],
                  ["Late", count(it.rows_late), Boolean(it.rows_late) && "warn"],
                  ["Lag", duration(it.lag_seconds)],
                  ["State", bytes(it.state_bytes)],
                ]}
              />
              <Tabs
                tabs={Object.entries(titles).map(([part, title]) => [href(part), title])}
                current={href(tab)}
                aside="The totals move with each checkpoint"
              />
              <Part tab={tab} pipeline={it} />
            </>
          ) : (
            <Card>
              <Empty title="No such pipeline">It has been dropped, or you may not watch it.</Empty>
            </Card>
          )
        }
      </Loaded>
    </Page>
  );
}
