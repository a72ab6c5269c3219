"""Under a service manager: readiness, hangups, the journal's lines, and other users' files."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import BINARY, DEADLINE, Project, until
from served import EVENTS, Served

IS_ROOT = os.geteuid() == 0
OTHER = 65534
# Without these rights, root is refused as any user is.
PLAIN_USER = ["setpriv", "--bounding-set=-fowner,-dac_override", "--inh-caps=-all"] * IS_ROOT


@contextmanager
def launched(project: Project, *wrapper: str, **settings: object) -> Iterator[Served]:
    server = Served(project, settings, command=[*wrapper, BINARY, "serve"])
    server.launch()
    try:
        yield server
    finally:
        server.process.kill()
        server.process.wait()


def give_away(path: Path) -> None:
    """Only root can, so for others the file stays their own."""
    os.lchown(path, OTHER if IS_ROOT else -1, -1)


def test_the_manager_is_told_of_readiness_and_of_stopping(project: Project) -> None:
    # A socket's path must be short.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
    ):
        project.env["NOTIFY_SOCKET"] = f"{folder}/notify"
        manager.bind(project.env["NOTIFY_SOCKET"])
        manager.settimeout(DEADLINE)
        # Neither has a word for it, which would be read first.
        project.freshet("serve", "--set=api.http-prot=0", code=2)
        project.sql("SELECT 1")
        with launched(project) as server:
            assert manager.recv(100).split() == [b"READY=1"]
            [url] = [it["url"] for it in server.lines() if it["message"] == "ready"]
            assert project.sql("SELECT 1 AS n", "--url", url).rows == [{"n": 1}]
            assert server.stop() == 0
            assert manager.recv(100).split() == [b"STOPPING=1"]

    with launched(project) as server:
        until(lambda: "could not write to NOTIFY_SOCKET" in server.log.read_text())
        assert server.stop() == 0


def test_a_hangup_drains_unless_it_is_ignored(project: Project) -> None:
    rarely = {"default-checkpoint-interval": "1h"}
    with launched(project, "env", "--default-signal=HUP", **rarely) as server:
        server.until_ready()
        server.feed(range(10))
        server.deploy(f"{EVENTS} CREATE TABLE copy AS SELECT * FROM events")
        until(lambda: server.metrics().get('freshet_pipeline_rows_read_total{pipeline="p"}') == 10)
        server.process.send_signal(signal.SIGHUP)
        assert server.stop(signal.SIGHUP) == 0
        assert "stopping after" in server.log.read_text()
    assert project.count("public.copy") == 10

    with launched(project, "env", "--ignore-signal=HUP") as server:
        server.until_ready()
        server.process.send_signal(signal.SIGHUP)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        assert int(status.split("SigIgn:")[1].split()[0], 16) & 1 << signal.SIGHUP - 1
        assert server.value("SELECT 1") == 1 and server.stop() == 0


def test_logfmt_says_each_thing_once_and_where_files_are_sought(project: Project) -> None:
    with launched(project, **{"logging.format": "logfmt"}) as server:
        until(lambda: "message=ready" in server.log.read_text())
        table = """CREATE TABLE t (n INT) WITH (path = 'it''s "*.csv', format = 'csv');"""
        project.write("p.sql", f"{table} CREATE TABLE copy AS SELECT * FROM t")
        project.freshet("apply", "p.sql")
        until(lambda: "restarting" in server.log.read_text())
        server.stop()
    lines = server.log.read_text().splitlines()
    pairs = [[it.split("=", 1) for it in shlex.split(line)] for line in lines]
    assert all(len(dict(it)) == len(it) for it in pairs), lines
    restart = next(it for it in map(dict, pairs) if "restarting" in it["message"])
    assert restart["pipeline"] == "p"
    assert f"""no file matches `it's "*.csv` in {project.dir}/.freshet/files""" in restart["error"]


def test_a_backup_has_the_files_of_other_users(project: Project) -> None:
    file = project.write(".freshet/files/till.jsonl", '{"n": 1}\n')
    file.chmod(0o444)
    (link := file.with_name("latest")).symlink_to(file.name)
    give_away(file)
    give_away(link)
    command = [*PLAIN_USER, BINARY, "backup", "all.tar"]
    subprocess.run(
        command, cwd=project.dir, env=project.environment(), timeout=DEADLINE, check=True
    )
    with tarfile.open(project.dir / "all.tar") as backup:
        assert backup.getmember("files/latest").linkname == file.name
    shutil.rmtree(project.dir / ".freshet")
    project.freshet("restore", "all.tar")
    assert link.read_text() == '{"n": 1}\n'


def test_root_is_warned_of_another_users_data_directory(project: Project) -> None:
    def warnings(*args: str) -> int:
        return project.freshet(*args).err.count("what root makes")

    assert warnings("sql", "-e", "CREATE TABLE a (n INT)") == 0
    give_away(project.dir / ".freshet")
    assert warnings("sql", "-e", "CREATE TABLE b (n INT)") == IS_ROOT
    assert warnings("backup", "all.tar") == IS_ROOT
    assert warnings("config", "show") == 0
    shutil.rmtree(project.dir / ".freshet")
    assert warnings("restore", "all.tar") == IS_ROOT
    assert project.sql("SELECT * FROM b").rows == []


def test_a_denial_in_the_data_directory_names_the_cure(project: Project) -> None:
    project.sql("CREATE TABLE t (n INT)")
    data, cure = project.dir / ".freshet", f"chown -R USER {project.dir}/.freshet"
    (data / "lake/public/t/metadata").chmod(0o555)
    with launched(project, *PLAIN_USER) as server:
        server.until_ready()
        assert cure in server.send("POST /sql", {"sql": "INSERT INTO t VALUES (1)"}).json()["help"]
    (data / "lake/public/t/metadata").chmod(0o755)
    (data / "locks/.server").chmod(0o444)
    with launched(project, *PLAIN_USER) as server:
        assert server.process.wait(DEADLINE) == 1
        assert cure in server.lines()[-1]["help"]


def test_what_needs_the_data_directory_says_so(server: Served) -> None:
    backup = server.cli("backup", "all.tar", code=2).err
    assert "`--data-dir`" in backup and "apply" not in backup
    assert "`freshet apply`" in server.cli("run", "p.sql", code=2).err


def test_a_backup_copies_checkpoints_from_another_volume(project: Project) -> None:
    script = """CREATE TABLE t (n INT) WITH (path = '*.json');
        CREATE TABLE copy AS SELECT * FROM t"""
    project.write("a.json", '{"n": 1}\n')
    (data := project.dir / ".freshet").mkdir()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as volume:
        (data / "checkpoints").symlink_to(volume)
        project.run(script)
        project.freshet("backup", "all.tar")
    shutil.rmtree(data)
    project.freshet("restore", "all.tar")
    project.write("b.json", '{"n": 2}\n')
    project.run(script)
    assert project.column("public.copy", "n") == [1, 2]
