import { Play, Square } from "lucide-preact";
import { useLocation } from "preact-iso";
import { api, named } from "../../api/http";
import { useRights } from "../../api/queries";
import { Action, Ask, Input } from "../../ui/actions";
import type { Pipeline } from "../pipelines";

export function Controls({ pipeline: { name, state, parallelism } }: { pipeline: Pipeline }) {
  const [{ route }, own] = [useLocation(), named(name)];
  const may = useRights("OPERATE, DROP", "PIPELINE", name);
  const rescale = ({ workers = "" }) =>
    api.POST("/api/v1/pipelines/{name}/rescale", { ...own, body: { parallelism: Number(workers) } });
  const drop = () => api.DELETE("/api/v1/pipelines/{name}", own).then(() => route("/pipelines"));
  return (
    <>
      {may("OPERATE") && (
        <>
          {["running", "starting"].includes(state) ? (
            <Action act={() => api.POST("/api/v1/pipelines/{name}/stop", own)}>
              <Square />
              Stop
            </Action>
          ) : (
            <Action looks="primary" act={() => api.POST("/api/v1/pipelines/{name}/start", own)}>
              <Play />
              Start
            </Action>
          )}
          <Ask label="Rescale" title={`Rescale ${name}`} act={rescale} done="It has been rescaled">
            <Input
              label="Workers"
              name="workers"
              type="number"
              value={String(parallelism ?? 1)}
              hint="It restarts from a last checkpoint, and loses nothing."
            />
          </Ask>
        </>
      )}
      {may("DROP") && (
        <Ask label="Drop" title={`Drop ${name}?`} looks="danger" act={drop} done={`Dropped ${name}`}>
          <p>Its state, versions and savepoints are deleted for good. The tables that it has written stay.</p>
        </Ask>
      )}
    </>
  );
}
