import { useEffect, useState } from "preact/hooks";

const KEY = "freshet.theme";
const system = matchMedia("(prefers-color-scheme: dark)");
const changes = new EventTarget();

const isDark = () => (localStorage.getItem(KEY) ?? (system.matches ? "dark" : "light")) === "dark";

function apply(): void {
  document.documentElement.style.colorScheme = isDark() ? "dark" : "light";
  changes.dispatchEvent(new Event("change"));
}

/** Back at the system's choice, it follows the system again. */
export function toggleTheme(): void {
  if (isDark() === system.matches) localStorage.setItem(KEY, isDark() ? "light" : "dark");
  else localStorage.removeItem(KEY);
  apply();
}

export function useIsDark(): boolean {
  const [own, set] = useState(isDark);
  useEffect(() => {
    const look = () => set(isDark());
    changes.addEventListener("change", look);
    return () => changes.removeEventListener("change", look);
  }, []);
  return own;
}

system.addEventListener("change", apply);
apply();
