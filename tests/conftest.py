"""One Spark fixture for local, local-cluster and Connect, and the optional public data."""

import os
import sys
from pathlib import Path

import pytest

os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
os.environ["PYSPARK_PYTHON"] = sys.executable

pytest_plugins = ["tests.command_fixtures"]

MASTERS = {"local": "local[2]", "local-cluster": "local-cluster[2,1,1024]", "connect": "local[2]"}
# On small inputs, the optimizing compiler uses more CPU time than it saves.
JVM_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m"


def pytest_addoption(parser):
    parser.addoption("--spark", choices=MASTERS, default="local", help="the kind of session")


@pytest.fixture(scope="session")
def spark(request, tmp_path_factory):
    from pyspark.sql import SparkSession

    kind = request.config.getoption("--spark")
    builder = (
        SparkSession.builder.config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.driver.extraJavaOptions", JVM_OPTIONS)
        .config("spark.executor.extraJavaOptions", JVM_OPTIONS)
        .config("spark.sql.shuffle.partitions", "2")
        .config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
    )
    if kind == "connect":
        builder = builder.config("spark.connect.grpc.binding.address", "127.0.0.1")
        builder = builder.remote(MASTERS[kind])
    else:
        builder = builder.master(MASTERS[kind])
    session = builder.getOrCreate()
    yield session
    session.stop()


@pytest.fixture(scope="session")
def data():
    """The directory of public data sets, which is not part of the repository."""
    directory = os.environ.get("CENTROIDAL_DATA")
    if not directory:
        pytest.skip("CENTROIDAL_DATA names no directory")
    return Path(directory).resolve()
