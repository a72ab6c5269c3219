import { Plus } from "lucide-preact";
import { api, named } from "../../api/http";
import { EVERY, useSystem } from "../../api/queries";
import { Ask, Input } from "../../ui/actions";
import { path } from "../../ui/format";
import { List } from "../../ui/list";
import { Card, Loaded, Page } from "../../ui/page";

export { NewConnection } from "./new";
export { ConnectionPage } from "./one";

function Secrets() {
  const put = (name: string, value: string) =>
    api.PUT("/api/v1/secrets/{name}", { ...named(name), body: { value } });
  const value = (
    <Input
      label="Value"
      name="value"
      type="password"
      hint="It is stored encrypted, and can't be read back."
    />
  );
  const add = (
    <Ask
      label="New secret"
      looks="small"
      title="New secret"
      verb="Store"
      act={({ name = "", value = "" }) => put(name, value)}
      done="The secret is stored"
    >
      <Input
        label="Name"
        name="name"
        hint={
          <>
            An option names it as{" "}
            <code>
              {"$"}
              {"{NAME}"}
            </code>
            .
          </>
        }
      />
      {value}
    </Ask>
  );
  const change = ({ name }: { name: string }) => (
    <>
      <Ask
        label="Replace"
        looks="small"
        title={`Replace ${name}`}
        act={({ value = "" }) => put(name, value)}
        done="The secret is stored"
      >
        {value}
      </Ask>
      <Ask
        label="Drop"
        looks="small danger"
        title={`Drop ${name}?`}
        act={() => api.DELETE("/api/v1/secrets/{name}", named(name))}
      />
    </>
  );
  return (
    <Card title="Secrets" actions={add}>
      <Loaded of={useSystem("secrets", {}, EVERY.while)}>
        {(rows) => (
          <List
            what="secrets"
            rows={rows}
            id={(it) => it.name}
            fields={(field) => [
              field.clipped("Name", (it) => it.name, "wide mono"),
              field.timed("Changed", (it) => it.changed_at),
              field.buttons(change),
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}

export function Connections() {
  return (
    <Page
      title="Connections"
      actions={
        <a class="button primary" href="/new-connection">
          <Plus />
          New connection
        </a>
      }
    >
      <Card>
        <Loaded of={useSystem("connections", {}, EVERY.while)}>
          {(rows) => (
            <List
              what="connections"
              rows={rows}
              fields={(field) => [
                field.linked(
                  "Name",
                  (it) => it.name,
                  (it) => path("connections", it.name),
                ),
                { title: "Type", value: (it) => it.type },
              ]}
            />
          )}
        </Loaded>
      </Card>
      <Secrets />
    </Page>
  );
}
