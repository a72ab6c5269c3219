import { useRef, useState } from "preact/hooks";
import { useLocation } from "preact-iso";
import { api, data, named } from "../../api/http";
import { EVERY, type Row, useSystem } from "../../api/queries";
import { Editor, Handle } from "../../editor/editor";
import { Ask, useWork } from "../../ui/actions";
import { path } from "../../ui/format";
import { Card, Code, Failure, Loading, Note } from "../../ui/page";

type Version = Row<"versions">;

/** A credential's place in a declaration, as the server gives it back. */
const HIDDEN = /\bCONNECTION\b(?!\s*=)[^;]*=\s*'\*{2,}'/i;

/** The text is that of the version that was current when the tab was opened. */
export function Edit({ name }: { name: string }) {
  const versions = useSystem("versions", { pipeline: name }, EVERY.while);
  const [current, opened] = [
    versions.data?.find((it) => it.is_current),
    useRef<Version | undefined>(undefined),
  ];
  if (versions.isFetchedAfterMount && !versions.error) opened.current ??= current;
  if (!opened.current) return versions.error ? <Failure error={versions.error} /> : <Loading />;
  return (
    <>
      {current && current.version !== opened.current.version && (
        <Note tone="warn" title={`Version ${current.version} has been deployed meanwhile`}>
          This text would replace it.
        </Note>
      )}
      <Draft {...opened.current} />
    </>
  );
}

function Draft({ pipeline: name, version, sql }: Version) {
  const [[editor], { route }, { isBusy, error, work }] = [
    useState(() => new Handle()),
    useLocation(),
    useWork(),
  ];
  const [plan, setPlan] = useState("");
  const marked = async (send: (sql: string) => Promise<unknown>) => {
    editor.mark();
    setPlan("");
    if (HIDDEN.test(editor.text))
      throw new Error("a credential is hidden behind stars here; write it again, or name a secret");
    return send(editor.text).catch((it) => {
      editor.mark(it);
      throw it;
    });
  };
  const check = () =>
    marked(async (sql) =>
      setPlan(
        (await data(api.POST("/api/v1/validate", { body: { sql } }))).lines.map((it) => it.plan).join("\n"),
      ),
    );
  const deploy = (reset?: { keep_rows: boolean }) =>
    marked((sql) => api.PUT("/api/v1/pipelines/{name}", { ...named(name), body: { sql, reset } })).then(
      (it) => {
        route(path("pipelines", name));
        return it;
      },
    );
  const actions = (
    <>
      <Ask
        label="Deploy and start over"
        looks="small danger"
        title="Deploy, and start over?"
        act={() => deploy({ keep_rows: false })}
        done="Deployed"
      >
        <p>
          Its state is dropped, it reads everything again, and it replaces the tables that it has created.
          That can be rolled back.
        </p>
      </Ask>
      <button type="button" class="small" onClick={() => isBusy || work(check)}>
        Check
      </button>
      <button
        type="button"
        class="small primary"
        aria-busy={isBusy}
        onClick={() => isBusy || work(() => deploy(), "Deployed")}
      >
        Deploy
      </button>
    </>
  );
  return (
    <>
      {Boolean(error) && <Failure error={error} />}
      <Card title={`Version ${version}`} actions={actions}>
        <Editor handle={editor} initial={sql} onRun={() => work(check)} />
      </Card>
      {plan && (
        <Card title="Plan">
          <Code>{plan}</Code>
        </Card>
      )}
    </>
  );
}
