"""`transform` into the `noop` sink on a cluster, compared with MLlib's."""

from collections.abc import Iterator

import numpy as np

from benchmarks.frames import PipelineDataset
from benchmarks.harness import (
    BenchmarkConfig,
    ResultRow,
    compare_runs,
    create_session,
    run_in_subprocess,
    time_call,
)
from benchmarks.workloads import MIXTURES, ParquetDataset

CALL_COUNT = 2


def benchmark_transform(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """transform of the three mixtures: in a pipeline, and as each kind of column."""
    for name in MIXTURES:
        yield from compare_transforms(name, *create_datasets(config, name))


def create_datasets(config: BenchmarkConfig, name: str) -> tuple[ParquetDataset, PipelineDataset]:
    """Write one mixture as an array column, as stored Vectors and as plain columns."""
    rows, k = MIXTURES[name].generate_rows(config.seed), MIXTURES[name].k
    dataset = ParquetDataset.from_rows(config.work_directory / name, rows, k)
    run_in_subprocess(write_vectors, dataset)
    return dataset, PipelineDataset.from_rows(config.work_directory / f"{name}-columns", rows, k)


def compare_transforms(
    name: str, dataset: ParquetDataset, pipeline: PipelineDataset, deployment: str = "cluster"
) -> Iterator[ResultRow]:
    """Yield a row for the first call and for the second, per kind of column."""
    runs = [
        run_in_subprocess(_time_transforms, use_mllib, dataset, pipeline, deployment)
        for use_mllib in (False, True)
    ]
    for kind in runs[0]:
        for call_index, label in enumerate(("First transform", "Transform")):
            run, peer_run = ({"seconds": durations[kind][call_index]} for durations in runs)
            yield compare_runs(f"{label}, {name}, {kind}", run, peer_run, "MLlib")


def write_vectors(dataset: ParquetDataset) -> dict:
    """Write the split `vectors`, with the `VectorUDT` metadata that only Spark adds."""
    frame = dataset.read_frame(create_session(), as_vector=True)
    frame.write.parquet(str(dataset.directory / "vectors"))
    return {}


def _time_transforms(
    use_mllib: bool, dataset: ParquetDataset, pipeline: PipelineDataset, deployment: str
) -> dict[str, list[float]]:
    """Return the durations of consecutive calls for each kind of column."""
    from pyspark.ml import clustering

    import centroidal

    spark = create_session(deployment=deployment)
    estimator = (clustering if use_mllib else centroidal).KMeans(k=dataset.k, maxIter=3)
    model = estimator.fit(pipeline.read_frame(spark, "warmup"))
    columns, names = pipeline.read_columns(spark)
    transforms = {
        "pipeline": lambda: model.transform(pipeline.read_frame(spark)),
        "array": lambda: model.transform(dataset.read_frame(spark, as_vector=use_mllib)),
        "stored Vector": lambda: model.transform(dataset.read_frame(spark, "vectors")),
        "plain columns": lambda: model.transform(pipeline.read_frame(spark)).drop("features"),
    }
    if not use_mllib:
        centers = np.array(model.clusterCenters())
        plain_estimator = centroidal.KMeans(inputCols=names, initialCenters=centers, maxIter=0)
        plain_model = plain_estimator.fit(pipeline.read_columns(spark, "warmup")[0])
        transforms["plain columns"] = lambda: plain_model.transform(columns)

    def write_rows(transform) -> None:
        transform().write.format("noop").mode("overwrite").save()

    return {
        kind: [time_call(write_rows, transform)[0] for _ in range(CALL_COUNT)]
        for kind, transform in transforms.items()
    }
