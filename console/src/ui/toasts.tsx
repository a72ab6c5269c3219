import { X } from "lucide-preact";
import { useEffect, useState } from "preact/hooks";
import { Failure, Note, Said } from "./page";

const SHOWN_FOR = 6000;
const posted = new EventTarget();

/** An error stays until it is dismissed. */
export const tell = (what: unknown) => posted.dispatchEvent(new CustomEvent("toast", { detail: what }));

export function Toasts() {
  const [all, setAll] = useState<{ what: unknown }[]>([]);
  useEffect(() => {
    const add = (event: Event) => {
      const toast = { what: (event as CustomEvent).detail };
      setAll((it) => [...it.slice(-3), toast]);
      if (typeof toast.what === "string")
        setTimeout(() => setAll((it) => it.filter((own) => own !== toast)), SHOWN_FOR);
    };
    posted.addEventListener("toast", add);
    return () => posted.removeEventListener("toast", add);
  }, []);
  return (
    <div class="toasts" role="status">
      {all.map((toast, nth) => (
        <div key={nth} class="toast">
          {typeof toast.what === "string" ? (
            <Note tone="good" title={<Said>{toast.what}</Said>} />
          ) : (
            <Failure error={toast.what} />
          )}
          <button
            type="button"
            class="icon"
            aria-label="Dismiss"
            onClick={() => setAll(all.filter((it) => it !== toast))}
          >
            <X />
          </button>
        </div>
      ))}
    </div>
  );
}
