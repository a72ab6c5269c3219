import { useState } from "preact/hooks";
import { useLocation } from "preact-iso";
import { EVERY, type Row, useSystem } from "../../api/queries";
import { run, spell, withOptions } from "../../api/sql";
import { Form, type Given, givenIn, Input, useWork } from "../../ui/actions";
import { path, text } from "../../ui/format";
import { OptionInputs, optionsIn, secretsOf } from "../../ui/options";
import { Card, Empty, Failure, Loaded, Note, Page, Said } from "../../ui/page";

const TITLES: Record<string, [string, string]> = {
  postgres: ["Postgres", "Query it, follow its changes, or mirror it"],
  kafka: ["Kafka", "Read and write topics, exactly once"],
  s3: ["S3", "Files in a bucket"],
  gcs: ["Google Cloud Storage", "Files in a bucket"],
  azure: ["Azure Blob Storage", "Files in a container"],
  file: ["Files", "A folder on the server"],
  iceberg: ["Iceberg catalog", "Another lake's tables"],
  http: ["HTTP", "Poll a service, follow its events, or post to it"],
  mqtt: ["MQTT", "Devices' messages"],
  nats: ["NATS", "Subjects and JetStream"],
  opcua: ["OPC UA", "A plant's values"],
  redis: ["Redis", "Channels, streams and keys"],
  clickhouse: ["ClickHouse", "Write to its tables"],
  opensearch: ["OpenSearch", "Write to its indexes"],
  elasticsearch: ["Elasticsearch", "Write to its indexes"],
  kinesis: ["Kinesis", "Read and write its streams"],
  generator: ["Generator", "Made-up rows, for trying things out"],
  archive: ["Archive", "A view's changes, kept as files"],
};

function Declare({ type, options }: Row<"types">) {
  const [{ route }, trial, [found, setFound]] = [useLocation(), useWork(), useState("")];
  const declaration = (given: Given) => {
    const own = withOptions(optionsIn(given));
    return `CREATE CONNECTION ${spell(given.name ?? "")} TYPE ${spell(type)}${own && ` WITH (${own})`}`;
  };
  // As a script's own connection, it is not stored.
  const test = async (given: Given) => {
    setFound("");
    const { rows } = await run(`${declaration(given)}; TEST CONNECTION ${spell(given.name ?? "")}`, {
      file: "test.sql",
    });
    setFound(text(rows[0]?.result));
  };
  const create = (given: Given) =>
    run(declaration(given)).then(() => route(path("connections", given.name ?? "")));
  const tester = (
    <button
      type="button"
      aria-busy={trial.isBusy}
      onClick={({ currentTarget: { form } }) =>
        form?.reportValidity() && trial.work(() => test(givenIn(form)))
      }
    >
      Test
    </button>
  );
  return (
    <Card>
      <Form verb="Create" act={create} others={tester}>
        <div class="options">
          <Input
            label="Name"
            name="name"
            hint={`What SQL calls it.${secretsOf(options).length ? " Credentials are stored encrypted, and can't be read back." : ""}`}
          />
        </div>
        <OptionInputs schema={options} />
        {Boolean(trial.error) && <Failure error={trial.error} />}
        <div role="status">
          {found && (
            <Note tone="good" title="It works">
              <Said>{found}</Said>
            </Note>
          )}
        </div>
      </Form>
    </Card>
  );
}

export function NewConnection({ type }: { type?: string }) {
  const rank = (it: Row<"types">) => Object.keys(TITLES).indexOf(it.type) >>> 0;
  const body = (all: Row<"types">[]) => {
    const chosen = all.find((it) => it.type === type);
    if (type)
      return chosen ? (
        <Declare key={type} {...chosen} />
      ) : (
        <Empty title="There is no such type of connection" />
      );
    return (
      <div class="tiles">
        {all
          .toSorted((a, b) => rank(a) - rank(b))
          .map((it) => (
            <a key={it.type} class="card" href={path("new-connection", it.type)}>
              <b>{TITLES[it.type]?.[0] ?? it.type}</b>
              <span>{TITLES[it.type]?.[1]}</span>
            </a>
          ))}
      </div>
    );
  };
  return (
    <Page
      title={type ? `Connect to ${TITLES[type]?.[0] ?? type}` : "New connection"}
      parent={["/connections", "Connections"]}
    >
      <Loaded of={useSystem("types", { kind: "connection" }, EVERY.minute)}>{body}</Loaded>
    </Page>
  );
}
