"""What is particular to OPC UA."""

from harness import Project
from machine import free_port
from peers.base import Start
from peers.opcua import Plant


def test_deadbands_writes_and_signing(project: Project, start: Start) -> None:
    peer = start(Plant)
    signed = peer.secure_declaration(True).replace("cert_file", "security_mode = 'sign', cert_file")
    script = f"""{signed} CREATE TABLE t WITH (connection = 'peer', nodes = 'ns=2;s=Heat', deadband = 5);
        SELECT number, source_timestamp <= server_timestamp AS has_times FROM t"""
    with project.start(script) as running:
        running.until(running.rows)
        peer.write("Heat", [21.0, 40.0, 41.0, 60.0])
        running.until(lambda: running.rows()[-1]["number"] == 60)
        assert running.rows() == [{"number": it, "has_times": True} for it in (20.5, 40, 60)]

    rows = "('ns=2;s=On', 'false'), ('ns=2;s=Heat', '1'), ('ns=2;s=Heat', 'x'), ('ns=2;s=Gone', '1'), ('what', '1')"
    create = f"CREATE TABLE t WITH (connection = 'peer', node_column = 'n') AS SELECT * FROM (VALUES {rows}) AS v (n, v)"
    project.run(peer.declaration() + create, "--name", "q")
    assert (peer.written("On"), peer.written("Heat")[-1]) == ([False], 1.0)
    assert [it[:17] for it in project.errors("refused")] == [
        '"what" is no node',
        "BadNodeIdUnknown:",
        "ns=2;s=Heat takes",
    ]

    missing = "CREATE TABLE t WITH (connection = 'peer', nodes = 'ns=2;s=Gone'); SELECT * FROM t"
    assert (
        "ns=2;s=Gone: BadNodeIdUnknown" in project.batch(peer.declaration() + missing, code=1).err
    )
    other = signed.replace(
        "security_mode", "security_policy = 'aes256_sha256_rsa_pss', security_mode"
    )
    assert "it offers" in project.batch(other + "TEST CONNECTION peer", code=1).err


def test_a_refused_connection_says_where(project: Project) -> None:
    place = f"127.0.0.1:{free_port()}"
    script = f"CREATE CONNECTION c TYPE opcua WITH (endpoint = 'opc.tcp://{place}');"
    assert (
        f"could not connect to {place}" in project.batch(script + "TEST CONNECTION c", code=1).err
    )


def test_a_refused_reset_says_what_to_do_instead(project: Project, start: Start) -> None:
    script = f"""SET checkpoint_interval = '100ms'; {start(Plant).declaration()}
        CREATE TABLE t WITH (connection = 'peer', nodes = 'ns=2;s=Heat', spool = true);
        CREATE TABLE heat AS SELECT number FROM t"""
    with project.start(script) as running:
        running.until(lambda: project.count("public.heat"))
        running.stop()
    refusal = project.run(script, "--reset", code=2).err
    assert "`--keep-rows`" in refusal and "drop the table lake.public.heat" in refusal
    with project.start(script, "--reset", "--keep-rows") as running:
        running.until(lambda: project.count("public.heat") == 2)
        running.stop()
    project.sql("DROP TABLE lake.public.heat")
    with project.start(script, "--reset") as running:
        running.until(lambda: project.count("public.heat") == 1)
