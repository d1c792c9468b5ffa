"""End-to-end process times of the command line."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.harness import BenchmarkConfig, ResultRow, compare_runs, format_seconds, time_call
from benchmarks.workloads import Mixture, compute_cost

REPOSITORY_ROOT = Path(__file__).parents[1]
_SESSION_SCRIPT = """
import sys
from pyspark.sql import SparkSession
spark = SparkSession.builder.master("local[2]").config("spark.driver.memory", "10g").getOrCreate()
"""
_COPY_SCRIPT = (
    _SESSION_SCRIPT + "spark.read.csv(sys.argv[1], header=True).write.parquet(sys.argv[2])"
)
_PIPELINE_SCRIPT = (
    _SESSION_SCRIPT
    + """
import json
from pyspark.ml import Pipeline
from pyspark.ml.clustering import KMeans
from pyspark.ml.feature import StandardScaler, VectorAssembler
frame = spark.read.csv(sys.argv[1], header=True, inferSchema=True)
assembler = VectorAssembler(inputCols=frame.columns, outputCol="raw")
scaler = StandardScaler(inputCol="raw", outputCol="features")
model = Pipeline(stages=[assembler, scaler, KMeans(k=20)]).fit(frame)
model.transform(frame).drop("raw", "features").write.parquet(sys.argv[2])
std = model.stages[1].std.toArray()
print(json.dumps([(center * std).tolist() for center in model.stages[2].clusterCenters()]))
"""
)
_SPARK_SUBMIT = ["spark-submit", "--driver-memory", "10g"]
_output_counter = count()


def benchmark_small_csv(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """A 200-row CSV, compared with a PySpark script that only copies it to Parquet."""
    rows = Mixture(200, 4, 3).generate_rows(config.seed).round(3)
    path = _write_csv(config.work_directory / "small.csv", rows)
    _time_job(config, 1, "fit", path, "--k", 3)  # the first run compiles the kernels
    time.sleep(20)  # its JVM writes a class data archive on exit
    peer_run = _time_command(config, config.repeats, sys.executable, "-c", _COPY_SCRIPT, path)
    for launcher, use_submit in (("the command line", False), ("spark-submit", True)):
        run = _time_job(config, config.repeats, "fit", path, "--k", 3, use_submit=use_submit)
        yield ResultRow(
            f"200-row CSV through {launcher}",
            format_seconds(run["seconds"]),
            f"bare PySpark {format_seconds(peer_run['seconds'])}",
            f"{run['seconds'] / peer_run['seconds']:.2f}x the time",
        )


def benchmark_large_csv(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """A 5M x 10 CSV: fit with scaling and k=20, predict, and the scores and report."""
    rows = (Mixture(5_000_000, 10, 20).generate_rows(config.seed) * np.logspace(0, 3, 10)).round(4)
    path = _write_csv(config.work_directory / "large.csv", rows)
    std = rows.std(axis=0)

    def compute_scaled_cost(centers: list) -> float:
        return compute_cost(rows / std, np.array(centers) / std)

    peer_run = _time_command(config, 1, sys.executable, "-c", _PIPELINE_SCRIPT, path)
    peer_run["cost"] = compute_scaled_cost(json.loads(peer_run["stdout"].splitlines()[-1]))
    flags = ("--k", 20, "--scaling", "standard")
    for launcher, use_submit in (("spark-submit", True), ("the command line", False)):
        run = _time_job(config, 1, "fit", path, *flags, use_submit=use_submit)
        summary = json.loads(run["stdout"])
        run["cost"] = compute_scaled_cost([cluster["center"] for cluster in summary["clusters"]])
        yield compare_runs(f"5M x 10 CSV through {launcher}", run, peer_run, "MLlib pipeline")
    predict_run = _time_job(config, 1, "predict", run["output_directory"], path)
    copy_run = _time_command(config, 1, sys.executable, "-c", _COPY_SCRIPT, path)
    yield compare_runs(
        "Predict on the 5M x 10 CSV", predict_run, copy_run, "bare PySpark copying it to Parquet"
    )
    yield ResultRow(
        "The fit's scores and report",
        "{scores:.2f} s and {report:.2f} s".format(**summary["timings"]),
    )


def _time_command(config: BenchmarkConfig, repeats: int, *command: object) -> dict:
    """Run `command` with a new output directory as its last argument; report the median time."""
    durations = []
    for _ in range(repeats):
        output_directory = str(config.work_directory / f"out-{next(_output_counter)}")
        arguments = [*map(str, command), output_directory]
        seconds, process = time_call(subprocess.run, arguments, capture_output=True, check=True)
        durations.append(seconds)
    return {
        "seconds": statistics.median(durations),
        "stdout": process.stdout,
        "output_directory": output_directory,
    }


def _time_job(
    config: BenchmarkConfig,
    repeats: int,
    subcommand: str,
    *arguments: object,
    use_submit: bool = False,
) -> dict:
    if use_submit:
        program = [*_SPARK_SUBMIT, REPOSITORY_ROOT / f"jobs/{subcommand}.py"]
    else:
        program = [sys.executable, "-m", "centroidal", subcommand]
    return _time_command(config, repeats, *program, *arguments, "--json", "--output")


def _write_csv(path: Path, rows: np.ndarray) -> Path:
    table = pa.table({f"x{index}": column for index, column in enumerate(rows.T)})
    pyarrow.csv.write_csv(table, path)
    return path
