import { useLocation } from "preact-iso";
import { api } from "../../api/http";
import { spell } from "../../api/sql";
import type { Handle } from "../../editor/editor";
import { lastStatement } from "../../editor/language";
import { Ask, Input } from "../../ui/actions";
import { path } from "../../ui/format";

const isQuery = (sql: string) => ["select", "with", "values"].includes(lastStatement(sql).word);

const Target = ({ editor }: { editor: Handle }) =>
  isQuery(editor.chosen().sql) ? (
    <Input
      label="Table"
      name="table"
      isOptional
      placeholder="namespace.table"
      hint="The lake table that it keeps current. By default one of the pipeline's name, in public."
    />
  ) : null;

/** A script that ends in a query gets a table for its rows. */
export function MakePipeline({ editor }: { editor: Handle }) {
  const { route } = useLocation();
  const create = async ({ name = "", table = "" }) => {
    const { sql } = editor.chosen();
    const [{ at }, parts] = [lastStatement(sql), table ? table.split(".") : [name]];
    const target = spell(...["lake", "public"].slice(0, Math.max(0, 3 - parts.length)), ...parts);
    const script = isQuery(sql) ? `${sql.slice(0, at)}CREATE TABLE ${target} AS\n${sql.slice(at)}` : sql;
    const made = await api.POST("/api/v1/pipelines", { body: { name, sql: script } });
    route(path("pipelines", name));
    return made;
  };
  return (
    <Ask label="Create pipeline" title="Run this as a pipeline" verb="Create and start" act={create}>
      <Input label="Name" name="name" />
      <Target editor={editor} />
    </Ask>
  );
}
