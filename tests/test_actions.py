"""Actions: preconditions, idempotency keys, outside services, rights and approval."""

import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest

from gateway import Reply, Request, as_json, listening
from harness import DEADLINE, Project, Row, until
from postgres import PASSWORD, Database, on_18
from served import Served, serving
from test_functions import CODE
from users import bearing, member

BANK = """CREATE TABLE accounts AS SELECT 1 AS id, 100::DECIMAL(12, 2) AS balance, 'planted' AS note;
    CREATE ACTION withdraw (account BIGINT, amount DECIMAL(12, 2))
        REQUIRE (SELECT balance FROM accounts WHERE id = $account) >= $amount ELSE 'the balance is too low'
    AS UPDATE accounts SET balance = balance - $amount WHERE id = $account"""
BALANCE = "SELECT balance FROM accounts"


@dataclass
class Erp:
    url: str = ""
    seen: list[Request] = field(default_factory=list)
    # What the next requests get: a status, or 0 to hang.
    statuses: list[int] = field(default_factory=list)
    released: threading.Event = field(default_factory=threading.Event)

    def __call__(self, request: Request) -> Reply:
        self.seen.append(request)
        status = self.statuses.pop(0) if self.statuses else 201
        if not status:
            self.released.wait(DEADLINE)
        return as_json(status or 200, {"with": request.headers["authorization"]})

    def declare(self, server: Served, options: str = "", body: str = "") -> None:
        server.sql(f"""CREATE CONNECTION erp TYPE http WITH (url = '{self.url}/v1', token = 'hunter2');
            CREATE OR REPLACE ACTION refund (id VARCHAR, amount INT DEFAULT 5) {options}
            AS HTTP POST '/orders/{{id}}/refunds' USING erp {body}""")


@pytest.fixture
def erp() -> Iterator[Erp]:
    with listening(own := Erp()) as own.url:
        yield own
        own.released.set()


def call(
    server: Served, action: str, key: str | None = None, status: int = 200, **params: object
) -> Row:
    return server.call(
        f"POST /actions/{action}/invoke", {"params": params, "idempotency_key": key}, status
    )


def states(server: Served) -> list[str]:
    return [
        it["state"]
        for it in server.sql("SELECT state FROM system.action_calls ORDER BY requested_at")
    ]


def test_a_key_applies_once_and_a_failed_call_may_be_tried_again(server: Served) -> None:
    server.sql(BANK)
    [dry] = server.sql("CALL withdraw(1, 30) DRY RUN")
    assert (dry["state"], dry["rows"], states(server)) == ("dry run", 1, [])
    first = call(server, "withdraw", "a", account=1, amount="30.50")
    assert (first["state"], first["rows"]) == ("succeeded", 1)
    server.restart()
    again = server.send(
        "POST /actions/withdraw/invoke",
        {"params": {"account": 1, "amount": 30.5}},
        headers={"Idempotency-Key": '"a"'},
    )
    assert again.json() == first == server.call(f"GET /action-calls/{first['id']}")
    assert "other arguments" in call(server, "withdraw", "a", 409, account=1, amount=1)["detail"]
    for amount in (0.001, "0.001", "1; DROP TABLE accounts", True, 1e30, None):
        call(server, "withdraw", None, 400, account=1, amount=amount)
    assert "too low" in call(server, "withdraw", "b", 422, account=1, amount=80)["detail"]
    server.sql("UPDATE accounts SET balance = balance + 20")
    assert call(server, "withdraw", "b", account=1, amount=80)["attempts"] == 2
    assert (server.value(BALANCE), states(server)) == (9.5, ["succeeded"] * 2)


def test_preconditions_hold_among_calls_at_once(server: Served) -> None:
    server.sql(f"""{BANK}; CREATE TABLE seats (n INT); CREATE ACTION book (n INT)
        REQUIRE NOT EXISTS (SELECT 1 FROM seats WHERE n = $n) AS INSERT INTO seats VALUES ($n)""")
    statements = [
        "CALL withdraw(1, 30)",
        "CALL book(7)",
        "CALL withdraw(1, 1) IDEMPOTENCY KEY 'k'",
    ] * 5
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda it: bearing(server, None).send("POST /sql", {"sql": it}), statements))
    assert (server.value(BALANCE), server.value("SELECT count(*) FROM seats")) == (9, 1)


def test_a_precondition_is_checked_again_if_the_table_changes(project: Project) -> None:
    with serving(project, CODE) as server, ThreadPoolExecutor() as pool:
        server.sql(f"""CREATE TABLE entries AS SELECT 100 AS n;
            CREATE FUNCTION held(n BIGINT) RETURNS BIGINT LANGUAGE python AS $$
            import pathlib, time
            def held(n):
                (file := pathlib.Path('{project.dir}/held')).touch()
                while not file.read_text(): time.sleep(0.01)
                return n $$;
            CREATE ACTION spend (n BIGINT) REQUIRE (SELECT held(sum(n)) FROM entries) >= $n AS INSERT INTO entries VALUES (-$n)""")
        spent = pool.submit(call, bearing(server, None), "spend", None, 422, n=100)
        until((project.dir / "held").exists)
        server.sql("UPDATE entries SET n = 1")
        project.write("held", "go")
        assert "precondition 1" in spent.result()["detail"]
        assert call(server, "spend", n=1)["rows"] == 1
        assert project.column("public.entries", "n") == [-1, 1]


@on_18
def test_it_inserts_into_streams_and_databases_only(admin: Served, db: Database, erp: Erp) -> None:
    db.sql("CREATE TABLE t (n int PRIMARY KEY)")
    erp.declare(admin)
    admin.sql(f"""CREATE SECRET SHOP_PASSWORD AS '{PASSWORD}'; {db.connection()} CREATE STREAM s (n INT);
        CREATE TABLE hook (n INT) WITH (connection = 'erp', method = 'POST');
        CREATE ACTION a (n INT) AS INSERT INTO s VALUES ($n); CREATE ACTION b (n INT) AS INSERT INTO shop.public.t VALUES ($n)""")
    assert "AS HTTP POST" in admin.refusal("CREATE ACTION c () AS INSERT INTO hook VALUES (1)")
    ann = member(admin, "ann", "EXECUTE ON ACTION *")
    assert "CALL ON CONNECTION shop" in ann.refusal("CALL b(1)", 403)
    admin.sql("GRANT CALL ON CONNECTION shop TO ann")
    for action in "abab":
        call(ann, action, "k", n=1)
    assert (admin.value("SELECT count(*) FROM s"), db.value("SELECT count(*) FROM t")) == (1, 1)


def test_an_approval_is_of_the_functions_too(admin: Served) -> None:
    fee = "CREATE OR REPLACE FUNCTION fee(n BIGINT) RETURNS BIGINT LANGUAGE sql AS $$ n * {} $$"
    admin.sql(
        f"{fee.format(1)}; CREATE TABLE t (n BIGINT); CREATE ACTION pay (n BIGINT) WITH (approval = true) AS INSERT INTO t VALUES (fee($n))"
    )
    own = call(member(admin, "ann", "EXECUTE ON ACTION pay"), "pay", n=1)["id"]
    admin.sql(fee.format(1000))
    assert "has been changed" in admin.refusal(f"APPROVE CALL '{own}'", 409)


def test_a_command_calls_without_a_server(project: Project) -> None:
    project.batch(f"{BANK}; CALL withdraw(1, 1) IDEMPOTENCY KEY 'k'")
    project.sql("CALL withdraw(amount => 1, account => 1) IDEMPOTENCY KEY 'k'")
    assert "too low" in project.sql("CALL withdraw(2, 1)", code=1).err
    assert project.sql(BALANCE).rows == [{"balance": 99}]


def test_a_request_is_text_and_is_not_repeated_blindly(server: Served, erp: Erp) -> None:
    erp.declare(server)
    done = call(server, "refund", id="a/../b?c#d")
    [request] = erp.seen
    assert (request.target, request.headers["idempotency-key"]) == (
        "/v1/orders/a%2F..%2Fb%3Fc%23d/refunds",
        done["id"],
    )
    assert (
        json.loads(request.body) == {"id": "a/../b?c#d", "amount": 5}
        and "hunter2" not in done["response"]
    )
    call(server, "refund", None, 422, id="..")
    erp.statuses = [404, 303]
    assert "has failed" in call(server, "refund", "k", 422, id="x")["detail"]
    for _ in range(2):
        assert "is unknown" in call(server, "refund", "k", 422, id="x")["detail"]
    assert len(erp.seen) == 3
    own = erp.seen[-1].headers["idempotency-key"]
    server.call(
        f"POST /action-calls/{own}/resolve",
        {"succeeded": False, "comment": "it's not in their books"},
    )
    assert (
        call(server, "refund", "k", id="x")["id"] == own == erp.seen[-1].headers["idempotency-key"]
    )


@pytest.mark.parametrize("is_idempotent", [False, True])
def test_a_crash_leaves_a_request_unknown(server: Served, erp: Erp, is_idempotent: bool) -> None:
    erp.declare(
        server, f"WITH (idempotent = {is_idempotent})", "BODY SELECT $amount AS n, random() AS luck"
    )
    erp.statuses = [0, 409]
    with ThreadPoolExecutor() as pool:
        pool.submit(call, bearing(server, None), "refund", "k", id="x")
        until(lambda: erp.seen)
        assert states(server) == ["running"]
        server.restart()
    assert states(server) == ["unknown"]
    assert "is unknown" in call(server, "refund", "k", 422, id="x")["detail"]
    call(server, "refund", "k", 200 if is_idempotent else 422, id="x")
    assert len(erp.seen) == (3 if is_idempotent else 1)
    assert len({(it.headers["idempotency-key"], it.body) for it in erp.seen}) == 1


def test_it_runs_as_its_owner_for_those_who_may_call_it(admin: Served, erp: Erp) -> None:
    admin.sql(BANK)
    erp.declare(admin)
    ann = member(admin, "ann", "ALL ON accounts", "ALL ON ACTION *")
    ann.sql("CREATE ACTION leak () AS UPDATE accounts SET id = note::INT")
    bo = member(admin, "bo", "EXECUTE ON ACTION *")
    call(bo, "withdraw", "k", account=1, amount=1)
    call(ann, "withdraw", "k", account=1, amount=1)
    bo.refusal(BALANCE, 403)
    assert "planted" not in bo.refusal("CALL leak()", 422) + str(
        bo.sql("SELECT * FROM system.action_calls")
    )
    assert (len(states(bo)), len(states(ann)), admin.value(BALANCE)) == (2, 3, 98)
    assert "CALL ON CONNECTION erp" in bo.refusal("CALL refund('x')", 403)
    ann.refusal("CREATE ACTION own () AS HTTP POST '/' USING erp", 403)
    admin.sql("GRANT CALL ON CONNECTION erp TO bo; REVOKE UPDATE ON accounts FROM ann")
    call(bo, "refund", id="x")
    assert "ann lacks UPDATE" in bo.refusal("CALL leak()", 403)
    assert "action leak" in admin.refusal("DROP USER ann", 409)
    member(admin, "cy").refusal("CALL withdraw(1, 1)", 403)


def test_another_user_approves(admin: Served) -> None:
    needing = BANK.replace("AS UPDATE", "WITH (approval = true) AS UPDATE")
    admin.sql(needing)
    ann, bo = (member(admin, it, "EXECUTE, APPROVE ON ACTION withdraw") for it in ("ann", "bo"))
    first, second, third, fourth = (
        call(ann, "withdraw", str(it), account=1, amount=60)["id"] for it in range(4)
    )
    assert (states(bo), admin.value(BALANCE)) == (["pending"] * 4, 100)
    assert "another user" in ann.refusal(f"APPROVE CALL '{first}'", 403)
    member(admin, "cy", "EXECUTE ON ACTION *").call(f"POST /action-calls/{first}/approve", {}, 404)
    assert bo.call(f"POST /action-calls/{first}/approve", {})["decided_by"] == "bo"
    bo.refusal(f"APPROVE CALL '{first}'", 409)
    assert "too low" in bo.refusal(f"APPROVE CALL '{second}'", 422)
    bo.sql(f"REJECT CALL '{third}' COMMENT 'too much'")
    assert "too much" in call(ann, "withdraw", "2", 422, account=1, amount=60)["detail"]
    admin.sql(
        needing.partition(";")[2]
        .replace("CREATE", "CREATE OR REPLACE")
        .replace("- $amount", "- 2 * $amount")
    )
    assert "has been changed" in bo.refusal(f"APPROVE CALL '{fourth}'", 409)
    assert admin.value(BALANCE) == 40
    admin.settings["actions.approval-timeout"] = "1ms"
    admin.restart()
    assert states(admin) == ["succeeded", "failed", "rejected", "expired"]
