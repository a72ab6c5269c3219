import { ChartLine, Download, Table2 } from "lucide-preact";
import type { ComponentChildren } from "preact";
import { useMemo, useState } from "preact/hooks";
import type { Result } from "../api/sql";
import { count, several, text } from "../ui/format";
import { Search } from "../ui/list";
import { Empty } from "../ui/page";
import { download } from "./csv";
import { Grid } from "./grid";
import { Plot } from "./plot";

/** `children` say more of it. */
export function Rows(props: {
  result: Result;
  children?: ComponentChildren;
  empty?: string;
  isPlain?: boolean;
}) {
  const { result, children, empty, isPlain } = props;
  const [isChart, setChart] = useState(false);
  const [search, setSearch] = useState("");
  const { columns } = result;
  const rows = useMemo(() => {
    const wanted = search.toLowerCase();
    return wanted
      ? result.rows.filter((row) => columns.some((it) => text(row[it.name]).toLowerCase().includes(wanted)))
      : result.rows;
  }, [result.rows, columns, search]);
  return (
    <div class="result">
      <div class="result-bar">
        <span class="said">
          <b>
            {search
              ? `${count(rows.length)} of ${several(result.rows.length, "row")}`
              : several(rows.length, "row")}
          </b>
          {children}
        </span>
        <Search what="rows" value={search} set={setSearch} />
        <span class="choice">
          <button type="button" aria-pressed={!isChart} onClick={() => setChart(false)}>
            <Table2 />
            Table
          </button>
          <button type="button" aria-pressed={isChart} onClick={() => setChart(true)}>
            <ChartLine />
            Chart
          </button>
        </span>
        <button type="button" onClick={() => download({ columns, rows })}>
          <Download />
          CSV
        </button>
      </div>
      {rows.length === 0 && empty ? (
        <Empty title={empty} />
      ) : isChart ? (
        <Plot columns={columns} rows={rows} />
      ) : (
        <Grid columns={columns} rows={rows} isPlain={isPlain} />
      )}
    </div>
  );
}
