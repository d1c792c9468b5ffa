"""Large k on real embeddings, compared with faiss, the limit on k, and k-medoids' growth."""

import resource
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import libraries
from benchmarks.harness import (
    BenchmarkConfig,
    ResultRow,
    compare_runs,
    create_session,
    run_in_subprocess,
    time_call,
)
from benchmarks.workloads import Mixture, ParquetDataset, add_cost
from centroidal.cluster.limits import MAX_CENTER_VALUES

# The token embeddings of public models: the repository, the tensor and the values of k.
EMBEDDINGS = {
    "tokens": (
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "embeddings.word_embeddings.weight",
        (4096, 32_768),
    ),
    "bert": (
        "google-bert/bert-base-multilingual-cased",
        "bert.embeddings.word_embeddings.weight",
        (2048,),
    ),
}
FAISS_CLASSES = ("Kmeans", "SuperKmeans")
_MEDOID_MIXTURE = Mixture(100_000, 8, 500)


def load_embeddings(name: str) -> np.ndarray:
    """Download one of the `EMBEDDINGS` from Hugging Face, or read it from the client's cache."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    repository, tensor_name, _ = EMBEDDINGS[name]
    return safe_open(hf_hub_download(repository, "model.safetensors"), "np").get_tensor(tensor_name)


def benchmark_embeddings(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """Default fits of token embeddings on a cluster, beside faiss. It takes over an hour."""
    for name, (*_, k_values) in EMBEDDINGS.items():
        rows = load_embeddings(name)
        directory = ParquetDataset.from_rows(config.work_directory / name, rows, 0).directory
        for k in k_values:
            dataset = ParquetDataset(directory, k)
            run = config.run_repeatedly(libraries.run_centroidal, dataset, deployment="cluster")
            run = add_cost(run, rows)
            measure = f"Fit, {name}, k={k:,} (driver {run['driver_share']:.0%})"
            for class_name in FAISS_CLASSES:
                peer_run = add_cost(run_in_subprocess(run_faiss, dataset, class_name), rows)
                yield compare_runs(measure, run, peer_run, f"faiss.{class_name}")


def benchmark_medoid_growth(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """k-medoids on 100,000 x 8, at k=500 and at ten times that."""
    rows = _MEDOID_MIXTURE.generate_rows(config.seed)
    directory = ParquetDataset.from_rows(config.work_directory / "medoids", rows, 0).directory
    small_run, large_run = (
        config.run_repeatedly(libraries.run_centroidal, ParquetDataset(directory, k), True)
        for k in (500, 5000)
    )
    yield ResultRow(
        "k-medoids, k=5,000",
        f"{large_run['seconds']:.2f} s",
        f"k=500: {small_run['seconds']:.2f} s",
        f"{large_run['seconds'] / small_run['seconds']:.1f}x the time",
    )


def benchmark_limit(config: BenchmarkConfig) -> Iterator[ResultRow]:
    """Models at the limit: one iteration, save, load and transform. It needs 24 GB."""
    for deployment, k in (("cluster", 131_072), ("connect", 16_384)):
        dataset = write_limit_dataset(config.work_directory / deployment, k, config.seed)
        run = run_in_subprocess(run_at_limit, dataset, deployment)
        yield ResultRow(
            f"The limit, {deployment}",
            ", ".join(f"{name} {value:.0f}" for name, value in run.items()),
        )


def write_limit_dataset(directory: Path, k: int, seed: int) -> ParquetDataset:
    """Write a few more than `k` rows, so wide that `k` centers are at the limit."""
    shape = (k + 1000, MAX_CENTER_VALUES // k)
    return ParquetDataset.from_rows(
        directory, np.random.default_rng(seed).random(shape, np.float32), k
    )


def run_at_limit(dataset: ParquetDataset, deployment: str) -> dict:
    """Return the seconds of each step, and the peak memory of the driver's Python process."""
    from centroidal import KMeans, KMeansModel

    spark = create_session("4g", deployment)
    path = str(dataset.directory / f"model-{deployment}")
    run = {}
    run["fit"], model = time_call(KMeans(k=dataset.k, maxIter=1).fit, dataset.read_frame(spark))
    run["save"], _ = time_call(model.write().overwrite().save, path)
    frame = dataset.read_frame(spark, "warmup")
    expected = model.fitted_model.predict_matrix(np.stack(frame.toPandas()["features"]))[0]
    del model
    run["load"], model = time_call(KMeansModel.load, path)
    run["transform"], table = time_call(
        lambda: model.transform(frame).select("prediction").toArrow()
    )
    assert table["prediction"].to_pylist() == expected.tolist()
    return run | {"driver MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def run_faiss(dataset: ParquetDataset, class_name: str) -> dict:
    """Time one of `FAISS_CLASSES` at its defaults."""
    import faiss

    rows = dataset.load_rows()
    model = getattr(faiss, class_name)(rows.shape[1], dataset.k)
    return {"seconds": time_call(model.train, rows)[0], "centers": model.centroids}
