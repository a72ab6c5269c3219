import { useEffect, useErrorBoundary, useRef } from "preact/hooks";
import { useLocation } from "preact-iso";
import { hasStatus, isOutage } from "../api/problem";
import { cache, useServer } from "../api/queries";
import { belongTo } from "../api/tokens";
import { SignIn } from "../pages/sign-in";
import { Failure, Loading, Note, Page } from "../ui/page";
import { Toasts, tell } from "../ui/toasts";
import { Navigation } from "./navigation";
import { Routes } from "./routes";

/** Once the server is back, or has restarted between two looks, all is fetched anew. */
function useRecovery(startedAt: string | null | undefined, isDown: boolean): void {
  const last = useRef({ startedAt, isDown });
  useEffect(() => {
    const hasRestarted = Boolean(last.current.startedAt && startedAt && startedAt !== last.current.startedAt);
    if (hasRestarted || (last.current.isDown && !isDown)) {
      tell(hasRestarted ? "The server has restarted" : "The server is back");
      void cache.invalidateQueries();
    }
    last.current = { startedAt: startedAt ?? last.current.startedAt, isDown };
  }, [startedAt, isDown]);
}

function Guarded() {
  const [error, reset] = useErrorBoundary();
  const { url } = useLocation();
  // Another page gets another chance.
  useEffect(() => void (error && reset()), [url]);
  if (!error) return <Routes />;
  return (
    <Page
      title="This page has failed"
      actions={
        <button type="button" onClick={() => location.reload()}>
          Reload
        </button>
      }
    >
      <Failure error={error} />
    </Page>
  );
}

export function App() {
  const { data, error, errorUpdateCount } = useServer();
  const [server, main, { path }] = [data?.[0], useRef<HTMLElement>(null), useLocation()];
  // While there is nothing to show, each new attempt clears the last one's error.
  const failure = useRef(error);
  if (error || data) failure.current = error;
  const isDown = isOutage(failure.current);
  useRecovery(server?.started_at, isDown);
  if (server) belongTo(server.user_name ?? "");
  if (path === "/sign-in" || hasStatus(failure.current, 401, 403))
    return <SignIn refusal={failure.current} />;
  return (
    <div class="shell">
      <button type="button" class="skip" onClick={() => main.current?.focus()}>
        Skip to the page
      </button>
      <Navigation server={server} />
      <main ref={main} tabIndex={-1}>
        <div class="banners" role="status">
          {isDown && (
            <Note tone="warn" title="The server can't be reached">
              It may be restarting. This page goes on by itself when it is back.
            </Note>
          )}
          {!isDown && server?.is_in_maintenance && (
            <Note tone="warn" title="Maintenance mode is on">
              Writes are refused. Queries are answered, and pipelines go on.
            </Note>
          )}
        </div>
        {server ? (
          <Guarded />
        ) : (
          <Page title="Freshet">
            {errorUpdateCount && !isDown ? <Failure error={failure.current} /> : <Loading />}
          </Page>
        )}
        <Toasts />
      </main>
    </div>
  );
}
