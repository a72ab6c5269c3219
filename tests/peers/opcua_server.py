"""A plant, on asyncua. Takes a port and a password, and notes each write of a client's in `writes.jsonl`."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

from asyncua import Server, ua
from asyncua.common.callback import CallbackType
from asyncua.crypto.permission_rules import User, UserRole

port, password = sys.argv[1:]


class Users:
    def get_user(self, _: object, username: str = "", password: str = "", **__: object) -> object:
        return User(UserRole.User) if (username, password) == ("app", sys.argv[2]) else None


def note(event: Any, _: object) -> None:  # noqa: ANN401
    with Path("writes.jsonl").open("a") as out:
        for write in event.request_params.NodesToWrite if event.is_external else []:
            own = [write.NodeId.to_string(), write.Value.Value.Value]
            print(json.dumps(own, default=str), file=out)


async def main() -> None:
    server = Server(user_manager=Users())
    await server.init()
    # As behind NAT, it calls itself by a name that leads nowhere.
    server.set_endpoint("opc.tcp://plant.invalid:4840")
    server.socket_address = ("127.0.0.1", int(port))
    server.set_match_discovery_endpoint_url(False)
    server.set_match_discovery_client_ip(False)
    await server.set_application_uri("urn:server")
    await server.load_certificate("server.der")
    await server.load_private_key("server.key", format="pem")
    kinds = ua.SecurityPolicyType
    server.set_security_policy(
        [kinds.NoSecurity, kinds.Basic256Sha256_SignAndEncrypt, kinds.Basic256Sha256_Sign]
    )
    await server.register_namespace("urn:plant")
    plant = await server.nodes.objects.add_object("ns=2;s=Plant", "2:Plant")
    oven = await plant.add_object("ns=2;s=Oven", "2:Oven")
    variables = [
        (oven, "Heat", ua.Variant(20.5, ua.VariantType.Double)),
        (oven, "On", ua.Variant(True)),
        (plant, "Counts", ua.Variant([1, 2], ua.VariantType.Int16)),
        *((server.nodes.objects, f"Text{it}", ua.Variant("-1")) for it in range(20)),
        *(
            (server.nodes.objects, f"Number{it}", ua.Variant(0, ua.VariantType.Int32))
            for it in range(20)
        ),
    ]
    for parent, name, value in variables:
        await (await parent.add_variable(f"ns=2;s={name}", f"2:{name}", value)).set_writable()
    await oven.add_property("ns=2;s=Maker", "2:Maker", "us")
    server.subscribe_server_callback(CallbackType.PreWrite, note)
    async with server:
        await asyncio.Event().wait()


asyncio.run(main())
