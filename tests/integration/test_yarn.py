"""The spark-submit command of docs/cluster.md on YARN, with HDFS and the archive of `make dist`."""

import json
import os
import re
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from centroidal.io.filesystem import HadoopPath
from tests.integration.components import find_java_17
from tests.integration.servers import SECRET_KEY
from tests.processes import (
    ROOT,
    SLOW_CONVERGENCE_FLAGS,
    SPARK_HOME,
    SPARK_SUBMIT,
    create_submit_environment,
    run_process,
    start_process,
    wait_for_output,
)

ROW_COUNT = 20_000
HOME = "/user/analyst"  # where the config's relative paths start


@pytest.fixture(scope="module")
def project(spark, hadoop, tmp_path_factory):
    """A directory like a clone after `make dist`, with the input of its config on HDFS."""
    directory = tmp_path_factory.mktemp("project")
    reuse_environment = [f"VENV={sys.prefix}", f"--old-file={sys.prefix}/.tools"]
    run_process("make", "dist", f"DIST={directory}/dist", *reuse_environment, cwd=ROOT)
    for name in ("conf", "jobs"):
        shutil.copytree(ROOT / name, directory / name)
    defaults = {
        "spark.yarn.jars": f"local:{SPARK_HOME}/jars/*",  # installed on the nodes
        "spark.executor.instances": 1,
        "spark.centroidal.execution.route": "spark",  # or the driver would fit so few rows alone
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": 2,
        "spark.hadoop.fs.s3a.secret.key": SECRET_KEY,
        **{
            f"spark.{process}.extraJavaOptions": "-XX:TieredStopAtLevel=1"
            for process in ("driver", "executor", "yarn.am")
        },
        **{
            f"spark.{process}.{name}": value
            for process in ("executorEnv", "yarn.appMasterEnv")
            for name, value in (("SPARK_LOCAL_IP", "127.0.0.1"), ("HOME", Path.home()))
        },
    }
    lines = [f"{key} {value}\n" for key, value in defaults.items()]
    (directory / "conf/spark-defaults.conf").write_text("".join(lines))
    names = ["age", "orders", "spend", "days_since_order"]
    columns = dict(zip(names, 1 + np.random.default_rng(0).random((4, ROW_COUNT)), strict=True))
    frame = spark.createDataFrame(pa.table({"customer_id": np.arange(ROW_COUNT)} | columns))
    frame.repartition(2).write.parquet(f"{hadoop.uri}{HOME}/data/customers/date=2027-01-01")
    return directory


@pytest.fixture
def environment(project, hadoop):
    return create_submit_environment(
        HADOOP_CONF_DIR=hadoop.conf_directory,
        HADOOP_USER_NAME="analyst",
        SPARK_CONF_DIR=project / "conf",
        JAVA_HOME=find_java_17(),
    )


def read_documented_command(deploy_mode):
    pattern = rf"^spark-submit (--master yarn --deploy-mode {deploy_mode}(?:.*\\\n)*.*)"
    arguments = re.search(pattern, (ROOT / "docs/cluster.md").read_text(), re.MULTILINE)[1]
    return [*SPARK_SUBMIT, *shlex.split(arguments.replace("\\\n", " "))]


def find_executor_pids(hadoop):
    """Return the executor JVMs whose containers belong to this cluster."""
    pids = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):  # the process has ended
            program, _, arguments = path.read_bytes().decode(errors="replace").partition("\0")
            is_executor = program.endswith("java") and "ExecutorBackend" in arguments
            if is_executor and f"{hadoop.directory}/" in arguments:
                pids.append(int(path.parent.name))
    return pids


def check_output(spark, uri):
    output = HadoopPath(spark, uri)
    assert (output / "LATEST").read_bytes() == b"2027-01-01"
    run = output / "runs/2027-01-01"
    summary = json.loads((run / "summary.json").read_bytes())
    rows = spark.read.parquet(str(run / "assignments")).toArrow()
    assert sorted(rows["customer_id"].to_pylist()) == list(range(ROW_COUNT))
    sizes = [cluster["size"] for cluster in summary["clusters"]]
    assert np.bincount(rows["cluster"]).tolist() == sizes
    assert not any(SECRET_KEY.encode() in (run / name).read_bytes() for name in run.list_files())
    return summary


def test_cluster_mode(spark, hadoop, project, environment):
    stdout, stderr = run_process(*read_documented_command("cluster"), cwd=project, env=environment)
    assert check_output(spark, f"{hadoop.uri}{HOME}/out/segments")["k"] == 8
    logs = [path.read_text() for path in hadoop.directory.rglob("container_*/std*")]
    assert any("Writing the assignments." in text for text in logs)
    assert not any(SECRET_KEY in text for text in (stdout, stderr, *logs))


def test_client_mode_with_a_lost_executor(spark, hadoop, project, environment, command):
    flags = ["--json", "--no-report", *SLOW_CONVERGENCE_FLAGS, 12]
    submit = [*read_documented_command("client"), "--output", "out/client", *flags]
    (project / ".venv").symlink_to(sys.prefix)
    with start_process(*submit, cwd=project, env=environment) as driver:
        wait_for_output(driver, "pass 3")
        [executor_pid] = find_executor_pids(hadoop)
        os.kill(executor_pid, signal.SIGKILL)
        wait_for_output(driver, "lost executor")
        stdout, stderr = driver.communicate(timeout=600)
    assert driver.returncode == 0, stderr
    summary = check_output(spark, f"{hadoop.uri}{HOME}/out/client")
    assert json.loads(stdout) == summary
    assert summary["route"]["cache"] == "rdd"

    source = f"{hadoop.uri}{HOME}/data/customers/date=2027-01-01"
    config = "--config", project / "conf/customers.toml", "--var", "date=2027-01-01"
    local = command("fit", source, *config, "--output", project / "local", *flags)
    assert summary["clusters"] == local.summary["clusters"]
