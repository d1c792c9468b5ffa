"""One model per group, and prediction without Spark, each beside its peer."""

import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import (
    BenchmarkConfig,
    ResultRow,
    compare_runs,
    create_session,
    run_in_subprocess,
    time_call,
)
from benchmarks.workloads import FILE_COUNT, MIXTURES, Mixture, compute_cost, write_parquet_files

GROUP_COUNT = 1000
GROUP = Mixture(2000, 8, 5)
COLUMNS = [f"x{index}" for index in range(GROUP.feature_count)]
WARMUP_GROUP_COUNT = 50
PREDICTED_ROW_COUNT = 1_000_000
_TRAINING_ROW_COUNT = 100_000
_PREDICT_REPEATS = 7


def benchmark_groups(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """1,000 groups of 2,000 x 8 with k=5, against applyInPandas with scikit-learn."""
    rows = [GROUP.generate_rows(config.seed * GROUP_COUNT + group) for group in range(GROUP_COUNT)]
    _write_groups(config.work_directory / "full", rows, config.seed)
    _write_groups(config.work_directory / "warmup", rows[:WARMUP_GROUP_COUNT], config.seed)
    runs = [
        config.run_repeatedly(_time_group_fit, fit, config.work_directory)
        for fit in (_fit_groups, _fit_groups_with_scikit_learn)
    ]
    for run in runs:
        run["cost"] = sum(
            compute_cost(rows[group], run["centers"][group]) for group in range(GROUP_COUNT)
        )
    yield compare_runs("Fit 1,000 groups", *runs, "applyInPandas, scikit-learn n_init=10")


def benchmark_predictor(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """load_predictor on 1M rows of mid, against scikit-learn's predict with the same centers."""
    rows = MIXTURES["mid"].generate_rows(config.seed)[:PREDICTED_ROW_COUNT]
    np.save(config.work_directory / "rows.npy", rows)
    centers = run_in_subprocess(_save_model, config.work_directory)["centers"]
    run = run_in_subprocess(_time_predictor, config.work_directory)
    peer_run = run_in_subprocess(_time_scikit_learn_predict, config.work_directory, centers)
    row = compare_runs("Predict 1M rows of mid", run, peer_run, "scikit-learn")
    different_count = np.count_nonzero(run["labels"] != peer_run["labels"])
    yield ResultRow(
        row.measure,
        f"{run['seconds']:.3f} s",
        f"scikit-learn {peer_run['seconds']:.3f} s",
        f"{row.result}, {different_count} different labels",
    )


def _write_groups(directory: Path, rows: list[np.ndarray], seed: int) -> None:
    """Write plain columns in random order, so that every file has rows of every group."""
    directory.mkdir()
    order = np.random.default_rng(seed).permutation(len(rows) * GROUP.row_count)
    values = np.concatenate(rows)
    for file_index, indices in enumerate(np.array_split(order, FILE_COUNT)):
        columns = dict(zip(COLUMNS, values[indices].T, strict=True))
        table = pa.table({"group": indices // GROUP.row_count} | columns)
        pq.write_table(table, directory / f"part-{file_index:04}.parquet")


def _time_group_fit(fit: Callable, directory: Path) -> dict:
    spark = create_session("4g")
    fit(spark.read.parquet(str(directory / "warmup")))
    seconds, get_centers = time_call(lambda: fit(spark.read.parquet(str(directory / "full"))))
    return {"seconds": seconds, "centers": get_centers()}


def _fit_groups(frame) -> Callable[[], dict]:
    from centroidal import KMeans

    model = KMeans(k=GROUP.k, inputCols=COLUMNS, groupCol="group").fit(frame)
    return lambda: {group: model.forGroup(group).clusterCenters() for group in model.groups}


def _fit_groups_with_scikit_learn(frame) -> Callable[[], dict]:
    columns, k = COLUMNS, GROUP.k  # the executors do not import this module

    def fit_group(rows):
        import pandas as pd
        from sklearn.cluster import KMeans

        model = KMeans(k, n_init=10, random_state=0).fit(rows[columns].to_numpy())
        return pd.DataFrame(
            {"group": [rows["group"].iloc[0]], "centers": [model.cluster_centers_.ravel()]}
        )

    results = frame.groupBy("group").applyInPandas(fit_group, "group long, centers array<double>")
    rows = results.collect()
    return lambda: {row.group: np.reshape(row.centers, (k, -1)) for row in rows}


def _save_model(directory: Path) -> dict:
    from centroidal import KMeans

    rows = np.load(directory / "rows.npy", mmap_mode="r")[:_TRAINING_ROW_COUNT]
    write_parquet_files(directory / "training", rows)
    model = KMeans(k=MIXTURES["mid"].k).fit(
        create_session("2g").read.parquet(str(directory / "training"))
    )
    model.save(str(directory / "model"))
    return {"centers": np.array(model.clusterCenters())}


def _time_predictor(directory: Path) -> dict:
    from centroidal import load_predictor

    return _time_predict(load_predictor(directory / "model").predict, directory)


def _time_scikit_learn_predict(directory: Path, centers: np.ndarray) -> dict:
    from sklearn.cluster import KMeans

    model = KMeans(len(centers), init=centers, n_init=1, max_iter=1).fit(centers)
    model.cluster_centers_ = centers
    return _time_predict(model.predict, directory)


def _time_predict(predict: Callable, directory: Path) -> dict:
    rows = np.load(directory / "rows.npy")
    labels = predict(rows)
    seconds = [time_call(predict, rows)[0] for _ in range(_PREDICT_REPEATS)]
    return {"seconds": statistics.median(seconds), "labels": labels}
