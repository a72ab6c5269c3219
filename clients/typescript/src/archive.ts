// Reads an archive's last snapshot and the diffs after it.

import { type Row, Rows, type Shape } from "./rows.js";
import { FreshetError, parse } from "./wire.js";

const FORMAT = 1;
const MANIFEST = "manifest.json";

/** Gives one of an archive's files by its name. */
export type Fetch = (name: string) => Promise<Uint8Array | ArrayBuffer>;

interface File {
  name: string;
  sha256: string;
}

interface Entry extends Shape {
  kind: "snapshot" | "diff";
  position: string;
  previous?: string;
  files: File[];
}

function blame(name: string): (error: unknown) => never {
  return (error) => {
    throw new FreshetError(
      `the archive's ${name}: ${error instanceof Error ? error.message : error}`,
    );
  };
}

async function chain(fetch: Fetch, name: string): Promise<[Entry, ...Entry[]]> {
  const { format, view, entries } = parse<{ format: number; view: string; entries: Entry[] }>(
    new TextDecoder().decode(await fetch(MANIFEST)),
  );
  if (format > FORMAT) {
    throw new Error("it is from a newer version of Freshet");
  }
  if (view !== name) {
    throw new Error(`it is that of the view ${view}`);
  }
  const [first, ...diffs] = entries.slice(entries.findLastIndex((it) => it.kind === "snapshot"));
  if (first?.kind !== "snapshot") {
    throw new Error("it has no snapshot");
  }
  const stray = diffs.find((it, nth) => it.previous !== (diffs[nth - 1] ?? first).position);
  if (stray) {
    throw new Error(`it lacks the diff before that to ${stray.position}`);
  }
  return [first, ...diffs];
}

async function unpack(fetch: Fetch, { name, sha256 }: File): Promise<Row[]> {
  if (/[/\\]/.test(name)) {
    throw new Error("it lies outside the archive");
  }
  const packed = new Uint8Array(await fetch(name));
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", packed));
  if (Array.from(digest, (it) => it.toString(16).padStart(2, "0")).join("") !== sha256) {
    throw new Error("it is damaged: its checksum is not the manifest's");
  }
  const text = await new Response(
    new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip")),
  ).text();
  return text
    .split("\n")
    .slice(0, -1)
    .map(parse<Row>);
}

export async function load(
  fetch: Fetch,
  view: string,
  indexes: readonly (readonly string[])[],
): Promise<Rows> {
  const entries = await chain(fetch, view).catch(blame(MANIFEST));
  const rows = new Rows(entries[0], indexes);
  for (const { files, position } of entries) {
    for (const file of files) {
      await unpack(fetch, file)
        .then((it) => rows.apply(it))
        .catch(blame(file.name));
    }
    rows.position = position;
  }
  return rows;
}
