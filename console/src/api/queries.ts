// What the pages look at, and how often.

import { QueryClient, useQuery } from "@tanstack/preact-query";
import { get } from "./http";
import type { paths } from "./schema";
import { lookUp, quote } from "./sql";

export const cache = new QueryClient({
  defaultOptions: { queries: { retry: false, networkMode: "always", structuralSharing: false } },
});

type Prefix = "/api/v1/system/";
type Table = keyof paths extends infer Path ? (Path extends `${Prefix}${infer Name}` ? Name : never) : never;
export type Row<T extends Table> =
  paths[`${Prefix}${T}`]["get"]["responses"][200]["content"]["application/json"]["rows"][number];

export const EVERY = { second: 1000, moment: 3000, while: 15_000, minute: 60_000 };

/** It is fetched anew `every` so many milliseconds, and after each change that this console makes. */
export function useLook<T>(key: unknown[], look: () => Promise<T>, every?: number, enabled = true) {
  return useQuery({
    queryKey: key,
    queryFn: look,
    refetchInterval: every,
    staleTime: every ? 0 : EVERY.while,
    enabled,
  });
}

export function useSystem<T extends Table>(
  table: T,
  where: Partial<Record<keyof Row<T>, string>> = {},
  every: number | undefined = EVERY.moment,
  enabled = true,
) {
  const look = async (): Promise<Row<T>[]> =>
    (await (await get(`/system/${table}?${new URLSearchParams(where as Record<string, string>)}`)).json())
      .rows;
  return useLook(["system", table, where], look, every, enabled);
}

export const useServer = () => useSystem("server");

/** Whoever is signed in. The shell shows no page before it knows. */
export const useViewer = () => useSystem("server", {}, EVERY.minute).data?.[0];

export interface Relation {
  namespace: string;
  name: string;
  type: string;
}

const RELATIONS = `SELECT table_schema AS namespace, table_name AS name, table_type AS type
  FROM information_schema.tables WHERE table_schema NOT IN ('information_schema', 'pg_catalog')`;

export const useRelations = () => useLook(["relations"], () => lookUp<Relation>(RELATIONS));

export const columnsOf = (parts: string[]) => ({
  queryKey: ["columns", parts],
  queryFn: () => lookUp<{ name: string; type: string; nullable: boolean }>(`DESCRIBE ${quote(...parts)}`),
  staleTime: EVERY.minute,
});

export const useColumns = (...parts: string[]) => useQuery(columnsOf(parts));

/** Its literal credentials are hidden. */
export const useDeclaration = (kind: string, ...parts: string[]) =>
  useLook(["declaration", kind, parts], async () => {
    const [row] = await lookUp<{ sql: string }>(`SHOW CREATE ${kind} ${quote(...parts)}`);
    return row?.sql ?? "";
  });

/** Those of some privileges that the viewer has on an object. They choose only what is offered: the server decides. */
export function useRights(
  privileges: string,
  kind: string,
  ...parts: string[]
): (privilege: string) => boolean {
  const isAdmin = Boolean(useViewer()?.is_admin);
  const sql = `EXPLAIN ACCESS ${privileges} ON ${kind} ${quote(...parts)}`;
  const { data } = useLook(
    [sql],
    () => lookUp<{ privilege: string; is_allowed: boolean }>(sql),
    undefined,
    !isAdmin,
  );
  return (privilege) => isAdmin || Boolean(data?.some((it) => it.privilege === privilege && it.is_allowed));
}
