import { Plus } from "lucide-preact";
import { useDeclaration, useSystem } from "../../api/queries";
import { inEditor, path } from "../../ui/format";
import { List } from "../../ui/list";
import { Card, Code, Empty, Loaded, Page, Tabs } from "../../ui/page";
import { CallList } from "../calls";
import { isTab, KINDS, type Tab, useParts } from "./kinds";
import { Trial } from "./trial";

export function Definitions({ tab = "semantic-views", name }: { tab?: string; name?: string }) {
  if (!isTab(tab)) {
    return (
      <Page title="Definitions">
        <Empty title="There is no such page" />
      </Page>
    );
  }
  return name ? <One key={`${tab}/${name}`} tab={tab} name={name} /> : <All key={tab} tab={tab} />;
}

function All({ tab }: { tab: Tab }) {
  const { kind, about, example } = KINDS[tab];
  const add = (
    <a class="button primary" href={inEditor(example)}>
      <Plus />
      New {kind}
    </a>
  );
  return (
    <Page title="Definitions" actions={add}>
      <Tabs
        tabs={Object.entries(KINDS).map(([id, it]) => [path("definitions", id), it.title])}
        current={path("definitions", tab)}
      />
      <Card>
        <Loaded of={useSystem("definitions", { kind })}>
          {(rows) => (
            <List
              what={`${kind}s`}
              empty={about}
              rows={rows}
              fields={(field) => [
                field.linked(
                  "Name",
                  (it) => it.name,
                  (it) => path("definitions", tab, it.name),
                ),
                ...(tab === "functions" ? [field.badged("Language", (it) => it.language)] : []),
                field.clipped("Comment", (it) => it.comment),
              ]}
            />
          )}
        </Loaded>
      </Card>
    </Page>
  );
}

function One({ tab, name }: { tab: Tab; name: string }) {
  const { kind, title } = KINDS[tab];
  const own = useSystem("definitions", { kind, name }).data?.[0];
  const declaration = useDeclaration(kind, name).data;
  return (
    <Page title={name} parent={[path("definitions", tab), title]}>
      {own?.comment && <p>{own.comment}</p>}
      <Loaded of={useParts(kind, name)}>
        {(parts) => (
          <>
            <Trial tab={tab} name={name} parts={parts} />
            {tab === "actions" && <CallList title="Calls" action={name} />}
            <Card title="Parts">
              <List
                what="parts"
                rows={parts}
                fields={(field) => [
                  field.clipped("Name", (it) => it.name, "wide name"),
                  field.badged("Role", (it) => it.role),
                  field.clipped("Type", (it) => it.type, "mono minor"),
                  field.clipped("Comment", (it) => it.comment, "wide minor"),
                ]}
              />
            </Card>
          </>
        )}
      </Loaded>
      {declaration && (
        <Card title="Declaration">
          <Code>{declaration}</Code>
        </Card>
      )}
    </Page>
  );
}
