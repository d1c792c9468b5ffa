"""Every distance and column type, compared with MLlib or FasterPAM where they support it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import libraries, workloads
from benchmarks.harness import (
    BenchmarkConfig,
    ResultRow,
    compare_runs,
    create_session,
    format_seconds,
    run_in_subprocess,
    time_call,
)
from benchmarks.workloads import BASE_MIXTURE, ParquetDataset, add_cost, compute_cost

MIXTURE = replace(BASE_MIXTURE, row_count=1_000_000)
FEATURE_NAMES = [f"x{index}" for index in range(MIXTURE.feature_count)]
CATEGORIES = list("abcdef")
FASTERPAM_SAMPLE_SIZE = 10_000
# SciPy's names for the distances that it, and therefore FasterPAM, supports.
SCIPY_METRICS = {
    "euclidean": "euclidean",
    "manhattan": "cityblock",
    "cosine": "cosine",
    "pearson": "correlation",
    "hamming": "hamming",
    "tanimoto": "jaccard",
}


@dataclass(frozen=True)
class FitCase:
    """The estimator's Params for one fit, and the dataset that it reads."""

    name: str
    dataset_name: str = "array"
    params: dict = field(default_factory=dict)
    as_vector: bool = False


COLUMN_CASES = [
    FitCase("array"),
    FitCase("Vector", as_vector=True),
    FitCase("plain columns", "columns", {"inputCols": FEATURE_NAMES}),
    FitCase("weights", "columns", {"inputCols": FEATURE_NAMES, "weightCol": "weight"}),
    FitCase("standard scaling", "columns", {"inputCols": FEATURE_NAMES, "scaling": "standard"}),
    FitCase("a text column", "columns", {"inputCols": [*FEATURE_NAMES, "category"]}),
    FitCase("cosine", params={"distanceMeasure": "cosine"}),
]


def benchmark_features(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """Every distance and column type, on 1M x 12 with k=30; one run each."""
    inputs = _adapt_rows_to_distances(MIXTURE.generate_rows(config.seed))
    datasets = {
        name: ParquetDataset.from_rows(config.work_directory / name, rows, MIXTURE.k)
        for name, rows in inputs.items()
    }
    datasets["columns"] = ParquetDataset(config.work_directory / "columns", MIXTURE.k)
    yield from _compare_column_types(datasets, inputs["array"], config.seed)
    yield from _compare_distances(datasets, inputs)


def _adapt_rows_to_distances(rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return `rows` as "array", and a version for each distance with a restricted domain."""
    return {
        "array": rows,
        "haversine": rows[:, :2] * 5,
        "clark": np.abs(rows),
        "tanimoto": (rows > 0).astype(float),
        "hamming": rows.round(),
    }


def _compare_column_types(
    datasets: dict[str, ParquetDataset], rows: np.ndarray, seed: int
) -> Iterator[ResultRow]:
    rng = np.random.default_rng(seed)
    weights = rng.random(len(rows))
    category_codes = rng.integers(len(CATEGORIES), size=len(rows))
    columns = dict(zip(FEATURE_NAMES, rows.T, strict=True))
    columns |= {"weight": weights, "category": np.array(CATEGORIES)[category_codes]}
    _write_columns(datasets["columns"], columns)
    std = rows.std(axis=0)
    encoded_rows = np.hstack([rows, np.eye(len(CATEGORIES))[category_codes]])
    cost_functions = {
        "weights": partial(compute_cost, rows, weights=weights),
        "standard scaling": lambda centers: compute_cost(rows / std, centers / std),
        "a text column": partial(compute_cost, encoded_rows),
        "cosine": partial(compute_cost, rows, metric="cosine"),
    }
    runs = run_in_subprocess(_time_cases, _fit_centroidal, datasets, COLUMN_CASES)
    # MLlib rejects an array type with nullable elements, which every Parquet array has.
    mllib_cases = [replace(case, as_vector=case.dataset_name == "array") for case in COLUMN_CASES]
    peer_runs = run_in_subprocess(_time_cases, _fit_mllib, datasets, mllib_cases)
    for name in runs:
        cost_function = cost_functions.get(name, partial(compute_cost, rows))
        for run in (runs[name], peer_runs[name]):
            run["cost"] = cost_function(run["centers"])
        yield compare_runs(f"k-means, {name}", runs[name], peer_runs[name], "MLlib")


def _compare_distances(
    datasets: dict[str, ParquetDataset], inputs: dict[str, np.ndarray]
) -> Iterator[ResultRow]:
    from centroidal.kernels.distances import DISTANCES

    cases = [
        FitCase(name, name if name in inputs else "array", {"distanceMeasure": name})
        for name in dict.fromkeys(distance.name for distance in DISTANCES.values())
    ]
    kmeans_cases = [  # `_compare_column_types` covers MLlib's two distances
        case
        for case in cases
        if DISTANCES[case.name].center_type and case.name not in ("euclidean", "cosine")
    ]
    runs = run_in_subprocess(_time_cases, _fit_centroidal, datasets, kmeans_cases)
    for name, run in runs.items():
        yield ResultRow(f"k-means, {name}", format_seconds(run["seconds"]), "none")

    runs = run_in_subprocess(
        _time_cases, partial(_fit_centroidal, use_medoids=True), datasets, cases
    )
    for case in cases:
        measure = f"k-medoids, {case.name}"
        run = runs[case.name]
        metric = SCIPY_METRICS.get(case.name)
        if metric is None:
            yield ResultRow(measure, format_seconds(run["seconds"]), "none")
            continue
        peer_run = run_in_subprocess(
            libraries.run_fasterpam, datasets[case.dataset_name], FASTERPAM_SAMPLE_SIZE, metric
        )
        rows = inputs[case.dataset_name]
        yield compare_runs(
            measure,
            add_cost(run, rows, metric),
            add_cost(peer_run, rows, metric),
            f"FasterPAM on {FASTERPAM_SAMPLE_SIZE:,} rows",
        )


def _write_columns(dataset: ParquetDataset, columns: dict[str, np.ndarray]) -> None:
    full_table = pa.table(columns)
    for split, table in (("full", full_table), ("warmup", full_table[: len(full_table) // 50])):
        split_directory = dataset.directory / split
        split_directory.mkdir(parents=True)
        for index, batch in enumerate(table.to_batches(len(table) // workloads.FILE_COUNT)):
            pq.write_table(pa.table(batch), split_directory / f"part-{index}.parquet")


def _time_cases(
    fit_centers: Callable, datasets: dict[str, ParquetDataset], cases: list[FitCase]
) -> dict:
    """Time `fit_centers(params, frame)` for each case, after a warm-up, in one session."""
    spark = create_session()

    def fit_split(case: FitCase, split: str):
        frame = datasets[case.dataset_name].read_frame(spark, split, case.as_vector)
        return fit_centers(case.params, frame)

    runs = {}
    for case in cases:
        fit_split(case, "warmup")
        seconds, centers = time_call(fit_split, case, "full")
        runs[case.name] = {"seconds": seconds, "centers": np.array(centers)}
    return runs


def _fit_centroidal(params: dict, frame, use_medoids: bool = False) -> list:
    from centroidal import KMeans, KMedoids

    estimator_class = KMedoids if use_medoids else KMeans
    return estimator_class(k=MIXTURE.k, **params).fit(frame).clusterCenters()


def _fit_mllib(params: dict, frame) -> np.ndarray:
    """Fit the MLlib pipeline that is equivalent to `params`; return centers in input units."""
    from pyspark.ml import Pipeline, feature
    from pyspark.ml.clustering import KMeans

    params = dict(params)
    input_cols = params.pop("inputCols", None)
    scaling = params.pop("scaling", None)
    stages = []
    if input_cols and "category" in input_cols:
        stages += [
            feature.StringIndexer(
                inputCol="category", outputCol="code", stringOrderType="alphabetAsc"
            ),
            feature.OneHotEncoder(inputCol="code", outputCol="one_hot", dropLast=False),
        ]
        input_cols = [*FEATURE_NAMES, "one_hot"]
    if input_cols:
        output_col = "raw" if scaling else "features"
        stages.append(feature.VectorAssembler(inputCols=input_cols, outputCol=output_col))
    if scaling:
        stages.append(feature.StandardScaler(inputCol="raw", outputCol="features"))
    models = Pipeline(stages=[*stages, KMeans(k=MIXTURE.k, **params)]).fit(frame).stages
    return np.array(models[-1].clusterCenters()) * (models[-2].std.toArray() if scaling else 1)
