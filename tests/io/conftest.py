import gzip

import pytest

from centroidal.io import splits
from centroidal.io.csv import proposal
from centroidal.io.filesystem import HadoopPath
from centroidal.io.reader import read_table
from centroidal.io.table import ReadOptions


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        data = content.encode() if isinstance(content, str) else content
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return path

    return write_file


@pytest.fixture
def read_input(spark, request, tmp_path_factory):
    if request.config.getoption("--spark") == "connect":
        pytest.skip("the command line needs classic Spark")

    def read_input(source, output_directory=None, **options):
        staging_directory = HadoopPath(spark, str(tmp_path_factory.mktemp("output") / "_staging"))
        return read_table(
            spark,
            str(source),
            ReadOptions(**options),
            output_directory=output_directory and str(output_directory),
            staging_directory=staging_directory,
        )

    return read_input


@pytest.fixture
def small_read_limits(monkeypatch):
    """Make a few hundred rows exceed the sniffed prefix, and span many chunks and splits."""
    monkeypatch.setattr(proposal, "SNIFF_BYTES", 1024)
    monkeypatch.setattr(splits, "MAX_DRIVER_BYTES", 0)
    monkeypatch.setattr(splits, "CHUNK_BYTES", 700)
    monkeypatch.setattr(splits, "MIN_SPLIT_BYTES", 1)
    monkeypatch.setattr(splits, "_OPEN_COST_BYTES", 0)


@pytest.fixture(params=["driver", "mounted", "spark"])
def route(request, spark):
    """Select each route that reads the bytes of text files."""
    if request.param != "driver":
        request.getfixturevalue("small_read_limits")
    if request.param == "spark":
        spark.conf.set("centroidal.execution.route", "spark")
        spark.conf.set("spark.sql.files.maxPartitionBytes", 1500)
    yield request.param
    spark.conf.unset("centroidal.execution.route")
    spark.conf.unset("spark.sql.files.maxPartitionBytes")
