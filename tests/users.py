"""A server that has users, and its clients as each of them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import requests

from harness import Project
from served import Served, serving

PASSWORD = "correct horse"
IAM: dict[str, object] = {
    "api.auth-mode": "iam",
    "iam.admin-password": PASSWORD,
    "iam.password-memory": "1MiB",
}


def bearing(server: Served, token: object) -> Served:
    """The same server, for a client that has this token, or none."""
    own = copy.copy(server)
    own.http = requests.Session()
    own.http.trust_env = False
    if token:
        own.http.headers["Authorization"] = f"Bearer {token}"
    return own


def login(server: Served, user: str, password: str = PASSWORD, status: int = 200) -> dict[str, str]:
    body = {"username": user, "password": password}
    return bearing(server, None).call("POST /auth/login", body, status)


def signed_in(server: Served, user: str) -> Served:
    return bearing(server, login(server, user)["access_token"])


def member(admin: Served, user: str, *grants: str) -> Served:
    """A new user, signed in."""
    granted = "".join(f"; GRANT {it} TO {user}" for it in grants)
    admin.sql(f"CREATE USER {user} PASSWORD '{PASSWORD}'{granted}")
    return signed_in(admin, user)


@contextmanager
def administering(project: Project, settings: dict[str, object] | None = None) -> Iterator[Served]:
    with serving(project, IAM | (settings or {})) as server:
        server.http.headers["Authorization"] = f"Bearer {login(server, 'admin')['access_token']}"
        yield server
