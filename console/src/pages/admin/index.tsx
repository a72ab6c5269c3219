import { useViewer } from "../../api/queries";
import { Card, Empty, Page, Tabs } from "../../ui/page";
import { Audit } from "./audit";
import { Cluster } from "./cluster";
import { Grants } from "./grants";
import { Providers } from "./providers";
import { Settings } from "./settings";
import { Users } from "./users";

export function Administration({ tab }: { tab?: string }) {
  const viewer = useViewer();
  const parts = [
    { id: "users", title: "Users", Part: Users, isShown: true },
    { id: "grants", title: "Grants", Part: Grants, isShown: true },
    { id: "providers", title: "Single sign-on", Part: Providers, isShown: viewer?.is_admin },
    { id: "audit", title: "Audit", Part: Audit, isShown: viewer?.may_monitor },
    { id: "cluster", title: "Cluster", Part: Cluster, isShown: viewer?.may_monitor },
    { id: "settings", title: "Server", Part: Settings, isShown: viewer?.is_admin },
  ];
  const current = parts.find((it) => it.id === (tab ?? (viewer?.user_name ? "users" : "settings")));
  const withoutUsers = (
    <Card>
      <Empty title="This server has no users">
        Whoever is let in may do everything. Start it with <code>api.auth-mode = iam</code> for users, grants,
        single sign-on and an audit trail.
      </Empty>
    </Card>
  );
  return (
    <Page title="Administration">
      <Tabs
        tabs={parts.filter((it) => it.isShown).map((it) => [`/admin/${it.id}`, it.title])}
        current={`/admin/${current?.id}`}
      />
      {!current ? (
        <Empty title="There is no such page" />
      ) : viewer?.user_name || ["cluster", "settings"].includes(current.id) ? (
        <current.Part />
      ) : (
        withoutUsers
      )}
    </Page>
  );
}
