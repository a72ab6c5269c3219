import { useState } from "preact/hooks";
import { useLocation } from "preact-iso";
import { api, data, named } from "../../api/http";
import { EVERY, useSystem } from "../../api/queries";
import { Editor, Handle } from "../../editor/editor";
import { Ask, useWork } from "../../ui/actions";
import { path } from "../../ui/format";
import { Card, Code, Failure, Loaded } from "../../ui/page";

const HIDDEN = /=\s*'\*+'/;

export function Edit({ name }: { name: string }) {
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
    <Loaded of={useSystem("versions", { pipeline: name }, EVERY.while)}>
      {(rows) => {
        const current = rows.find((it) => it.is_current);
        return (
          <>
            {Boolean(error) && <Failure error={error} />}
            <Card title={`Version ${current?.version ?? ""}`} actions={actions}>
              <Editor handle={editor} initial={current?.sql ?? ""} onRun={() => work(check)} />
            </Card>
            {plan && (
              <Card title="Plan">
                <Code>{plan}</Code>
              </Card>
            )}
          </>
        );
      }}
    </Loaded>
  );
}
