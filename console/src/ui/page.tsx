// The parts that every page is made of.

import { CircleAlert, CircleCheck, Info, Lock, TriangleAlert } from "lucide-preact";
import { type ComponentChildren, Fragment } from "preact";
import { useEffect } from "preact/hooks";
import { hasStatus, isOutage, Problem } from "../api/problem";
import { useViewer } from "../api/queries";
import { duration, instant, NONE, secondsBetween, sentence } from "./format";

type Children = { children?: ComponentChildren };
export type Tone = "good" | "warn" | "bad" | "plain";

export function Page(
  props: Children & {
    title: string;
    parent?: [href: string, title: string];
    badge?: ComponentChildren;
    actions?: ComponentChildren;
    fills?: boolean;
  },
) {
  useEffect(() => {
    document.title = `${props.title} · Freshet`;
  }, [props.title]);
  return (
    <div class={props.fills ? "page fills" : "page"}>
      <div class="page-head">
        <div class="page-title">
          {props.parent && <a href={props.parent[0]}>{props.parent[1]}</a>}
          <h1 title={props.title}>{props.title}</h1>
          {props.badge}
        </div>
        <div class="actions">{props.actions}</div>
      </div>
      {props.children}
    </div>
  );
}

export function Card({
  title,
  actions,
  children,
}: Children & { title?: string; actions?: ComponentChildren }) {
  return (
    <div class="card">
      {title && (
        <div class="card-head">
          <h2>{title}</h2>
          {actions && <div class="actions">{actions}</div>}
        </div>
      )}
      {children}
    </div>
  );
}

export function Tabs({
  tabs,
  current,
  aside,
}: {
  tabs: [href: string, title: string][];
  current: string;
  aside?: string;
}) {
  return (
    <nav class="tabs" aria-label="Parts of this page">
      {tabs.map(([href, title]) => (
        <a key={href} href={href} aria-current={href === current ? "page" : undefined}>
          {title}
        </a>
      ))}
      {aside && <small>{aside}</small>}
    </nav>
  );
}

export function Figures({ of }: { of: [label: string, value: ComponentChildren, tone?: Tone | false][] }) {
  return (
    <dl class="figures">
      {of.map(([label, value, tone]) => (
        <div key={label}>
          <dt>{label}</dt>
          <dd class={tone || undefined}>{value}</dd>
        </div>
      ))}
    </dl>
  );
}

const TONES: [Tone, RegExp][] = [
  ["good", /^(running|alive|healthy|live|ready|done|succeeded|following|current|reading)$/],
  ["bad", /^(failed|failing|unavailable|denied|error|refused|set aside|DENY)$/],
  [
    "warn",
    /^(starting|queued|pending|unknown|stale|loading|needs maintenance|warn|silent|draining|copying|disabled|behind|paused)$/,
  ],
];

export function Badge({ children, tone }: { children: string; tone?: Tone }) {
  return (
    <span class={`badge ${tone ?? TONES.find((it) => it[1].test(children))?.[0] ?? "plain"}`}>
      {children}
    </span>
  );
}

/** By the server's clock. */
export function When({ at }: { at: string | null | undefined }) {
  const now = useViewer()?.now;
  if (!at || !now) return <>{NONE}</>;
  const seconds = Math.round(secondsBetween(at, now));
  const told =
    Math.abs(seconds) < 5
      ? "just now"
      : seconds > 0
        ? `${duration(seconds)} ago`
        : `in ${duration(-seconds)}`;
  return (
    <time dateTime={at} title={`${instant(at)} UTC`}>
      {told}
    </time>
  );
}

export function Note({ tone, title, children }: Children & { tone: Tone; title: ComponentChildren }) {
  const Icon = { good: CircleCheck, warn: TriangleAlert, bad: CircleAlert, plain: Info }[tone];
  return (
    <div class={`note ${tone}`}>
      <Icon />
      <div>
        <strong>{title}</strong>
        {children && <div>{children}</div>}
      </div>
    </div>
  );
}

export function Empty({ title, children }: Children & { title: string }) {
  return (
    <div class="empty">
      <strong>{title}</strong>
      {children && <div>{children}</div>}
    </div>
  );
}

/** The server's messages have code between backticks. */
export function Said({ children }: { children: string }) {
  return (
    <>
      {sentence(children)
        .split(/`([^`]*)`/)
        .map((it, nth) => (nth % 2 ? <code key={nth}>{it}</code> : it))}
    </>
  );
}

export function Failure({ error }: { error: unknown }) {
  const message = error instanceof Error ? error.message : String(error);
  if (hasStatus(error, 403)) {
    return (
      <div class="empty" role="alert">
        <Lock />
        <strong>You have no access to this</strong>
        <div>{message}</div>
      </div>
    );
  }
  return (
    <div role="alert" class="failure">
      <Note tone="bad" title={<Said>{message}</Said>}>
        {error instanceof Problem && error.help && <Said>{error.help}</Said>}
      </Note>
    </div>
  );
}

export const Loading = () => (
  <div class="loading" role="status" aria-label="Loading">
    <i />
    <i />
    <i />
  </div>
);

/** What was last seen stays through a passing failure. Of an outage the shell tells. */
export function Loaded<T>({
  of,
  children,
}: {
  of: { data?: T; error: unknown };
  children: (data: T) => ComponentChildren;
}) {
  const isStale = Boolean(of.error) && of.data !== undefined && !hasStatus(of.error, 400, 403, 404, 422);
  if (of.error && !isStale) return <Failure error={of.error} />;
  return (
    <>
      {isStale && !isOutage(of.error) && <Failure error={of.error} />}
      <Fragment key="seen">{of.data === undefined ? <Loading /> : children(of.data)}</Fragment>
    </>
  );
}

export const Code = ({ children }: { children: string }) => (
  <pre class="code" tabIndex={0}>
    {children}
  </pre>
);

const TAIL = 10;

/** It is cut to one line. Long names often differ only at their ends, so those stay. */
export function Clip({ children, href }: { children: string | null | undefined; href?: string }) {
  const letters =
    children && children.length > 3 * TAIL && /^\S{1,300}$/.test(children) ? [...children] : undefined;
  const parts =
    letters &&
    [letters.slice(0, -TAIL), letters.slice(-TAIL)].map((it, nth) => <span key={nth}>{it.join("")}</span>);
  const own = {
    class: parts ? "clip ends" : "clip",
    title: children ?? undefined,
    children: parts ?? (children || NONE),
  };
  return href ? <a href={href} aria-label={parts && own.title} {...own} /> : <span {...own} />;
}
