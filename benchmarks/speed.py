"""Fit times through the Python API, compared with other libraries."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import libraries, workloads
from benchmarks.harness import (
    BenchmarkConfig,
    ResultRow,
    compare_runs,
    create_session,
    run_in_subprocess,
)
from benchmarks.workloads import MIXTURES, ParquetDataset, add_cost
from tests import fits


def benchmark_mixtures(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """Default fits of the tall, mid and wide mixtures in local mode and on Connect."""
    for name, mixture in MIXTURES.items():
        rows = mixture.generate_rows(config.seed)
        dataset = ParquetDataset.from_rows(config.work_directory / name, rows, mixture.k)
        run = add_cost(config.run_repeatedly(libraries.run_centroidal, dataset), rows)
        mllib_run = add_cost(libraries.run_fastest_mllib(dataset), rows)
        yield compare_runs(f"Fit, {name}, local", run, mllib_run, mllib_run["name"])
        yield _compare_metric(f"Whole process, {name}", "process_seconds", run, mllib_run, "MLlib")
        connect_run = config.run_repeatedly(libraries.run_centroidal, dataset, deployment="connect")
        yield compare_runs(
            f"Fit, {name}, Connect", add_cost(connect_run, rows), mllib_run, "MLlib, local"
        )
        sklearn_run = add_cost(config.run_repeatedly(libraries.run_scikit_learn, dataset), rows)
        yield compare_runs(f"Fit, {name}, local", run, sklearn_run, "scikit-learn")


def benchmark_lloyd_passes(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """20 Lloyd passes from given centers, compared with the single-machine libraries."""
    for name, mixture in MIXTURES.items():
        rows = mixture.generate_rows(config.seed)
        dataset = ParquetDataset.from_rows(config.work_directory / name, rows, mixture.k)
        yield from compare_lloyd_passes(config, name, dataset, rows)


def benchmark_medoids(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """k-medoids on the first million rows of the mid mixture."""
    rows = MIXTURES["mid"].generate_rows(config.seed)[:1_000_000]
    dataset = ParquetDataset.from_rows(config.work_directory / "medoids", rows, 50)
    run = config.run_repeatedly(
        libraries.run_centroidal, dataset, use_medoids=True, distanceMeasure="manhattan"
    )
    peer_run = config.run_repeatedly(libraries.run_fasterpam, dataset)
    yield compare_runs(
        "k-medoids",
        add_cost(run, rows, "cityblock"),
        add_cost(peer_run, rows, "cityblock"),
        "FasterPAM on 20,000 rows",
    )


def benchmark_documents(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """Sparse cosine k-means on 200,000 documents over 2^18 terms."""
    rows = workloads.generate_documents(200_000, 2**18, 50, config.seed)
    dataset = ParquetDataset(config.work_directory / "documents", 50)
    dataset.directory.mkdir()
    pq.write_table(pa.table(fits.to_arrow_columns(rows)), dataset.directory / "structs.parquet")
    run_in_subprocess(_convert_structs_to_vectors, dataset)
    run = config.run_repeatedly(libraries.run_centroidal, dataset, distanceMeasure="cosine")
    peer_run = config.run_repeatedly(
        libraries.run_mllib, dataset, as_vector=False, distanceMeasure="cosine"
    )
    yield compare_runs(
        "Sparse cosine k-means",
        add_cost(run, rows, "cosine"),
        add_cost(peer_run, rows, "cosine"),
        "MLlib",
    )


def benchmark_non_gaussian_data(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """Non-Gaussian (2M x 12, k=30), small and public datasets; one run each."""
    peers = {"MLlib": libraries.run_mllib, "scikit-learn": libraries.run_scikit_learn}
    for name, rows, k in _iterate_non_gaussian_data(config):
        dataset = ParquetDataset.from_rows(config.work_directory / name, rows, k)
        run = add_cost(run_in_subprocess(libraries.run_centroidal, dataset), rows)
        for peer_name, run_peer in peers.items():
            peer_run = add_cost(run_in_subprocess(run_peer, dataset), rows)
            yield compare_runs(f"Fit, {name}", run, peer_run, peer_name)


def _iterate_non_gaussian_data(config: BenchmarkConfig) -> Iterator[tuple[str, np.ndarray, int]]:
    for name in workloads.VARIANTS:
        yield name, workloads.generate_variant(name, config.seed), workloads.BASE_MIXTURE.k
    if config.data_directory:
        for name, k in workloads.PUBLIC_DATASET_K.items():
            yield name, workloads.load_public_dataset(config.data_directory, name)[0], k


def _compare_metric(
    measure: str, metric: str, run: dict, peer_run: dict, peer_name: str
) -> ResultRow:
    return compare_runs(measure, {"seconds": run[metric]}, {"seconds": peer_run[metric]}, peer_name)


def compare_lloyd_passes(
    config: BenchmarkConfig, name: str, dataset: ParquetDataset, rows: np.ndarray
) -> Iterator[ResultRow]:
    """Yield a row per peer, and one for the time of a single pass."""
    initial_centers = rows[: dataset.k].astype(float)
    params = {"maxIter": libraries.LLOYD_PASS_COUNT, "tol": 0.0}
    run = config.run_repeatedly(
        libraries.run_centroidal, dataset, initialCenters=initial_centers, **params
    )
    run = add_cost(run, rows)
    peer_runs = {
        "scikit-learn-intelex": libraries.run_intelex(dataset, initial_centers.astype(rows.dtype)),
        "scikit-learn": config.run_repeatedly(
            libraries.run_scikit_learn, dataset, initial_centers.astype(rows.dtype)
        ),
        "faiss": config.run_repeatedly(libraries.run_faiss, dataset, initial_centers),
    }
    measure = f"{libraries.LLOYD_PASS_COUNT} Lloyd passes, {name}"
    for peer_name, peer_run in peer_runs.items():
        yield compare_runs(measure, run, add_cost(peer_run, rows), peer_name)
    yield _compare_metric(
        f"One more pass, {name}", "pass_seconds", run, peer_runs["scikit-learn"], "scikit-learn"
    )


def _convert_structs_to_vectors(dataset: ParquetDataset) -> dict:
    """Write both splits with the `VectorUDT` metadata that only Spark adds."""
    from pyspark.ml.linalg import VectorUDT
    from pyspark.sql.types import StructType

    reader = create_session().read.schema(StructType().add("features", VectorUDT()))
    frame = reader.parquet(str(dataset.directory / "structs.parquet"))
    for split, split_frame in (("full", frame), ("warmup", frame.limit(4000))):
        split_frame.repartition(workloads.FILE_COUNT).write.parquet(str(dataset.directory / split))
    return {}
