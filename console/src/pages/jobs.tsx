import { useLocation } from "preact-iso";
import { api, get, named } from "../api/http";
import { type Row, useDeclaration, useLook, useSystem } from "../api/queries";
import { exactly, type Result } from "../api/sql";
import { Rows } from "../results/result";
import { Action, Ask, Input } from "../ui/actions";
import { duration, path, secondsBetween } from "../ui/format";
import { List } from "../ui/list";
import { Badge, Card, Code, Empty, Figures, Loaded, Note, Page, Said, When } from "../ui/page";
import { Logs } from "./logs";

type Run = Row<"job_runs">;

export function Jobs() {
  const { route } = useLocation();
  const create = ({ name = "", sql = "", schedule = "" }) =>
    api
      .POST("/api/v1/jobs", { body: { name, sql, schedule: schedule || undefined } })
      .then(() => route(path("jobs", name)));
  const add = (
    <Ask label="New job" looks="primary" title="New job" verb="Create" act={create}>
      <Input label="Name" name="name" />
      <Input label="SQL" name="sql" type="lines" />
      <Input
        label="Schedule"
        name="schedule"
        isOptional
        placeholder="0 3 * * *"
        hint="As cron has it, in UTC. Without one it runs once, now."
      />
    </Ask>
  );
  return (
    <Page title="Jobs" actions={add}>
      <Card>
        <Loaded of={useSystem("jobs")}>
          {(rows) => (
            <List
              what="jobs"
              empty="A job runs statements in the background, once or on a schedule."
              rows={rows}
              fields={(field) => [
                field.linked(
                  "Name",
                  (it) => it.name,
                  (it) => path("jobs", it.name),
                ),
                field.badged("Last run", (it) => it.state),
                field.timed("Started", (it) => it.started_at),
                field.clipped("Schedule", (it) => (it.is_paused ? "paused" : it.schedule), "mono minor"),
                field.timed("Next", (it) => it.next_run_at),
              ]}
            />
          )}
        </Loaded>
      </Card>
    </Page>
  );
}

function Runs({ name }: { name: string }) {
  const runs = useSystem("job_runs", { job: name });
  const queries = useSystem("queries", { door: "job" }).data ?? [];
  const declaration = useDeclaration("JOB", name).data;
  // History knows a run by its SQL and its time.
  const queryOf = (run: Run) =>
    queries.find(
      (it) =>
        declaration?.includes(it.sql.trim()) &&
        secondsBetween(run.started_at, it.started_at) >= 0 &&
        secondsBetween(it.started_at, run.ended_at ?? it.started_at) >= 0,
    );
  const plan = (run: Run) => {
    const query = queryOf(run);
    return query && <a href={path("queries", query.id)}>Plan</a>;
  };
  const last = runs.data?.findLast((it) => it.result_rows !== null)?.run;
  const result = useLook(
    ["result", name, last],
    () => exactly<Result>(get(`${path("jobs", name)}/result?run=${last}`)),
    undefined,
    last !== undefined,
  );
  return (
    <>
      <Card title="Runs">
        <Loaded of={runs}>
          {(rows) => (
            <List
              what="runs"
              rows={rows.toReversed()}
              size={10}
              fields={(field) => [
                { title: "Run", value: (it) => it.run },
                field.badged("State", (it) => it.state),
                field.timed("Started", (it) => it.started_at),
                field.clipped("Error", (it) => it.error),
                field.figure("Written", (it) => it.rows_written),
                field.figure(
                  "Took",
                  (it) => (it.ended_at ? secondsBetween(it.started_at, it.ended_at) : null),
                  duration,
                ),
                { title: "Plan", show: plan, looks: "buttons" },
              ]}
            />
          )}
        </Loaded>
      </Card>
      {last !== undefined && (
        <Card title={`Result of run ${last}`}>
          <Loaded of={result}>{(it) => <Rows result={it} />}</Loaded>
        </Card>
      )}
      {declaration && (
        <Card title="Declaration">
          <Code>{declaration}</Code>
        </Card>
      )}
    </>
  );
}

export function JobPage({ name = "" }: { name?: string }) {
  const [found, { route }] = [useSystem("jobs", { name }), useLocation()];
  const job = found.data?.[0];
  const act = (verb: "run" | "cancel" | "pause" | "resume") => () =>
    api.POST(`/api/v1/jobs/{name}/${verb}`, named(name));
  const actions = job && (
    <>
      {job.state === "running" ? (
        <Action act={act("cancel")}>Cancel</Action>
      ) : (
        <Action looks="primary" act={act("run")}>
          Run now
        </Action>
      )}
      {job.schedule && (
        <Action act={act(job.is_paused ? "resume" : "pause")}>{job.is_paused ? "Resume" : "Pause"}</Action>
      )}
      <Ask
        label="Drop"
        looks="danger"
        title={`Drop ${name}?`}
        act={() => api.DELETE("/api/v1/jobs/{name}", named(name)).then(() => route("/jobs"))}
      >
        <p>Its runs and their results go with it.</p>
      </Ask>
    </>
  );
  const body = ([it]: Row<"jobs">[]) =>
    it ? (
      <>
        {it.error && <Note tone="bad" title={<Said>{it.error}</Said>} />}
        <Figures
          of={[
            ["Schedule", it.schedule ?? "none"],
            ["Zone", it.zone ?? "UTC"],
            ["Last run", <When key="at" at={it.started_at} />],
            ["Next run", <When key="at" at={it.next_run_at} />],
          ]}
        />
        <Runs name={name} />
        <Card title="Logs">
          <Logs of="jobs" name={name} />
        </Card>
      </>
    ) : (
      <Card>
        <Empty title="No such job">It has been dropped, or you may not watch it.</Empty>
      </Card>
    );
  return (
    <Page
      key={name}
      title={name}
      parent={["/jobs", "Jobs"]}
      badge={job?.state && <Badge>{job.state}</Badge>}
      actions={actions}
    >
      <Loaded of={found}>{body}</Loaded>
    </Page>
  );
}
