"""Default fits on a cluster of two executor processes, by each route that the rows can take."""

from collections.abc import Iterator

import numpy as np

from benchmarks import libraries
from benchmarks.frames import JoinedDataset, PipelineDataset, RemoteDataset
from benchmarks.harness import (
    BenchmarkConfig,
    ResultRow,
    compare_runs,
    create_session,
    run_in_subprocess,
)
from benchmarks.workloads import MIXTURES, ParquetDataset, add_cost
from tests.integration.components import get_classpath
from tests.integration.servers import DELTA_CONF, start_s3

_PIPELINE_MIXTURES = ("tall", "mid")


def benchmark_routes(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """Fits on a cluster: a pipeline, Parquet and Delta on S3, and the output of a join."""
    for name, mixture in MIXTURES.items():
        rows = mixture.generate_rows(config.seed)
        directory = config.work_directory / name
        if name in _PIPELINE_MIXTURES:
            pipeline = PipelineDataset.from_rows(directory / "pipeline", rows, mixture.k)
            peer_run = add_cost(libraries.run_fastest_mllib(pipeline, "cluster"), rows)
            yield from compare_fits(config, f"{name}, pipeline", pipeline, rows, peer_run)
        dataset = ParquetDataset.from_rows(directory / "array", rows, mixture.k)
        # MLlib reads the mounted files, which is no slower for it than S3 or a join.
        peer_run = add_cost(libraries.run_fastest_mllib(dataset, "cluster"), rows)
        joined = JoinedDataset(dataset.directory, dataset.k)
        yield from compare_fits(config, f"{name}, join", joined, rows, peer_run)
        yield from compare_s3_fits(config, name, dataset, rows, peer_run)


def compare_fits(
    config: BenchmarkConfig,
    label: str,
    dataset: ParquetDataset,
    rows: np.ndarray,
    peer_run: dict,
    spark_settings: dict[str, str] | None = None,
) -> Iterator[ResultRow]:
    """Yield our fit beside `peer_run`, with its route and the driver's share of its time."""
    run = config.run_repeatedly(
        libraries.run_centroidal, dataset, deployment="cluster", spark_settings=spark_settings
    )
    measure = f"Fit, {label} ({run['route']['read']}, driver {run['driver_share']:.0%})"
    yield compare_runs(measure, add_cost(run, rows), peer_run, peer_run["name"])


def compare_s3_fits(
    config: BenchmarkConfig, name: str, dataset: ParquetDataset, rows: np.ndarray, peer_run: dict
) -> Iterator[ResultRow]:
    """Copy `dataset` to a Delta table on a local S3 server, and read that in both formats."""
    with start_s3(config.work_directory / f"{name}-s3") as server:
        classpath = get_classpath("s3", "delta")
        settings = DELTA_CONF | server.spark_conf
        settings |= {f"spark.{role}.extraClassPath": classpath for role in ("driver", "executor")}
        run_in_subprocess(_write_delta_tables, dataset, server.uri, settings)
        for file_format in ("parquet", "delta"):
            remote = RemoteDataset(server.uri, dataset.k, file_format)
            label = f"{name}, {file_format.title()} on S3"
            yield from compare_fits(config, label, remote, rows, peer_run, settings)


def _write_delta_tables(dataset: ParquetDataset, uri: str, settings: dict[str, str]) -> dict:
    spark = create_session(**settings)
    for split in ("full", "warmup"):
        dataset.read_frame(spark, split).write.format("delta").save(f"{uri}/{split}")
    return {}
