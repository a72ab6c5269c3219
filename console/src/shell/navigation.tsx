import {
  CalendarClock,
  Eye,
  Gauge,
  GitFork,
  History,
  Layers,
  LogOut,
  Menu,
  Moon,
  Plug,
  Rows3,
  Settings,
  Shapes,
  SquareTerminal,
  Stamp,
  Sun,
  Workflow,
} from "lucide-preact";
import { useEffect, useState } from "preact/hooks";
import { useLocation } from "preact-iso";
import { post } from "../api/http";
import type { Row } from "../api/queries";
import { forget, tokens } from "../api/tokens";
import { Clip } from "../ui/page";
import { toggleTheme, useIsDark } from "../ui/theme";

const GROUPS = [
  [
    ["/", "Overview", Gauge],
    ["/sql", "SQL", SquareTerminal],
    ["/pipelines", "Pipelines", Workflow],
  ],
  [
    ["/connections", "Connections", Plug],
    ["/streams", "Streams", Rows3],
    ["/views", "Views", Eye],
    ["/lake", "Lake", Layers],
    ["/lineage", "Lineage", GitFork],
  ],
  [
    ["/definitions", "Definitions", Shapes],
    ["/calls", "Action calls", Stamp],
  ],
  [
    ["/queries", "Queries", History],
    ["/jobs", "Jobs", CalendarClock],
    ["/admin", "Administration", Settings],
  ],
] as const;

export const Logo = () => (
  <span class="logo">
    <i />
    Freshet
  </span>
);

async function signOut(): Promise<void> {
  // A key has no session to end.
  await post("/auth/logout", {}).catch(() => {});
  forget();
  location.assign("/");
}

export function Navigation({ server }: { server?: Row<"server"> }) {
  const [{ path }, isDark] = [useLocation(), useIsDark()];
  const [isOpen, setOpen] = useState(false);
  const section = `/${path.split("/")[1]}`.replace("/new-connection", "/connections");
  // It closes when the page changes.
  useEffect(() => setOpen(false), [path]);
  return (
    <header class={isOpen ? "side open" : "side"}>
      <div class="side-head">
        <a href="/">
          <Logo />
        </a>
        <button
          type="button"
          class="icon menu"
          aria-label="Menu"
          aria-expanded={isOpen}
          onClick={() => setOpen(!isOpen)}
        >
          <Menu />
        </button>
      </div>
      <nav aria-label="Pages">
        {GROUPS.map((group, nth) => (
          <div key={nth}>
            {group.map(([href, title, Icon]) => (
              <a key={href} href={href} aria-current={href === section ? "page" : undefined}>
                <Icon />
                {title}
              </a>
            ))}
          </div>
        ))}
      </nav>
      <div class="side-foot">
        <Clip>{server ? (server.user_name ?? `Version ${server.version}`) : " "}</Clip>
        <button
          type="button"
          class="icon"
          aria-label={isDark ? "Light theme" : "Dark theme"}
          onClick={toggleTheme}
        >
          {isDark ? <Sun /> : <Moon />}
        </button>
        {tokens() && (
          <button type="button" class="icon" aria-label="Sign out" onClick={signOut}>
            <LogOut />
          </button>
        )}
      </div>
    </header>
  );
}
