"""What OPC UA's browsing takes, against a server whose nodes are only numbers. A real one is too slow for so many."""

import socketserver
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from time import sleep

from asyncua import ua
from asyncua.common.utils import Buffer
from asyncua.ua.ua_binary import nodeid_from_binary, struct_from_binary, struct_to_binary

from .rig import Limit, Rig

POLICY = "http://opcfoundation.org/UA/SecurityPolicy#None"
NONE = struct.pack("<i", -1)
CHUNK = 60_000


def counted(items: list[bytes]) -> bytes:
    return struct.pack("<i", len(items)) + b"".join(items)


def text(content: bytes) -> bytes:
    return struct.pack("<i", len(content)) + content


def packed(response: type, header: ua.ResponseHeader, body: bytes) -> bytes:
    """Without diagnostics. `body` is packed by hand, where the library would take too long."""
    kind = getattr(ua.ObjectIds, f"{response.__name__}_Encoding_DefaultBinary")
    return struct.pack("<BBH", 1, 0, kind) + struct_to_binary(header) + body


@dataclass
class Tree:
    """Node 0 is the root, and the others have `width` of them below each. Each variable's value is its number."""

    nodes: int
    width: int
    # The nodes before it are objects.
    first_variable: int = 1
    nodes_at_once: int = 100
    # How many nodes of one request may have further pages.
    points: int = 100
    page: int = 1000
    changes_at_once: int = 2000
    publish_seconds: float = 0
    browses: int = 0
    unsent: list[bytes] = field(default_factory=list)
    published: int = 0

    def below(self, node: int, skipped: int = 0, has_point: bool = True) -> bytes:
        first = node * self.width + 1
        rest = range(first, min(first + self.width, self.nodes + 1))[skipped:]
        point = text(struct.pack("<II", node, skipped + self.page)) if rest[self.page :] else NONE
        if point != NONE and not has_point:
            return struct.pack("<I", ua.StatusCodes.BadNoContinuationPoints) + NONE + NONE
        references = [
            struct.pack("<BB?BHIH", 0, ua.ObjectIds.Organizes, True, 2, 2, it, 2)
            + text(b"n")
            + struct.pack("<BIH", 0, 1 + (it >= self.first_variable), 0)
            for it in rest[: self.page]
        ]
        return bytes(4) + point + counted(references)

    def browse(self, header: ua.ResponseHeader, body: Buffer) -> bytes:
        self.browses += 1
        struct_from_binary(ua.ViewDescription, body)
        _, count = struct.unpack("<Ii", body.read(8))
        if count > self.nodes_at_once:
            header.ServiceResult = ua.StatusCode(ua.StatusCodes.BadTooManyOperations)
            return packed(ua.ServiceFault, header, b"")
        results = []
        for nth in range(count):
            results.append(self.below(nodeid_from_binary(body).Identifier, 0, nth < self.points))
            body.skip(15)
        return packed(ua.BrowseResponse, header, counted(results) + NONE)

    def browse_next(self, header: ua.ResponseHeader, body: Buffer) -> bytes:
        node, skipped = struct.unpack("<9xII", body.read(17))
        return packed(ua.BrowseNextResponse, header, counted([self.below(node, skipped)]) + NONE)

    def monitor(self, header: ua.ResponseHeader, body: Buffer) -> bytes:
        results = []
        for _ in range(struct.unpack("<8xi", body.read(12))[0]):
            node = nodeid_from_binary(body).Identifier
            (handle,) = struct.unpack("<18xI16x", body.read(38))
            results.append(struct.pack("<IIdI3x", 0, handle, 0, 1))
            self.unsent.append(struct.pack("<IBBI", handle, 1, ua.VariantType.UInt32.value, node))
        return packed(ua.CreateMonitoredItemsResponse, header, counted(results) + NONE)

    def publish(self, header: ua.ResponseHeader) -> bytes:
        sleep(self.publish_seconds)
        changes = counted(self.unsent[: self.changes_at_once]) + NONE
        del self.unsent[: self.changes_at_once]
        self.published += 1
        kind = ua.ObjectIds.DataChangeNotification_Encoding_DefaultBinary
        notification = counted([struct.pack("<BBHB", 1, 0, kind, 1) + text(changes)])
        head = struct.pack("<Ii?Iq", 1, 0, bool(self.unsent), self.published, 0)
        return packed(ua.PublishResponse, header, head + notification + NONE + NONE)

    def answer(self, service: str, header: ua.ResponseHeader, body: Buffer) -> bytes:
        own: dict[str, Callable[[ua.ResponseHeader, Buffer], bytes]] = {
            "Browse": self.browse,
            "BrowseNext": self.browse_next,
            "CreateMonitoredItems": self.monitor,
        }
        if service in own:
            return own[service](header, body)
        response = getattr(ua, f"{service}Response")(ResponseHeader=header)
        endpoint = ua.EndpointDescription(
            EndpointUrl="opc.tcp://127.0.0.1",
            SecurityMode=ua.MessageSecurityMode.None_,
            SecurityPolicyUri=POLICY,
            UserIdentityTokens=[ua.UserTokenPolicy(PolicyId="anonymous")],
        )
        match service:
            case "OpenSecureChannel":
                token = ua.ChannelSecurityToken(ChannelId=1, TokenId=1, RevisedLifetime=3_600_000)
                response.Parameters.SecurityToken = token
            case "GetEndpoints":
                response.Endpoints = [endpoint]
            case "CreateSession":
                response.Parameters.SessionId = ua.NodeId(1, 1)
                response.Parameters.AuthenticationToken = ua.NodeId(2, 1)
                response.Parameters.RevisedSessionTimeout = 3_600_000
                response.Parameters.ServerEndpoints = [endpoint]
            case "Read":
                # That it is running.
                response.Results = [ua.DataValue(ua.Variant(0, ua.VariantType.Int32))]
            case "CreateSubscription":
                response.Parameters = ua.CreateSubscriptionResult(1, 10, 600_000, 100_000)
        return bytes(struct_to_binary(response))


@contextmanager
def serving(tree: Tree) -> Iterator[str]:
    class Handler(socketserver.StreamRequestHandler):
        disable_nagle_algorithm = True
        sent = 0

        def send(self, kind: bytes, head: bytes, request: bytes, body: bytes) -> None:
            for at in range(0, len(body), CHUNK):
                self.sent += 1
                chunk = head + struct.pack("<I", self.sent) + request + body[at : at + CHUNK]
                end = b"C" if body[at + CHUNK :] else b"F"
                self.wfile.write(kind + end + struct.pack("<I", len(chunk) + 8) + chunk)

        def handle(self) -> None:
            polls, one = [], struct.pack("<I", 1)
            with suppress(ConnectionError):
                while (start := self.rfile.read(8)) and (kind := start[:3]) != b"CLO":
                    body = Buffer(self.rfile.read(int.from_bytes(start[4:], "little") - 8))
                    if kind == b"HEL":
                        self.wfile.write(b"ACKF" + struct.pack("<6I", 28, 0, 65535, 65535, 0, 0))
                        continue
                    head = one + (text(POLICY.encode()) + NONE + NONE if kind == b"OPN" else one)
                    reply = partial(self.send, kind, head, body.read(len(head) + 8)[-4:])
                    name = ua.ObjectIdNames[nodeid_from_binary(body).Identifier]
                    handle = struct_from_binary(ua.RequestHeader, body).RequestHandle
                    service, header = name.partition("Request_")[0], ua.ResponseHeader()
                    header.RequestHandle = handle
                    if service == "Publish":
                        polls.append((reply, header))
                    else:
                        reply(tree.answer(service, header, body))
                    while polls and tree.unsent:
                        reply, header = polls.pop(0)
                        reply(tree.publish(header))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"opc.tcp://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def is_read_whole(rig: Rig, tree: Tree, timeout: str = "2m") -> bool:
    values = range(tree.first_variable, tree.nodes + 1)
    return rig.script(f"""
        CREATE CONNECTION c TYPE opcua WITH (endpoint = '{rig.hold(serving(tree))}', timeout = '{timeout}');
        CREATE TABLE t (value BIGINT) WITH (connection = 'c', browse = 'ns=2;i=0');
        SELECT count(*) AS n, sum(value) AS sum FROM t""") == [
        {"n": len(values), "sum": sum(values)}
    ]


def nodes(rig: Rig, n: int) -> bool:
    """A round trip for each node would take an hour over a slow network."""
    tree = Tree(n, width=1500)
    return is_read_whole(rig, tree) and tree.browses < n / 50


def depth(rig: Rig, n: int) -> bool:
    """Each level adds 2 bytes to a path, so all paths together take the square of it."""
    return is_read_whole(rig, Tree(n, width=1, first_variable=n))


LIMITS = [
    Limit("nodes", 200_000, "more than 200000 nodes", nodes, past=(200_001, 10**9), is_heavy=True),
    Limit("depth", 11_585, "more than 128MiB", depth, past=(11_586, 10**9), is_heavy=True),
]
