"""Context managers that start real servers on loopback, and kill them on exit."""

import json
import os
import socket
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

from pyarrow import fs

from tests.integration.components import find_java_17, get_classpath, install_seaweedfs
from tests.processes import (
    SPARK_HOME,
    SPARK_SUBMIT,
    create_environment,
    create_submit_environment,
    start_process,
)

ACCESS_KEY = "centroidal-test"
SECRET_KEY = "dummy-secret-of-the-test-server"
BUCKET = "lake"
DELTA_CONF = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.databricks.delta.snapshotPartitions": "1",  # the default of 50 suits large logs
}
_START_TIMEOUT_SECONDS = 180


@dataclass(frozen=True)
class S3Server:
    """An S3 endpoint with one bucket."""

    port: int
    uri = f"s3a://{BUCKET}"

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def spark_conf(self):
        """Spark settings for the endpoint. The class path needs `get_classpath("s3")`."""
        settings = {
            "endpoint": self.endpoint,
            "endpoint.region": "us-east-1",
            "path.style.access": "true",
            "connection.ssl.enabled": "false",
            "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
            "access.key": ACCESS_KEY,
            "secret.key": SECRET_KEY,
        }
        return {f"spark.hadoop.fs.s3a.{key}": value for key, value in settings.items()}

    @property
    def environment(self):
        """The variables from which pyarrow takes the endpoint and the credentials."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def open_file_system(self):
        """Return a pyarrow file system whose paths start with the bucket's name."""
        return fs.S3FileSystem(
            access_key=ACCESS_KEY,
            secret_key=SECRET_KEY,
            region="us-east-1",
            endpoint_override=self.endpoint,
            allow_bucket_creation=True,
        )

    def with_port(self, port):
        """Return this server as seen through a proxy on `port`."""
        return replace(self, port=port)


@dataclass(frozen=True)
class HadoopCluster:
    """HDFS, whose root directory every user may write, and possibly YARN."""

    uri: str
    conf_directory: Path  # for HADOOP_CONF_DIR
    directory: Path


def find_free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [probe.getsockname()[1] for probe in sockets]


def wait_until(condition, describe_failure=lambda: "", timeout=_START_TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timeout. {describe_failure()}"
        time.sleep(0.1)
    return result


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def format_conf_flags(conf):
    return [part for key, value in conf.items() for part in ("--conf", f"{key}={value}")]


@contextmanager
def start_server(command, directory, is_ready, env=None):
    """Run `command` in `directory`, with its output in server.log, and wait for `is_ready`."""
    directory.mkdir(parents=True, exist_ok=True)
    log_path = directory / "server.log"

    def read_log():
        return log_path.read_text(errors="replace")[-4000:]

    with (
        log_path.open("w") as log,
        start_process(*command, cwd=directory, env=env, output=log) as process,
    ):
        wait_until(lambda: process.poll() is not None or is_ready(), read_log)
        assert process.poll() is None, read_log()
        yield process


@contextmanager
def start_s3(directory):
    """Yield an S3Server, run by SeaweedFS with its data in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = ("s3", "master", "volume", "filer")
    names = [f"{service}.port{protocol}" for service in services for protocol in ("", ".grpc")]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    command = [
        *(
            install_seaweedfs(),
            "server",
            f"-dir={directory}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
        ),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=1024", "-volume.max=64", "-master.peers=none"),
        *(f"-{service}.localSocket={service}.sock" for service in ("s3", "filer")),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    server = S3Server(ports["s3.port"])

    def create_bucket():
        if not is_listening(server.port):
            return False
        with suppress(OSError):
            file_system = server.open_file_system()
            file_system.create_dir(BUCKET)
            with file_system.open_output_stream(f"{BUCKET}/ready") as stream:
                stream.write(b"ready")
            return True
        return False

    with start_server(command, directory, create_bucket):
        yield server


@contextmanager
def start_hadoop(directory, with_yarn=False):
    """Yield a HadoopCluster of one node, run by Hadoop's minicluster on Java 17."""
    java_home = find_java_17()
    directory.mkdir(parents=True, exist_ok=True)
    # The minicluster binds to the address of the machine's name.
    (directory / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
    classpath = os.pathsep.join([get_classpath("minicluster"), f"{SPARK_HOME}/jars/*"])
    command = [
        *(java_home / "bin/java", "-Xmx1g", "-XX:TieredStopAtLevel=1", "-classpath", classpath),
        *("--add-opens=java.base/java.lang=ALL-UNNAMED", f"-Djdk.net.hosts.file={directory}/hosts"),
        *(Path(__file__).with_name("MiniCluster.java"), directory, "yarn" if with_yarn else "hdfs"),
    ]
    conf_file = directory / "conf/core-site.xml"
    with start_server(
        command, directory, conf_file.exists, create_environment(JAVA_HOME=java_home)
    ):
        uri = ElementTree.parse(conf_file).findtext("property[name='fs.defaultFS']/value")
        yield HadoopCluster(uri, conf_file.parent, directory)


@contextmanager
def start_connect_server(directory, conf):
    """Yield the URL of a Spark Connect server with the Spark settings `conf`."""
    [port] = find_free_ports(1)
    conf = conf | {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
        "spark.ui.enabled": "false",
    }
    server_class = "org.apache.spark.sql.connect.service.SparkConnectServer"
    command = [*SPARK_SUBMIT, "--class", server_class, *format_conf_flags(conf)]
    with start_server(command, directory, lambda: is_listening(port), create_submit_environment()):
        yield f"sc://127.0.0.1:{port}"
