"""A directory on a store under test, and tiny inputs whose clusters are known."""

import json
from dataclasses import dataclass

import pyspark

from centroidal.io.filesystem import HadoopPath
from tests.integration.servers import SECRET_KEY

TABLE_FORMAT = "iceberg" if pyspark.__version__.startswith("4.1.") else "delta"
FEATURE_FLAGS = ("--features", "x", "--id-col", "id")


@dataclass
class Store:
    """A new directory on a store, and the command line that works on it."""

    spark: object
    uri: str
    proxy: object
    command: object
    flags: tuple = ()

    @property
    def output(self):
        return f"{self.uri}/out"

    def run(self, *arguments, status=0):
        result = self.command(*arguments, *self.flags, "--json")
        assert status is None or result.status == status, result.err
        assert SECRET_KEY not in result.out + result.err
        return result

    def fit(self, source, *flags, status=0, report=False):
        report_flag = "--report" if report else "--no-report"
        return self.run("fit", source, "--output", self.output, report_flag, *flags, status=status)

    def promote(self, run_id, *flags, status=0):
        return self.run("promote", self.output, run_id, *flags, status=status)

    def get_statuses(self):
        return {run["run_id"]: run["status"] for run in self.run("runs", self.output).summary}

    def get_path(self, name):
        return HadoopPath(self.spark, f"{self.uri}/{name}")

    def read_latest(self):
        return self.get_path("out/LATEST").read_bytes().decode()

    def read_summary(self):
        return json.loads(self.get_path(f"out/runs/{self.read_latest()}/summary.json").read_bytes())

    def read_assignments(self):
        """Return (id, cluster) of each row, as a downstream job reads them."""
        frame = self.spark.read.parquet(f"{self.output}/runs/{self.read_latest()}/assignments")
        return sorted((int(row.id), row.cluster) for row in frame.collect())

    def write_groups(self, name, *x_values):
        """Write Parquet with one group per x value, and return its URI."""
        create_groups(self.spark, *x_values).write.parquet(f"{self.uri}/{name}")
        return f"{self.uri}/{name}"


def create_groups(spark, *x_values):
    """Return groups of 12, 10, 8... rows. Row ids are 100 times the group's index and above."""
    rows = ", ".join(
        f"({100 * index + step}, {x_value + step / 100}D)"
        for index, x_value in enumerate(x_values)
        for step in range(12 - 2 * index)
    )
    return spark.sql(f"SELECT * FROM VALUES {rows} AS t(id, x)").coalesce(1)


def get_expected_assignments(*cluster_ids):
    return [
        (100 * index + step, cluster_id)
        for index, cluster_id in enumerate(cluster_ids)
        for step in range(12 - 2 * index)
    ]
