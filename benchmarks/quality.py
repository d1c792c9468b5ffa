"""Cost relative to the best published values, and how often all true clusters are recovered."""

import csv
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.harness import BenchmarkConfig, ResultRow
from benchmarks.workloads import compute_cost, load_public_dataset
from tests import fits  # in-memory fits: the execution route does not change the model

LABELED_DATASETS = ["s1", "s2", "s3", "s4", "a3", "unbalance", "birch1"]
SEED_COUNT = 10
_PEER_NAMES = {"kmeans": "scikit-learn", "kmedoids": "FasterPAM"}


def benchmark_quality(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """Costs on the public datasets. Requires --data."""
    if config.data_directory is None:
        yield ResultRow("Costs on the public datasets", "not run: --data is not set")
        return
    yield from _measure_excess_costs(config.data_directory)
    yield _measure_cluster_recovery(config.data_directory)


def _measure_excess_costs(data_directory: Path) -> Iterator[ResultRow]:
    excesses = defaultdict(list)
    peer_excesses = defaultdict(list)
    with (data_directory / "quality/reference.csv").open() as file:
        cases = list(csv.DictReader(file))
    for case in cases:
        rows, _ = load_public_dataset(data_directory, case["data"])
        algorithm = case["algorithm"]
        cost, peer_cost = _compute_costs(rows, int(case["k"]), algorithm)
        excesses[algorithm].append(cost / float(case["cost"]) - 1)
        peer_excesses[algorithm].append(peer_cost / float(case["cost"]) - 1)
    for algorithm, peer_name in _PEER_NAMES.items():
        yield ResultRow(
            f"Excess over the best published costs, {algorithm}, {len(excesses[algorithm])} cases",
            _format_excesses(excesses[algorithm]),
            f"{peer_name} {_format_excesses(peer_excesses[algorithm])}",
        )


def _compute_costs(rows: np.ndarray, k: int, algorithm: str) -> tuple[float, float]:
    """Return the costs of centroidal's and the peer's default fits."""
    centers = fits.get_centers(fits.fit_model(rows, k, algorithm))
    if algorithm == "kmeans":
        from sklearn.cluster import KMeans

        peer_centers = KMeans(k, random_state=0).fit(rows).cluster_centers_
        return compute_cost(rows, centers), compute_cost(rows, peer_centers)
    import kmedoids

    peer_centers = rows[kmedoids.fasterpam(cdist(rows, rows), k, random_state=0, n_cpu=1).medoids]
    return compute_cost(rows, centers, "euclidean"), compute_cost(rows, peer_centers, "euclidean")


def _format_excesses(excesses: list[float]) -> str:
    return f"mean {np.mean(excesses):.2%}, worst {max(excesses):.2%}"


def _measure_cluster_recovery(data_directory: Path) -> ResultRow:
    from sklearn.cluster import KMeans

    recovered_count = 0
    peer_recovered_count = 0
    for name in LABELED_DATASETS:
        rows, labels = load_public_dataset(data_directory, name)
        true_centers = np.array([rows[labels == label].mean(axis=0) for label in np.unique(labels)])
        k = len(true_centers)
        for seed in range(SEED_COUNT):
            centers = fits.get_centers(fits.fit_model(rows, k, seed=seed))
            recovered_count += _has_zero_centroid_index(centers, true_centers)
            peer_centers = KMeans(k, random_state=seed).fit(rows).cluster_centers_
            peer_recovered_count += _has_zero_centroid_index(peer_centers, true_centers)
    run_count = len(LABELED_DATASETS) * SEED_COUNT
    return ResultRow(
        "All true clusters recovered",
        f"{recovered_count} of {run_count}",
        f"scikit-learn {peer_recovered_count} of {run_count}",
    )


def _has_zero_centroid_index(centers: np.ndarray, true_centers: np.ndarray) -> bool:
    """Return whether the nearest neighbors of each set of centers cover the other set."""
    distances = cdist(centers, true_centers)
    return all(len(set(distances.argmin(axis=axis))) == len(true_centers) for axis in (0, 1))
