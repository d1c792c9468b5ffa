"""CLARA: solve several samples, evaluate the solutions on all rows, and refine the best one."""

import logging
from collections.abc import Sequence

import numpy as np

from centroidal.cluster.assignment import AssignmentAggregator
from centroidal.cluster.initialization import KMeansPlusPlusSampler, pad_centers, sample_weighted
from centroidal.cluster.iteration import IterativeOptimizer, Solution
from centroidal.cluster.kmedoids.central_points import compute_central_points
from centroidal.cluster.kmedoids.missing_values import has_missing_values, penalize_candidates
from centroidal.cluster.kmedoids.pam import FasterPAM, SampleSolver
from centroidal.cluster.kmedoids.refinement import (
    MedoidRefinement,
    SwapAggregator,
    create_assignment_aggregator,
)
from centroidal.cluster.preparation import PreparedDataset
from centroidal.cluster.sample_size import compute_clara_sample_size
from centroidal.data.blocks import Block
from centroidal.data.sampling import Sample
from centroidal.kernels.matrix import Array, rank_within_groups
from centroidal.kernels.nearest import NearestCenterIndex

log = logging.getLogger("centroidal")

_FULL_DATASET_BUDGET = 1.0e9  # estimated nanoseconds
_CANDIDATE_COUNT = 1000  # besides the medoids, in a swap search against the driver's sample
_MAX_DISTANCE_COUNT = 1 << 26


class KMedoidsSolver:
    """Implements `Solver` for k-medoids."""

    def __init__(self, dataset: PreparedDataset) -> None:
        self.sample = dataset.sample
        self._dataset = dataset
        self._preprocessor = dataset.preprocessor
        self._distance = dataset.preprocessor.distance
        self._settings = dataset.request.settings

    def create_run_from_centers(self, centers: Array) -> IterativeOptimizer:
        """Return a run from the rows nearest to `centers`, after a swap search on the sample."""
        rng = self._dataset.create_rng(len(centers))
        medoids = self._search_swaps(self.find_nearest_rows(centers), self.sample, [], rng)
        return MedoidRefinement(medoids, self._dataset)

    def create_warm_start_run(self, centers: Array, k: int) -> IterativeOptimizer:
        """Return a run from the rows nearest to `centers`, reduced or extended to `k`."""
        medoids = self.find_nearest_rows(centers)
        rows = self.sample.rows
        if len(medoids) > k:
            pam = FasterPAM(self._distance, rows, medoids.points)
            medoids = medoids[pam.reduce_medoids(np.arange(len(medoids)), k)]
        elif len(medoids) < k:
            sampler = KMeansPlusPlusSampler(rows, self._distance)
            _, reduced_distances = sampler.find_nearest(medoids.points)
            indices = sampler.sample_indices(
                k - len(medoids), self._dataset.create_rng(k), reduced_distances, round_count=16
            )
            medoids = Block.concatenate([medoids, rows[indices]])
        medoids = medoids[pad_centers(np.arange(len(medoids)), k)]
        if has_missing_values(self._distance, medoids.points):
            medoids = self._search_swaps(medoids, self.sample, [], self._dataset.create_rng(k))
        return MedoidRefinement(medoids, self._dataset)

    def can_skip_cold_start(self, warm_run: IterativeOptimizer) -> bool:
        """Return False: k-medoids always compares a warm start with a cold start."""
        return False

    def create_search_runs(self, k_values: Sequence[int]) -> list[list[IterativeOptimizer]]:
        """Return, for each k, one run per restart, initialized by CLARA."""
        runs = [self._run_clara(k_values, restart) for restart in range(self._settings.restarts)]
        return [list(restarts) for restarts in zip(*runs, strict=True)]

    def _run_clara(self, k_values: Sequence[int], restart: int) -> list[IterativeOptimizer]:
        sample = self.sample
        is_sparse = self._preprocessor.keeps_sparsity
        size = compute_clara_sample_size(self._settings, k_values[-1], is_sparse)
        is_full_dataset = sample.is_complete and len(sample.rows) <= size
        sample_count = 1 if is_full_dataset else self._settings.num_samples
        rngs = [self._dataset.create_rng(restart, index) for index in range(sample_count)]
        items = [(sample.draw_priority_sample(size, rng), rng) for rng in rngs]
        budget = _FULL_DATASET_BUDGET / len(k_values) ** 0.5 if is_full_dataset else 0.0
        budget *= self._dataset.request.search_effort
        task = SampleSolver(self._distance, k_values, budget, min(size, len(sample.rows)))
        results = self._dataset.blocks.map_items(task, items, "solve the samples")
        medoid_sets_by_k = [
            [rows[indices[k_index]] for (rows, _), indices in zip(items, results, strict=True)]
            for k_index in range(len(k_values))
        ]
        if is_full_dataset:
            return [MedoidRefinement(medoids, self._dataset) for [medoids] in medoid_sets_by_k]
        log.info("Solved %d samples of %s rows", len(items), f"{size:,}")
        solutions = self._select_best_solutions(medoid_sets_by_k)
        return [
            self._create_refinement_run(solution, medoid_sets, rngs[0])
            for solution, medoid_sets in zip(solutions, medoid_sets_by_k, strict=True)
        ]

    def _select_best_solutions(self, medoid_sets_by_k: list[list[Block]]) -> list[Solution]:
        """Return, for each k, the medoids with the lowest cost on all rows, using one pass."""
        aggregators = [
            create_assignment_aggregator(
                medoids, self._preprocessor, self._settings.seed, compute_sums=False
            )
            for medoid_sets in medoid_sets_by_k
            for medoids in medoid_sets
        ]
        results = iter(self._dataset.blocks.aggregate_blocks(aggregators, "score the samples"))
        best_solutions = []
        for medoid_sets in medoid_sets_by_k:
            solutions = [
                Solution(
                    medoids.points, statistics, statistics.compute_cost(squared=False), medoids
                )
                for medoids, statistics in zip(medoid_sets, results, strict=False)
            ]
            best_solutions.append(min(solutions, key=lambda solution: solution.cost))
        return best_solutions

    def _create_refinement_run(
        self, solution: Solution, medoid_sets: list[Block], rng: np.random.Generator
    ) -> IterativeOptimizer:
        """Improve `solution` on the sample, with `medoid_sets` and outliers as extra candidates."""
        assert solution.medoids is not None
        assert solution.statistics.farthest_rows is not None
        sample = self.sample
        farthest = solution.statistics.farthest_rows.get_entries()
        if farthest and not sample.is_complete:
            sample = sample.add_farthest_rows(farthest)
            sampler = KMeansPlusPlusSampler(sample.rows, self._distance)
            labels, _ = sampler.find_nearest(solution.centers)
            sample = sample.calibrate_weights(labels, solution.statistics.weights)
        extra_candidates = medoid_sets + ([farthest.rows[:64]] if farthest else [])
        medoids = self._search_swaps(solution.medoids, sample, extra_candidates, rng)
        fallback = solution if solution.statistics.weights.all() else None
        return MedoidRefinement(medoids, self._dataset, fallback)

    def _search_swaps(
        self,
        medoids: Block,
        sample: Sample,
        extra_candidates: list[Block],
        rng: np.random.Generator,
    ) -> Block:
        """Run FasterPAM against `sample`, with central and high-cost rows as the candidates."""
        k = len(medoids)
        distance = self._distance
        rows = sample.rows
        labels, to_medoid = KMeansPlusPlusSampler(rows, distance).find_nearest(medoids.points)
        central_points = compute_central_points(self._dataset, rows, labels, k)
        compute_central_distances = distance.create_grouped_distance_function(central_points, k)
        to_central = compute_central_distances(rows.points, labels)[:, 0]
        to_central = penalize_candidates(distance, to_central, rows.points, central_points, labels)
        order = np.lexsort((to_central, labels))
        count = _CANDIDATE_COUNT // (4 if self._preprocessor.keeps_sparsity else 1)
        central_indices = order[rank_within_groups(labels[order]) < max(1, 3 * count // 4 // k)]
        row_costs = rows.weights * distance.from_reduced(to_medoid)
        sampled_indices = sample_weighted(row_costs, count // 4, rng)
        candidate_rows = rows[np.union1d(central_indices, sampled_indices)]
        candidates = Block.concatenate([medoids, candidate_rows, *extra_candidates])
        max_row_count = _MAX_DISTANCE_COUNT // len(candidates)
        if max_row_count < min(len(rows), 4 * k):
            return medoids
        evaluation_rows = sample.draw_priority_sample(max_row_count, rng)
        pam = FasterPAM(distance, evaluation_rows, candidates.points)
        return candidates[pam.improve_medoids(np.arange(k), rng).indices]

    def find_nearest_rows(self, centers: Array) -> Block:
        """Return the nearest row in each center's cluster; a placeholder for an empty cluster."""
        center_index = NearestCenterIndex(self._distance, centers, centers)
        aggregator = SwapAggregator(AssignmentAggregator(center_index, compute_sums=False))
        [statistics] = self._dataset.blocks.aggregate_blocks([aggregator], "find the starting rows")
        entries = statistics.medoid_neighbors.get_entries()
        assert entries is not None
        first_indices = entries.groups.searchsorted(np.arange(len(centers)))
        return entries.rows[np.minimum(first_indices, len(entries) - 1)]
