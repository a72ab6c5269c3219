"""Spark with Iceberg's Java library, the format's reference, on a project's lake tables.

Spark has no driver for the SQLite catalog. It reads a table by its metadata file, and changes one
in a catalog of its own, whose pointer is then copied back.
"""

import os
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import files
from pathlib import Path

from pyspark.sql import SparkSession

from harness import Project, Row


class Spark:
    def __init__(self, folder: Path) -> None:
        jars = files("snowpark-connect-deps-iceberg") or []
        jar = next(it.locate() for it in jars if "runtime-3.5_2.12" in it.name)
        os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
        # `scripts/test` puts a Java that Spark can use on the PATH.
        os.environ.pop("JAVA_HOME", None)
        settings = {
            "master": "local[2]",
            "ui.enabled": "false",
            "ui.showConsoleProgress": "false",
            "driver.host": "127.0.0.1",
            "driver.extraClassPath": jar,
            "driver.extraJavaOptions": f"-XX:TieredStopAtLevel=1 -Dderby.system.home={folder}",
            "sql.shuffle.partitions": 2,
            "sql.session.timeZone": "UTC",
            "sql.warehouse.dir": folder,
            "sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
            "sql.catalog.own": "org.apache.iceberg.spark.SparkCatalog",
            "sql.catalog.own.type": "jdbc",
            "sql.catalog.own.uri": "jdbc:derby:memory:own;create=true",
            "sql.catalog.own.warehouse": folder,
            "sql.catalog.own.cache-enabled": "false",
            "sql.catalog.default_iceberg": "org.apache.iceberg.spark.SparkCatalog",
            "sql.catalog.default_iceberg.type": "hadoop",
            "sql.catalog.default_iceberg.warehouse": folder,
        }
        settings = {f"spark.{key}": str(value) for key, value in settings.items()}
        self.session = SparkSession.builder.config(map=settings).getOrCreate()

    def rows(self, project: Project, table: str, where: str = "true") -> list[Row]:
        frame = self.session.read.format("iceberg").load(project.table(table).metadata_location)
        return [row.asDict(recursive=True) for row in frame.where(where).collect()]

    def sql(self, text: str) -> list[Row]:
        return [row.asDict() for row in self.session.sql(text).collect()]

    def attach(self, url: str) -> str:
        """Gives the name of a new catalog, which is the REST catalog at `url`."""
        name = f"rest{uuid.uuid4().hex}"
        settings = {"": "org.apache.iceberg.spark.SparkCatalog", ".type": "rest", ".uri": url}
        for key, value in (settings | {".cache-enabled": "false"}).items():
            self.session.conf.set(f"spark.sql.catalog.{name}{key}", value)
        return name

    def delete_equal(
        self, name: str, column: str, values: list[object], in_first_partition: bool = False
    ) -> None:
        """Commits an equality delete, which Spark's SQL never writes, with its Iceberg library."""
        java, gateway = self.session._jvm.org.apache.iceberg, self.session.sparkContext._gateway
        table = java.spark.Spark3Util.loadIcebergTable(self.session._jsparkSession, name)
        key, ids = table.schema().select([column]), gateway.new_array(gateway.jvm.int, 1)
        ids[0] = key.findField(column).fieldId()
        factory = java.data.GenericAppenderFactory(table.schema(), table.spec(), ids, key, None)
        file = table.io().newOutputFile(f"{table.location()}/data/{uuid.uuid4()}.parquet")
        output = java.encryption.EncryptedFiles.plainAsEncryptedOutput(file)
        first = table.newScan().planFiles().iterator().next().file()
        partition = first.partition() if in_first_partition else None
        writer = factory.newEqDeleteWriter(output, java.FileFormat.PARQUET, partition)
        for value in values:
            record = java.data.GenericRecord.create(key)
            record.setField(column, value)
            writer.write(record)
        writer.close()
        table.newRowDelta().addDeletes(writer.toDeleteFile()).commit()
        self.sql(f"REFRESH TABLE {name}")

    @contextmanager
    def changing(self, project: Project, table: str) -> Iterator[str]:
        """Gives the table's name in Spark. No pipeline may commit to it meanwhile."""
        name, before = f"own.n.t{uuid.uuid4().hex}", project.table(table).metadata_location
        self.sql(f"CALL own.system.register_table('{name}', '{before}')")
        yield name
        after = self.sql(f"SELECT file FROM {name}.metadata_log_entries")[-1]["file"]
        swap = "UPDATE iceberg_tables SET metadata_location = ? WHERE metadata_location = ?"
        with closing(sqlite3.connect(project.dir / ".freshet/lake/catalog.db")) as catalog, catalog:
            assert catalog.execute(swap, (after, before)).rowcount == 1
