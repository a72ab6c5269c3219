"""A schema registry, written from the reference of Confluent's API."""

import json
import struct
from dataclasses import dataclass, field
from urllib.parse import unquote

from gateway import Reply, Request, as_json
from harness import Row


@dataclass
class Registry:
    schemas: list[Row] = field(default_factory=list)
    outages: int = 0

    def add(self, subject: str, schema: str, **rest: object) -> bytes:
        """Gives what its records begin with."""
        if (own := {"subject": subject, "schema": schema} | rest) not in self.schemas:
            self.schemas.append(own)
        return struct.pack(">bI", 0, self.schemas.index(own) + 1)

    def __call__(self, request: Request) -> Reply:
        if self.outages:
            self.outages -= 1
            return as_json(500, {"error_code": 50001, "message": "Error in the backend data store"})
        match request.method, [unquote(it) for it in request.path.split("/")[1:]]:
            case "POST", ["subjects", subject, "versions"]:
                return as_json(
                    200, {"id": int.from_bytes(self.add(subject, **json.loads(request.body)))}
                )
            case "GET", ["subjects", subject, "versions", version]:
                return as_json(
                    200, [it for it in self.schemas if it["subject"] == subject][int(version) - 1]
                )
            case "GET", ["schemas", "ids", number] if 0 < int(number) <= len(self.schemas):
                return as_json(200, self.schemas[int(number) - 1])
        return as_json(404, {"error_code": 40403, "message": "Schema not found"})
