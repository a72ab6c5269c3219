import { useEffect, useState } from "preact/hooks";
import { api, data, get } from "../api/http";
import { hasStatus, Problem } from "../api/problem";
import { useLook } from "../api/queries";
import { keep, redeem } from "../api/tokens";
import { Logo } from "../shell/navigation";
import { Form, Input } from "../ui/actions";
import { randomWord } from "../ui/format";
import { Failure, Loading } from "../ui/page";

const VISIT = "freshet.visit";

const here = () => (location.pathname === "/sign-in" ? "/" : location.pathname + location.search);

/** It loads the console anew, so nothing stays of another user's. */
const enter = (page: string) => location.replace(location.origin + page);

function visit(provider: string): void {
  const mark = randomWord(16);
  sessionStorage.setItem(VISIT, JSON.stringify({ mark, page: here() }));
  location.assign(`/api/v1/auth/sso/${encodeURIComponent(provider)}/login?console=${mark}`);
}

/** Only a visit that this tab has begun counts, or a link could sign someone in as another. */
async function comeBack(fragment: URLSearchParams): Promise<void> {
  const begun = JSON.parse(sessionStorage.getItem(VISIT) ?? "{}");
  sessionStorage.removeItem(VISIT);
  history.replaceState(null, "", "/sign-in");
  if (begun.mark !== fragment.get("mark"))
    throw new Error("this sign-in didn't begin in this tab, at this address");
  if (fragment.has("error")) throw new Error(fragment.get("error") ?? "");
  await redeem(fragment.get("token") ?? "");
  enter(begun.page);
}

export function SignIn({ refusal }: { refusal: unknown }) {
  const [fragment] = useState(() => new URLSearchParams(location.hash.slice(1)));
  const [error, setError] = useState(hasStatus(refusal, 403) ? (refusal as Problem).message : undefined);
  // Only a server that has users lists these to anyone.
  const providers = useLook(["providers"], () =>
    data(api.GET("/api/v1/auth/sso")).then(
      (it) => it.providers,
      () => null,
    ),
  );
  useEffect(() => {
    document.title = "Sign in · Freshet";
    if (fragment.has("mark")) comeBack(fragment).catch((it) => setError(it.message));
  }, [fragment]);

  const byPassword = async ({ username = "", password = "" }) => {
    keep(await data(api.POST("/api/v1/auth/login", { body: { username, password } })));
    enter(here());
  };
  const byKey = async ({ key = "" }) => {
    keep({ access_token: key.trim() });
    await get("/system/server").catch((it) =>
      Promise.reject(hasStatus(it, 401) ? new Problem({ status: 401, detail: "the key is wrong" }) : it),
    );
    enter(here());
  };
  return (
    <main class="sign-in">
      <Logo />
      <div class="card">
        <h1>Sign in</h1>
        {error && <Failure error={error} />}
        {providers.data === undefined || (fragment.has("mark") && !error) ? (
          <Loading />
        ) : providers.data ? (
          <>
            {providers.data.map((it) => (
              <button key={it.name} type="button" onClick={() => visit(it.name)}>
                Continue with {it.name}
              </button>
            ))}
            {providers.data.length > 0 && <div class="or">or</div>}
            <Form verb="Sign in" act={byPassword}>
              <Input label="User" name="username" autoComplete="username" />
              <Input label="Password" name="password" type="password" autoComplete="current-password" />
            </Form>
          </>
        ) : (
          <Form verb="Sign in" act={byKey}>
            <Input
              label="Key"
              name="key"
              type="password"
              autoComplete="current-password"
              hint={
                <>
                  The server's <code>api.api-key</code>
                </>
              }
            />
          </Form>
        )}
      </div>
    </main>
  );
}
