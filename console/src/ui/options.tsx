// A form from the JSON Schema of some options.

import type { Options } from "../api/sql";
import { type Given, Input } from "./actions";
import { Said } from "./page";

interface Schema {
  type?: string | string[];
  description?: string;
  enum?: unknown[];
  const?: unknown;
  oneOf?: Schema[];
  anyOf?: Schema[];
  writeOnly?: boolean;
  properties?: Record<string, Schema>;
  required?: string[];
}

const PREFIX = "option:";
/** These are shown at once, as those that are required are. */
const USUAL =
  /^(host|port|database|user(name)?|password|url|urls|uri|endpoint|brokers|bootstrap_servers|bucket|region|root|token|access_key_id|secret_access_key|warehouse|path|format|topic|subject|channel|stream|table|nodes|client_secret|metadata_url|bind_dn|bind_password|group_base_dn|group_mappings)$/;

const forms = (it: Schema): Schema[] => [it, ...[...(it.oneOf ?? []), ...(it.anyOf ?? [])].flatMap(forms)];
const hasType = (it: Schema, type: string) => forms(it).some((own) => [own.type].flat().includes(type));
const isSecret = (key: string, it: Schema) =>
  forms(it).some((own) => own.writeOnly) && !/^ur[li]s?$/.test(key);

export const secretsOf = (schema: string) =>
  Object.entries((JSON.parse(schema) as Schema).properties ?? {}).flatMap(([key, it]) =>
    isSecret(key, it) ? [key] : [],
  );

/** Those that are filled in. */
export function optionsIn(given: Given): Options {
  const filled = Object.entries(given).filter(([name, value]) => name.startsWith(PREFIX) && value !== "");
  return Object.fromEntries(filled.map(([name, value]) => [name.slice(PREFIX.length), value]));
}

/** With `areChanges`, none is required. */
export function OptionInputs({ schema, areChanges }: { schema: string; areChanges?: boolean }) {
  const { properties = {}, required = [] } = JSON.parse(schema) as Schema;
  const input = ([key, it]: [string, Schema]) => {
    const words = forms(it).flatMap((own) => own.enum ?? own.const ?? []);
    const choices = hasType(it, "boolean")
      ? ["true", "false"]
      : words.filter((word) => typeof word === "string");
    return (
      <Input
        key={key}
        name={PREFIX + key}
        label={key}
        hint={<Said>{it.description ?? ""}</Said>}
        isOptional={areChanges || !required.includes(key)}
        choices={choices.length ? [["", areChanges ? "unchanged" : "default"], ...choices] : undefined}
        type={isSecret(key, it) ? "password" : /^(ca_cert|certificate)$/.test(key) ? "lines" : "text"}
      />
    );
  };
  const all = Object.entries(properties);
  const isFirst = ([key]: [string, Schema]) => required.includes(key) || USUAL.test(key);
  const others = all.filter((it) => !isFirst(it));
  return (
    <>
      <div class="options">{all.filter(isFirst).map(input)}</div>
      {others.length > 0 && (
        <details>
          <summary>{others.length} more options</summary>
          <div class="options">{others.map(input)}</div>
        </details>
      )}
    </>
  );
}
