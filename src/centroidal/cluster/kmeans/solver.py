"""The k-means solver: a search on the sample, then Lloyd iterations on all rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from centroidal.cluster.initialization import KMeansPlusPlusSampler
from centroidal.cluster.iteration import (
    InsufficientRowsError,
    IterationDriver,
    IterativeOptimizer,
    Solution,
    select_best_run,
)
from centroidal.cluster.kmeans.lloyd import Lloyd, LloydOptions
from centroidal.cluster.kmeans.local_search import LocalSearch
from centroidal.cluster.kmeans.restricted import RestrictedLloyd
from centroidal.cluster.kmeans.two_level import TwoLevelSearch
from centroidal.cluster.preparation import PreparedDataset
from centroidal.cluster.sample_size import MAX_FLAT_SEARCH_K, uses_two_levels
from centroidal.kernels.matrix import Array

# The work, in estimated nanoseconds, for a search beyond its first solution. A search on the full
# dataset gets more, because it determines the final cost.
_FULL_DATASET_BUDGET = 1.0e9
_SAMPLE_BUDGET = 0.5e9
# Below this `search_effort`, Python's overhead would leave time for only a few solutions.
_MAX_RESTART_EFFORT = 0.1
_OUTLIER_RATIO = 10  # of a row's squared distance to the mean squared distance


class KMeansSolver:
    """Implements `Solver` for k-means.

    `sample` starts as the dataset's. If a full pass finds outliers, the solver replaces it with a
    reweighted copy that includes them.
    """

    def __init__(self, dataset: PreparedDataset, driver: IterationDriver) -> None:
        settings = dataset.request.settings
        self.sample = dataset.sample
        self._dataset = dataset
        self._driver = driver
        self._preprocessor = dataset.preprocessor
        self._options = LloydOptions(
            settings.max_iter, settings.tol, settings.shift_threshold, seed=settings.seed
        )

    def create_run_from_centers(self, centers: Array) -> IterativeOptimizer:
        """Return a standard Lloyd run from `centers`."""
        return Lloyd(centers, self._preprocessor, replace(self._options, is_standard=True))

    def create_warm_start_run(self, centers: Array, k: int) -> IterativeOptimizer:
        """Return a run from `centers`, merged or extended to `k`."""
        search = self._create_search(k, 0)
        centers = search.resize_centers(centers)
        if self.sample.is_complete and self._options.max_iter and not self._uses_two_levels(k):
            centers = search.run_lloyd(centers, max_iter=300).centers
        return self._create_run(centers)

    def create_search_runs(self, k_values: Sequence[int]) -> list[list[IterativeOptimizer]]:
        """Return, for each k, one run per restart, initialized by `LocalSearch`."""
        if self.sample.is_complete:
            budget = _FULL_DATASET_BUDGET / len(k_values) ** 0.5
        else:
            budget = _SAMPLE_BUDGET / len(k_values)
        runs = [
            [
                self._create_run(self._search_centers(k, restart, budget))
                for restart in range(self._dataset.request.settings.restarts)
            ]
            for k in k_values
        ]
        if not self.sample.is_complete:
            self._retry_runs_with_outliers(
                [
                    group
                    for k, group in zip(k_values, runs, strict=True)
                    if not self._uses_two_levels(k)
                ]
            )
        return runs

    def can_skip_cold_start(self, warm_run: IterativeOptimizer) -> bool:
        """Return whether `warm_run` is within 0.5% of a short search on a subsample."""
        solution = warm_run.solution
        k = len(solution.centers)
        if self.sample.is_complete or self._uses_two_levels(k) or self._has_outliers(solution):
            return False
        rng = self._dataset.create_rng(k)
        subsample = self.sample.draw_priority_sample(max(len(self.sample.rows) // 4, 64 * k), rng)
        try:
            short_search = LocalSearch(subsample, self._preprocessor, k, rng, is_full_dataset=False)
            cold_centers = short_search.create_solution().centers
            search = self._create_search(k, 0)
            warm_cost = search.run_lloyd(solution.centers, max_iter=0).cost
            return warm_cost <= 1.005 * search.run_lloyd(cold_centers, max_iter=1).cost
        except InsufficientRowsError:
            return False

    def _search_centers(self, k: int, restart: int, budget: float) -> Array:
        if self._uses_two_levels(k):
            return self._two_level_search.find_centers(k, restart)
        search = self._create_search(k, restart)
        effort = self._dataset.request.search_effort
        centers = search.run_compiled_restarts() if effort < _MAX_RESTART_EFFORT else None
        return search.find_best_centers(effort * budget) if centers is None else centers

    def _retry_runs_with_outliers(self, runs: list[list[IterativeOptimizer]]) -> None:
        """Replace, in place, runs with outliers that the sample omitted or overweighted."""
        pending = [(group, index) for group in runs for index in range(len(group))]
        self._driver.evaluate_runs([group[index] for group, index in pending])
        for _ in range(3):
            pending = [
                (group, index)
                for group, index in pending
                if self._has_outliers(group[index].solution)
            ]
            retries = [self._create_retry_run(group[index].solution) for group, index in pending]
            self._driver.evaluate_runs(retries)
            improved = []
            for (group, index), retry in zip(pending, retries, strict=True):
                if retry.solution.cost < 0.99 * group[index].solution.cost:
                    improved.append((group, index))
                group[index] = select_best_run(group[index], retry)
            pending = improved

    def _has_outliers(self, solution: Solution) -> bool:
        """Return whether rows far from every center contribute enough cost to justify a center."""
        statistics = solution.statistics
        farthest = statistics.farthest_rows.get_entries() if statistics.farthest_rows else None
        if farthest is None:
            return False
        squared_distances = self._preprocessor.distance.compute_squared_distances(farthest.scores)
        total_cost = statistics.squared_distances.sum()
        is_outlier = squared_distances > _OUTLIER_RATIO * total_cost / statistics.weights.sum()
        outlier_cost = (squared_distances * farthest.rows.weights)[is_outlier].sum()
        return bool(outlier_cost > 0.1 * total_cost / len(statistics.weights))

    def _create_retry_run(self, solution: Solution) -> IterativeOptimizer:
        """Add the farthest rows to `sample`, reweight it by cluster, and search again."""
        assert solution.statistics.farthest_rows is not None
        sample = self.sample.add_farthest_rows(solution.statistics.farthest_rows.get_entries())
        sampler = KMeansPlusPlusSampler(sample.rows, self._preprocessor.distance)
        labels, _ = sampler.find_nearest(solution.centers)
        self.sample = sample.calibrate_weights(labels, solution.statistics.weights)
        search = self._create_search(len(solution.centers), self._driver.pass_count + 1000)
        try:
            candidates = (search.improve_centers(solution.centers), search.create_solution())
        except InsufficientRowsError:
            return self._create_run(solution.centers)
        best_solution = min(candidates, key=lambda candidate: candidate.cost)
        return self._create_run(search.compute_next_centers(best_solution))

    def _create_search(self, k: int, rng_stream: int) -> LocalSearch:
        rng = self._dataset.create_rng(k, rng_stream)
        return LocalSearch(self.sample.rows, self._preprocessor, k, rng, self.sample.is_complete)

    def _create_run(self, centers: Array) -> IterativeOptimizer:
        centers = np.ascontiguousarray(centers)
        if self._uses_two_levels(len(centers)):
            cell_index = self._two_level_search.cell_index
            return RestrictedLloyd(centers, self._preprocessor, self._options, cell_index)
        return Lloyd(centers, self._preprocessor, self._options)

    def _uses_two_levels(self, k: int) -> bool:
        dataset = self._dataset
        settings = dataset.request.settings
        return uses_two_levels(settings, k, dataset.feature_statistics, dataset.preprocessor) and (
            settings.k > MAX_FLAT_SEARCH_K or self._two_level_search.has_informative_cells
        )

    @cached_property
    def _two_level_search(self) -> TwoLevelSearch:
        return TwoLevelSearch(self._dataset)
