import { ListTree, Play, Radio, Square } from "lucide-preact";
import { useEffect, useState } from "preact/hooks";
import { useLocation } from "preact-iso";
import { api, data } from "../../api/http";
import { cache } from "../../api/queries";
import { type Result, run } from "../../api/sql";
import { Editor, Handle } from "../../editor/editor";
import { lastStatement } from "../../editor/language";
import { MAX_ROWS, preview } from "../../results/live";
import { Rows } from "../../results/result";
import { count, duration, text } from "../../ui/format";
import { Badge, Code, Empty, Failure, Loading, Note, Page, Said } from "../../ui/page";
import { Catalog } from "./catalog";
import { MakePipeline } from "./make-pipeline";
import { draft, keepDraft, Past, remember } from "./past";

interface Outcome {
  result?: Result;
  /** What is said beside the count of rows. */
  about?: string;
  error?: unknown;
  /** Set while it goes on. */
  going?: AbortController;
  isLive?: boolean;
  isPlan?: boolean;
  isCancelled?: boolean;
}

type Show = (more: Outcome) => void;

async function once(sql: string, signal: AbortSignal, show: Show): Promise<void> {
  const began = performance.now();
  const result = await run(sql, { max_rows: MAX_ROWS + 1 }, signal);
  const cut = result.rows.splice(MAX_ROWS).length ? `, the first ${count(MAX_ROWS)} of more` : "";
  const isPlan = lastStatement(sql).word === "explain" && result.columns[0]?.name === "plan";
  show({ result, isPlan, about: `in ${duration((performance.now() - began) / 1000)}${cut}` });
  if (result.columns.length === 0) void cache.invalidateQueries();
}

async function plan(sql: string, signal: AbortSignal, show: Show): Promise<void> {
  const { lines } = await data(api.POST("/api/v1/validate", { body: { sql }, signal }));
  show({ result: { columns: [{ name: "plan", type: "VARCHAR" }], rows: lines }, isPlan: true });
}

const live = (sql: string, signal: AbortSignal, show: Show) =>
  preview(sql, signal, (result, about) => show({ result, about }));

function Answer({ result, about, error, going, isLive, isPlan, isCancelled }: Outcome) {
  const body = () => {
    if (!result && going) return <Loading />;
    if (!result)
      return (
        !error && (
          <Empty title={isCancelled ? "Cancelled" : "Results appear here"}>
            Run goes once over what exists now. Live follows the sources, and writes nothing.
          </Empty>
        )
      );
    if (result.columns.length === 0) return <Note tone="good" title={`Done ${about}`} />;
    if (isPlan) return <Code>{result.rows.map((it) => text(it.plan)).join("\n")}</Code>;
    return (
      <Rows result={result} empty={going && "Waiting for rows"}>
        {about} {isLive && <Badge>{going ? "live" : "ended"}</Badge>}
      </Rows>
    );
  };
  return (
    <div class="card answer">
      {Boolean(error) && <Failure error={error} />}
      {result?.notices?.map((it) => (
        <Note key={it} tone="plain" title={<Said>{it}</Said>} />
      ))}
      {body()}
    </div>
  );
}

export function Sql() {
  const [[editor], { query, route }] = [useState(() => new Handle()), useLocation()];
  const [outcome, setOutcome] = useState<Outcome>({});
  const { going } = outcome;
  useEffect(() => () => going?.abort(), [going]);
  useEffect(() => {
    if (query.q === undefined) return;
    if (draft().trim()) remember(draft());
    keepDraft(query.q);
    route("/sql", true);
  }, [query.q, route]);

  const start = async (how: typeof once) => {
    const [{ sql, at }, own] = [editor.chosen(), new AbortController()];
    if (!sql.trim()) return;
    const show: Show = (more) => setOutcome((it) => (it.going === own ? { ...it, ...more } : it));
    editor.mark();
    remember(sql);
    setOutcome({ going: own, isLive: how === live });
    await how(sql, own.signal, show).catch((error) => {
      show(own.signal.aborted ? { isCancelled: true } : { error });
      if (!own.signal.aborted) editor.mark(error, at);
    });
    show({ going: undefined });
  };
  const actions = (
    <>
      <Past choose={(sql) => editor.replace(sql)} />
      <button type="button" onClick={() => start(plan)}>
        <ListTree />
        Plan
      </button>
      <MakePipeline editor={editor} />
      <button type="button" onClick={() => start(live)}>
        <Radio />
        Live
      </button>
      {going ? (
        <button type="button" class="primary" onClick={() => going.abort()}>
          <Square />
          {outcome.isLive ? "Stop" : "Cancel"}
        </button>
      ) : (
        <button
          type="button"
          class="primary"
          title="Ctrl or ⌘, and Enter. It runs the selection, if there is one."
          onClick={() => start(once)}
        >
          <Play />
          Run
        </button>
      )}
    </>
  );
  return (
    <Page title="SQL" actions={actions} fills>
      <div class="workbench">
        <div class="card writing">
          <Editor
            handle={editor}
            initial={query.q ?? draft()}
            onRun={() => start(once)}
            onChange={keepDraft}
          />
        </div>
        <Answer {...outcome} />
        <Catalog
          insert={(name, isTable) =>
            editor.insert(isTable && !editor.text.trim() ? `SELECT * FROM ${name} LIMIT 100` : name)
          }
        />
      </div>
    </Page>
  );
}
