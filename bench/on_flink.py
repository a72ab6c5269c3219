"""Runs a query on Flink, as a stream. It runs in its own environment.

    on_flink.py QUERY SAMPLE DATA SCRATCH

First the query reads SAMPLE and writes its answer to SCRATCH/answer, which also warms the JVM. Then
it reads DATA into a blackhole, and the job's net runtime, which leaves start-up out, is printed.
"""

import importlib
import os
import sys
from pathlib import Path

from workload import Columns, Query, columns_of, literal, queries

TYPES = {"VARCHAR": "STRING", "TIMESTAMP": "TIMESTAMP(3)"}
LOOPBACK = [
    "jobmanager.bind-host",
    "jobmanager.rpc.address",
    "taskmanager.bind-host",
    "taskmanager.host",
    "rest.bind-address",
    "rest.address",
]


def settings(scratch: Path) -> dict[str, str]:
    return dict.fromkeys(LOOPBACK, "127.0.0.1") | {
        "parallelism.default": str(len(os.sched_getaffinity(0))),
        "pipeline.object-reuse": "true",
        "state.backend.type": "hashmap",
        "execution.checkpointing.interval": "10 s",
        "execution.checkpointing.dir": f"file://{scratch}/checkpoints",
        "restart-strategy.type": "none",
        "io.tmp.dirs": str(scratch),
        "table.local-time-zone": "UTC",
        "table.exec.mini-batch.enabled": "true",
        "table.exec.mini-batch.allow-latency": "2 s",
        "table.exec.mini-batch.size": "50000",
    }


def declare(columns: Columns) -> str:
    return ", ".join(f"`{name}` {TYPES.get(kind, kind)}" for name, kind in columns.items())


def files(folder: Path, file_format: str) -> str:
    return f"'connector' = 'filesystem', 'path' = {literal(folder)}, 'format' = '{file_format}'"


def seconds(query: Query, data: Path, sink: str, scratch: Path) -> float:
    # By name, because Flink is missing from the environment in which types are checked.
    common, table = (importlib.import_module(f"pyflink.{it}") for it in ("common", "table"))
    configuration = common.Configuration()
    for key, value in settings(scratch).items():
        configuration.set_string(key, value)
    builder = table.EnvironmentSettings.new_instance().in_streaming_mode()
    flink = table.TableEnvironment.create(builder.with_configuration(configuration).build())
    for name in query.inputs:
        flink.execute_sql(f"""
            CREATE TABLE {name} (
              {declare(columns_of(name))},
              ts AS TO_TIMESTAMP_LTZ(date_time, 3),
              WATERMARK FOR ts AS ts - INTERVAL '4' SECOND
            ) WITH ({files(data / name, "json")})""")
    flink.execute_sql(f"CREATE TABLE answer ({declare(query.columns)}) WITH ({sink})")
    job = flink.execute_sql(f"INSERT INTO answer {query.text('flink')}").get_job_client()
    return float(job.get_job_execution_result().result().get_net_runtime()) / 1000


def main(query: Query, sample: Path, data: Path, scratch: Path) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    os.environ["JAVA_TOOL_OPTIONS"] = f"-Xmx{min(12 << 30, memory * 6 // 10) >> 20}m"
    # Otherwise PyFlink starts a server for Python functions, on every interface.
    os.environ["_python_worker_execution_mode"] = "process"
    file_format = "debezium-json" if query.updates else "csv"
    seconds(query, sample, files(scratch / "answer", file_format), scratch)
    print(seconds(query, data, "'connector' = 'blackhole'", scratch))


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(queries()[sys.argv[1]], *map(Path, sys.argv[2:]))
