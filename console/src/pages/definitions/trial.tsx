// A form that uses a definition, by the route that applications use.

import { useState } from "preact/hooks";
import { post } from "../../api/http";
import { exactly, quote, type Result, type Values } from "../../api/sql";
import { Rows } from "../../results/result";
import { Form, type Given, Input } from "../../ui/actions";
import { path, randomWord, text } from "../../ui/format";
import { Card, Note } from "../../ui/page";
import type { Part, Tab } from "./kinds";

const MAX_ROWS = 1000;
const OPERATORS = ["=", "!=", "<", "<=", ">", ">=", "contains", "starts_with"];

type Answer = Result & { truncated?: boolean };

interface Props {
  tab: Tab;
  name: string;
  parts: Part[];
}

const withRole = (parts: Part[], ...roles: string[]) => parts.filter((it) => roles.includes(it.role));

/** A text is read as its parameter's type calls for. */
function argumentOf({ name, type }: Part, given: Given): unknown {
  const typed = given[`value ${name}`];
  if (!typed) return undefined;
  return type?.endsWith("[]") || type === "BOOLEAN" ? JSON.parse(typed) : typed;
}

function requestOf({ tab, name, parts }: Props, given: Given, key: string): [string, unknown] {
  const parameters = withRole(parts, "parameter");
  const params = Object.fromEntries(parameters.map((it) => [it.name, argumentOf(it, given)]));
  const chosen = (role: string) =>
    withRole(parts, role).flatMap((it) => (given[`choice ${it.name}`] ? [it.name] : []));
  const filters = given.field ? [{ field: given.field, op: given.op, value: given.value }] : [];
  const [own, limit] = [path(tab, name), MAX_ROWS];
  switch (tab) {
    case "semantic-views":
      return [`${own}/query`, { metrics: chosen("metric"), dimensions: chosen("dimension"), filters, limit }];
    case "object-types":
      return [`${own}/query`, { filters, limit }];
    case "link-types":
      return [`${own}/traverse`, { keys: [given.key], reverse: given.direction === "back", limit }];
    case "retrievers":
      return [`${own}/invoke`, { params }];
    case "actions":
      return [`${own}/invoke`, { params, dry_run: given.mode === "dry", idempotency_key: key }];
    case "functions": {
      const casts = parameters.map((it, nth) => `CAST($${nth + 1} AS ${it.type})`);
      return [
        "/sql",
        {
          sql: `SELECT ${quote(name)}(${casts.join(", ")}) AS result`,
          params: parameters.map((it) => params[it.name] ?? null),
        },
      ];
    }
  }
}

const Choices = ({ title, of }: { title: string; of: Part[] }) => (
  <fieldset class="choices">
    <legend>{title}</legend>
    {of.map((it, nth) => (
      <label key={it.name} title={it.comment ?? undefined}>
        <input type="checkbox" name={`choice ${it.name}`} defaultChecked={nth === 0} />
        {it.name}
      </label>
    ))}
  </fieldset>
);

function Fields({ tab, parts }: Props) {
  const filtered = withRole(parts, "dimension", "key", "property");
  const [from, to] = withRole(parts, "from", "to").map((it) => it.type);
  return (
    <>
      {tab === "semantic-views" && (
        <>
          <Choices title="Metrics" of={withRole(parts, "metric")} />
          <Choices title="Dimensions" of={withRole(parts, "dimension")} />
        </>
      )}
      <div class="inputs">
        {withRole(parts, "parameter").map((it) => (
          <Input
            key={it.name}
            label={it.name}
            name={`value ${it.name}`}
            placeholder={it.default ?? (it.type?.endsWith("[]") ? "[1, 2]" : undefined)}
            hint={[it.type, it.comment].filter(Boolean).join(": ")}
            isOptional={tab === "functions" || it.default !== null}
          />
        ))}
        {filtered.length > 0 && (
          <>
            <Input
              label="Only where"
              name="field"
              isOptional
              choices={[["", "(no filter)"], ...filtered.map((it) => it.name)]}
            />
            <Input label="Is" name="op" choices={OPERATORS} />
            <Input label="Value" name="value" isOptional />
          </>
        )}
        {tab === "link-types" && (
          <>
            <Input
              label="Direction"
              name="direction"
              choices={[
                ["forth", `${from} to ${to}`],
                ["back", `Back from ${to} to ${from}`],
              ]}
            />
            <Input label="Key" name="key" hint="Of the object to start from" />
          </>
        )}
        {tab === "actions" && (
          <Input
            label="How"
            name="mode"
            choices={[
              ["dry", "As a dry run"],
              ["real", "For real"],
            ]}
          />
        )}
      </div>
    </>
  );
}

function Outcome({ call }: { call: Values }) {
  const said = { succeeded: "It has taken effect", pending: "It waits for another user's approval" }[
    text(call.state)
  ];
  return (
    <Note
      tone={call.state === "succeeded" ? "good" : "plain"}
      title={said ?? "It would take effect. Nothing was done."}
    >
      {call.rows === null
        ? Boolean(call.response) && <code>{text(call.response)}</code>
        : `Rows: ${text(call.rows)}`}
    </Note>
  );
}

export function Trial(props: Props) {
  const [answer, setAnswer] = useState<Answer | Values>();
  // The same values are the same call until one has been answered, so that a second click after an outage is safe.
  const [round, setRound] = useState(randomWord(8));
  const [keys] = useState(new Map<string, string>());
  const act = async (given: Given) => {
    const own = `${round} ${JSON.stringify(given)}`;
    const key = keys.get(own) ?? randomWord(12);
    keys.set(own, key);
    setAnswer(undefined);
    const answer = await exactly<Answer | Values>(post(...requestOf(props, given, key)));
    setAnswer(answer);
    setRound(randomWord(8));
    return answer;
  };
  return (
    <Card title="Try it">
      <div class="trial">
        <Form verb={props.tab === "actions" ? "Call" : "Run"} act={act}>
          <Fields {...props} />
        </Form>
        {answer && props.tab === "actions" && <Outcome call={answer as Values} />}
      </div>
      {answer && props.tab !== "actions" && (
        <Rows result={answer as Answer} empty="Nothing was found">
          {Boolean(answer.truncated) && "and there are more"}
        </Rows>
      )}
    </Card>
  );
}
