"""Moto's Kinesis, and boto3. A front adds what Moto lacks: signatures, throttling, pages of shards, and their ends."""

import base64
import json
import sys
import threading
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import boto3
import requests
from botocore.credentials import Credentials

from gateway import Reply, Request, as_json, is_signed, listening
from harness import DEADLINE
from machine import free_port
from peers.base import HUGE, PASSWORD, Feed, Outlet, Peer, fresh_name, is_listening, message


class Kinesis(Peer):
    def set_up(self) -> None:
        self.own_port, self.is_up, self.puts, self.turn = free_port(), False, 0, threading.Lock()
        self.stack.callback(Peer.stop, self)
        self.port = urlsplit(self.stack.enter_context(listening(self.front))).port or 0
        self.url = f"http://127.0.0.1:{self.own_port}"
        self.client = self.boto("kinesis")

    def boto(self, service: str) -> Any:  # noqa: ANN401
        keys = {"aws_access_key_id": "key", "aws_secret_access_key": PASSWORD}
        return boto3.client(service, "eu-west-1", endpoint_url=self.url, **keys)

    def command(self) -> list[Any]:
        server = Path(__file__).with_name("moto_server.py")
        return [sys.executable, "-P", server, "-H", "127.0.0.1", "-p", str(self.own_port)]

    def launch_options(self) -> dict[str, Any]:
        return {}

    def is_ready(self) -> bool:
        return is_listening(self.own_port)

    # Moto keeps nothing, so only the front goes down.
    def start(self) -> None:
        if not self.process:
            super().start()
        self.is_up = True

    def stop(self) -> None:
        self.is_up = False

    def front(self, request: Request) -> Reply:
        if not self.is_up:
            return as_json(503, {"__type": "ServiceUnavailable"})
        if not is_signed(request, Credentials("key", PASSWORD), "kinesis"):
            return as_json(400, {"__type": "InvalidSignatureException", "message": "no match"})
        action, body = request.headers["x-amz-target"].split(".")[1], json.loads(request.body)
        throttled = []
        if action == "PutRecords" and len(body["Records"]) > 1:
            self.puts += 1
            throttled = [body["Records"].pop()] if self.puts % 2 else []
        elif action == "ListShards":
            name, _, first = body.get("NextToken", f"{body.get('StreamName')} 0").partition(" ")
            assert ("NextToken" in body) != ("StreamName" in body)
            rest = self.shards(name)[int(first) :]
            more = {"NextToken": f"{name} {int(first) + 2}"} if rest[2:] else {}
            return as_json(200, {"Shards": rest[:2]} | more)
        headers = {
            it: request.headers[it] for it in ["x-amz-target", "content-type", "authorization"]
        }
        with self.turn:
            reply = requests.post(self.url, json.dumps(body), headers=headers, timeout=DEADLINE)
        answer = reply.json()
        for _ in throttled:
            answer["Records"].append({"ErrorCode": "ProvisionedThroughputExceededException"})
        if action == "GetRecords" and not answer["Records"]:
            name, shard, _ = base64.b64decode(body["ShardIterator"]).decode().split(":")
            (own,) = (it for it in self.shards(name) if it["ShardId"] == shard)
            if "EndingSequenceNumber" in own["SequenceNumberRange"]:
                del answer["NextShardIterator"]
        return as_json(reply.status_code, answer)

    def connection(self, address: str, has_tls: bool) -> str:
        return f"""kinesis WITH (endpoint = 'http{"s" * has_tls}://{address}', region = 'eu-west-1',
            s3_endpoint = '{self.url}', access_key_id = 'key', secret_access_key = '${{PASSWORD}}'"""

    def create(self, shards: int = 3) -> str:
        self.client.create_stream(StreamName=(name := fresh_name()), ShardCount=shards)
        return name

    def shards(self, name: str) -> list[Any]:
        return self.client.list_shards(StreamName=name)["Shards"]

    def put(self, name: str, records: list[tuple[object, bytes]]) -> None:
        entries = [{"PartitionKey": str(key), "Data": data} for key, data in records]
        with self.turn:
            self.client.put_records(StreamName=name, Records=entries)

    def stored(self, name: str) -> list[Any]:
        def of(shard: str) -> list[Any]:
            start = {"StreamName": name, "ShardId": shard, "ShardIteratorType": "TRIM_HORIZON"}
            iterator = self.client.get_shard_iterator(**start)["ShardIterator"]
            return self.client.get_records(ShardIterator=iterator, Limit=10_000)["Records"]

        with self.turn:
            return [
                json.loads(it["Data"]) for own in self.shards(name) for it in of(own["ShardId"])
            ]

    def feed(self, _: object) -> Feed:
        name = self.create()
        return Feed(
            f"stream = '{name}', poll_interval = '200ms'",
            "exactly once",
            lambda ns: self.put(name, [(it, message(it)) for it in ns]),
        )

    def outlet(self, _: object) -> Outlet:
        name = self.create()
        return Outlet(
            f"stream = '{name}'",
            "at least once",
            lambda: [it["n"] for it in self.stored(name)],
            HUGE,
            write=b"PutRecords",
        )
