import { HighlightStyle, syntaxHighlighting } from "@codemirror/language";
import { EditorView } from "@codemirror/view";
import { tags } from "@lezer/highlight";

export const look = [
  EditorView.theme({
    "&": { height: "100%", fontSize: "13px", color: "var(--text)" },
    "&.cm-focused": { outline: "none" },
    ".cm-scroller": { fontFamily: "var(--mono)", lineHeight: "1.65", fontVariantLigatures: "none" },
    ".cm-content": { padding: "10px 0", caretColor: "var(--text)" },
    ".cm-placeholder": { color: "var(--faint)" },
    ".cm-gutters": { background: "var(--surface)", color: "var(--faint)", border: "none", padding: "0 6px" },
    ".cm-tooltip": {
      background: "var(--surface)",
      border: "1px solid var(--line)",
      borderRadius: "6px",
      boxShadow: "var(--shadow)",
    },
    ".cm-tooltip.cm-tooltip-autocomplete > ul": { fontFamily: "var(--mono)" },
    ".cm-tooltip.cm-tooltip-autocomplete > ul > li": { padding: "2px 10px" },
    ".cm-tooltip-autocomplete ul li[aria-selected]": {
      background: "var(--accent-wash)",
      color: "var(--text)",
    },
    ".cm-completionDetail": { color: "var(--faint)", fontStyle: "normal" },
    // Its own underline is an image, which the page's policy refuses.
    ".cm-lintRange-error": {
      backgroundImage: "none",
      textDecoration: "underline wavy var(--bad)",
      textUnderlineOffset: "3px",
      backgroundColor: "var(--bad-wash)",
    },
  }),
  syntaxHighlighting(
    HighlightStyle.define([
      { tag: tags.keyword, color: "var(--keyword)" },
      { tag: [tags.typeName, tags.standard(tags.name)], color: "var(--accent)" },
      { tag: tags.string, color: "var(--good)" },
      { tag: [tags.number, tags.bool, tags.null], color: "var(--warn)" },
      { tag: tags.comment, color: "var(--faint)" },
    ]),
  ),
];
