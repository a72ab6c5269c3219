// Buttons and forms that change something. Afterwards all that is shown is fetched anew.

import type { ComponentChildren } from "preact";
import { useEffect, useId, useRef, useState } from "preact/hooks";
import { cache } from "../api/queries";
import { Failure } from "./page";
import { tell } from "./toasts";

export type Given = Record<string, string>;
type Looks = "primary" | "danger" | "small" | "small primary" | "small danger";

export function useWork() {
  const [state, setState] = useState<{ isBusy?: boolean; error?: unknown }>({});
  /** True if it went well. The server's notices are told, or else `done`. */
  const work = async (act: () => Promise<unknown>, done?: string) => {
    setState({ isBusy: true });
    try {
      const answer = (await act()) as { notices?: string[]; data?: { notices?: string[] } } | undefined;
      (answer?.notices ?? answer?.data?.notices ?? (done ? [done] : [])).forEach(tell);
      void cache.invalidateQueries();
      setState({});
      return true;
    } catch (error) {
      setState({ error });
      return false;
    }
  };
  return { ...state, work };
}

export function Action(props: {
  children: ComponentChildren;
  act: () => Promise<unknown>;
  done?: string;
  looks?: Looks;
}) {
  const { isBusy, error, work } = useWork();
  useEffect(() => void (error && tell(error)), [error]);
  return (
    <button
      type="button"
      class={props.looks}
      aria-busy={isBusy}
      onClick={() => isBusy || work(props.act, props.done)}
    >
      {props.children}
    </button>
  );
}

export const givenIn = (form: HTMLFormElement) => Object.fromEntries(new FormData(form)) as Given;

interface FormProps {
  /** What its button says. */
  verb: string;
  act: (given: Given) => Promise<unknown>;
  done?: string;
  isDangerous?: boolean;
  children?: ComponentChildren;
}

export function Form(props: FormProps & { after?: () => void; others?: ComponentChildren }) {
  const { isBusy, error, work } = useWork();
  return (
    <form
      class="form"
      onSubmit={async (event) => {
        event.preventDefault();
        const given = givenIn(event.currentTarget);
        if (!isBusy && (await work(() => props.act(given), props.done))) props.after?.();
      }}
    >
      {props.children}
      {Boolean(error) && <Failure error={error} />}
      <div class="actions">
        {props.others}
        <button type="submit" class={props.isDangerous ? "primary danger" : "primary"} aria-busy={isBusy}>
          {props.verb}
        </button>
      </div>
    </form>
  );
}

export function Dialog({
  title,
  close,
  children,
}: {
  title: string;
  close: () => void;
  children: ComponentChildren;
}) {
  const [own, id] = [useRef<HTMLDialogElement>(null), useId()];
  useEffect(() => {
    const opener = document.activeElement as HTMLElement | null;
    own.current?.showModal();
    return () => void setTimeout(() => opener?.focus());
  }, [own]);
  return (
    <dialog ref={own} aria-labelledby={id} onClose={close}>
      <h2 id={id}>{title}</h2>
      {children}
    </dialog>
  );
}

/** A button that asks first. */
export function Ask(
  props: Omit<FormProps, "verb"> & { label: string; title: string; verb?: string; looks?: Looks },
) {
  const [isOpen, setOpen] = useState(false);
  const close = () => setOpen(false);
  const cancel = (
    <button type="button" onClick={close}>
      Cancel
    </button>
  );
  return (
    <>
      <button type="button" class={props.looks} aria-haspopup="dialog" onClick={() => setOpen(true)}>
        {props.label}
      </button>
      {isOpen && (
        <Dialog title={props.title} close={close}>
          <Form
            {...props}
            verb={props.verb ?? props.label}
            isDangerous={props.looks?.includes("danger")}
            after={close}
            others={cancel}
          />
        </Dialog>
      )}
    </>
  );
}

export function Input(props: {
  label: string;
  name: string;
  hint?: ComponentChildren;
  value?: string;
  placeholder?: string;
  type?: "text" | "password" | "number" | "lines";
  /** Each is a value, and perhaps how it is shown. */
  choices?: (string | [string, string])[];
  isOptional?: boolean;
  autoComplete?: string;
  onChange?: (value: string) => void;
}) {
  const id = useId();
  const own = {
    id,
    name: props.name,
    required: !props.isOptional,
    "aria-describedby": props.hint ? `${id}-hint` : undefined,
  };
  const typed = { ...own, defaultValue: props.value, placeholder: props.placeholder, spellcheck: false };
  return (
    <div class="input">
      <label for={id}>{props.label}</label>
      {props.choices ? (
        <select {...own} onChange={(it) => props.onChange?.(it.currentTarget.value)}>
          {props.choices.map((it) => {
            const [value, shown] = typeof it === "string" ? [it, it] : it;
            return (
              <option
                key={value}
                value={value}
                ref={(own) => void own?.toggleAttribute("selected", value === props.value)}
              >
                {shown}
              </option>
            );
          })}
        </select>
      ) : props.type === "lines" ? (
        <textarea {...typed} rows={6} />
      ) : (
        <input
          {...typed}
          type={(props.type ?? "text") as "text"}
          autoComplete={props.autoComplete ?? (props.type === "password" ? "new-password" : "off")}
        />
      )}
      {props.hint && <small id={`${id}-hint`}>{props.hint}</small>}
    </div>
  );
}
