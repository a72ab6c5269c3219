// Builds `dist`, which the server embeds. The same sources give the same files.

import { readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { build } from "esbuild";

rmSync("dist", { recursive: true, force: true });
const { metafile } = await build({
  entryPoints: ["src/main.tsx", "src/icon.svg"],
  outdir: "dist",
  entryNames: "[name]-[hash]",
  chunkNames: "[name]-[hash]",
  publicPath: "/assets",
  loader: { ".woff2": "file", ".svg": "copy" },
  bundle: true,
  splitting: true,
  minify: true,
  format: "esm",
  target: ["chrome123", "firefox120", "safari17.5"],
  legalComments: "none",
  define: { "process.env.NODE_ENV": '"production"' },
  metafile: true,
});

const named = (_: string, name: string, kind: string) => {
  const file = readdirSync("dist").find((it) => it.startsWith(`${name}-`) && it.endsWith(kind));
  return `"/assets/${file}"`;
};
writeFileSync(
  "dist/index.html",
  readFileSync("src/index.html", "utf8").replace(/"(main|icon)(\.\w+)"/g, named),
);

const folders = Object.keys(metafile.inputs).flatMap(
  (it) => it.match(/^node_modules\/(@[^/]+\/)?[^/]+/)?.[0] ?? [],
);
const licences = [...new Set(folders)].sort().map((folder) => {
  const file = readdirSync(folder).find((it) => /^licen[sc]e/i.test(basename(it)));
  const { name, license } = JSON.parse(readFileSync(`${folder}/package.json`, "utf8"));
  return `${name}\n\n${file ? readFileSync(`${folder}/${file}`, "utf8").trim() : license}\n`;
});
writeFileSync("dist/licences.txt", licences.join(`\n${"-".repeat(80)}\n`));
