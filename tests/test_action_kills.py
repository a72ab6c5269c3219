"""Clients repeat their calls through seeded kills of the server."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import requests

from gateway import Reply, Request, as_json, listening
from served import Served
from users import bearing

ACTIONS = """CREATE TABLE counter AS SELECT 0 AS n; CREATE TABLE log (n BIGINT);
    CREATE ACTION count (n BIGINT) AS UPDATE counter SET n = n + 1;
    CREATE ACTION note (n BIGINT) AS INSERT INTO log VALUES ($n);
    CREATE ACTION once (n BIGINT) AS HTTP POST '/once/{n}' USING service;
    CREATE ACTION again (n BIGINT) WITH (idempotent = true) AS HTTP POST '/again/{n}' USING service"""


def test_each_takes_effect_once(server: Served, request: pytest.FixtureRequest) -> None:
    luck, seen, stop = random.Random(request.config.getoption("--seed")), [], threading.Event()

    def answer(own: Request) -> Reply:
        seen.append((own.path, own.headers["idempotency-key"]))
        time.sleep(0.05)
        return as_json(200, {})

    def client(action: str) -> int:
        """Gives how many calls it has seen to their end."""
        done, is_open = 0, False
        while is_open or not stop.is_set():
            is_open = True
            with suppress(requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
                body = {"params": {"n": done}, "idempotency_key": str(done)}
                reply = bearing(server, None).send(f"POST /actions/{action}/invoke", body)
                assert reply.ok or (action == "once" and "is unknown" in reply.text), reply.text
                done, is_open = done + 1, False
            time.sleep(0.02)
        return done

    with listening(answer) as url, ThreadPoolExecutor() as pool:
        server.sql(f"CREATE CONNECTION service TYPE http WITH (url = '{url}'); {ACTIONS}")
        clients = [pool.submit(client, it) for it in ("count", "note", "once", "again")]
        try:
            for _ in range(request.config.getoption("--action-kills")):
                time.sleep(luck.uniform(0.1, 0.8))
                server.restart()
        finally:
            stop.set()
        counted, noted, once, again = (it.result() for it in clients)
    assert server.project.column("public.counter", "n") == [counted] != [0]
    assert server.project.column("public.log", "n") == list(range(noted)) != []
    paths = Counter(path for path, _ in seen)
    assert len(set(seen)) == len(paths), "a request was repeated under another key"
    assert all(paths[f"/once/{it}"] <= 1 for it in range(once)) and all(
        paths[f"/again/{it}"] for it in range(again)
    )
    calls = server.sql(
        "SELECT action, state, count(*) AS calls, sum(attempts) AS attempts FROM system.action_calls GROUP BY 1, 2"
    )
    assert all(
        it["state"] == "succeeded" or (it["action"], it["state"]) == ("once", "unknown")
        for it in calls
    )
    print(calls)
