// The editor's draft and history, which this browser keeps until its user signs out.

import { History } from "lucide-preact";
import { useState } from "preact/hooks";
import { Dialog } from "../../ui/actions";
import { List } from "../../ui/list";

const [DRAFT, PAST] = ["freshet.draft", "freshet.history"];
const MAX_ENTRIES = 100;
const MAX_LETTERS = 20_000;
/** The statements that may have a credential. */
const CONFIDENTIAL = /\b(create|replace|alter)\s+(secret|user|connection|identity)\b/i;

interface Entry {
  sql: string;
  at: string;
}

const mayKeep = (sql: string) => sql.length <= MAX_LETTERS && !CONFIDENTIAL.test(sql);
const past = (): Entry[] => JSON.parse(localStorage.getItem(PAST) ?? "[]");

export const draft = () => localStorage.getItem(DRAFT) ?? "";
export const keepDraft = (sql: string) => localStorage.setItem(DRAFT, mayKeep(sql) ? sql : "");

export function remember(sql: string): void {
  const all = [{ sql, at: new Date().toISOString() }, ...past().filter((it) => it.sql !== sql)];
  if (mayKeep(sql)) localStorage.setItem(PAST, JSON.stringify(all.slice(0, MAX_ENTRIES)));
}

export function Past({ choose }: { choose: (sql: string) => void }) {
  const [isOpen, setOpen] = useState(false);
  const entry = ({ sql }: Entry) => (
    <button
      type="button"
      class="link clip"
      title={sql}
      onClick={() => {
        setOpen(false);
        choose(sql);
      }}
    >
      {sql}
    </button>
  );
  return (
    <>
      <button type="button" aria-haspopup="dialog" onClick={() => setOpen(true)}>
        <History />
        History
      </button>
      {isOpen && (
        <Dialog title="History" close={() => setOpen(false)}>
          <List
            what="statements"
            empty="What you run is kept in this browser, unless it may have a credential."
            rows={past()}
            size={10}
            fields={(field) => [
              { title: "SQL", value: (it) => it.sql, show: entry, looks: "wide mono" },
              field.timed("Run", (it) => it.at),
            ]}
          />
          <div class="actions">
            <button type="button" onClick={() => setOpen(false)}>
              Close
            </button>
          </div>
        </Dialog>
      )}
    </>
  );
}
