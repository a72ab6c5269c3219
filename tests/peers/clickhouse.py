"""Debian's ClickHouse 18.16, for the real HTTP interface; and today's engine, from chDB, behind a thin front."""

import json
import sys
from pathlib import Path
from typing import Any

import requests

from harness import DEADLINE, Row
from peers.base import DEBIAN, PASSWORD, Outlet, Peer, fresh_name


class ClickHouse(Peer):
    guarantee, settings = "at least once", ""

    def command(self) -> list[Any]:
        (self.folder / "config.xml").write_text(f"""<yandex>
            <http_port>{self.port}</http_port><listen_host>127.0.0.1</listen_host>
            <path>{self.folder}/data/</path><mark_cache_size>5368709120</mark_cache_size>
            <timezone>Europe/Berlin</timezone><keep_alive_timeout>1</keep_alive_timeout>
            <logger><console>1</console><level>warning</level></logger>
            <profiles><default/></profiles><quotas><default/></quotas>
            <users><default><password>{PASSWORD}</password><networks><ip>127.0.0.1</ip></networks>
                <profile>default</profile><quota>default</quota></default></users>
        </yandex>""")
        return [DEBIAN / "usr/sbin/clickhouse-server", "--config-file=config.xml"]

    def connection(self, address: str, has_tls: bool) -> str:
        return f"""clickhouse WITH (url = 'http{"s" * has_tls}://{address}', database = 'default',
            user = 'default', password = '${{PASSWORD}}'"""

    def sql(self, text: str) -> list[Row]:
        text += " FORMAT JSONEachRow" * text.startswith("SELECT")
        url, login = f"http://127.0.0.1:{self.port}", ("default", PASSWORD)
        settings = {"output_format_json_quote_64bit_integers": 0}
        reply = requests.post(url, text.encode(), params=settings, auth=login, timeout=DEADLINE)
        assert reply.ok, reply.text
        return [json.loads(it) for it in reply.content.splitlines()]

    def outlet(self, _: object) -> Outlet:
        name, engine = fresh_name(), f"MergeTree() ORDER BY n {self.settings}"
        self.sql(f"CREATE TABLE {name} (n Int64, pad Nullable(Int8)) ENGINE = {engine}")
        return Outlet(
            f"table = '{name}'" + ", delivery = 'at_least_once'" * (not self.settings),
            self.guarantee,
            lambda: [it["n"] for it in self.sql(f"SELECT n FROM {name}")],
            {"n": -1, "pad": "bad"},
            write=b"INSERT",
        )


class Chdb(ClickHouse):
    guarantee, settings = "exactly once", "SETTINGS non_replicated_deduplication_window = 100"

    def command(self) -> list[Any]:
        return [
            sys.executable,
            "-P",
            Path(__file__).with_name("chdb_front.py"),
            str(self.port),
            PASSWORD,
        ]

    def launch_options(self) -> dict[str, Any]:
        return {}
