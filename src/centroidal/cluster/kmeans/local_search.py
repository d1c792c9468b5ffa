"""The k-means search on the driver's sample: seeding, split-merge moves and recombination."""

import numpy as np

from centroidal.cluster.genetic import run_genetic_search
from centroidal.cluster.initialization import KMeansPlusPlusSampler, pad_centers
from centroidal.cluster.iteration import InsufficientRowsError, Solution, run_to_completion
from centroidal.cluster.kmeans.lloyd import Lloyd, LloydOptions
from centroidal.cluster.kmeans.split_merge import (
    MAX_MERGED_CENTROIDS,
    ClusterSplits,
    WeightedCentroids,
)
from centroidal.data.blocks import Block
from centroidal.data.preprocessing import Preprocessor
from centroidal.kernels.distances import normalize_rows
from centroidal.kernels.hartigan import Partition, apply_hartigan_moves, apply_screened_moves
from centroidal.kernels.matrix import Array, as_contiguous_array, get_stored_values, is_sparse
from centroidal.kernels.restarts import run_restarts

_MAX_SPLIT_MERGE_ROUNDS = 12
_RESTART_COUNT = 10
_RESTART_REPEAT_LIMIT = 3
_MAX_RESTART_K = 20
_MAX_RESTART_PASS_TERMS = 1_000_000  # k x rows x features
_SWEEP_TOLERANCE = 1e-3  # of the cost
_MAX_SWEEP_COUNT = 20
# Work is in estimated nanoseconds.
_MAX_REFINEMENT_PASS_WORK = 2e8  # above this, refinement of a sample is left to the full passes
_CALL_OVERHEAD_WORK = 2e5  # Python's overhead per pass


class LocalSearch:
    """Searches for k centers on rows in memory, and counts its work. Implements `GeneticOperators`.

    `is_full_dataset` states that `block` holds all rows instead of a sample.
    """

    def __init__(
        self,
        block: Block,
        preprocessor: Preprocessor,
        k: int,
        rng: np.random.Generator,
        is_full_dataset: bool,
    ) -> None:
        self.rng = rng
        self.work = 0.0
        self._block = block
        self._preprocessor = preprocessor
        self._k = k
        self._is_full_dataset = is_full_dataset
        self._sampler = KMeansPlusPlusSampler(block, preprocessor.distance)
        value_count = get_stored_values(block.points).size
        is_dense_euclidean = preprocessor.distance.is_euclidean and not is_sparse(block.points)
        value_work = 0.03 if is_dense_euclidean else 0.3
        self._pass_work = (
            _CALL_OVERHEAD_WORK + len(block) * (25 + 0.5 * k) + value_count * (2 + k * value_work)
        )
        self._pass_work += 20 * k * block.points.shape[1]
        # Moving a single row changes a mean significantly only in small clusters.
        self._use_hartigan = is_dense_euclidean and len(block) <= 400 * k and value_count * k <= 3e7

    def find_best_centers(self, budget: float) -> Array:
        """Return the best centers found within `budget`. On the full dataset they converge."""
        try:
            solution = run_genetic_search(self, self.create_solution(), budget)
            if budget > 20 * self._pass_work and self._k <= MAX_MERGED_CENTROIDS:
                solution = self._apply_exchanges(solution)
            min_iter = 20 if self._is_full_dataset else 0
            max_iter = int(np.clip(budget / self._pass_work, min_iter, 300))
            if max_iter:
                tol = 0 if self._is_full_dataset else 1e-5
                solution = self.run_lloyd(self.compute_next_centers(solution), max_iter, tol)
            return self.compute_next_centers(solution)
        except InsufficientRowsError:
            # The full passes find the missing distinct rows, or raise if there are none.
            indices = self._sampler.sample_indices(self._k, self.rng)
            return pad_centers(self._sampler.get_points(indices), self._k)

    def run_compiled_restarts(self) -> Array | None:
        """Return the best centers of `kernels.restarts`, or None unless the problem is small."""
        points = self._block.points
        k = self._k
        if (
            self._preprocessor.distance.center_type != "mean"
            or not self._is_full_dataset
            or is_sparse(points)
            or k > _MAX_RESTART_K
            or k * points.size > _MAX_RESTART_PASS_TERMS
        ):
            return None
        centers, cost = run_restarts(
            as_contiguous_array(points),
            as_contiguous_array(self._block.weights),
            k,
            self.rng.random((_RESTART_COUNT, 4 * k)),
            _RESTART_REPEAT_LIMIT,
        )
        return centers if np.isfinite(cost) else None

    def create_solution(self) -> Solution:
        """Oversample by k-means++, merge to k centers, and improve them by split-merge moves."""
        seed_count = max(self._k, min(2 * self._k + 2, MAX_MERGED_CENTROIDS))
        self.work += 4 * self._pass_work + 8 * _CALL_OVERHEAD_WORK
        indices = self._sampler.sample_indices(seed_count, self.rng, round_count=8)
        return self.improve_centers(self.resize_centers(self._sampler.get_points(indices)))

    def create_quick_solution(self) -> Solution:
        """Oversample by k-means++, merge to k centers, and apply screened Hartigan moves."""
        indices = self._sampler.sample_indices(2 * self._k, self.rng, round_count=4)
        solution = self.run_lloyd(self.resize_centers(self._sampler.get_points(indices)), 0)
        partition = self._create_partition(solution)
        apply_screened_moves(partition, _SWEEP_TOLERANCE * solution.cost, _MAX_SWEEP_COUNT)
        return self.run_lloyd(self._convert_means_to_centers(partition.means), max_iter=0)

    def recombine_solutions(self, first_parent: Solution, second_parent: Solution) -> Solution:
        """Merge the parents' centers and two sampled rows to k centers, and refine them."""
        if 2 * self._k >= MAX_MERGED_CENTROIDS:
            return self.create_solution()
        _, reduced_distances = first_parent.statistics.get_labels_and_reduced_distances()
        indices = self._sampler.sample_indices(2, self.rng, reduced_distances, round_count=1)
        centers = np.concatenate(
            [first_parent.centers, second_parent.centers, self._sampler.get_points(indices)]
        )
        return self._refine_centers(self.resize_centers(centers))

    def resize_centers(self, centers: Array) -> Array:
        """Return exactly k centers, by merging surplus ones or sampling missing ones."""
        k = self._k
        if k < len(centers) <= MAX_MERGED_CENTROIDS:
            self.work += 2 * self._pass_work + self._estimate_merge_work(len(centers))
            labels, _ = self._sampler.find_nearest(centers)
            centroids = WeightedCentroids.from_labels(self._block, labels, len(centers))
            means, _ = centroids.drop_empty().merge_centroids(k)
            centers = self._convert_means_to_centers(means)
        if len(centers) < k:
            _, reduced_distances = self._sampler.find_nearest(centers)
            indices = self._sampler.sample_indices(
                k - len(centers), self.rng, reduced_distances, round_count=16
            )
            centers = np.concatenate([centers, self._sampler.get_points(indices)])
        return pad_centers(centers[:k], k)

    def improve_centers(self, centers: Array) -> Solution:
        """Split and merge while the cost decreases, splitting fewer clusters after each failure."""
        k = self._k
        solution = self.run_lloyd(centers, max_iter=1)
        splits = None
        split_count = min(k, (MAX_MERGED_CENTROIDS - k) // 2) if k > 1 else 0
        for _ in range(_MAX_SPLIT_MERGE_ROUNDS):
            if split_count < 1 or solution.cost == 0:
                break
            splits = splits or ClusterSplits(self._block, solution)
            self.work += self._pass_work + self._estimate_merge_work(k + split_count)
            means = splits.split_and_merge(split_count)
            if means is None:
                break
            trial = self.run_lloyd(pad_centers(self._convert_means_to_centers(means), k), 1)
            gain = 1 - trial.cost / solution.cost
            if gain < 0.05 / k:
                split_count //= 4
            # k centers overfit a sample of n rows by about k / n of the cost.
            if not self._is_full_dataset and 0 < gain < k / len(self._block):
                split_count = 0
            if trial.cost < solution.cost:
                solution = trial
                splits = None
        if not self._is_full_dataset and self._pass_work > _MAX_REFINEMENT_PASS_WORK:
            return solution
        return self._refine_centers(self.compute_next_centers(solution))

    def run_lloyd(self, centers: Array, max_iter: int, tol: float = 0.0) -> Solution:
        """Run Lloyd's algorithm on the rows. With `max_iter=0`, only evaluate `centers`."""
        run = Lloyd(centers, self._preprocessor, LloydOptions(max_iter, tol, is_on_sample=True))
        self.work += self._pass_work * run_to_completion(self._sampler.dataset, [run])
        return run.solution

    def compute_next_centers(self, solution: Solution) -> Array:
        """Return the centers after one mean update, unless that could increase the cost."""
        distance = self._preprocessor.distance
        if distance.center_type == "inexact":
            return as_contiguous_array(solution.centers)
        return solution.statistics.compute_centers(distance, solution.centers)

    def _apply_exchanges(self, solution: Solution) -> Solution:
        """Relocate single centers where the gain appears only after a few Lloyd iterations."""
        for _ in range(3):
            trials = (
                self.run_lloyd(self._convert_means_to_centers(means), max_iter=5, tol=1e-4)
                for means in ClusterSplits(self._block, solution).generate_exchanges()
            )
            improved = next((trial for trial in trials if trial.cost < solution.cost), None)
            if improved is None:
                break
            solution = self._refine_centers(self.compute_next_centers(improved))
        return solution

    def _refine_centers(self, centers: Array) -> Solution:
        """Descend to a local minimum by Hartigan's method or by Lloyd's."""
        if not self._use_hartigan:
            return self.run_lloyd(centers, max_iter=20, tol=1e-4)
        partition = self._create_partition(self.run_lloyd(centers, max_iter=0))
        self.work += apply_hartigan_moves(partition) * (4 + 0.15 * centers.shape[1])
        return self.run_lloyd(self._convert_means_to_centers(partition.means), max_iter=0)

    def _create_partition(self, solution: Solution) -> Partition:
        statistics = solution.statistics
        return Partition(
            self._preprocessor.distance.center_type == "unit",
            as_contiguous_array(self._block.points),
            as_contiguous_array(self._block.weights),
            statistics.get_labels_and_reduced_distances()[0],
            statistics.compute_means(),
            as_contiguous_array(statistics.weights),
        )

    def _convert_means_to_centers(self, means: Array) -> Array:
        """Normalize the means for a spherical distance. The first row replaces a zero mean."""
        if self._preprocessor.distance.center_type != "unit":
            return means
        centers: Array = normalize_rows(means)
        zero_indices = np.flatnonzero(~centers.any(axis=1))
        centers[zero_indices] = self._sampler.get_points(np.zeros_like(zero_indices))
        return centers

    def _estimate_merge_work(self, centroid_count: int) -> float:
        feature_count = self._block.points.shape[1]
        return float(_CALL_OVERHEAD_WORK + centroid_count**2 * (15 + 0.05 * feature_count))
