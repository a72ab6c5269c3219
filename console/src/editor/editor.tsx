import { autocompletion, closeCompletion } from "@codemirror/autocomplete";
import { defaultKeymap, history, historyKeymap } from "@codemirror/commands";
import { bracketMatching } from "@codemirror/language";
import { setDiagnostics } from "@codemirror/lint";
import { Compartment, type Text } from "@codemirror/state";
import { EditorView, keymap, lineNumbers, placeholder } from "@codemirror/view";
import { useEffect, useRef } from "preact/hooks";
import { Problem } from "../api/problem";
import { useRelations } from "../api/queries";
import { language } from "./language";
import { look } from "./look";

/** What a page can do with its editor. */
export class Handle {
  view?: EditorView;

  get text(): string {
    return this.view?.state.doc.toString() ?? "";
  }

  /** The selection, or else all; and where that begins. */
  chosen(): { sql: string; at: number } {
    const { from = 0, to = 0 } = this.view?.state.selection.main ?? {};
    return from < to ? { sql: this.text.slice(from, to), at: from } : { sql: this.text, at: 0 };
  }

  replace(insert: string): void {
    this.view?.dispatch({
      changes: { from: 0, to: this.view.state.doc.length, insert },
      selection: { anchor: insert.length },
    });
    this.view?.focus();
  }

  insert(text: string): void {
    this.view?.dispatch(this.view.state.replaceSelection(text));
    this.view?.focus();
  }

  /** Underlines where an error points, in the SQL that began `at`; or takes the last one's line away. */
  mark(error?: unknown, at = 0): void {
    const { view } = this;
    if (!view) return;
    closeCompletion(view);
    const span = error instanceof Problem ? error.span : undefined;
    const [from = 0, to = 0] =
      span?.map((it) => offset(view.state.doc, Math.min(at, view.state.doc.length), it)) ?? [];
    const marks = span
      ? [
          {
            from: Math.max(0, Math.min(from, to - 1)),
            to,
            severity: "error" as const,
            message: (error as Problem).message,
          },
        ]
      : [];
    view.dispatch(
      setDiagnostics(view.state, marks),
      span ? { effects: EditorView.scrollIntoView(from) } : {},
    );
  }
}

/** The server counts characters, and the editor UTF-16 units. */
function offset(doc: Text, start: number, [line, column]: [number, number]): number {
  const own = doc.line(Math.min(doc.lines, doc.lineAt(start).number + Math.max(0, line - 1)));
  const from = Math.max(start, own.from);
  return from + [...doc.sliceString(from, own.to)].slice(0, Math.max(0, column - 1)).join("").length;
}

/** Chromium would carry the replaced text's colour over in a `style` attribute, which the page's policy refuses. */
function typeOver({ inputType, data }: InputEvent, view: EditorView): boolean {
  if (inputType !== "insertText" || !data || view.state.selection.main.empty) return false;
  view.dispatch(view.state.replaceSelection(data), { userEvent: "input.type" });
  return true;
}

const names = new Compartment();

export function Editor(props: {
  handle: Handle;
  initial: string;
  onRun?: () => void;
  onChange?: (text: string) => void;
}) {
  const [host, latest] = [useRef<HTMLDivElement>(null), useRef(props)];
  const [relations, { handle }] = [useRelations().data, props];
  latest.current = props;
  useEffect(() => {
    // In a shadow root its styles need no `style` element, which the page's policy refuses.
    const root = (host.current as HTMLDivElement).attachShadow({ mode: "open" });
    const run = () => {
      latest.current.onRun?.();
      return true;
    };
    const view = new EditorView({
      doc: latest.current.initial,
      parent: root,
      root,
      extensions: [
        lineNumbers(),
        history(),
        bracketMatching(),
        autocompletion({ icons: false }),
        placeholder("SELECT * FROM …"),
        keymap.of([{ key: "Mod-Enter", run }, ...defaultKeymap, ...historyKeymap]),
        EditorView.contentAttributes.of({ "aria-label": "SQL", tabindex: "0" }),
        EditorView.updateListener.of(
          (it) => it.docChanged && latest.current.onChange?.(it.state.doc.toString()),
        ),
        EditorView.domEventHandlers({ beforeinput: typeOver }),
        names.of(language([])),
        look,
      ],
    });
    handle.view = view;
    return () => view.destroy();
  }, [handle, host, latest]);
  useEffect(
    () => relations && handle.view?.dispatch({ effects: names.reconfigure(language(relations)) }),
    [relations, handle],
  );
  return <div class="editor" ref={host} />;
}
