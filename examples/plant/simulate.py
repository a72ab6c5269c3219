"""Plays a plant, and runs a command beside it: an oven on OPC UA, a hall's thermometer on MQTT, and a pager.

It prints each alert. It needs `asyncua` and `paho-mqtt`, and a broker with the user `app` and `$PASSWORD`.
"""

import asyncio
import os
import random
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from asyncua.server.server import Server
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

# The oven's heat, and whether the hall is heard. Each lasts until an alert comes.
SCENES = [(230, True), (180, True), (180, False), (180, True)]
alerts: dict[str, str] = {}


class Pager(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        text = self.rfile.read(int(self.headers["content-length"])).decode()
        if (key := self.headers["idempotency-key"]) not in alerts:
            alerts[key] = text
            print(text, flush=True)
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


async def main() -> int:
    threading.Thread(
        target=HTTPServer(("127.0.0.1", 8099), Pager).serve_forever, daemon=True
    ).start()
    broker = Client(CallbackAPIVersion.VERSION2)
    broker.username_pw_set("app", os.environ["PASSWORD"])
    broker.connect("127.0.0.1", 1883)
    broker.loop_start()
    server = Server()
    await server.init()
    server.set_endpoint("opc.tcp://127.0.0.1:4840")
    await server.register_namespace("urn:plant")
    plant = await server.nodes.objects.add_object("ns=2;s=Plant", "2:Plant")
    oven = await plant.add_variable("ns=2;s=Oven", "2:oven", 180.0)
    async with server:
        command = await asyncio.create_subprocess_exec(*sys.argv[1:])
        for seen, (heat, is_heard) in enumerate(SCENES):
            while len(alerts) == seen:
                if command.returncode is not None:
                    return 1
                await oven.write_value(heat + random.random())
                if is_heard:
                    broker.publish("rooms/hall", f"{21 + random.random():.1f}", 1)
                await asyncio.sleep(0.2)
        command.terminate()
        return await command.wait()


sys.exit(asyncio.run(main()))
