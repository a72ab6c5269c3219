import { Play, Plug, SquareTerminal } from "lucide-preact";
import { useLocation } from "preact-iso";
import { api } from "../api/http";
import { useViewer } from "../api/queries";
import { Action } from "../ui/actions";
import { Card, Empty } from "../ui/page";

const DEMO = `-- Made-up orders, summed by region every two seconds. It ends after an hour.
SET checkpoint_interval = '2s';
CREATE CONNECTION made_up TYPE generator;

CREATE TABLE orders (
  id BIGINT METADATA FROM 'sequence',
  shop INT, cents INT, placed_at TIMESTAMP,
  WATERMARK FOR placed_at AS placed_at - INTERVAL '200 milliseconds'
) WITH (connection = 'made_up', rate = 500, rows = 1800000, distinct = 10000);

CREATE VIEW large AS
SELECT placed_at, ['North', 'East', 'South', 'West'][shop % 4 + 1] AS region, cents * 0.01 AS amount
FROM orders WHERE cents >= 1000;

CREATE TABLE IF NOT EXISTS lake.demo.sales (
  window_start TIMESTAMP, region VARCHAR, orders BIGINT, revenue DECIMAL(12, 2)
);
INSERT INTO lake.demo.sales
SELECT window_start, region, count(*) AS orders, sum(amount) AS revenue
FROM tumble(large, placed_at, INTERVAL '2 seconds')
GROUP BY window_start, window_end, region`;

export function NoPipelines() {
  if (useViewer()?.is_admin) return <Welcome />;
  return (
    <Card>
      <Empty title="There is no pipeline that you may watch">
        The tables that you may read are in the <a href="/sql">SQL editor</a>.
      </Empty>
    </Card>
  );
}

function Welcome() {
  const { route } = useLocation();
  const start = async () => {
    await api.POST("/api/v1/pipelines", { body: { name: "demo", sql: DEMO } });
    route("/pipelines/demo");
  };
  return (
    <div class="card welcome">
      <h2>See data flow</h2>
      <p>
        The demo makes up 500 orders a second, sums them by region, and commits the sums to an Iceberg table.
        It needs nothing else, and stops after an hour.
      </p>
      <div class="actions">
        <Action looks="primary" act={start}>
          <Play />
          Start the demo
        </Action>
        <a class="button" href="/new-connection">
          <Plug />
          Connect your data
        </a>
        <a class="button" href="/sql">
          <SquareTerminal />
          Write SQL
        </a>
      </div>
    </div>
  );
}
