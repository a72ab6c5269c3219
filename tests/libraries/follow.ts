import { readFile } from "node:fs/promises";
import { setTimeout } from "node:timers/promises";
import { Client, FreshetError, type View } from "freshet";

const [url = "", folder] = process.argv.slice(2);
const view: View<{ id: bigint; tag: string }> = new Client(url).view("v", {
  indexes: ["tag"],
  archive: (name) => readFile(`${folder}/${name}`),
  onChange(all) {
    const changes = [
      all.filter((it) => !it.old),
      all.filter((it) => it.old && it.new),
      all.filter((it) => !it.new),
    ].map((it) => it.length);
    console.log(
      JSON.stringify({
        changes,
        a: view
          .find({ tag: "a" })
          .map((it) => `${it.id}`)
          .sort(),
      }),
    );
  },
});
while (!(view.error instanceof FreshetError && !view.error.mayPass)) {
  await setTimeout(10);
}
console.log(view.error.status);
