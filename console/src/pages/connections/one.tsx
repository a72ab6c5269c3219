import { useState } from "preact/hooks";
import { useLocation } from "preact-iso";
import { api, data, named } from "../../api/http";
import { EVERY, useDeclaration, useLook, useSystem } from "../../api/queries";
import { lookUp, type Options, OWN, quote, type Result, run, spell, withOptions } from "../../api/sql";
import { Rows } from "../../results/result";
import { Action, Ask, Form, Input } from "../../ui/actions";
import { inEditor, path } from "../../ui/format";
import { List } from "../../ui/list";
import { OptionInputs, optionsIn, secretsOf } from "../../ui/options";
import { Badge, Card, Code, Empty, Loaded, Page } from "../../ui/page";

const SAMPLE = "SELECT * FROM sample LIMIT 100";
const WITH_TABLES = ["postgres", "iceberg"];
const ONLY_WRITTEN = ["clickhouse", "opensearch", "elasticsearch", "blackhole", "stdout"];

type Sample = (options: Options) => Promise<void>;

function Mirror({ name }: { name: string }) {
  const { route } = useLocation();
  const create = async ({ schema = "", namespace = "", pipeline = "" }) => {
    const sql = `MIRROR ${spell(name, schema)} INTO ${spell("lake", namespace)}`;
    const made = await api.POST("/api/v1/pipelines", { body: { name: pipeline, sql } });
    route(path("pipelines", pipeline, "tables"));
    return made;
  };
  return (
    <Ask
      label="Mirror into the lake"
      looks="primary"
      title={`Mirror ${name}`}
      verb="Start mirroring"
      act={create}
    >
      <p>
        Each table of a schema is copied into the lake, and then follows its changes. That takes a replication
        slot and a publication in the database.
      </p>
      <Input label="Schema" name="schema" value="public" />
      <Input label="Into the namespace" name="namespace" value={name} />
      <Input label="Pipeline" name="pipeline" value={`${name}_mirror`} />
    </Ask>
  );
}

function Tables({ name, sample }: { name: string; sample: Sample }) {
  const tables = useLook(["tables", name], async () => {
    const all = await lookUp<{ name: string }>("SHOW TABLES");
    return all.filter((it) => it.name.startsWith(`${name}.`)).map((it) => it.name.slice(name.length + 1));
  });
  const look = (table: string) => (
    <Action looks="small" act={() => sample({ table: spell(...table.split(/\.(.*)/s, 2)) })}>
      Sample
    </Action>
  );
  return (
    <Card title="Tables">
      <Loaded of={tables}>
        {(rows) => (
          <List
            what="tables"
            empty="If you expect some, test the connection."
            rows={rows}
            size={10}
            fields={(field) => [field.clipped("Name", (it) => it), field.buttons(look)]}
          />
        )}
      </Loaded>
    </Card>
  );
}

function Details({ name, type }: { name: string; type: string }) {
  const [own, declaration] = [
    useSystem("types", { kind: "connection" }, EVERY.minute).data?.find((it) => it.type === type),
    useDeclaration("CONNECTION", name),
  ];
  const [[sampled, setSampled], { route }] = [useState<{ result: Result; sql?: string }>(), useLocation()];
  const sample: Sample = async (options) => {
    const sql = `CREATE TABLE sample WITH (${withOptions({ connection: name, ...options })});\n${SAMPLE}`;
    const hasCredential = secretsOf(own?.table_options ?? "{}").some((it) => it in options);
    setSampled({
      result: await run(OWN + sql, { file: "sample.sql" }),
      sql: hasCredential ? undefined : sql,
    });
  };
  const test = async () => ({
    notices: [(await data(api.POST("/api/v1/connections/{name}/test", named(name)))).result],
  });
  const actions = (
    <>
      <Action act={test}>Test</Action>
      {declaration.data && own && (
        <>
          <Ask
            label="Edit"
            title={`Edit ${name}`}
            verb="Save"
            done="Saved"
            act={(it) => run(`ALTER CONNECTION ${quote(name)} SET (${withOptions(optionsIn(it))})`)}
          >
            <p>Only what you fill in changes.</p>
            <OptionInputs schema={own.options} areChanges />
          </Ask>
          <Ask
            label="Drop"
            looks="danger"
            title={`Drop ${name}?`}
            act={() => run(`DROP CONNECTION ${quote(name)}`).then(() => route("/connections"))}
          />
        </>
      )}
      {type === "postgres" && <Mirror name={name} />}
    </>
  );
  return (
    <Page
      title={name}
      parent={["/connections", "Connections"]}
      badge={<Badge>{type}</Badge>}
      actions={actions}
    >
      {declaration.data && (
        <Card title="Declaration">
          <Code>{declaration.data}</Code>
        </Card>
      )}
      {WITH_TABLES.includes(type) ? (
        <Tables name={name} sample={sample} />
      ) : ONLY_WRITTEN.includes(type) ? (
        <Card>
          <Empty title="It is only written to">
            A pipeline inserts into a table that names this connection.
          </Empty>
        </Card>
      ) : (
        own?.table_options && (
          <Card title="Sample a table">
            <Form verb="Sample" act={(it) => sample(optionsIn(it))}>
              <OptionInputs schema={own.table_options} />
            </Form>
          </Card>
        )
      )}
      {sampled && (
        <Card
          title="Sample"
          actions={
            sampled.sql && (
              <a class="button small" href={inEditor(sampled.sql)}>
                Open in the editor
              </a>
            )
          }
        >
          {" "}
          <Rows result={sampled.result} />
        </Card>
      )}
    </Page>
  );
}

export function ConnectionPage({ name = "" }: { name?: string }) {
  const found = useSystem("connections", { name }, EVERY.while);
  if (found.data?.[0]) return <Details key={name} {...found.data[0]} />;
  return (
    <Page title={name} parent={["/connections", "Connections"]}>
      <Loaded of={found}>
        {() => (
          <Card>
            <Empty title="No such connection">It has been dropped, or you may not use it.</Empty>
          </Card>
        )}
      </Loaded>
    </Page>
  );
}
