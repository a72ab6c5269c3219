import { useState } from "preact/hooks";
import { api, named } from "../../api/http";
import { EVERY, type Row, useSystem } from "../../api/queries";
import { quote, run, withOptions } from "../../api/sql";
import { Ask, type Given, Input } from "../../ui/actions";
import { randomWord } from "../../ui/format";
import { OptionInputs, optionsIn, secretsOf } from "../../ui/options";
import { Badge, Card, Code, Empty, Loaded } from "../../ui/page";

/** A provider takes only the names of secrets. So a credential that was typed becomes a new one, which goes if the statement fails. */
async function declare(head: string, provider: string, schema: string, given: Given) {
  const [options, made] = [optionsIn(given), [] as string[]];
  try {
    for (const key of secretsOf(schema)) {
      const [value, name] = [
        options[key],
        `SSO_${provider}_${randomWord(3)}`.toUpperCase().replace(/\W/g, "_"),
      ];
      if (typeof value !== "string" || /^\$\{\w+\}$/.test(value)) continue;
      await api.PUT("/api/v1/secrets/{name}", { ...named(name), body: { value } });
      made.push(name);
      options[key] = `\${${name}}`;
    }
    return await run(`${head} (${withOptions(options)})`);
  } catch (error) {
    await Promise.allSettled(made.map((it) => api.DELETE("/api/v1/secrets/{name}", named(it))));
    throw error;
  }
}

export function Providers() {
  const types = useSystem("types", { kind: "identity provider" }, EVERY.minute).data ?? [];
  const providers = useSystem("identity_providers", {}, EVERY.while);
  const [type, setType] = useState("oidc");
  const schemaOf = (type: string) => types.find((it) => it.type === type)?.options ?? "{}";
  const create = ({ name = "", ...given }: Given) =>
    declare(`CREATE IDENTITY PROVIDER ${quote(name)} TYPE ${type} WITH`, name, schemaOf(type), given);
  const card = ({ name, type, options }: Row<"identity_providers">) => {
    const alter = (given: Given) =>
      declare(`ALTER IDENTITY PROVIDER ${quote(name)} SET`, name, schemaOf(type), given);
    const routes = { oidc: "Its redirect URI: %/callback", saml: "Freshet's metadata: %/metadata" }[type];
    const [own, actions] = [
      JSON.parse(options) as Record<string, unknown>,
      <>
        <Badge>{type}</Badge>
        <Ask label="Edit" looks="small" title={`Edit ${name}`} verb="Save" act={alter} done="Saved">
          <p>Only what you fill in changes.</p>
          <OptionInputs schema={schemaOf(type)} areChanges />
        </Ask>
        <Ask
          label="Drop"
          looks="small danger"
          title={`Drop ${name}?`}
          act={() => run(`DROP IDENTITY PROVIDER ${quote(name)}`)}
        >
          <p>Its users are signed out, and their pipelines stop.</p>
        </Ask>
      </>,
    ];
    const lines = Object.entries(own).map(([key, value]) => `${key} = ${JSON.stringify(value)}`);
    const home = `${String(own.base_url).replace(/\/$/, "")}/api/v1/auth/sso/${name}`;
    return (
      <Card key={name} title={name} actions={actions}>
        <Code>{[...lines, ...(routes ? ["", routes.replace("%", () => home)] : [])].join("\n")}</Code>
      </Card>
    );
  };
  const add = (
    <Ask
      label="Add a provider"
      looks="small primary"
      title="New identity provider"
      verb="Create"
      act={create}
      done="The provider can be reached"
    >
      <div class="options">
        <Input label="Name" name="name" hint="The sign-in page shows it." />
        <Input
          label="Type"
          name="type"
          value={type}
          choices={[
            ["oidc", "OpenID Connect"],
            ["saml", "SAML 2.0"],
            ["ldap", "LDAP"],
          ]}
          onChange={setType}
        />
      </div>
      <OptionInputs key={type} schema={schemaOf(type)} />
    </Ask>
  );
  return (
    <Loaded of={providers}>
      {(rows) => (
        <>
          <Card title="Identity providers" actions={add}>
            {rows.length === 0 && (
              <Empty title="No identity providers">
                With one, people sign in with their company's accounts, and have their groups' rights.
              </Empty>
            )}
          </Card>
          {rows.map(card)}
        </>
      )}
    </Loaded>
  );
}
