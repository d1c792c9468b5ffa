"""Fitting one or several values of k with any registered algorithm."""

import logging
import time
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from centroidal.cluster import warm_start
from centroidal.cluster.algorithms import get_algorithm
from centroidal.cluster.assignment import ClusterStatistics
from centroidal.cluster.cluster_ids import assign_ids_by_size, match_cluster_ids
from centroidal.cluster.diagnostics import generate_warnings
from centroidal.cluster.drift import compute_drift
from centroidal.cluster.evaluation_sample import EvaluationSample
from centroidal.cluster.initialization import initialize_centers
from centroidal.cluster.iteration import (
    IterationDriver,
    IterativeOptimizer,
    Solution,
    select_best_run,
)
from centroidal.cluster.model import FittedModel
from centroidal.cluster.preparation import (
    PreparedDataset,
    TrainingRequest,
    check_skipped_rows,
    prepare_dataset,
)
from centroidal.data.dataset import BlockDataset
from centroidal.data.invalid_rows import InvalidRowCounts
from centroidal.data.sampling import Sample
from centroidal.kernels.blas import limit_blas_threads
from centroidal.kernels.matrix import Array, to_dense
from centroidal.settings import SEARCH_INIT_MODES
lazy from centroidal.cluster.policy import outcome as policy_outcome
lazy from centroidal.cluster.policy.solver import PolicySolver

log = logging.getLogger("centroidal")

_COLD_START_COST_RATIO = 0.98  # a cold start replaces a warm start only below this cost ratio


class Solver(Protocol):
    """Creates the runs of one algorithm, which `IterationDriver` then advances."""

    @property
    def sample(self) -> Sample:
        """The solver's current sample: the dataset's, or a version that it has extended."""

    def create_search_runs(self, k_values: Sequence[int]) -> list[list[IterativeOptimizer]]:
        """Return, for each k, one run per restart, initialized by the default search."""

    def create_run_from_centers(self, centers: Array) -> IterativeOptimizer:
        """Return a run from `initialCenters` or from an explicit `initMode`."""

    def create_warm_start_run(self, centers: Array, k: int) -> IterativeOptimizer:
        """Return a run that starts near previous `centers`, whose count may differ from `k`."""

    def can_skip_cold_start(self, warm_run: IterativeOptimizer) -> bool:
        """Return whether a cold start is unlikely to replace the finished `warm_run`."""


@dataclass(frozen=True)
class FitResult:
    """A fitted model and the record of its training."""

    fitted_model: FittedModel
    cost: float
    cluster_statistics: ClusterStatistics  # of the last pass, in the run's order of centers
    center_order: Array  # for each center of the model, its index in `cluster_statistics`
    history: list[dict[str, float]]
    converged: bool
    row_count: int
    invalid_rows: InvalidRowCounts
    warnings: list[str]
    timings: dict[str, float]  # seconds
    evaluation_sample: EvaluationSample  # shared by the results of one call
    scaling: str  # the resolved method, never "auto"
    drift: dict[str, Any] | None = None
    policy: policy_outcome.PolicyOutcome | None = None  # None unless `settings.has_policy`


def fit_models(
    batches: BlockDataset, request: TrainingRequest, previous_model: FittedModel | None = None
) -> list[FitResult]:
    """Prepare the Arrow `batches`, and fit a model for each of `request.k_values`.

    A `previous_model` provides a warm start and the cluster ids.
    """
    if previous_model:  # fail on mismatched features before reading the data
        warm_start.match_feature_indices(previous_model.feature_schema, request.columns)
    start_time = time.perf_counter()
    with limit_blas_threads(), prepare_dataset(batches, request) as dataset:
        load_seconds = time.perf_counter() - start_time
        results = fit_prepared(dataset, previous_model)
    return [replace(result, timings={"load": load_seconds} | result.timings) for result in results]


def fit_prepared(
    dataset: PreparedDataset, previous_model: FittedModel | None = None
) -> list[FitResult]:
    """Fit a model for each requested k. `dataset` is not modified, and can be fitted again.

    Call this inside `limit_blas_threads`, as `fit_models` does.
    """
    start_time = time.perf_counter()
    request = dataset.request
    driver = IterationDriver(dataset.blocks, request.settings.max_iter)
    solver: Solver
    if request.settings.has_constraints:
        solver = PolicySolver(dataset)
    else:
        solver = get_algorithm(request.algorithm).create_solver(dataset, driver)
    previous_centers = None
    if previous_model:
        previous_centers = warm_start.transform_previous_centers(
            previous_model, dataset.feature_schema, dataset.preprocessor
        )
    runs, warm_runs = _find_best_runs(dataset, solver, driver, previous_centers)
    timings = {"cluster": time.perf_counter() - start_time}
    sample = solver.sample
    if request.settings.trim:
        sample = policy_outcome.select_untrimmed_rows(dataset, runs[-1])
    evaluation_sample = EvaluationSample.from_sample(
        sample,
        dataset.feature_statistics,
        dataset.preprocessor,
        request.k_values[-1],
        request.settings.seed,
    )
    results = []
    for run in runs:
        model, center_order = _build_model(dataset, run.solution, previous_model, previous_centers)
        outcome = None
        if request.settings.has_policy:
            model, outcome = policy_outcome.apply_policy(dataset, run, model, center_order)
        invalid_rows = _count_invalid_rows(dataset, model)
        warnings = generate_warnings(dataset, sample.rows, run.converged, invalid_rows)
        results.append(
            FitResult(
                model,
                run.solution.cost,
                run.solution.statistics,
                center_order,
                run.history,
                run.converged,
                dataset.dataset_statistics.row_count,
                invalid_rows,
                list(warnings),
                dict(timings),
                evaluation_sample,
                dataset.scaling,
                policy=outcome,
            )
        )
    if previous_model is None or previous_centers is None:
        return results
    models = [result.fitted_model for result in results]
    drifts = compute_drift(models, previous_model, previous_centers, dataset.blocks)
    return [
        replace(result, drift=drift | {"kept_warm_start": run in warm_runs})
        for result, run, drift in zip(results, runs, drifts, strict=True)
    ]


def _find_best_runs(
    dataset: PreparedDataset,
    solver: Solver,
    driver: IterationDriver,
    previous_centers: Array | None,
) -> tuple[list[IterativeOptimizer], list[IterativeOptimizer]]:
    """Return the selected run for each k, and all warm-start runs."""
    k_values = dataset.request.k_values
    warm_runs = {}
    if previous_centers is not None:
        warm_runs = {k: solver.create_warm_start_run(previous_centers, k) for k in k_values}
    driver.run_name = "warm start" if warm_runs else ""
    driver.finish_runs(list(warm_runs.values()))
    best_runs = {k: run for k, run in warm_runs.items() if solver.can_skip_cold_start(run)}

    cold_k_values = [k for k in k_values if k not in best_runs]
    driver.run_name = "cold start" if warm_runs else ""
    cold_runs = _create_cold_start_runs(dataset, solver, cold_k_values) if cold_k_values else []
    driver.finish_runs([run for restarts in cold_runs for run in restarts])
    for k, restarts in zip(cold_k_values, cold_runs, strict=True):
        best_runs[k] = select_best_run(*restarts)
        cold_cost = best_runs[k].solution.cost
        if k in warm_runs and cold_cost >= _COLD_START_COST_RATIO * warm_runs[k].solution.cost:
            best_runs[k] = warm_runs[k]

    for smaller_k, k in pairwise(k_values):  # the cost must not increase with k
        smaller_solution = best_runs[smaller_k].solution
        if best_runs[k].solution.cost > smaller_solution.cost:
            extended_run = solver.create_warm_start_run(to_dense(smaller_solution.centers), k)
            driver.run_name = f"k={k} from the centers of k={smaller_k}"
            driver.finish_runs([extended_run])
            best_runs[k] = select_best_run(best_runs[k], extended_run)

    for k, run in warm_runs.items():
        run_name = "warm start" if best_runs[k] is run else "cold start"
        log.info("Kept the %s for k=%d, with cost %.8g", run_name, k, best_runs[k].solution.cost)
    return [best_runs[k] for k in k_values], list(warm_runs.values())


def _create_cold_start_runs(
    dataset: PreparedDataset, solver: Solver, k_values: list[int]
) -> list[list[IterativeOptimizer]]:
    """Return, for each k, one run per restart."""
    settings = dataset.request.settings
    if settings.initial_centers is not None:
        centers = warm_start.transform_initial_centers(
            settings.initial_centers, dataset.feature_schema, dataset.preprocessor
        )
        return [[solver.create_run_from_centers(centers)]]
    if settings.init_mode in SEARCH_INIT_MODES:
        return solver.create_search_runs(k_values)
    restart_count = 1 if settings.init_mode == "first" else settings.restarts
    dataset = replace(dataset, sample=solver.sample)  # under `trim`, without the outliers
    return [
        [
            solver.create_run_from_centers(initialize_centers(dataset, k, restart))
            for restart in range(restart_count)
        ]
        for k in k_values
    ]


def _build_model(
    dataset: PreparedDataset,
    solution: Solution,
    previous_model: FittedModel | None,
    previous_centers: Array | None,
) -> tuple[FittedModel, Array]:
    """Return the model, with centers sorted by id, and each center's index in `solution`."""
    preprocessor = dataset.preprocessor
    sizes = np.rint(solution.statistics.sizes).astype(np.int64)
    medoids = solution.medoids
    ids = np.arange(len(sizes))
    if dataset.request.settings.initial_centers is None:
        tie_break_keys = preprocessor.compute_sort_keys(
            solution.centers, medoids.values if medoids else None
        )
        # Fixed centers come first, in their given order.
        ranks = np.maximum(dataset.request.settings.fixed_count - ids, 0)
        ids = assign_ids_by_size(np.where(ranks, sizes.max() + ranks, sizes), tie_break_keys)
    if previous_model and previous_centers is not None:
        ids = match_cluster_ids(
            ids, solution.centers, previous_model, previous_centers, preprocessor.distance
        )
    center_order = np.argsort(ids)
    medoids = medoids[center_order] if medoids else None
    model = FittedModel(
        algorithm=dataset.request.algorithm,
        feature_schema=dataset.feature_schema,
        preprocessor=preprocessor,
        centers=solution.centers[center_order],
        ids=ids[center_order].astype(np.int32),
        next_id=max(int(ids.max()) + 1, previous_model.next_id if previous_model else 0),
        sizes=sizes[center_order],
        medoids=medoids.values if medoids else None,
        medoid_ids=medoids.ids if medoids else None,
    )
    return model, center_order


def _count_invalid_rows(dataset: PreparedDataset, model: FittedModel) -> InvalidRowCounts:
    """Count the rows rejected by parsing or by preprocessing, and enforce `maxSkipped`."""
    invalid_rows = deepcopy(dataset.dataset_statistics.invalid_rows)
    unassigned_count = dataset.feature_statistics.row_count - int(model.sizes.sum())
    model.record_unassigned_rows(invalid_rows, unassigned_count, dataset.preprocessor.feature_count)
    check_skipped_rows(invalid_rows, dataset.dataset_statistics.row_count, dataset.request.settings)
    return invalid_rows
