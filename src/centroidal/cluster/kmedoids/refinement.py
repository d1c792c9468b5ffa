"""Refining medoids on all rows.

Each pass evaluates a few rows of every cluster as its next medoid, and collects the candidates for
the next pass: the rows nearest to the cluster's central point and to its medoid. A candidate is
evaluated on the rows of its own cluster, which gives an upper bound on its cost. All improving
swaps can therefore be applied at once, and the cost decreases with each pass.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from centroidal.cluster.assignment import (
    AssignmentAggregator,
    ClusterStatistics,
    create_center_index,
)
from centroidal.cluster.initialization import KMeansPlusPlusSampler
from centroidal.cluster.iteration import (
    FARTHEST_ROW_COUNT,
    UNCONSTRAINED,
    CenterConstraints,
    IterativeOptimizer,
    Solution,
    select_relocation_rows,
)
from centroidal.cluster.kmedoids.central_points import compute_central_points
from centroidal.cluster.kmedoids.missing_values import (
    has_missing_values,
    penalize_candidates,
    penalize_pairs,
)
from centroidal.cluster.preparation import PreparedDataset
from centroidal.data.blocks import Block
from centroidal.data.preprocessing import Preprocessor
from centroidal.data.sampling import TopKAccumulator
from centroidal.kernels.matrix import Array, Matrix, get_stored_values, rank_within_groups
from centroidal.kernels.nearest import NearestCenterIndex
from centroidal.kernels.summation import CompensatedSums

# Candidates per cluster.
_CENTRAL_ROW_COUNT = 12
_MEDOID_NEIGHBOR_COUNT = 4
_CANDIDATE_COUNT = _CENTRAL_ROW_COUNT + _MEDOID_NEIGHBOR_COUNT


@dataclass
class SwapStatistics:
    """The result of one refinement pass."""

    cluster_statistics: ClusterStatistics
    swap_costs: CompensatedSums  # (k, _CANDIDATE_COUNT): each cluster's cost under each candidate
    central_rows: TopKAccumulator
    medoid_neighbors: TopKAccumulator

    def merge(self, other: SwapStatistics) -> None:
        """Add the statistics of another partition."""
        self.cluster_statistics.merge(other.cluster_statistics)
        self.swap_costs.merge(other.swap_costs)
        self.central_rows.merge(other.central_rows)
        self.medoid_neighbors.merge(other.medoid_neighbors)


@dataclass(frozen=True)
class SwapAggregator:
    """Assigns rows, evaluates `candidates`, and collects the candidates for the next pass."""

    assignment: AssignmentAggregator
    central_points: Array | None = None
    candidates: Matrix | None = None  # _CANDIDATE_COUNT consecutive rows per cluster

    @property
    def center_index(self) -> NearestCenterIndex:
        """The index of the medoids."""
        return self.assignment.center_index

    @property
    def nbytes(self) -> int:
        """The estimated size of one partial result."""
        value_count = get_stored_values(self.center_index.centers).size
        return int(self.assignment.nbytes + 16 * _CANDIDATE_COUNT * value_count)

    def start(self) -> SwapStatistics:
        """Return empty statistics."""
        k = self.center_index.centers.shape[0]
        return SwapStatistics(
            self.assignment.start(),
            CompensatedSums(k, _CANDIDATE_COUNT),
            TopKAccumulator(_CENTRAL_ROW_COUNT, self.assignment.seed, k),
            TopKAccumulator(_MEDOID_NEIGHBOR_COUNT, self.assignment.seed, k),
        )

    def add(self, statistics: SwapStatistics, block: Block) -> None:
        """Add `block` to `statistics`."""
        labels, to_medoid = self.assignment.assign_block(statistics.cluster_statistics, block)
        self._collect_candidates(statistics, block, labels, to_medoid)
        self._add_swap_costs(statistics, block, labels)

    def add_assigned(
        self, statistics: SwapStatistics, block: Block, labels: Array, to_medoid: Array
    ) -> None:
        """Add `block` to `statistics`, with the labels of an assignment policy."""
        self.assignment.add_assigned(statistics.cluster_statistics, block, labels, to_medoid)
        self._collect_candidates(statistics, block, labels, to_medoid)
        self._add_swap_costs(statistics, block, labels)

    def add_sums(
        self, statistics: SwapStatistics, block: Block, labels: Array, to_medoid: Array
    ) -> None:
        """Update only the sums of `statistics`. Negative weights and counts remove rows."""
        self.assignment.add_sums(statistics.cluster_statistics, block, labels, to_medoid)
        self._add_swap_costs(statistics, block, labels)

    def _collect_candidates(
        self, statistics: SwapStatistics, block: Block, labels: Array, to_medoid: Array
    ) -> None:
        distance = self.center_index.distance
        medoids = self.center_index.centers
        points = block.points
        to_medoid = penalize_candidates(distance, to_medoid, points, medoids, labels)
        statistics.medoid_neighbors.add_rows(block, -to_medoid, labels)
        if compute_central_distances := self._distance_functions[0]:
            to_central = compute_central_distances(points, labels)[:, 0]
            to_central = penalize_candidates(
                distance, to_central, points, self.central_points, labels
            )
            statistics.central_rows.add_rows(block, -to_central, labels)

    def _add_swap_costs(self, statistics: SwapStatistics, block: Block, labels: Array) -> None:
        distance = self.center_index.distance
        points = block.points
        compute_candidate_distances = self._distance_functions[1]
        if compute_candidate_distances and self.candidates is not None:
            distances = distance.from_reduced(compute_candidate_distances(points, labels))
            if has_missing_values(distance, self.candidates):
                for index in range(_CANDIDATE_COUNT):
                    candidates = self.candidates[labels * _CANDIDATE_COUNT + index]
                    distances[:, index] = penalize_pairs(distances[:, index], candidates, points)
            statistics.swap_costs.add(distances, labels, block.weights)

    @cached_property
    def _distance_functions(self) -> list[Any]:
        distance = self.center_index.distance
        k = self.center_index.centers.shape[0]
        return [
            None if points is None else distance.create_grouped_distance_function(points, k)
            for points in (self.central_points, self.candidates)
        ]


def create_assignment_aggregator(
    medoids: Block,
    preprocessor: Preprocessor,
    seed: int,
    farthest_row_count: int = FARTHEST_ROW_COUNT,
    compute_sums: bool = True,
) -> AssignmentAggregator:
    """Return the aggregator that assigns rows to `medoids`."""
    center_index = create_center_index(preprocessor, medoids.points, medoids.values)
    return AssignmentAggregator(center_index, compute_sums, farthest_row_count, seed)


def replace_medoids(medoids: Block, clusters: Array, rows: Block) -> Block:
    """Return `medoids` with those at the indices `clusters` replaced by `rows`."""
    order = np.arange(len(medoids))
    order[clusters] = len(medoids) + np.arange(len(clusters))
    return Block.concatenate([medoids, rows])[order]


class MedoidRefinement(IterativeOptimizer):
    """Refines `medoids`, or `fallback` if the first pass shows that its cost is lower."""

    def __init__(
        self,
        medoids: Block,
        dataset: PreparedDataset,
        fallback: Solution | None = None,
        constraints: CenterConstraints = UNCONSTRAINED,
    ) -> None:
        super().__init__()
        self._dataset = dataset
        self._distance = dataset.preprocessor.distance
        self._settings = dataset.request.settings
        self._fallback = fallback
        self._constraints = constraints
        self._reset_medoids(medoids)
        self._candidates: Block | None = None
        self._farthest_row_count = FARTHEST_ROW_COUNT
        self._is_last_pass = self._settings.max_iter == 0

    def _reset_medoids(self, medoids: Block) -> None:
        rows = self._dataset.sample.rows
        labels, _ = KMeansPlusPlusSampler(rows, self._distance).find_nearest(medoids.points)
        self._medoids = medoids
        self._central_points = compute_central_points(self._dataset, rows, labels, len(medoids))

    def create_aggregator(self) -> SwapAggregator:
        """Return the aggregator that evaluates the current medoids and candidates."""
        assignment = create_assignment_aggregator(
            self._medoids, self._dataset.preprocessor, self._settings.seed, self._farthest_row_count
        )
        if self._is_last_pass:
            return SwapAggregator(assignment)
        candidates = self._candidates.points if self._candidates else None
        return SwapAggregator(assignment, self._central_points, candidates)

    def update_state(self, statistics: SwapStatistics) -> None:
        """Relocate empty clusters if there are any; otherwise apply the improving swaps."""
        cluster_statistics = statistics.cluster_statistics
        medoids = self._medoids
        if len(empty_clusters := self._constraints.find_empty(cluster_statistics.weights)):
            clusters, rows = select_relocation_rows(
                cluster_statistics, self._distance, empty_clusters
            )
            self._medoids = replace_medoids(medoids, clusters, rows)
            self._candidates = None
            self._farthest_row_count = max(self._farthest_row_count, len(empty_clusters))
            return
        cost = cluster_statistics.compute_cost(squared=False)
        fallback, self._fallback = self._fallback, None
        if fallback and fallback.medoids and fallback.cost < cost:
            self._reset_medoids(fallback.medoids)
            return
        self._solution = Solution(medoids.points, cluster_statistics, cost, medoids)
        self.is_finished = self._is_last_pass
        if not self._is_last_pass:
            self._apply_swaps(statistics, cost)
            self._candidates = _collect_candidates(statistics, medoids)
            # Means over all rows have no sampling noise, but a mean of category codes is undefined.
            if not self._distance.compares_categories:
                self._central_points = cluster_statistics.compute_means()

    def _apply_swaps(self, statistics: SwapStatistics, cost: float) -> None:
        settings = self._settings
        shift = 0.0
        if self._candidates:
            cluster_costs = statistics.cluster_statistics.distances
            swap_costs = statistics.swap_costs.get_totals()
            best_indices = swap_costs.argmin(axis=1)
            gains = cluster_costs - swap_costs.min(axis=1)
            gains[self._constraints.find_pinned(statistics.cluster_statistics.weights)] = 0
            clusters = np.flatnonzero(gains > 1e-12 * cluster_costs)
            new_medoids = self._candidates[clusters * _CANDIDATE_COUNT + best_indices[clusters]]
            if len(clusters):
                reduced_shifts = self._distance.compute_paired_reduced_distances(
                    self._medoids.points[clusters], new_medoids.points
                )
                shift = float(self._distance.from_reduced(reduced_shifts).max())
            if settings.shift_threshold is None:
                self.converged = bool(gains[clusters].sum() <= settings.tol * cost)
            else:
                self.converged = shift <= settings.shift_threshold
            # The first candidates surround the central points of the unconstrained clusters.
            self.converged &= len(self.history) > 1 or not self._constraints.has_size_limits
            self._medoids = replace_medoids(self._medoids, clusters, new_medoids)
        self._record_pass(cost, shift)
        self.is_finished = self.converged
        self._is_last_pass = len(self.history) >= settings.max_iter


def _collect_candidates(statistics: SwapStatistics, medoids: Block) -> Block:
    """Return `_CANDIDATE_COUNT` rows per cluster, padded with the cluster's medoid."""
    blocks = [medoids]
    order = np.repeat(np.arange(len(medoids)), _CANDIDATE_COUNT)
    sources = ((statistics.central_rows, 0), (statistics.medoid_neighbors, _CENTRAL_ROW_COUNT))
    for accumulator, offset in sources:
        if entries := accumulator.get_entries():
            indices = (
                entries.groups * _CANDIDATE_COUNT + offset + rank_within_groups(entries.groups)
            )
            order[indices] = sum(map(len, blocks)) + np.arange(len(entries))
            blocks.append(entries.rows)
    return Block.concatenate(blocks)[order]
