import { ChevronRight } from "lucide-preact";
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { type Relation, useColumns, useRelations } from "../../api/queries";
import { spell } from "../../api/sql";
import { count } from "../../ui/format";
import { Search } from "../../ui/list";
import { Clip, Empty, Loaded } from "../../ui/page";

const STEP = 100;

type Insert = (name: string, isTable?: boolean) => void;

function Branch(props: {
  name: string;
  label: ComponentChildren;
  isOpen?: boolean;
  children: () => ComponentChildren;
}) {
  const [chosen, setOpen] = useState<boolean>();
  const isOpen = chosen ?? props.isOpen ?? false;
  return (
    <li>
      <div class="twig">
        <button
          type="button"
          class="icon"
          aria-label={`Open ${props.name}`}
          aria-expanded={isOpen}
          onClick={() => setOpen(!isOpen)}
        >
          <ChevronRight />
        </button>
        {props.label}
      </div>
      {isOpen && props.children()}
    </li>
  );
}

function Columns({ of, insert }: { of: Relation; insert: Insert }) {
  return (
    <Loaded of={useColumns(of.namespace, of.name)}>
      {(columns) => (
        <ul>
          {columns.map((it) => (
            <li key={it.name} class="twig leaf">
              <button type="button" title={it.name} onClick={() => insert(spell(it.name))}>
                {it.name}
              </button>
              <small title={it.type}>{it.type}</small>
            </li>
          ))}
        </ul>
      )}
    </Loaded>
  );
}

function Tables({ all, insert }: { all: Relation[]; insert: Insert }) {
  const [shown, setShown] = useState(STEP);
  const name = ({ namespace, name }: Relation) =>
    namespace === "public"
      ? spell(name)
      : namespace === "system"
        ? spell(namespace, name)
        : spell("lake", namespace, name);
  return (
    <ul>
      {all.slice(0, shown).map((it) => (
        <Branch
          key={it.name}
          name={it.name}
          label={
            <button type="button" aria-label={it.name} onClick={() => insert(name(it), true)}>
              <Clip>{it.name}</Clip>
            </button>
          }
        >
          {() => <Columns of={it} insert={insert} />}
        </Branch>
      ))}
      {all.length > shown && (
        <li class="twig leaf">
          <button type="button" onClick={() => setShown(shown + STEP)}>
            {count(all.length - shown)} more…
          </button>
        </li>
      )}
    </ul>
  );
}

export function Catalog({ insert }: { insert: Insert }) {
  const [search, setSearch] = useState("");
  const tree = (relations: Relation[]) => {
    const namespaces = new Map<string, Relation[]>();
    for (const it of relations.filter((it) =>
      `${it.namespace}.${it.name}`.toLowerCase().includes(search.toLowerCase()),
    )) {
      namespaces.get(it.namespace)?.push(it) ?? namespaces.set(it.namespace, [it]);
    }
    const isFew =
      [...namespaces].flatMap(([name, all]) => (name === "system" && !search ? [] : all)).length <=
      (search ? STEP : 20);
    if (namespaces.size === 0) return <Empty title="Nothing matches" />;
    return (
      <ul>
        {[...namespaces].map(([name, all]) => (
          <Branch
            key={name}
            name={name}
            isOpen={isFew && (name !== "system" || Boolean(search))}
            label={
              <>
                <b title={name}>{name}</b>
                <small>{count(all.length)}</small>
              </>
            }
          >
            {() => <Tables all={all} insert={insert} />}
          </Branch>
        ))}
      </ul>
    );
  };
  return (
    <section class="card catalog" aria-label="Catalog">
      <Search what="tables" value={search} set={setSearch} />
      <Loaded of={useRelations()}>{tree}</Loaded>
    </section>
  );
}
