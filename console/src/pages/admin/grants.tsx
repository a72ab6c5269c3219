import { useState } from "preact/hooks";
import { EVERY, type Row, useSystem, useViewer } from "../../api/queries";
import { quote, run } from "../../api/sql";
import { Ask, Input } from "../../ui/actions";
import { List } from "../../ui/list";
import { Card, Loaded } from "../../ui/page";

const DECLARING = ["CREATE", "ALTER", "DROP", "ALL"];
const PRIVILEGES: Record<string, string[]> = {
  TABLE: ["SELECT", "INSERT", "UPDATE", "DELETE", ...DECLARING],
  CONNECTION: ["USAGE", "CALL", ...DECLARING],
  SECRET: ["USAGE", ...DECLARING],
  PIPELINE: ["MONITOR", "OPERATE", ...DECLARING],
  JOB: ["MONITOR", "OPERATE", ...DECLARING],
  FUNCTION: DECLARING,
  LANGUAGE: ["USAGE"],
  "SEMANTIC VIEW": ["SELECT", ...DECLARING],
  "OBJECT TYPE": ["SELECT", ...DECLARING],
  "LINK TYPE": ["SELECT", ...DECLARING],
  RETRIEVER: ["EXECUTE", ...DECLARING],
  ACTION: ["EXECUTE", "APPROVE", "MONITOR", ...DECLARING],
  SYSTEM: ["MONITOR", "OPERATE"],
};

function Right() {
  const [kind, setKind] = useState("TABLE");
  return (
    <>
      <Input
        label="On a"
        name="kind"
        value={kind}
        choices={Object.keys(PRIVILEGES)}
        onChange={setKind}
        hint="Streams and views are tables."
      />
      {kind !== "SYSTEM" && (
        <Input
          label="Named"
          name="name"
          placeholder={kind === "TABLE" ? "lake.sales.*" : "*"}
          hint="Each part may end in a star."
        />
      )}
      <Input key={kind} label="Privilege" name="privilege" choices={PRIVILEGES[kind]} />
    </>
  );
}

export function Grants() {
  const [isAdmin, subjects] = [useViewer()?.is_admin, useSystem("users", {}, EVERY.while).data ?? []];
  const grant = ({ effect = "", privilege = "", kind = "", name = "", to = "" }) => {
    const parts = kind === "SYSTEM" ? [] : kind === "TABLE" ? name.split(".") : [name];
    return run(`${effect} ${privilege} ON ${kind} ${quote(...parts)} TO ${quote(to)}`);
  };
  const add = (
    <Ask label="Add" looks="small primary" title="Grant or deny" act={grant}>
      <div class="options">
        <Input label="Effect" name="effect" choices={["GRANT", "DENY"]} />
        <Right />
        <Input label="To" name="to" choices={subjects.map((it) => it.name)} />
      </div>
    </Ask>
  );
  // The server gives the object as SQL spells it.
  const revoke = ({ grantee, privilege, object }: Row<"grants">) => (
    <Ask
      label="Revoke"
      looks="small danger"
      title={`Revoke ${privilege} on ${object} from ${grantee}?`}
      act={() => run(`REVOKE ${privilege} ON ${object} FROM ${quote(grantee)}`)}
    />
  );
  return (
    <>
      <Card title="Grants and denials" actions={isAdmin && add}>
        <Loaded of={useSystem("grants", {}, EVERY.while)}>
          {(rows) => (
            <List
              what="grants"
              empty="Administrators may do everything, and others only what is granted."
              rows={rows}
              id={(it) => JSON.stringify(it)}
              fields={(field) => [
                field.clipped("To", (it) => it.grantee, ""),
                {
                  ...field.badged("Effect", (it) => it.effect),
                  looks: rows.some((it) => it.effect === "DENY") ? "" : "minor",
                },
                { title: "Privilege", value: (it) => it.privilege },
                field.clipped("On", (it) => it.object, "wide mono"),
                ...(isAdmin ? [field.buttons(revoke)] : []),
              ]}
            />
          )}
        </Loaded>
      </Card>
      <Card title="Row filters and masks">
        <Loaded of={useSystem("policies", {}, EVERY.while)}>
          {(rows) => (
            <List
              what="filters or masks"
              empty={
                <>
                  <code>CREATE POLICY</code> and <code>CREATE MASK</code> make them.
                </>
              }
              rows={rows}
              fields={(field) => [
                field.clipped("Name", (it) => it.name, ""),
                field.badged("Kind", (it) => it.kind),
                field.clipped(
                  "On",
                  (it) => `${it.table_name}${it.columns ? ` (${it.columns})` : ""}`,
                  "wide mono",
                ),
                field.clipped("For", (it) => it.applies_to, "minor"),
                field.clipped("Expression", (it) => it.expression, "mono minor"),
              ]}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}
