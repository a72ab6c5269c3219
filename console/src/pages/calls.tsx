// The ledger of actions, and the calls that wait for someone.

import { post } from "../api/http";
import { type Row, useRights, useSystem, useViewer } from "../api/queries";
import { Ask, type Given, Input } from "../ui/actions";
import { path } from "../ui/format";
import { List } from "../ui/list";
import { Card, Code, Loaded, Page } from "../ui/page";

type Call = Row<"action_calls">;

const isOpen = (it: Call) => ["pending", "unknown"].includes(it.state);

function Decide({ call }: { call: Call }) {
  const [mayApprove, isOwn] = [
    useRights("APPROVE", "ACTION", call.action)("APPROVE"),
    useViewer()?.user_name === call.user_name,
  ];
  const say = (verb: string) => (given: Given) =>
    post(`${path("action-calls", call.id ?? "")}/${verb}`, {
      comment: given.comment || undefined,
      succeeded: given.outcome && given.outcome === "succeeded",
    });
  const title = (verb: string) => `${verb} ${call.user_name}'s call of ${call.action}`;
  const about = (
    <>
      <Code>{call.arguments}</Code>
      <Input label="Comment" name="comment" isOptional />
    </>
  );
  if (call.state === "unknown") {
    return mayApprove ? (
      <Ask label="Resolve" looks="small" title={title("Resolve")} act={say("resolve")}>
        <Input
          label="What you have found"
          name="outcome"
          hint={`A service knows it by the idempotency key ${call.id}.`}
          choices={[
            ["succeeded", "It has taken effect"],
            ["failed", "It has had no effect"],
          ]}
        />
        {about}
      </Ask>
    ) : null;
  }
  return (
    <>
      {mayApprove && !isOwn && (
        <Ask
          label="Approve"
          looks="small primary"
          title={title("Approve")}
          act={say("approve")}
          done="It has taken effect"
        >
          {about}
        </Ask>
      )}
      {(mayApprove || isOwn) && (
        <Ask
          label={isOwn ? "Take back" : "Reject"}
          looks="small danger"
          title={title(isOwn ? "Take back" : "Reject")}
          act={say("reject")}
        >
          {about}
        </Ask>
      )}
    </>
  );
}

export function CallList(props: {
  title: string;
  action?: string;
  only?: (call: Call) => boolean;
  empty?: string;
}) {
  const { title, action, only = () => true, empty } = props;
  return (
    <Card title={title}>
      <Loaded of={useSystem("action_calls", action ? { action } : {})}>
        {(rows) => (
          <List
            what="calls"
            empty={empty}
            rows={rows.filter(only).toReversed()}
            size={20}
            id={(it) => it.id ?? ""}
            fields={(field) => [
              field.linked(
                "Action",
                (it) => it.action,
                (it) => path("definitions", "actions", it.action),
              ),
              field.badged("State", (it) => it.state),
              field.clipped("By", (it) => it.user_name, "minor"),
              field.clipped("Arguments", (it) => it.arguments, "wide mono minor"),
              field.clipped("Note", (it) => it.error ?? it.comment ?? it.response, "wide minor"),
              field.timed("Asked", (it) => it.requested_at),
              field.buttons((it) => isOpen(it) && <Decide call={it} />),
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}

export const Calls = () => (
  <Page title="Action calls">
    <CallList
      title="Waiting for someone"
      only={isOpen}
      empty="None waits for approval, and none has an unknown outcome."
    />
    <CallList
      title="The ledger"
      only={(it) => !isOpen(it)}
      empty="Each call of an action is recorded here."
    />
  </Page>
);
