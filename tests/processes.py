"""Subprocess helpers for the slow tests."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark

ROOT = Path(__file__).parents[1]
SPARK_HOME = Path(pyspark.__file__).parent
CENTROIDAL = [sys.executable, "-m", "centroidal"]
SPARK_SUBMIT = [SPARK_HOME / "bin/spark-submit"]
# On uniform data, Lloyd's algorithm runs until the --max-iter value that the caller appends.
SLOW_CONVERGENCE_FLAGS = [
    "--k",
    20,
    "--init",
    "random",
    "--tol",
    0,
    "--sample-size",
    1000,
    "--max-iter",
]


def create_environment(**overrides):
    """Return the environment without the variables that this process's Spark session has set."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYSPARK_", "SPARK_", "PYTHONPATH"))
    }
    defaults = {"SPARK_LOCAL_IP": "127.0.0.1", "CENTROIDAL_NO_JVM_CACHE": "1"}
    return inherited | defaults | {name: str(value) for name, value in overrides.items()}


def create_submit_environment(**overrides):
    return create_environment(
        **{"SPARK_HOME": SPARK_HOME, "PYSPARK_PYTHON": sys.executable} | overrides
    )


@contextmanager
def start_process(*command, cwd, env=None, output=subprocess.PIPE):
    """Start a process in a new process group, and kill the group on exit."""
    with subprocess.Popen(
        [str(part) for part in command],
        cwd=cwd,
        env=env or create_environment(),
        stdout=output,
        stderr=output,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_process(*command, cwd, env=None, status=0):
    """Run a command, assert its exit status, and return its standard output and error."""
    with start_process(*command, cwd=cwd, env=env) as process:
        stdout, stderr = process.communicate(timeout=1200)
    assert process.returncode == status, stdout + stderr
    return stdout, stderr


def wait_for_output(process, text):
    lines = []
    for line in process.stderr:
        lines.append(line)
        if text in line.lower():
            return
    raise AssertionError(f"The process exited without logging {text!r}:\n{''.join(lines)}")


def write_uniform_data(directory, file_count=4, row_count=25_000):
    directory.mkdir()
    for index in range(file_count):
        x, y, z = np.random.default_rng(index).random((3, row_count))
        pq.write_table(pa.table({"x": x, "y": y, "z": z}), directory / f"{index}.parquet")
    return directory
