"""A model of the fit time on many cores, from costs that are measured on two."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks import libraries
from benchmarks.harness import (
    BenchmarkConfig,
    ResultRow,
    create_session,
    run_in_subprocess,
    time_call,
)
from benchmarks.workloads import MIXTURES, ParquetDataset

MODELED_CORE_COUNTS = (100, 1000)
_MEASURED_CORE_COUNT = 2
_TASKS_PER_CORE = 2
_TASK_COUNTS = (4, 20)
_PASS_REPEATS = 5


def benchmark_scaling_model(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """Per-task, per-pass and driver costs on a cluster, and modeled times on more cores."""
    overheads = run_in_subprocess(measure_overheads)
    for name, mixture in MIXTURES.items():
        rows = mixture.generate_rows(config.seed)
        dataset = ParquetDataset.from_rows(config.work_directory / name, rows, mixture.k)
        run = config.run_repeatedly(libraries.run_centroidal, dataset, deployment="cluster")
        yield from describe_model(name, run, overheads[name])


def describe_model(name: str, run: dict, overheads: dict[str, float]) -> Iterator[ResultRow]:
    """Yield the measured costs, and the modeled times for the same rows and for more rows."""
    driver_seconds = run["driver_share"] * run["seconds"]

    def compute_overhead(core_count: int) -> float:
        per_task = overheads["executor_task"] + core_count * overheads["driver_task"]
        return driver_seconds + run["job_count"] * (overheads["pass"] + _TASKS_PER_CORE * per_task)

    work = _MEASURED_CORE_COUNT * (run["seconds"] - compute_overhead(_MEASURED_CORE_COUNT))
    costs = ", ".join(f"{key} {1000 * seconds:.1f} ms" for key, seconds in overheads.items())
    yield ResultRow(
        f"Measured, {name}",
        f"{run['seconds']:.2f} s in {run['job_count']} jobs",
        f"driver {driver_seconds:.2f} s, work {work:.1f} core-seconds",
        costs,
    )
    for core_count in MODELED_CORE_COUNTS:
        overhead = compute_overhead(core_count)
        yield ResultRow(
            f"Model, {name}, {core_count:,} cores",
            f"the same rows {overhead + work / core_count:.1f} s",
            f"{core_count // _MEASURED_CORE_COUNT} times the rows"
            f" {overhead + work / _MEASURED_CORE_COUNT:.1f} s",
        )


def measure_overheads() -> dict[str, dict[str, float]]:
    """Return each mixture's costs in seconds, from passes over partitions of 300 rows."""
    spark = create_session(deployment="cluster")
    overheads = {}
    for name, mixture in MIXTURES.items():
        few, many = (_time_pass(spark, mixture, task_count) for task_count in _TASK_COUNTS)
        wall_slope, driver_slope = (many - few) / (_TASK_COUNTS[1] - _TASK_COUNTS[0])
        overheads[name] = {
            "pass": max(0.0, few[0] - _TASK_COUNTS[0] * wall_slope),
            "executor_task": _MEASURED_CORE_COUNT * wall_slope - driver_slope,
            "driver_task": driver_slope,
        }
    return overheads


def _read_thread_seconds(directory: Path) -> float:
    with suppress(OSError):  # the thread has ended
        if "Compiler" not in (directory / "comm").read_text():
            return int((directory / "schedstat").read_text().split()[0]) / 1e9
    return 0.0


def _time_pass(spark, mixture, task_count: int) -> np.ndarray:
    """Return the median elapsed time of a pass, and the median CPU time of the driver."""
    from centroidal.cluster.kmeans.lloyd import Lloyd, LloydOptions
    from centroidal.data.blocks import BlockPacker
    from centroidal.data.preprocessing import Preprocessor
    from centroidal.data.schema import FeatureColumn, FeatureSchema
    from centroidal.kernels.distances import DISTANCES
    from centroidal.spark import compat
    from centroidal.spark.execution import plan_frame_execution

    values = f"transform(sequence(1, {mixture.feature_count}), x -> sin(x * id))"
    frame = spark.range(300 * task_count, numPartitions=task_count).selectExpr(values)
    packer = BlockPacker(FeatureSchema((FeatureColumn("x", "vector"),)))
    preprocessor = Preprocessor(DISTANCES["euclidean"], mixture.feature_count)
    centers = np.random.default_rng(0).random((mixture.k, mixture.feature_count))
    aggregator = Lloyd(centers, preprocessor, LloydOptions(1)).create_aggregator()
    jvm_id = compat.get_gateway(spark).proc.pid

    def get_driver_seconds() -> float:
        """The CPU time of Python and of the driver's JVM, without the JIT compiler's warm-up."""
        threads = Path(f"/proc/{jvm_id}/task").iterdir()
        return time.process_time() + sum(map(_read_thread_seconds, threads))

    durations = []
    plan = plan_frame_execution(frame, mixture.feature_count, None, in_order=True)
    with plan.open_batches() as batches, batches.map_partitions(packer).persist_blocks() as packed:
        blocks = packed.map_partitions(preprocessor.transform_blocks)
        for _ in range(_PASS_REPEATS):
            start_seconds = get_driver_seconds()
            seconds, _ = time_call(blocks.aggregate_blocks, [aggregator], "pass")
            durations.append((seconds, get_driver_seconds() - start_seconds))
    return np.median(durations, axis=0)
