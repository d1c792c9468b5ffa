"""Scaling with the row count, heap size and partition count; warm starts; sweeps over k."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks import workloads
from benchmarks.harness import (
    NO_SHORTCUT_SETTINGS,
    BenchmarkConfig,
    ResultRow,
    create_session,
    format_seconds,
    run_in_subprocess,
    time_call,
)
from benchmarks.workloads import MIXTURES, Mixture, ParquetDataset

_IN_PROCESS_REPEATS = 3


def benchmark_growth(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """1M and 10M rows of the tall mixture: fit time and peak memory of the Python driver."""
    mixture = MIXTURES["tall"]
    rows = mixture.generate_rows(config.seed)
    datasets = [
        ParquetDataset.from_rows(config.work_directory / str(count), rows[:count], mixture.k)
        for count in (1_000_000, 10_000_000)
    ]
    template = "{seconds:.2f} s, {peak_mb:.0f} MB"
    for algorithm in ("k-means", "k-medoids"):
        small_run, large_run = (
            run_in_subprocess(_measure_fit, dataset, use_medoids=algorithm == "k-medoids")
            for dataset in datasets
        )
        time_ratio = large_run["seconds"] / small_run["seconds"]
        memory_ratio = large_run["peak_mb"] / small_run["peak_mb"]
        yield ResultRow(
            f"Ten times the rows, {algorithm}",
            template.format(**large_run),
            f"1M rows: {template.format(**small_run)}",
            f"{time_ratio:.1f}x the time, {memory_ratio:.2f}x the memory",
        )


def benchmark_memory(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """A 1 GB heap with 3.2 GB of data, and with 2,000 partitions at k=1,000."""
    mixture = Mixture(12_600_000, 32, 20)
    # Row groups of Spark's default 128 MB. Its reader buffers one whole, and fails at twice that.
    dataset = ParquetDataset.from_rows(
        config.work_directory / "large", mixture.generate_rows(config.seed), mixture.k, 25
    )
    run = run_in_subprocess(_measure_fit, dataset, driver_memory="1g")
    template = "{seconds:.1f} s, {pass_count} passes"
    yield ResultRow("3.2 GB of rows in a 1 GB heap", template.format(**run), result="completes")

    mixture = Mixture(400_000, 256, 1000, center_std=1.0)
    dataset = ParquetDataset(config.work_directory / "partitioned", mixture.k)
    rows = mixture.generate_rows(config.seed)
    workloads.write_parquet_files(dataset.directory / "full", rows, 2000)
    workloads.write_parquet_files(dataset.directory / "warmup", rows[:2000])
    one_partition_per_file = {"spark.sql.files.openCostInBytes": str(128 << 20)}
    run = run_in_subprocess(_measure_fit, dataset, driver_memory="1g", **one_partition_per_file)
    yield ResultRow(
        f"{run['partition_count']:,} partitions, k=1,000, 256 features, 1 GB heap",
        f"{template.format(**run)}, Python {run['peak_mb']:.0f} MB",
        result="completes",
    )


def benchmark_warm_start(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """A refit of the mid mixture with 10% of the rows replaced and small noise on all rows."""
    mixture = MIXTURES["mid"]
    row_count = mixture.row_count
    rows = replace(mixture, row_count=row_count * 11 // 10).generate_rows(config.seed)
    updated_rows = np.random.default_rng(config.seed).normal(rows[-row_count:], 0.05)
    run = run_in_subprocess(
        _measure_warm_start,
        ParquetDataset.from_rows(config.work_directory / "previous", rows[:row_count], mixture.k),
        ParquetDataset.from_rows(config.work_directory / "updated", updated_rows, mixture.k),
    )
    speedup = run["cold_seconds"] / run["warm_seconds"]
    yield ResultRow(
        "Warm start",
        format_seconds(run["warm_seconds"]),
        f"cold fit {format_seconds(run['cold_seconds'])}",
        f"{speedup:.2f}x, {run['unchanged_fraction']:.2%} keep their id",
    )


def benchmark_sweep(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """choose_k over k=2..20 on the tall mixture."""
    dataset = ParquetDataset.from_rows(
        config.work_directory / "sweep", MIXTURES["tall"].generate_rows(config.seed), 20
    )
    run = run_in_subprocess(_measure_sweep, dataset)
    yield ResultRow(
        "Sweep over 2..20, tall",
        format_seconds(run["sweep_seconds"]),
        f"one fit at k=20 {format_seconds(run['fit_seconds'])}",
        f"{run['sweep_seconds'] / run['fit_seconds']:.1f}x the time",
    )


def _measure_fit(
    dataset: ParquetDataset,
    use_medoids: bool = False,
    driver_memory: str = "10g",
    **spark_settings: str,
) -> dict:
    from centroidal import KMeans, KMedoids

    spark = create_session(driver_memory, **NO_SHORTCUT_SETTINGS, **spark_settings)
    estimator_class = KMedoids if use_medoids else KMeans
    estimator_class(k=4, maxIter=3, sampleSize=500).fit(dataset.read_frame(spark, "warmup"))
    frame = dataset.read_frame(spark)
    seconds, model = time_call(estimator_class(k=dataset.k).fit, frame)
    return {
        "seconds": seconds,
        "peak_mb": _read_peak_memory_mb(),
        "pass_count": model.summary.numIter,
        "partition_count": frame.rdd.getNumPartitions(),
    }


def _read_peak_memory_mb() -> float:
    """Return VmHWM which, unlike ru_maxrss, is not inherited from the parent process."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def _measure_warm_start(previous: ParquetDataset, updated: ParquetDataset) -> dict:
    from centroidal import KMeans

    spark = create_session()
    previous_model = KMeans(k=previous.k).fit(previous.read_frame(spark))

    def fit_updated(**params):
        return KMeans(**params).fit(updated.read_frame(spark))

    cold_durations = []
    warm_durations = []
    for _ in range(_IN_PROCESS_REPEATS):
        cold_durations.append(time_call(fit_updated, k=updated.k)[0])
        seconds, model = time_call(fit_updated, initialModel=previous_model)
        warm_durations.append(seconds)
    previous_model.setPredictionCol("previous")
    labels = model.transform(previous_model.transform(updated.read_frame(spark)))
    return {
        "cold_seconds": np.median(cold_durations),
        "warm_seconds": np.median(warm_durations),
        "unchanged_fraction": labels.selectExpr("avg(int(previous = prediction))").first()[0],
    }


def _measure_sweep(dataset: ParquetDataset) -> dict:
    from centroidal import KMeans, choose_k

    spark = create_session()
    choose_k(KMeans(sampleSize=5000), dataset.read_frame(spark, "warmup"), range(2, 5))

    def fit_largest_k():
        return KMeans(k=20).fit(dataset.read_frame(spark))

    def run_sweep():
        return choose_k(KMeans(), dataset.read_frame(spark), range(2, 21))

    fit_durations = []
    sweep_durations = []
    for _ in range(_IN_PROCESS_REPEATS):
        fit_durations.append(time_call(fit_largest_k)[0])
        sweep_durations.append(time_call(run_sweep)[0])
    return {"fit_seconds": np.median(fit_durations), "sweep_seconds": np.median(sweep_durations)}
