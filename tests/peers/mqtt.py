"""Mosquitto, and Eclipse Paho."""

import json
import subprocess
import threading
from typing import Any

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion

from harness import DEADLINE
from machine import free_port
from peers.base import DEBIAN, HUGE, PASSWORD, Feed, Outlet, Peer, fresh_name, message


class Mosquitto(Peer):
    version = "5"

    def set_up(self) -> None:
        self.secure_port = free_port()
        add = [DEBIAN / "usr/bin/mosquitto_passwd", "-c", "-b", "passwords", "app", PASSWORD]
        subprocess.run(add, cwd=self.folder, check=True, **self.launch_options())
        (self.folder / "mosquitto.conf").write_text(f"""user root
password_file passwords
persistence true
max_packet_size 1000000
max_queued_messages 0
set_tcp_nodelay true
listener {self.port} 127.0.0.1
listener {self.secure_port} 127.0.0.1
certfile {self.certificate}
keyfile {self.certificate}
""")

    def command(self) -> list[Any]:
        return [DEBIAN / "usr/sbin/mosquitto", "-c", "mosquitto.conf"]

    def tls_port(self) -> int:
        return self.secure_port

    def connection(self, address: str, has_tls: bool) -> str:
        host, port = address.split(":")
        return f"""mqtt WITH (host = '{host}', port = {port}, version = '{self.version}',
            username = 'app', password = '${{PASSWORD}}'"""

    def client(self, lasting: bool = False) -> Client:
        client = Client(CallbackAPIVersion.VERSION2, fresh_name(), clean_session=not lasting)
        client.username_pw_set("app", PASSWORD)
        client.reconnect_delay_set(1, 1)
        client.connect("127.0.0.1", self.port)
        return client

    def publish(self, messages: list[tuple[str, bytes]], retain: bool = False) -> None:
        client = self.client()
        sent = [client.publish(topic, payload, 1, retain) for topic, payload in messages]
        while not all(it.is_published() for it in sent):
            assert client.loop() == 0
        client.disconnect()

    def listen(self, topic: str) -> list[MQTTMessage]:
        client, got, subscribed = self.client(True), [], threading.Event()
        client.on_message = lambda *args: got.append(args[2])
        client.on_subscribe = lambda *_: subscribed.set()
        client.subscribe(topic, 1)
        client.loop_start()
        self.stack.callback(client.disconnect)
        assert subscribed.wait(DEADLINE)
        return got

    def feed(self, qos: int) -> Feed:
        name = fresh_name()
        return Feed(
            f"topic = '{name}/+', qos = {qos}",
            "at least once" if qos else "at most once",
            lambda ns: self.publish([(f"{name}/a", message(it)) for it in ns]),
        )

    def outlet(self, qos: int) -> Outlet:
        got = self.listen(name := fresh_name())
        return Outlet(
            f"topic = '{name}', qos = {qos}",
            "at least once",
            lambda: [json.loads(it.payload)["n"] for it in got],
            HUGE if self.version == "5" else None,
            write=name.encode(),
        )


class Mosquitto3(Mosquitto):
    version = "3.1.1"
