"""The artifacts of `make dist`, installed in a new environment and run on a standalone cluster."""

import json
import os
import signal
import socket
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack

import pytest

from tests.processes import (
    ROOT,
    SLOW_CONVERGENCE_FLAGS,
    SPARK_HOME,
    SPARK_SUBMIT,
    create_submit_environment,
    run_process,
    start_process,
    wait_for_output,
    write_uniform_data,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    reuse_environment = [f"VENV={sys.prefix}", f"--old-file={sys.prefix}/.tools"]
    run_process("make", "dist", f"DIST={directory}", *reuse_environment, cwd=ROOT)
    return directory


def test_demo_runs_after_install_from_wheel_and_git_url(dist, tmp_path):
    [wheel] = dist.glob("*.whl")
    bin_directory = tmp_path / "venv/bin"
    constraints = ["-c", ROOT / "constraints.txt"]
    run_process(sys.executable, "-m", "venv", bin_directory.parent, cwd=tmp_path)
    for name, source in (("wheel", wheel), ("git", f"git+{ROOT.as_uri()}")):
        run_process(bin_directory / "pip", "install", *constraints, source, cwd=tmp_path)
        stdout, _ = run_process(
            bin_directory / "centroidal", "demo", "--json", "--output", name, cwd=tmp_path
        )
        run_process(bin_directory / "pip", "check", cwd=tmp_path)
        summary = json.loads(stdout)
        assert summary["rows"] > summary["settings"]["sample_size"]
        shares = [cluster["size"] / summary["rows"] for cluster in summary["clusters"]]
        assert shares == pytest.approx([0.30, 0.25, 0.18, 0.15, 0.12], abs=0.02)
        run_process(bin_directory / "pip", "uninstall", "--yes", "centroidal", cwd=tmp_path)


def test_kernels_run_from_zip_without_writable_home(dist, write_groups, out, tmp_path):
    with tarfile.open(dist / "environment.tar.gz") as archive:
        dependencies = [member for member in archive if "/centroidal" not in member.name]
        archive.extractall(tmp_path / "bare", dependencies, filter="fully_trusted")
    python = tmp_path / "bare/bin/python"
    run_process(python, "-c", "import centroidal", cwd=tmp_path, status=1)
    env = create_submit_environment(
        PYSPARK_PYTHON=python, HOME=os.devnull, XDG_CACHE_HOME=os.devnull
    )
    submit = [
        *SPARK_SUBMIT,
        "--conf",
        "spark.ui.enabled=false",
        "--py-files",
        dist / "centroidal.zip",
    ]
    fit = [ROOT / "jobs/fit.py", write_groups(0, 10), "--k", 2, "--sample-size", 8, "--output", out]
    run_process(*submit, *fit, cwd=tmp_path, env=env)
    assert [row["cluster"] for row in out.read_rows()] == [0] * 13 + [1] * 11


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def cluster(tmp_path):
    """Yield a master URL and two workers, whose default Python is the `false` program."""
    port = find_free_port()
    url = f"spark://127.0.0.1:{port}"
    env = create_submit_environment(PYSPARK_PYTHON="false", SPARK_DAEMON_MEMORY="512m")
    with ExitStack() as stack:

        def start_daemon(name, class_name, *arguments):
            log = stack.enter_context((tmp_path / f"{name}.log").open("w"))
            program = [SPARK_HOME / "bin/spark-class", f"org.apache.spark.deploy.{class_name}"]
            loopback = ["--host", "127.0.0.1", "--webui-port", find_free_port()]
            command = [*program, *loopback, *arguments]
            return stack.enter_context(start_process(*command, cwd=tmp_path, env=env, output=log))

        env["SPARK_MASTER_OPTS"] = "-Dspark.master.rest.enabled=false"
        start_daemon("master", "master.Master", "--port", port)
        resources = ["--cores", 1, "--memory", "1g"]
        workers = [
            start_daemon(name, "worker.Worker", *resources, "--work-dir", tmp_path / name, url)
            for name in ("one", "two")
        ]
        deadline = time.monotonic() + 180
        while (tmp_path / "master.log").read_text().count("Registering worker") < 2:
            assert time.monotonic() < deadline, (tmp_path / "master.log").read_text()
            time.sleep(0.5)
        yield url, workers


def find_executor_pid(worker):
    children = ["pgrep", "-P", str(worker.pid), "-f", "CoarseGrainedExecutorBackend"]
    return int(subprocess.run(children, capture_output=True, check=True).stdout)


def test_killed_executor_does_not_change_model(dist, cluster, out, tmp_path):
    url, workers = cluster
    submit = [
        *(*SPARK_SUBMIT, "--master", url, "--archives", f"{dist}/environment.tar.gz#environment"),
        *("--conf", "spark.ui.enabled=false", "--conf", "spark.sql.files.maxPartitionBytes=1m"),
        *("--conf", "spark.scheduler.minRegisteredResourcesRatio=1", "--total-executor-cores", 2),
        *("--driver-java-options", f"-Dlog4j2.configurationFile={ROOT}/conf/log4j2.properties"),
    ]
    source = write_uniform_data(tmp_path / "noise")
    fit = [
        *submit,
        ROOT / "jobs/fit.py",
        source,
        "--output",
        out,
        "--json",
        "--fresh",  # otherwise the second run gets ids that the first has not used
        *SLOW_CONVERGENCE_FLAGS,
        25,
    ]
    env = create_submit_environment(
        PYSPARK_DRIVER_PYTHON=sys.executable, PYSPARK_PYTHON="./environment/bin/python"
    )
    expected = json.loads(run_process(*fit, cwd=tmp_path, env=env)[0])

    with start_process(*fit, cwd=tmp_path, env=env) as driver:
        wait_for_output(driver, "pass 3")
        os.kill(find_executor_pid(workers[0]), signal.SIGKILL)
        wait_for_output(driver, "lost executor")
        wait_for_output(driver, "pass 25")
        stdout, stderr = driver.communicate(timeout=600)
    assert driver.returncode == 0, stderr
    actual = json.loads(stdout)
    assert actual["clusters"] == expected["clusters"]
    assert actual["cost"] == pytest.approx(expected["cost"], rel=1e-12)
    assert out.read_table(actual["run_id"]).equals(out.read_table(expected["run_id"]))
