import { EVERY, useSystem } from "../../api/queries";
import { bytes, count, path, short, sum } from "../../ui/format";
import { List } from "../../ui/list";
import { Card, Figures, Loaded, Page } from "../../ui/page";

export { TablePage } from "./table";

export function Lake() {
  return (
    <Page title="Lake">
      <Loaded of={useSystem("lake_tables", {}, EVERY.while)}>
        {(rows) => {
          const untidy = rows.filter((it) => it.status !== "healthy").length;
          return (
            <>
              {rows.length > 0 && (
                <Figures
                  of={[
                    ["Tables", count(rows.length)],
                    ["Rows", short(sum(rows, (it) => it.rows))],
                    ["Size", bytes(sum(rows, (it) => it.bytes))],
                    ["Not healthy", count(untidy), untidy > 0 && "warn"],
                  ]}
                />
              )}
              <Card>
                <List
                  what="tables"
                  empty={
                    <>
                      Those that pipelines and statements write are listed here, if you may read them whole.{" "}
                      <a href="/sql">Write SQL</a>
                    </>
                  }
                  rows={rows}
                  fields={(field) => [
                    field.linked(
                      "Name",
                      (it) => it.table_name,
                      (it) => path("lake", it.table_name),
                    ),
                    field.badged("Health", (it) => it.status),
                    field.figure("Rows", (it) => it.rows),
                    field.figure("Size", (it) => it.bytes, bytes),
                    field.figure("Files", (it) => it.data_files),
                    field.timed("Last commit", (it) => it.last_commit_at),
                  ]}
                />
              </Card>
            </>
          );
        }}
      </Loaded>
    </Page>
  );
}
