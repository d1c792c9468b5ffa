"""The servers and the Spark session that the integration tests share. Run by `make test-cluster`.

One process runs either Spark 4.3 with Delta, or Spark 4.1 with Iceberg (test_tables.py and
test_iceberg.py, since Iceberg has no runtime for a later Spark).
"""

import os
import uuid
from urllib.parse import urlsplit

import pytest

from tests.integration.components import get_classpath
from tests.integration.proxy import start_proxy
from tests.integration.servers import (
    DELTA_CONF,
    start_connect_server,
    start_hadoop,
    start_s3,
)
from tests.integration.stores import TABLE_FORMAT, Store

HDFS_USER = "analyst"  # not the superuser, so that permissions are checked
SMALL_JVM_CONF = {
    "spark.master": "local[2]",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
    "spark.driver.memory": "2g",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "2",
}


@pytest.fixture(scope="session")
def s3_proxy(tmp_path_factory):
    with start_s3(tmp_path_factory.mktemp("s3")) as server, start_proxy(server.port) as proxy:
        proxy.server = server.with_port(proxy.port)
        yield proxy


@pytest.fixture(scope="session")
def s3(s3_proxy):
    """The S3 server behind its proxy. pyarrow in this process is also pointed at it."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3_proxy.server.environment.items():
            patch.setenv(name, value)
        yield s3_proxy.server


@pytest.fixture(scope="session")
def hadoop(tmp_path_factory):
    with start_hadoop(tmp_path_factory.mktemp("hadoop"), with_yarn=True) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def hdfs_proxy(hadoop):
    with start_proxy(urlsplit(hadoop.uri).port) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def lake_conf(s3):
    """The Spark settings for S3 and the table format, without a metastore."""
    conf = SMALL_JVM_CONF | s3.spark_conf
    conf["spark.driver.extraClassPath"] = get_classpath("s3", TABLE_FORMAT)
    conf["spark.hadoop.dfs.replication"] = "1"
    # So that a lasting outage fails within seconds.
    conf["spark.hadoop.fs.s3a.attempts.maximum"] = "1"
    conf["spark.hadoop.fs.s3a.retry.limit"] = "3"
    conf["spark.hadoop.fs.s3a.retry.interval"] = "20ms"
    return conf | DELTA_CONF if TABLE_FORMAT == "delta" else conf


@pytest.fixture(scope="session")
def spark(lake_conf, s3, tmp_path_factory):
    """A classic session whose database `sales` is on S3, in the catalog of TABLE_FORMAT."""
    from pyspark.sql import SparkSession

    directory = tmp_path_factory.mktemp("catalog")
    warehouse = f"{s3.uri}/warehouse"
    if TABLE_FORMAT == "delta":
        catalog_conf = {
            "spark.sql.catalogImplementation": "hive",
            "spark.sql.warehouse.dir": warehouse,
            "spark.hadoop.javax.jdo.option.ConnectionURL": "jdbc:derby:memory:hive;create=true",
            "spark.driver.defaultJavaOptions": f"-Dderby.stream.error.file={directory}/derby.log",
        }
    else:
        extensions = "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"
        catalog_conf = {
            "spark.sql.extensions": extensions,
            "spark.sql.warehouse.dir": str(directory),
            "spark.sql.defaultCatalog": "lake",
            "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
            "spark.sql.catalog.lake.type": "jdbc",
            "spark.sql.catalog.lake.uri": f"jdbc:sqlite:{directory}/catalog.db",
            "spark.sql.catalog.lake.jdbc.schema-version": "V1",  # with views
            "spark.sql.catalog.lake.warehouse": warehouse,
        }
    os.environ["HADOOP_USER_NAME"] = HDFS_USER
    session = SparkSession.builder.config(map=lake_conf | catalog_conf).getOrCreate()
    session.sql("CREATE DATABASE sales")
    yield session
    session.stop()


@pytest.fixture(scope="session")
def remote(lake_conf, tmp_path_factory):
    """The URL of a Spark Connect server that reaches S3."""
    with start_connect_server(tmp_path_factory.mktemp("connect"), lake_conf) as url:
        yield url


@pytest.fixture
def store(request, spark, command, s3, s3_proxy):
    """A Store on S3, or by indirect parametrization on "hdfs" or on S3 through "connect"."""
    kind = getattr(request, "param", "s3")
    proxy = request.getfixturevalue("hdfs_proxy") if kind == "hdfs" else s3_proxy
    root = f"hdfs://127.0.0.1:{proxy.port}" if kind == "hdfs" else s3.uri
    flags = ("--remote", request.getfixturevalue("remote")) if kind == "connect" else ()
    yield Store(spark, f"{root}/t{uuid.uuid4().hex[:8]}", proxy, command, flags)
    proxy.end_outage()
