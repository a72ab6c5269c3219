"""Identity providers, and a browser that signs in at them."""

import html
import json
import os
import re
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import jwt
import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import rsa

from harness import DEADLINE, Row
from peers.base import DEBIAN, LIBRARIES, PASSWORD, Peer

GROUPS = {"ann": ["analysts", "administrators"], "bo": ["interns"], "admin": ["analysts"]}


def browser() -> requests.Session:
    session = requests.Session()
    session.trust_env = False
    return session


def new_key() -> rsa.RSAPrivateKey:
    return rsa.generate_private_key(65537, 2048)


class Oidc(Peer):
    """`oidc-provider`, whose own pages take any password. It must know `callback` before it starts."""

    SCRIPT = """import Provider from 'oidc-provider';
        const { issuer, groups, options } = JSON.parse(process.argv[1]);
        const claims = (sub) => ({ sub, preferred_username: sub.split('#')[0], groups: groups[sub.split('#')[0]] });
        const findAccount = (_, id) => ({ accountId: id, claims: () => claims(id) });
        new Provider(issuer, { ...options, findAccount }).listen(new URL(issuer).port, '127.0.0.1');"""
    callback = "http://127.0.0.1/"

    def set_up(self) -> None:
        self.issuer, self.key, self.groups = (
            f"http://127.0.0.1:{self.port}",
            new_key(),
            dict(GROUPS),
        )

    def command(self) -> list[Any]:
        key = jwt.algorithms.RSAAlgorithm.to_jwk(self.key, as_dict=True) | {"kid": "a"}
        options = {
            "clients": [
                {
                    "client_id": "freshet",
                    "client_secret": PASSWORD,
                    "redirect_uris": [self.callback],
                }
            ],
            "jwks": {"keys": [{k: v for k, v in key.items() if k != "key_ops"}]},
            "claims": {
                "openid": ["sub"],
                "profile": ["preferred_username", "groups"],
                "email": ["email"],
            },
        }
        given = {"issuer": self.issuer, "groups": self.groups, "options": options}
        return ["node", "--input-type=module", "-e", self.SCRIPT, json.dumps(given)]

    def launch_options(self) -> dict[str, Any]:
        return {"cwd": Path(__file__).parent / "oidc"}

    def visit(self, own: requests.Session, url: str, user: str) -> str:
        """Gives where the browser is sent back to."""
        while not url.startswith(self.callback):
            page = own.get(url, allow_redirects=False, timeout=DEADLINE)
            if prompt := re.search(r'name="prompt" value="(\w+)"', page.text):
                form = {"prompt": prompt[1], "login": user, "password": "any"}
                page = own.post(url, form, allow_redirects=False, timeout=DEADLINE)
            assert page.is_redirect, page.text
            url = requests.compat.urljoin(url, page.headers["location"])
        return url


class Ldap(Peer):
    """OpenLDAP. Like Active Directory, it takes a name without a password for an anonymous bind."""

    BASE = "dc=example,dc=com"

    def set_up(self) -> None:
        (self.folder / "data").mkdir()
        schemas = "".join(
            f"include {DEBIAN}/etc/ldap/schema/{it}.schema\n"
            for it in ("core", "cosine", "inetorgperson")
        )
        (self.folder / "slapd.conf").write_text(
            f"{schemas}modulepath {DEBIAN}/usr/lib/ldap\nmoduleload back_mdb\nmoduleload memberof\nallow bind_anon_dn\n"
            f"TLSCertificateFile {self.certificate}\nTLSCertificateKeyFile {self.certificate}\n"
            f'database mdb\nsuffix "{self.BASE}"\ndirectory {self.folder}/data\n'
            f'rootdn "cn=search,{self.BASE}"\nrootpw {PASSWORD}\n'
        )
        groups = f"ou=groups,{self.BASE}"
        entries = [
            f"dn: {self.BASE}\nobjectClass: domain\ndc: example",
            f"dn: {groups}\nobjectClass: organizationalUnit\nou: groups",
            self.person("ann", "Lee\\2C Ann (EU)"),
            self.person("bo", "Bo")
            + f"\nmemberOf: cn=interns,{groups}\nmemberOf: cn=gone,{groups}",
            self.person("admin", "Other"),
            f"dn: cn=analysts,{groups}\nobjectClass: groupOfNames\ncn: analysts\nmember: cn=Lee\\2C Ann (EU),{self.BASE}",
            f"dn: cn=interns,{groups}\nobjectClass: groupOfNames\ncn: interns\nmember: {self.BASE}",
        ]
        load = [DEBIAN / "usr/sbin/slapadd", "-f", self.folder / "slapd.conf"]
        subprocess.run(
            load, input="\n\n".join(entries) + "\n", text=True, check=True, **self.launch_options()
        )

    def person(self, name: str, full: str) -> str:
        return f"dn: cn={full},{self.BASE}\nobjectClass: inetOrgPerson\nsn: {name}\nuid: {name}\nuserPassword: {name}-word"

    def command(self) -> list[Any]:
        return [
            DEBIAN / "usr/sbin/slapd",
            "-d0",
            "-f",
            "slapd.conf",
            "-h",
            f"ldap://127.0.0.1:{self.port}",
        ]


class Saml(Peer):
    """SimpleSAMLphp, which reads its files anew for each request."""

    HOME = DEBIAN / "usr/share/simplesamlphp"

    def set_up(self) -> None:
        self.url, key, now = f"http://127.0.0.1:{self.port}", new_key(), datetime.now(UTC)
        name = x509.Name.from_rfc4514_string("CN=provider")
        signed = x509.CertificateBuilder(
            name, name, key.public_key(), 1, now - timedelta(9), now - timedelta(1)
        )
        self.signing = signed.sign(key, hashes.SHA256()).public_bytes(pem.Encoding.PEM).decode()
        private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
        (self.folder / "signing.crt").write_text(self.signing)
        (self.folder / "signing.key").write_bytes(private)
        folders = {
            f"{it}dir": f"{self.folder}/" for it in ("cert", "logging", "data", "temp", "metadata")
        }
        self.write(
            "config",
            "config",
            folders
            | {
                "baseurlpath": f"{self.url}/",
                "secretsalt": "salt",
                "enable.saml20-idp": True,
                "module.enable": {"exampleauth": True},
                "logging.handler": "errorlog",
                "session.phpsession.savepath": str(self.folder),
                "session.cookie.secure": False,
            },
        )
        users = {f"{user}:word": {"uid": [user], "groups": own} for user, own in GROUPS.items()}
        self.write("authsources", "config", {"people": {"0": "exampleauth:UserPass", **users}})
        own = {
            "host": "__DEFAULT__",
            "privatekey": "signing.key",
            "certificate": "signing.crt",
            "auth": "people",
        }
        self.write("saml20-idp-hosted", "metadata", {"urn:example:provider": own})

    def write(self, file: str, variable: str, value: Row) -> None:
        (self.folder / f"{file}.php").write_text(
            f"<?php ${variable} = json_decode('{json.dumps(value)}', true);"
        )

    def serve(self, routes: str, options: Row | None = None) -> None:
        own = {"AssertionConsumerService": f"{routes}/callback"} | (options or {})
        self.write("saml20-sp-remote", "metadata", {f"{routes}/metadata": own})

    def command(self) -> list[Any]:
        [php], [modules] = DEBIAN.glob("usr/bin/php?.?"), DEBIAN.glob("usr/lib/php/2*")
        wanted = ["ctype", "dom", "iconv", "mbstring", "simplexml", "tokenizer", "xml"]
        extensions = [f"-dextension={modules}/{it}.so" for it in wanted]
        return [
            php,
            "-n",
            "-ddisplay_errors=0",
            *extensions,
            "-S",
            f"127.0.0.1:{self.port}",
            "-t",
            self.HOME / "www",
        ]

    def launch_options(self) -> dict[str, Any]:
        return {
            "env": os.environ
            | {"LD_LIBRARY_PATH": LIBRARIES, "SIMPLESAMLPHP_CONFIG_DIR": str(self.folder)}
        }

    def visit(self, own: requests.Session, url: str, user: str) -> dict[str, str]:
        """Gives the form that the browser would post."""

        def hidden(page: requests.Response) -> dict[str, str]:
            assert page.ok, page.text + (self.folder / "server.log").read_text()
            found = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.text)
            return {name: html.unescape(value) for name, value in found}

        page = own.get(url, timeout=DEADLINE)
        form = hidden(page) | {"username": user, "password": "word"}
        return hidden(own.post(page.url, form, timeout=DEADLINE))
