// Boxes and the arrows between them. The boxes are HTML, so they take focus and wrap as all text does.

import dagre from "@dagrejs/dagre";
import type { ComponentChildren } from "preact";
import { useEffect, useMemo, useRef } from "preact/hooks";

export interface Arrow {
  from: string;
  to: string;
  label?: ComponentChildren;
  looks?: string;
}

type Point = { x: number; y: number };

interface Props {
  title: string;
  boxes: Map<string, ComponentChildren>;
  arrows: Arrow[];
  width: number;
  heightOf: (id: string) => number;
  direction: "TB" | "LR";
  /** The box that is scrolled to at first. */
  focus?: string;
}

function layOut({ boxes, arrows, width, heightOf, direction }: Props) {
  const graph = new dagre.graphlib.Graph();
  // The library keys plain objects by these.
  const numbers = new Map([...boxes.keys()].map((id, nth) => [id, `n${nth}`]));
  const of = (id: string) => numbers.get(id) ?? "";
  graph.setGraph({
    rankdir: direction,
    nodesep: 20,
    ranksep: direction === "TB" ? 20 : 64,
    marginx: 20,
    marginy: 14,
  });
  for (const [id, own] of numbers) graph.setNode(own, { width, height: heightOf(id) });
  for (const it of arrows)
    graph.setEdge(of(it.from), of(it.to), it.label ? { width: 70, height: 24, labelpos: "c" } : {});
  dagre.layout(graph);
  const { width: all = 0, height: tall = 0 } = graph.graph();
  const line = (it: Arrow): Point & { points: Point[] } => graph.edge(of(it.from), of(it.to));
  return { width: all, height: tall, place: (id: string): Point => graph.node(of(id)), line };
}

/** From the middle of one side to that of the other, through the points between. */
function curve(points: Point[], isDown: boolean): string {
  const bend = (a: Point, b: Point) =>
    isDown
      ? `C${a.x},${(a.y + b.y) / 2} ${b.x},${(a.y + b.y) / 2}`
      : `C${(a.x + b.x) / 2},${a.y} ${(a.x + b.x) / 2},${b.y}`;
  return points
    .map((it, nth) => `${nth ? bend(points[nth - 1] as Point, it) : "M"} ${it.x},${it.y}`)
    .join(" ");
}

export function Graph(props: Props) {
  const { boxes, arrows, width, heightOf } = props;
  const [frame, isDown] = [useRef<HTMLElement>(null), props.direction === "TB"];
  const shape = JSON.stringify([[...boxes.keys()], arrows.map((it) => [it.from, it.to])]);
  // Only its shape moves anything.
  const laid = useMemo(() => layOut(props), [shape]);
  useEffect(() => {
    const [own, at] = [frame.current, props.focus ? laid.place(props.focus) : undefined];
    own?.scrollTo({
      left: (at?.x ?? laid.width / 2) - own.clientWidth / 2,
      top: at ? at.y - own.clientHeight / 2 : 0,
    });
  }, [laid, frame, props.focus]);
  const side = (id: string, sign: number) => {
    const { x, y } = laid.place(id);
    return isDown ? { x, y: y + (sign * heightOf(id)) / 2 } : { x: x + (sign * width) / 2, y };
  };
  return (
    <section class="graph" aria-label={props.title} tabIndex={0} ref={frame}>
      <div style={{ width: `${laid.width}px`, height: `${laid.height}px` }}>
        <svg width={laid.width} height={laid.height} aria-hidden="true">
          <marker
            id="head"
            viewBox="0 0 8 8"
            refX="8"
            refY="4"
            markerWidth="5"
            markerHeight="5"
            orient="auto"
          >
            <path d="M0,0 8,4 0,8z" />
          </marker>
          {arrows.map((it, nth) => {
            const between = laid.line(it).points.slice(1, -1);
            const points = [
              side(it.from, 1),
              ...(between.length > 1 || it.label ? between : []),
              side(it.to, -1),
            ];
            return (
              <path
                key={nth}
                class={`arrow ${it.looks ?? ""}`}
                d={curve(points, isDown)}
                marker-end="url(#head)"
              />
            );
          })}
        </svg>
        {[...boxes].map(([id, box]) => {
          const [{ x, y }, height] = [laid.place(id), heightOf(id)];
          const style = {
            left: `${x - width / 2}px`,
            top: `${y - height / 2}px`,
            width: `${width}px`,
            height: `${height}px`,
          };
          const labels = arrows.filter((it) => it.from === id && it.label);
          return [
            <div key={id} class="graph-box" style={style}>
              {box}
            </div>,
            ...labels.map((it) => (
              <div
                key={`${id} ${it.to}`}
                class="graph-label"
                style={{ left: `${laid.line(it).x}px`, top: `${laid.line(it).y}px` }}
              >
                {it.label}
              </div>
            )),
          ];
        })}
      </div>
    </section>
  );
}
