"""The chart, the operator and the scheduler, against a real API server that enforces their roles and pod security."""

import signal
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from cluster import Cluster
from harness import Row, until
from machine import free_port
from peers.kubernetes import NAMESPACE, Kubelet, Kubernetes
from test_safety import Authority

CHART = Path(__file__).parent.parent / "deploy/helm/freshet"
KEY = "an-api-key-of-some-length"


def install(api: Kubernetes, cluster: Cluster, port: int) -> None:
    authority, settings = Authority(cluster.project.dir, "members"), dict(cluster.settings)
    member, password = authority.issue("member"), settings.pop("database.postgres.password")
    api.run("kubectl", "create", "namespace", NAMESPACE)
    levels = (f"pod-security.kubernetes.io/{it}=restricted" for it in ("enforce", "warn"))
    api.run("kubectl", "label", "namespace", NAMESPACE, *levels)
    secret = ["kubectl", "create", "secret", "generic"]
    literals = {"API__API_KEY": KEY, "DATABASE__POSTGRES__PASSWORD": password}
    api.run(
        *secret, "freshet", *(f"--from-literal=FRESHET__{key}={it}" for key, it in literals.items())
    )
    files = {"tls.crt": member, "tls.key": member, "ca.crt": authority.file}
    api.run(*secret, "freshet-members", *(f"--from-file={key}={it}" for key, it in files.items()))
    settings |= {
        "kubernetes-scheduler.worker.task-slots": 1,
        "files.roots": str(settings["files.roots"]),
    }
    values = {
        "image": "freshet:test",
        "cluster": {"servers": 1, "settings": settings, "url": f"http://127.0.0.1:{port}"},
    }
    api.run("helm", "install", "main", CHART, "--values", "-", given=values)


def test_the_chart_installs_and_a_pipeline_runs_in_pods(cluster: Cluster, tmp_path: Path) -> None:
    port = free_port()
    with (
        Kubernetes(tmp_path / "kubernetes") as api,
        closing(Kubelet(api, cluster.project, port)) as kubelet,
    ):

        def wait(is_met: Callable[[], object], what: str) -> None:
            until(lambda: kubelet.sync() or is_met(), what)

        def status(plural: str, name: str) -> Row:
            own = api.all(plural)[name].get("status", {})
            return own | own.get("conditions", [{}])[0]

        def apply(**spec: object) -> None:
            head = {
                "apiVersion": "freshet.dev/v1alpha1",
                "kind": "FreshetPipeline",
                "metadata": {"name": "copy-events"},
            }
            api.run(
                "kubectl", "apply", "-f", "-", given=head | {"spec": {"cluster": "main"} | spec}
            )

        def until_pipeline(**wanted: object) -> None:
            wait(
                lambda: wanted.items() <= status("freshetpipelines", "copy-events").items(),
                str(wanted),
            )

        install(api, cluster, port)
        wait(lambda: status("freshetclusters", "main").get("status") == "True", "a server")
        assert [it["port"] for it in api.all("services")["main"]["spec"]["ports"]] == [
            8000,
            47470,
            5433,
            9092,
        ]
        for account, verb, what in (
            ("operator", "list", "secrets"),
            ("server", "get", "secrets"),
            ("worker", "list", "pods"),
        ):
            api.run(
                "kubectl",
                "auth",
                "can-i",
                verb,
                what,
                f"--as=system:serviceaccount:{NAMESPACE}:main-{account}",
                code=1,
            )

        server = kubelet.running["main"]
        server.call("GET /pipelines", status=401)
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        server.deploy(
            cluster.events() + "CREATE TABLE other AS SELECT * FROM events", "copy-events"
        )
        apply(sql="SELECT 1")
        until_pipeline(reason="Refused")
        assert "adopt" in status("freshetpipelines", "copy-events")["message"]
        api.run("kubectl", "delete", "freshetpipeline", "copy-events", "--timeout=60s")
        server.sql('DROP PIPELINE "copy-events"')

        apply(sql="CREATE TABLE copy AS SELECT * FROM nowhere")
        until_pipeline(reason="Refused")
        assert "nowhere" in status("freshetpipelines", "copy-events")["message"]

        sql = cluster.events() + "CREATE TABLE copy AS SELECT * FROM events"
        cluster.feed(range(10))
        apply(sql=sql, parallelism=2)
        until_pipeline(state="running", status="True", parallelism=2)
        wait(lambda: len(cluster.rows("copy")) == 10, "rows")
        first = api.all("pods")
        assert len(first) == 2

        # Its run gets new pods, and the old ones are deleted, as is one that no run knows.
        name, pod = next(iter(first.items()))
        labels = pod["metadata"]["labels"] | {"freshet.dev/placement": "none"}
        api.run(
            "kubectl",
            "create",
            "-f",
            "-",
            given={
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": "stray", "labels": labels},
                "spec": pod["spec"],
            },
        )
        until(lambda: "stray" not in api.all("pods"))
        kubelet.running[name].stop(signal.SIGKILL)
        cluster.feed(range(10, 20))
        wait(
            lambda: len(cluster.rows("copy")) >= 20 and not first.keys() & api.all("pods").keys(),
            "new pods",
        )
        cluster.until_ids("copy", 20)

        apply(sql=sql, parallelism=2, stopped=True)
        until_pipeline(state="stopped", status="True")
        wait(lambda: not api.all("pods"), "no pods")
        api.run("kubectl", "delete", "freshetpipeline", "copy-events", "--timeout=60s")
        server.call("GET /pipelines/copy-events", status=404)
        assert server.value("SELECT count(*) FROM copy") == 20
