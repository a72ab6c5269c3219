"""A real API server, and a stand-in for the kubelet and the controllers that runs pods' commands as local processes."""

import base64
import json
import os
import signal
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import requests

from harness import BINARY, Project, Row
from machine import free_port
from peers.base import Peer, is_listening
from served import PORTS, Served

NAMESPACE = "data"


class Etcd(Peer):
    def command(self) -> list[Any]:
        clients, peers = (f"http://127.0.0.1:{it}" for it in (self.port, free_port()))
        urls = {"listen-client": clients, "advertise-client": clients, "listen-peer": peers}
        return ["etcd", "--unsafe-no-fsync", *(f"--{key}-urls={it}" for key, it in urls.items())]


class Kubernetes(Peer):
    def set_up(self) -> None:
        self.etcd = self.stack.enter_context(Etcd(self.folder / "etcd"))
        # It ends before its etcd, and at once.
        self.stack.callback(lambda: self.process and self.process.kill())
        (self.folder / "tokens").write_text("root-token,root,1,system:masters\n")
        self.url = f"https://127.0.0.1:{self.port}"
        self.config = self.config_for("root", "root-token")

    def command(self) -> list[Any]:
        files = [
            "tls-cert",
            "tls-private-key",
            "service-account-key",
            "service-account-signing-key",
        ]
        flags = {f"{it}-file": self.certificate for it in files} | {
            "etcd-servers": f"http://127.0.0.1:{self.etcd.port}",
            "secure-port": self.port,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.96.0.0/24",
            "token-auth-file": "tokens",
            "authorization-mode": "RBAC",
            "service-account-issuer": "freshet-tests",
        }
        return ["kube-apiserver", *(f"--{key}={it}" for key, it in flags.items())]

    def is_ready(self) -> bool:
        return is_listening(self.port) and self.send("/readyz").ok

    def send(self, path: str, method: str = "GET", body: object = None) -> requests.Response:
        headers = {
            "Authorization": "Bearer root-token",
            "Content-Type": "application/merge-patch+json",
        }
        with requests.Session() as http:
            http.trust_env = False
            return http.request(
                method,
                self.url + path,
                json=body,
                headers=headers,
                verify=str(self.authority.file),
                timeout=30,
            )

    def config_for(self, name: str, token: str) -> Path:
        config = {
            "clusters": [
                {
                    "name": "own",
                    "cluster": {
                        "server": self.url,
                        "certificate-authority": str(self.authority.file),
                    },
                }
            ],
            "users": [{"name": "own", "user": {"token": token}}],
            "contexts": [
                {
                    "name": "own",
                    "context": {"cluster": "own", "user": "own", "namespace": NAMESPACE},
                }
            ],
            "current-context": "own",
        }
        file = self.folder / f"{name}.json"
        file.write_text(json.dumps(config))
        return file

    def run(self, *words: object, given: object = None, code: int = 0) -> str:
        """`kubectl` or `helm`, as the administrator."""
        env = {"KUBECONFIG": str(self.config), "HOME": str(self.folder), "PATH": os.environ["PATH"]}
        done = subprocess.run(
            list(map(str, words)),
            input=json.dumps(given),
            env=env,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == code, done.stdout + done.stderr
        assert "Warning" not in done.stderr, "of the namespace's pod security, for one"
        return done.stderr if code else done.stdout

    def path(self, plural: str) -> str:
        group = (
            "apis/freshet.dev/v1alpha1"
            if plural.startswith("freshet")
            else "apis/apps/v1"
            if plural == "deployments"
            else "api/v1"
        )
        return f"/{group}/namespaces/{NAMESPACE}/{plural}"

    def all(self, plural: str) -> dict[str, Row]:
        return {it["metadata"]["name"]: it for it in self.send(self.path(plural)).json()["items"]}


@dataclass
class Kubelet:
    """Each call of `sync` starts what has been declared since the last, and ends what has been deleted."""

    api: Kubernetes
    project: Project
    # In place of the ports that a pod has to itself.
    api_port: int
    running: dict[str, Served] = field(default_factory=dict)
    ended: list[Served] = field(default_factory=list)

    def sync(self) -> None:
        deployments = self.api.all("deployments")
        wanted = {name: it["spec"] for name, it in self.api.all("pods").items()}
        wanted |= {name: it["spec"]["template"]["spec"] for name, it in deployments.items()}
        for name in wanted.keys() - self.running.keys():
            self.running[name] = self.start(name, wanted[name])
        for name in self.running.keys() - wanted.keys():
            self.ended.append(self.running.pop(name))
            self.ended[-1].process.terminate()
        for name, it in deployments.items():
            status = {
                "replicas": 1,
                "readyReplicas": int(self.is_ready(self.running[name], wanted[name])),
            }
            if it["status"].get("readyReplicas", 0) != status["readyReplicas"]:
                self.api.send(
                    f"{self.api.path('deployments')}/{name}/status", "PATCH", {"status": status}
                ).raise_for_status()

    def is_ready(self, pod: Served, spec: Row) -> bool:
        if all(it["message"] != "ready" for it in pod.lines()):
            assert pod.process.poll() is None, pod.log.read_text()
            return False
        pod.until_ready()
        probes = [it for key, it in spec["containers"][0].items() if key.endswith("Probe")]
        return all(pod.admin(it["httpGet"]["path"]).ok for it in probes)

    def start(self, name: str, spec: Row) -> Served:
        [container], root = spec["containers"], self.project.dir / "pods" / name
        secrets, maps = self.api.all("secrets"), self.api.all("configmaps")

        def secret(name: str) -> dict[str, str]:
            return {key: base64.b64decode(it).decode() for key, it in secrets[name]["data"].items()}

        def rooted(text: str) -> str:
            for mount in container.get("volumeMounts", []):
                text = text.replace(mount["mountPath"], f"{root}{mount['mountPath']}")
            return text.replace("0.0.0.0", "127.0.0.1")

        for mount in container.get("volumeMounts", []):
            [volume] = [it for it in spec["volumes"] if it["name"] == mount["name"]]
            folder = Path(rooted(mount["mountPath"]))
            folder.mkdir(parents=True)
            files = secret(volume["secret"]["secretName"]) if "secret" in volume else {}
            for key, text in (
                maps[volume["configMap"]["name"]]["data"] if "configMap" in volume else {}
            ).items():
                # What is nested there describes other pods.
                files[key] = json.dumps(
                    {
                        name: rooted(it) if isinstance(it, str) else it
                        for name, it in json.loads(text).items()
                    }
                )
            for key, text in files.items():
                (folder / key).write_text(text)
        env = {
            key: it
            for source in container.get("envFrom", [])
            for key, it in secret(source["secretRef"]["name"]).items()
        }
        # The only field that is referred to is the pod's address.
        env |= {it["name"]: rooted(it.get("value", "127.0.0.1")) for it in container.get("env", [])}
        if spec.get("automountServiceAccountToken", True):
            token = self.api.run("kubectl", "create", "token", spec["serviceAccountName"])
            env["KUBECONFIG"] = str(self.api.config_for(name, token.strip()))
        program, *args = map(rooted, container["command"])
        assert program == "freshet"
        ports = dict.fromkeys(PORTS, 0) | {"api.http-port": self.api_port}
        pod = Served(
            self.project,
            ports,
            command=["env", *(f"{key}={it}" for key, it in env.items()), BINARY, *args],
        )
        pod.launch()
        return pod

    def close(self) -> None:
        for pod in [*self.running.values(), *self.ended]:
            pod.stop(signal.SIGKILL)
