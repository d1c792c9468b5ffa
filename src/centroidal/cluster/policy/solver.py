"""The solver of a fit with size limits, fixed centers or trimming, for either algorithm.

The algorithm's own search, on the inliers of the sample, gives a start. A local search under the
constraints then relocates one center at a time, and the algorithm's iteration runs on all rows.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
lazy from scipy import optimize

from centroidal.cluster.algorithms import get_algorithm
from centroidal.cluster.initialization import KMeansPlusPlusSampler, pad_centers, sample_weighted
from centroidal.cluster.iteration import (
    CenterConstraints,
    InsufficientRowsError,
    IterativeOptimizer,
    run_to_completion,
    select_best_run,
)
from centroidal.cluster.kmeans.lloyd import LloydOptions
from centroidal.cluster.offsets import OffsetCenterIndex, convert_to_costs
from centroidal.cluster.policy.algorithms import (
    AlgorithmSteps,
    KMeansSteps,
    KMedoidsSteps,
    get_solution_centers,
)
from centroidal.cluster.policy.coreset import create_coreset
from centroidal.cluster.policy.inliers import find_inliers, trim_weights
from centroidal.cluster.policy.run import AssignmentPolicy, PolicyRun
from centroidal.cluster.preparation import PreparedDataset
from centroidal.data.blocks import Block
from centroidal.data.dataset import LocalDataset
from centroidal.data.sampling import Sample
from centroidal.kernels.matrix import Array, get_stored_values, to_dense
from centroidal.kernels.nearest import NearestCenterIndex

# Work is in estimated nanoseconds.
_FREE_SEARCH_BUDGET = 0.4e9
_RELOCATION_BUDGET = 0.3e9  # doubled for a complete sample, where it decides the final cost
_CALL_OVERHEAD_WORK = 1e6  # Python's overhead per pass
_SAMPLE_TOL = 3e-5
_FINALIST_COUNT = 3
_FINALIST_ITERATIONS = 4
_FINALIST_ROWS = 150_000  # over all finalists
_TRIAL_ITERATIONS = 10
_TRIALS_PER_CLUSTER = 6
_SUBSAMPLE_ROWS = 2000
_SUBSAMPLE_ROWS_PER_CLUSTER = 64


class PolicySolver:
    """Implements `Solver` under the constraints of the settings.

    `sample` is the dataset's, without the rows that trimming is expected to leave out.
    """

    def __init__(self, dataset: PreparedDataset) -> None:
        settings = dataset.request.settings
        algorithm = get_algorithm(dataset.request.algorithm)
        self._dataset = dataset
        self._settings = settings
        self._distance = dataset.preprocessor.distance
        self._is_squared = algorithm.is_cost_squared(self._distance)
        self.sample = sample = dataset.sample
        if settings.trim:
            k = dataset.request.k_values[-1]
            self.sample = sample[
                find_inliers(sample, self._distance, k, settings.trim, settings.seed)
            ]
        steps_class = KMedoidsSteps if algorithm.has_medoids else KMeansSteps
        self._steps: AlgorithmSteps = steps_class(replace(dataset, sample=self.sample))
        self._fixed_centers = self._steps.read_fixed_centers() if settings.fixed_count else None
        self._options = LloydOptions(
            settings.max_iter, settings.tol, settings.shift_threshold, seed=settings.seed
        )

    def create_run_from_centers(self, centers: Array) -> IterativeOptimizer:
        """Return a standard run from the fixed centers and `centers`, or as many as fit in k."""
        is_given = self._settings.initial_centers is not None
        k = len(centers) + self._settings.fixed_count * is_given
        start = self._steps.convert_points(centers)
        if not is_given:
            start = self._resize_centers(start, k, self._dataset.create_rng(k))
        elif self._fixed_centers:
            start = Block.concatenate([self._fixed_centers, start])
        return self._create_full_run(start, None, replace(self._options, is_standard=True))

    def create_warm_start_run(self, centers: Array, k: int) -> IterativeOptimizer:
        """Return a run from `centers`, with the fixed centers in place of the nearest ones."""
        rng = self._dataset.create_rng(k)
        start = self._resize_centers(self._steps.convert_points(centers), k, rng)
        if self._dataset.sample.is_complete or len(centers) != k:
            return self._continue_on_all_rows(start, None)
        return self._create_full_run(start, None, self._options)

    def can_skip_cold_start(self, warm_run: IterativeOptimizer) -> bool:
        """Return whether no center can move. Otherwise a cold start is always compared."""
        return bool(warm_run.solution.centers.shape[0] == self._settings.fixed_count)

    def create_search_runs(self, k_values: Sequence[int]) -> list[list[IterativeOptimizer]]:
        """Return, for each k, one run per restart."""
        effort = len(k_values) ** -0.5
        return [
            [
                self._search(k, self._dataset.create_rng(k, restart), effort)
                for restart in range(self._settings.restarts)
            ]
            for k in k_values
        ]

    def _search(self, k: int, rng: np.random.Generator, effort: float) -> IterativeOptimizer:
        if self._fixed_centers and len(self._fixed_centers) == k:
            return self._create_full_run(self._fixed_centers, None, self._options)
        size = max(_SUBSAMPLE_ROWS, _SUBSAMPLE_ROWS_PER_CLUSTER * k)
        sample = self.sample
        effort *= self._dataset.request.search_effort
        budget = _FREE_SEARCH_BUDGET * effort
        if self._settings.has_size_limits:  # the limits move the centers far from a free solution
            sample = Sample.from_rows(sample.draw_priority_sample(size, rng))
            budget = 0
        centers = self._steps.search_centers(sample, min(k, len(sample.rows)), rng, budget)
        centers = self._resize_centers(centers, k, rng)
        rows = create_coreset(self._dataset, centers.points, size, self._is_squared, rng)
        all_rows = self._dataset.sample.rows
        budget = _RELOCATION_BUDGET * effort * (2 if self._dataset.sample.is_complete else 1)
        try:
            runs = self._relocate_centers(centers, rows, rng, budget)
            if len(rows) < len(all_rows):  # the subsample's error can exceed their differences
                starts = [(get_solution_centers(run.solution), run) for run in runs]
                starts = starts[: max(1, min(_FINALIST_COUNT, _FINALIST_ROWS // len(all_rows)))]
                if not self._settings.has_size_limits:  # the free search has seen more rows
                    starts.append((centers, runs[0]))
                if len(starts) > 1:
                    max_iter = _FINALIST_ITERATIONS if self._settings.has_size_limits else 1
                    runs = [
                        self._run_on_rows(start, all_rows, max_iter, run) for start, run in starts
                    ]
        except InsufficientRowsError:  # the full passes find the missing rows, or raise
            return self._create_full_run(centers, None, self._options)
        run = select_best_run(*runs)
        return self._continue_on_all_rows(get_solution_centers(run.solution), run)

    def _relocate_centers(
        self, centers: Block, rows: Block, rng: np.random.Generator, budget: float
    ) -> list[IterativeOptimizer]:
        """Repeatedly move one center of the best run to a costly row. Return the runs by cost."""
        k = len(centers)
        pass_work = get_stored_values(rows.points).size * (10 + 0.2 * k) + 200 * len(rows)
        pass_work += len(rows) * 5 * k * self._settings.has_size_limits
        pass_work = self._steps.relative_pass_work * (pass_work + _CALL_OVERHEAD_WORK)
        best = self._run_on_rows(centers, rows, 3 * _TRIAL_ITERATIONS, None)
        runs = [best]
        for _ in range(_TRIALS_PER_CLUSTER * k):
            if budget < 0 or best.solution.cost == 0:
                break
            trial = self._run_on_rows(
                self._relocate(best, rows, rng), rows, _TRIAL_ITERATIONS, best
            )
            budget -= pass_work * (len(trial.history) + 1)
            runs = sorted([*runs, trial], key=lambda run: run.solution.cost)[:_FINALIST_COUNT]
            best = runs[0]
        return runs

    def _relocate(self, run: IterativeOptimizer, rows: Block, rng: np.random.Generator) -> Block:
        """Replace a center that is cheap to remove with a row drawn by its cost plus offset."""
        centers = get_solution_centers(run.solution)
        k = len(centers)
        fixed_count = self._settings.fixed_count
        offsets = run.policy.offsets if isinstance(run, PolicyRun) else None
        offsets = np.zeros(k) if offsets is None else offsets - offsets.min()
        index = OffsetCenterIndex(
            NearestCenterIndex(self._distance, centers.points), offsets, self._is_squared
        )
        chunks = [distances for _, distances in index.generate_reduced_distances(rows.points)]
        costs = convert_to_costs(self._distance, np.hstack(chunks), self._is_squared)
        costs += offsets[:, None]
        labels = costs.argmin(axis=0)
        lowest = np.partition(costs, min(1, k - 1), axis=0)[:2]
        weights = trim_weights(rows.weights, lowest[0] - offsets[labels], self._settings.trim)
        gaps = lowest[-1] - lowest[0]
        if self._settings.trim:  # a row that loses its center can be trimmed instead
            gaps = np.minimum(gaps, lowest[0].max(where=weights > 0, initial=0))
        removal_costs = np.bincount(labels, weights * (gaps + offsets[labels]), k)[fixed_count:]
        rank = int((k - fixed_count) * rng.random() ** 3)
        removed = fixed_count + np.argsort(removal_costs, kind="stable")[rank]
        added = sample_weighted(weights * lowest[0], 1, rng)
        order = np.where(np.arange(k) == removed, k if len(added) else removed, np.arange(k))
        return Block.concatenate([centers, self._steps.convert_rows(rows[added])])[order]

    def _resize_centers(self, centers: Block, k: int, rng: np.random.Generator) -> Block:
        """Return the fixed centers, followed by `centers` reduced or extended to a total of `k`."""
        fixed = self._fixed_centers
        if fixed:
            distances = self._distance.compute_reduced_distances(
                to_dense(fixed.points), to_dense(centers.points)
            )
            matches = optimize.linear_sum_assignment(distances)
            order = np.argsort(distances[matches], kind="stable")
            duplicate_count = np.count_nonzero(distances[matches] <= self._distance.resolution)
            replaced = matches[1][order[: max(duplicate_count, len(fixed) + len(centers) - k)]]
            centers = Block.concatenate(
                [fixed, centers[np.delete(np.arange(len(centers)), replaced)]]
            )
        if len(centers) == k:
            return centers
        rows = self.sample.rows
        sampler = KMeansPlusPlusSampler(rows, self._distance)
        labels, reduced_distances = sampler.find_nearest(centers.points)
        if len(centers) > k:
            weights = np.bincount(labels, rows.weights, len(centers))
            weights[: self._settings.fixed_count] = np.inf
            return centers[np.sort(np.argsort(-weights, kind="stable")[:k])]
        indices = sampler.sample_indices(k - len(centers), rng, reduced_distances, round_count=16)
        centers = Block.concatenate([centers, self._steps.convert_rows(rows[indices])])
        return centers[pad_centers(np.arange(len(centers)), k)]

    def _continue_on_all_rows(
        self, centers: Block, previous: IterativeOptimizer | None
    ) -> IterativeOptimizer:
        """Converge on the whole sample, where passes are cheap, and return the run on all rows."""
        sample = self._dataset.sample
        if self._settings.max_iter:
            tol = (
                0
                if sample.is_complete and len(sample.rows) <= 10 * _SUBSAMPLE_ROWS
                else _SAMPLE_TOL
            )
            try:
                previous = self._run_on_rows(centers, sample.rows, 60, previous, tol)
                centers = get_solution_centers(previous.solution)
            except InsufficientRowsError:
                previous = None
        return self._create_full_run(centers, previous, self._options)

    def _run_on_rows(
        self,
        centers: Block,
        rows: Block,
        max_iter: int,
        previous: IterativeOptimizer | None,
        tol: float = 1e-3,
    ) -> IterativeOptimizer:
        """Return a finished run on sampled `rows`, starting with the offsets of `previous`."""
        options = LloydOptions(max_iter, tol, is_on_sample=True)
        run = self._create_run(centers, previous, options, rows)
        run_to_completion(LocalDataset.from_block(rows), [run])
        return run

    def _create_full_run(
        self, centers: Block, previous: IterativeOptimizer | None, options: LloydOptions
    ) -> IterativeOptimizer:
        rows = self._dataset.sample.rows
        if previous is None and self._settings.has_size_limits and len(rows) > _SUBSAMPLE_ROWS:
            previous = self._run_on_rows(centers, rows, 0, None)
        if len(centers) == self._settings.fixed_count:
            options = replace(options, is_standard=False)
        return self._create_run(centers, previous, options, None)

    def _create_run(
        self,
        centers: Block,
        previous: IterativeOptimizer | None,
        options: LloydOptions,
        sample_rows: Block | None,
    ) -> IterativeOptimizer:
        constraints = self._dataset.constraints[len(centers)]
        center_constraints = CenterConstraints(constraints.fixed_count, bool(constraints.limits))
        optimizer = self._steps.create_optimizer(centers, center_constraints, options)
        if constraints.limits is None and constraints.trim_weight is None:
            return optimizer
        if sample_rows is not None:
            constraints = constraints.scale_to_sample(sample_rows)
        policy = AssignmentPolicy(constraints, self._is_squared, self._settings.seed)
        if isinstance(previous, PolicyRun):
            policy.start_from(previous.policy)
        if not constraints.is_estimate:
            policy.register_duplicates(self._dataset.sample.rows)
        return PolicyRun(optimizer, policy)
