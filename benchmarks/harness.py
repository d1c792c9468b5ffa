"""Timing and process isolation. Each run has its own process, and repeats report the median."""

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from centroidal.spark import compat

MASTERS = {"local": "local[2]", "cluster": "local-cluster[2,1,4096]", "connect": "local[2]"}
# The environment of the peers that have no build for the project's Python.
OLDER_PEERS_PYTHON = os.environ.get(
    "OLDER_PEERS_PYTHON", str(Path(__file__).parents[1] / ".venv-peers3.14/bin/python")
)
MAX_REPEATED_SECONDS = 10  # a slower run is not repeated
# Read and cache through Spark only, as a fit on a cluster does.
NO_SHORTCUT_SETTINGS = {"centroidal.execution.route": "spark"}
_START_TIME_VARIABLE = "BENCHMARK_START_TIME"


class ResultRow(NamedTuple):
    """One row of the printed table."""

    measure: str
    centroidal: str
    peer: str = ""
    result: str = ""


@dataclass(frozen=True)
class BenchmarkConfig:
    """The command's options, and a temporary directory for one benchmark group."""

    work_directory: Path
    seed: int
    repeats: int
    data_directory: Path | None

    def run_repeatedly(self, function: Callable[..., dict], *args: Any, **kwargs: Any) -> dict:
        """Return the last run's result, with each float replaced by its median over all runs."""
        runs = [run_in_subprocess(function, *args, **kwargs)]
        while len(runs) < self.repeats and runs[0]["seconds"] < MAX_REPEATED_SECONDS:
            runs.append(run_in_subprocess(function, *args, **kwargs))
        metrics = [name for name, value in runs[0].items() if isinstance(value, float)]
        return runs[-1] | {name: statistics.median(run[name] for run in runs) for name in metrics}


def run_in_subprocess(function: Callable[..., dict], *args: Any, **kwargs: Any) -> dict:
    """Call `function` in a new process.

    The OpenMP runtimes of two libraries can deadlock in one process, and no run may warm up the
    caches of another.
    """
    os.environ[_START_TIME_VARIABLE] = str(time.time())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call_and_stop_spark, function, *args, **kwargs).result()


def _call_and_stop_spark(function: Callable[..., dict], *args: Any, **kwargs: Any) -> dict:
    """Executors that outlive the process would disturb the next run."""
    try:
        return function(*args, **kwargs)
    finally:
        context = compat.get_active_context()
        if context and context.master == MASTERS["cluster"]:
            context.stop()


def get_process_seconds() -> float:
    """Return the time since `run_in_subprocess` started this process."""
    return time.time() - float(os.environ[_START_TIME_VARIABLE])


def time_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
    """Return the elapsed seconds and the result of one call."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start_time, result


def create_session(driver_memory: str = "10g", deployment: str = "local", **settings: str):
    """Start a two-core session in one of the `MASTERS`, with the additional Spark `settings`."""
    from pyspark.sql import SparkSession

    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for MLlib: each task has one core
    settings |= {
        "spark.driver.memory": driver_memory,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
        "spark.connect.grpc.binding.address": "127.0.0.1",
    }
    if deployment == "cluster":
        os.environ |= {"SPARK_HOME": compat.find_spark_home(), "PYSPARK_PYTHON": sys.executable}
        settings["spark.executor.memory"] = "4g"
    builder = SparkSession.builder.config(map=settings)
    set_master = builder.remote if deployment == "connect" else builder.master
    return set_master(MASTERS[deployment]).getOrCreate()


def format_seconds(seconds: float) -> str:
    """Format a duration for the table."""
    return f"{seconds:.2f} s"


def compare_runs(measure: str, run: dict, peer_run: dict, peer_name: str) -> ResultRow:
    """Return a row with both times, the speedup and, if both runs have one, the cost ratio."""
    result = f"{peer_run['seconds'] / run['seconds']:.1f}x"
    if "cost" in run and "cost" in peer_run:
        result += f", cost ratio {run['cost'] / peer_run['cost']:.5f}"
    peer = f"{peer_name} {format_seconds(peer_run['seconds'])}"
    return ResultRow(measure, format_seconds(run["seconds"]), peer, result)
