"""Size limits and trimming, beside a fit without them and beside k-means-constrained."""

import json
import statistics
import subprocess
from collections.abc import Iterator

import numpy as np

from benchmarks.harness import (
    OLDER_PEERS_PYTHON,
    BenchmarkConfig,
    ResultRow,
    compare_runs,
    create_session,
    format_seconds,
    run_in_subprocess,
    time_call,
)
from benchmarks.workloads import MIXTURES, Mixture, ParquetDataset, compute_cost, compute_row_costs

_LARGE_MIXTURE = Mixture(1_000_000, 10, 50)
_SMALL_MIXTURE = Mixture(20_000, 10, 20)
_TRIM = 0.01
_PEER_SCRIPT = """
import json, sys, time
import joblib
import numpy as np
from k_means_constrained import KMeansConstrained
rows, k = np.load(sys.argv[1]), int(sys.argv[2])
size = len(rows) // k
estimator = KMeansConstrained(k, size_min=size, size_max=size, random_state=0, n_jobs=2)
start_time = time.perf_counter()
with joblib.parallel_config(max_nbytes=None):  # its workers fail on read-only memory maps
    model = estimator.fit(rows)
seconds = time.perf_counter() - start_time
centers, labels = model.cluster_centers_.tolist(), model.labels_.tolist()
print(json.dumps({"seconds": seconds, "centers": centers, "labels": labels}))
"""


def benchmark_constraints(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """Balanced and trimmed fits against fits without constraints."""
    dataset = _write_mixture(config, "large", _LARGE_MIXTURE)
    free, balanced = _run_fits(config, dataset, {}, {"balanced": True})
    rows = dataset.load_rows()
    cost_ratio = _compute_balanced_cost(rows, balanced) / compute_cost(rows, free["centers"])
    yield _compare_with_free_fit("Balanced, 1M x 10, k=50", balanced, free, cost_ratio)

    dataset = _write_mixture(config, "mid", MIXTURES["mid"])
    free, trimmed = _run_fits(config, dataset, {}, {"trim": _TRIM})
    rows = dataset.load_rows()
    cost_ratio = _compute_trimmed_cost(rows, trimmed) / _compute_trimmed_cost(rows, free)
    yield _compare_with_free_fit(f"trim={_TRIM}, mid", trimmed, free, cost_ratio)


def benchmark_constrained_peer(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """A balanced fit against k-means-constrained, which runs on Python 3.14."""
    dataset = _write_mixture(config, "small", _SMALL_MIXTURE)
    [run] = _run_fits(config, dataset, {"balanced": True})
    rows = dataset.load_rows()
    np.save(rows_path := dataset.directory / "rows.npy", rows)
    command = [OLDER_PEERS_PYTHON, "-c", _PEER_SCRIPT, str(rows_path), str(dataset.k)]
    peer_run = json.loads(subprocess.check_output(command).splitlines()[-1])
    for item in (run, peer_run):
        item["cost"] = _compute_balanced_cost(rows, item)
    yield compare_runs("Balanced, 20,000 x 10, k=20", run, peer_run, "k-means-constrained")


def _write_mixture(config: BenchmarkConfig, name: str, mixture: Mixture) -> ParquetDataset:
    rows = mixture.generate_rows(config.seed)
    return ParquetDataset.from_rows(config.work_directory / name, rows, mixture.k)


def _run_fits(config: BenchmarkConfig, dataset: ParquetDataset, *variants: dict) -> list[dict]:
    return run_in_subprocess(_time_fits, dataset, variants, config.repeats)


def _time_fits(dataset: ParquetDataset, variants: tuple[dict, ...], repeats: int) -> list[dict]:
    """Warm up, then alternate the fits of `variants`, each a dict of Params, in one session."""
    from centroidal import KMeans

    spark = create_session("4g")
    for params in variants:
        KMeans(k=4, maxIter=3, sampleSize=500, **params).fit(dataset.read_frame(spark, "warmup"))

    def fit_model(params: dict):
        return KMeans(k=dataset.k, **params).fit(dataset.read_frame(spark))

    rounds = [[time_call(fit_model, params) for params in variants] for _ in range(repeats)]
    runs = []
    for fits in zip(*rounds, strict=True):
        model = fits[-1][1]
        run = {"seconds": statistics.median(seconds for seconds, _ in fits)}
        run["centers"] = model.clusterCenters()
        if model.getBalanced():
            table = model.summary.predictions.toArrow()
            run["rows"] = np.array(table["features"].combine_chunks().flatten())
            run["labels"] = table["prediction"].to_numpy()
        runs.append(run)
    return runs


def _compute_balanced_cost(rows: np.ndarray, run: dict) -> float:
    """Return the cost of the run's own labels, after checking that they are balanced."""
    centers = np.asarray(run["centers"])
    assert np.ptp(np.bincount(run["labels"], minlength=len(centers))) <= 1
    labeled_rows = run.get("rows", rows).reshape(rows.shape)  # Spark may reorder the files
    return float(((labeled_rows - centers[run["labels"]]) ** 2).sum())


def _compute_trimmed_cost(rows: np.ndarray, run: dict) -> float:
    row_costs = np.sort(compute_row_costs(rows, run["centers"]))
    return float(row_costs[: len(rows) - int(_TRIM * len(rows))].sum())


def _compare_with_free_fit(measure: str, run: dict, free_run: dict, cost_ratio: float) -> ResultRow:
    return ResultRow(
        measure,
        format_seconds(run["seconds"]),
        f"centroidal without it {format_seconds(free_run['seconds'])}",
        f"{run['seconds'] / free_run['seconds']:.2f}x the time, cost ratio {cost_ratio:.5f}",
    )
