"""One timed fit per library. Spark libraries start from `spark.read`, the others from an array."""

import json
import subprocess
import time
from functools import partial

import numpy as np

from benchmarks.harness import (
    OLDER_PEERS_PYTHON,
    create_session,
    get_process_seconds,
    run_in_subprocess,
    time_call,
)
from benchmarks.workloads import ParquetDataset
from centroidal.spark import compat
from centroidal.spark.session import is_connect

LLOYD_PASS_COUNT = 20
_INTELEX_SCRIPT = """
import json, statistics, sys, time
import numpy as np
from sklearnex.cluster import KMeans
rows, centers = map(np.load, sys.argv[1:3])
durations = []
for pass_count in [2] + 3 * [int(sys.argv[3])]:
    start_time = time.perf_counter()
    model = KMeans(len(centers), init=centers, n_init=1, max_iter=pass_count, tol=0).fit(rows)
    durations.append(time.perf_counter() - start_time)
centers = model.cluster_centers_.tolist()
print(json.dumps({"seconds": statistics.median(durations[1:]), "centers": centers}))
"""


def run_centroidal(
    dataset: ParquetDataset,
    use_medoids: bool = False,
    deployment: str = "local",
    spark_settings: dict[str, str] | None = None,
    **params,
) -> dict:
    """Time centroidal's estimator with the given Params."""
    from centroidal import KMeans, KMedoids

    estimator = (KMedoids if use_medoids else KMeans)(k=dataset.k, **params)
    spark = create_session(deployment=deployment, **spark_settings or {})
    return _time_estimator(estimator, partial(dataset.read_frame, spark))


def run_mllib(
    dataset: ParquetDataset, as_vector: bool = True, deployment: str = "local", **params
) -> dict:
    """Time MLlib's KMeans with the given Params."""
    from pyspark.ml.clustering import KMeans

    spark = create_session(deployment=deployment)
    read_split = partial(dataset.read_frame, spark, as_vector=as_vector)
    return _time_estimator(KMeans(k=dataset.k, **params), read_split)


def run_fastest_mllib(dataset: ParquetDataset, deployment: str = "local") -> dict:
    """Time MLlib's faster solver. A trial can misrank them, so it only excludes one 3x slower."""
    trial = run_in_subprocess(time_mllib_solvers, dataset)
    min_seconds = min(trial["solver_seconds"].values())
    runs = [
        run_in_subprocess(run_mllib, dataset, deployment=deployment, solver=solver)
        | {"name": f"MLlib ({solver}, {trial['blas']})"}
        for solver, seconds in trial["solver_seconds"].items()
        if seconds < 3 * min_seconds
    ]
    return min(runs, key=lambda run: run["seconds"])


def time_mllib_solvers(dataset: ParquetDataset) -> dict:
    """Return the time of each MLlib solver on an 8% sample, and the BLAS implementation."""
    from pyspark.ml.clustering import KMeans

    spark = create_session()
    frame = dataset.read_frame(spark, as_vector=True).sample(0.08, seed=0).cache()
    frame.count()
    solver_seconds = {}
    for pass_count in (1, 5):  # the first round is a warm-up
        for solver in ("row", "block"):
            estimator = KMeans(
                k=dataset.k, solver=solver, initMode="random", maxIter=pass_count, tol=0
            )
            solver_seconds[solver], _ = time_call(estimator.fit, frame)
    blas = compat.get_java_class(spark, "dev.ludovic.netlib.blas.BLAS").getInstance()
    return {"solver_seconds": solver_seconds, "blas": blas.getClass().getSimpleName()}


def run_scikit_learn(dataset: ParquetDataset, initial_centers: np.ndarray | None = None) -> dict:
    """Time a default fit, or `LLOYD_PASS_COUNT` passes from `initial_centers`."""
    from sklearn.cluster import KMeans

    rows = dataset.load_rows()
    KMeans(4, random_state=0).fit(rows[:2000])
    if initial_centers is None:
        seconds, model = time_call(KMeans(dataset.k, random_state=0).fit, rows)
        return {"seconds": seconds, "centers": model.cluster_centers_}

    def time_lloyd(pass_count: int):
        estimator = KMeans(dataset.k, init=initial_centers, max_iter=pass_count, tol=0)
        return time_call(estimator.fit, rows)

    time_lloyd(2)  # the first fit's page faults would otherwise distort the time per pass
    seconds, model = time_lloyd(LLOYD_PASS_COUNT)
    two_pass_seconds, _ = time_lloyd(2)
    pass_seconds = (seconds - two_pass_seconds) / (model.n_iter_ - 2)
    return {"seconds": seconds, "centers": model.cluster_centers_, "pass_seconds": pass_seconds}


def run_intelex(dataset: ParquetDataset, initial_centers: np.ndarray) -> dict:
    """Time `LLOYD_PASS_COUNT` passes in the environment of the peers that need Python 3.14."""
    rows_path, centers_path = (dataset.directory / f"{name}.npy" for name in ("rows", "centers"))
    np.save(rows_path, dataset.load_rows())
    np.save(centers_path, initial_centers)
    arguments = (_INTELEX_SCRIPT, rows_path, centers_path, LLOYD_PASS_COUNT)
    output = subprocess.check_output([OLDER_PEERS_PYTHON, "-c", *map(str, arguments)])
    return json.loads(output.splitlines()[-1])


def run_faiss(dataset: ParquetDataset, initial_centers: np.ndarray) -> dict:
    """Time `LLOYD_PASS_COUNT` passes over all rows from `initial_centers`."""
    import faiss

    rows = dataset.load_rows().astype(np.float32)
    model = faiss.Kmeans(
        rows.shape[1], dataset.k, niter=LLOYD_PASS_COUNT, max_points_per_centroid=len(rows)
    )
    seconds, _ = time_call(model.train, rows, init_centroids=initial_centers.astype(np.float32))
    return {"seconds": seconds, "centers": model.centroids}


def run_fasterpam(
    dataset: ParquetDataset, sample_size: int = 20_000, metric: str = "cityblock"
) -> dict:
    """Time the `kmedoids` package on a sample, with its distance matrix and labeling all rows."""
    import kmedoids
    from sklearn.metrics import pairwise_distances, pairwise_distances_argmin

    rows = dataset.load_rows().astype(bool if metric == "jaccard" else float)

    def fit_medoids() -> np.ndarray:
        sample = rows[np.random.default_rng(0).choice(len(rows), sample_size, replace=False)]
        distances = pairwise_distances(sample, metric=metric, n_jobs=2)
        medoids = sample[kmedoids.fasterpam(distances, dataset.k, random_state=0).medoids]
        pairwise_distances_argmin(rows, medoids, metric=metric)
        return medoids

    seconds, medoids = time_call(fit_medoids)
    return {"seconds": seconds, "centers": medoids}


def _list_job_intervals(start_time: float) -> list[tuple[float, float]]:
    """Return the start and end of each job that classic Spark has run since `start_time`."""
    from pyspark.sql import SparkSession

    if is_connect(SparkSession.active()):
        return []
    java_context = compat.get_java_session(SparkSession.active()).sparkContext()
    java_context.listenerBus().waitUntilEmpty()
    jobs = java_context.statusStore().jobsList(None)
    intervals = (
        (job.submissionTime().get().getTime() / 1000, job.completionTime().get().getTime() / 1000)
        for job in map(jobs.apply, range(jobs.size()))
    )
    return [interval for interval in intervals if interval[0] >= start_time]


def _time_estimator(estimator, read_split) -> dict:
    """Warm up with one small fit, then time the fit with its summary."""
    warmup_estimator = estimator.copy().setK(4).setMaxIter(3)
    if warmup_estimator.hasParam("initialCenters"):
        warmup_estimator.setInitialCenters(None)
    warmup_estimator.fit(read_split("warmup"))

    def fit_with_summary():
        model = estimator.fit(read_split("full"))
        assert model.summary.trainingCost >= 0
        return model

    start_time = time.time()
    seconds, model = time_call(fit_with_summary)
    run = {"seconds": seconds, "process_seconds": get_process_seconds()}
    run["centers"] = [
        center.toArray() if hasattr(center, "toArray") else center
        for center in model.clusterCenters()
    ]
    if hasattr(model.summary, "timings"):
        job_durations = [end - start for start, end in _list_job_intervals(start_time)]
        run["job_count"] = len(job_durations)
        run["route"] = model.summary.route
        run["driver_share"] = 1 - sum(job_durations) / seconds
        run["pass_seconds"] = model.summary.timings["cluster"] / (model.summary.numIter + 1)
    return run
