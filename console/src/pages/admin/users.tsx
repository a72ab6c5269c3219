import { EVERY, type Row, useSystem, useViewer } from "../../api/queries";
import { literal, quote, run } from "../../api/sql";
import { Action, Ask, Input } from "../../ui/actions";
import { List } from "../../ui/list";
import { Badge, Card, Loaded } from "../../ui/page";

type Subject = Row<"users">;

const BUILT_IN = ["admin", "administrators", "public"];

function Password({ name, isOwn }: { name: string; isOwn: boolean }) {
  const change = async ({ password = "", again = "", old = "" }) => {
    if (password !== again) throw new Error("the two new passwords differ");
    return run(
      `ALTER USER ${quote(name)} PASSWORD ${literal(password)}${isOwn ? ` REPLACE ${literal(old)}` : ""}`,
    );
  };
  return (
    <Ask
      label="Password"
      looks="small"
      title={`Change the password of ${name}`}
      verb="Change"
      act={change}
      done="The password has been changed"
    >
      {isOwn && <Input label="Old password" name="old" type="password" autoComplete="current-password" />}
      <Input label="New password" name="password" type="password" />
      <Input
        label="Once more"
        name="again"
        type="password"
        hint={isOwn ? "You then sign in with it." : "The user is signed out everywhere."}
      />
    </Ask>
  );
}

function Membership({ of: { name }, all }: { of: Subject; all: Subject[] }) {
  const groups = all
    .filter((it) => it.kind !== "user" && ![name, "public"].includes(it.name))
    .map((it) => it.name);
  const change = ({ verb = "", group = "" }) =>
    run(
      verb === "join"
        ? `GRANT ${quote(group)} TO ${quote(name)}`
        : `REVOKE ${quote(group)} FROM ${quote(name)}`,
    );
  return (
    <Ask label="Groups" looks="small" title={`The groups and roles of ${name}`} verb="Change" act={change}>
      <Input
        label="Change"
        name="verb"
        choices={[
          ["join", "Add to"],
          ["leave", "Take out of"],
        ]}
      />
      <Input label="Group or role" name="group" choices={groups} />
    </Ask>
  );
}

export function Users() {
  const [viewer, subjects] = [useViewer(), useSystem("users", {}, EVERY.while)];
  const create = ({ kind = "", name = "", password = "" }) =>
    run(`CREATE ${kind} ${quote(name)}${password && ` PASSWORD ${literal(password)}`}`);
  const add = (
    <Ask label="Add" looks="small primary" title="New user, group or role" verb="Create" act={create}>
      <Input label="Kind" name="kind" choices={["user", "group", "role"]} />
      <Input label="Name" name="name" />
      <Input
        label="Password"
        name="password"
        type="password"
        isOptional
        hint="Only for a user. One without a password has only access keys."
      />
    </Ask>
  );
  const changes = (it: Subject) => {
    const [isUser, isOwn, may] = [
      it.kind === "user",
      it.name === viewer?.user_name,
      viewer?.is_admin && !BUILT_IN.includes(it.name),
    ];
    return (
      <>
        {isUser && !it.provider && (isOwn || viewer?.is_admin) && <Password name={it.name} isOwn={isOwn} />}
        {may && <Membership of={it} all={subjects.data ?? []} />}
        {may && isUser && !isOwn && (
          <Action
            looks="small"
            act={() => run(`ALTER USER ${quote(it.name)} ${it.is_disabled ? "ENABLE" : "DISABLE"}`)}
          >
            {it.is_disabled ? "Enable" : "Disable"}
          </Action>
        )}
        {may && !isOwn && (
          <Ask
            label="Drop"
            looks="small danger"
            title={`Drop the ${it.kind} ${it.name}?`}
            act={() => run(`DROP ${it.kind} ${quote(it.name)}`)}
          />
        )}
      </>
    );
  };
  const dropKey = ({ name, user_name }: Row<"access_keys">) => (
    <Ask
      label="Drop"
      looks="small danger"
      title={`Drop the key ${name}?`}
      act={() => run(`DROP ACCESS KEY ${quote(name)} FOR ${quote(user_name)}`)}
    />
  );
  return (
    <>
      <Card title="Users, groups and roles" actions={viewer?.is_admin && add}>
        <Loaded of={subjects}>
          {(rows) => (
            <List
              what="users"
              rows={rows}
              id={(it) => it.name}
              fields={(field) => [
                field.clipped("Name", (it) => it.name, "wide name"),
                {
                  title: "Kind",
                  value: (it) => it.kind,
                  show: (it) => <Badge>{it.is_disabled ? "disabled" : it.kind}</Badge>,
                },
                field.clipped("Member of", (it) => it.member_of, "minor"),
                field.clipped(
                  "Signs in with",
                  (it) => it.provider ?? (it.has_password ? "a password" : null),
                  "minor",
                ),
                field.buttons(changes),
              ]}
            />
          )}
        </Loaded>
      </Card>
      <Card title="Access keys">
        <Loaded of={useSystem("access_keys", {}, EVERY.while)}>
          {(rows) => (
            <List
              what="access keys"
              empty={
                <>
                  <code>CREATE ACCESS KEY name</code> makes one for a program.
                </>
              }
              rows={rows}
              id={(it) => JSON.stringify([it.user_name, it.name])}
              fields={(field) => [
                field.clipped("Name", (it) => it.name),
                field.clipped("User", (it) => it.user_name, ""),
                field.clipped("Limited to", (it) => it.limited_to, "minor"),
                field.timed("Expires", (it) => it.expires_at),
                field.buttons(dropKey),
              ]}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}
