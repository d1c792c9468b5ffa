"""The assignment step: label each row with its nearest center, and accumulate statistics."""

from dataclasses import dataclass, field

import numpy as np

from centroidal.data.blocks import Block
from centroidal.data.preprocessing import Preprocessor
from centroidal.data.sampling import TopKAccumulator
from centroidal.kernels.distances import Distance, normalize_rows
from centroidal.kernels.matrix import Array, Matrix, as_contiguous_array, to_dense
from centroidal.kernels.nearest import NearestCenterIndex
from centroidal.kernels.summation import CompensatedSums, add_totals


def create_center_index(
    preprocessor: Preprocessor,
    centers: Matrix,
    medoid_values: Matrix | None = None,
    *,
    break_ties: bool = True,
) -> NearestCenterIndex:
    """Build the index that assigns rows to `centers` in training and in prediction.

    With `break_ties`, the label of an equidistant row does not depend on the order of the centers.
    `medoid_values` are the raw feature values of centers that are medoids.
    """
    tie_break_keys = preprocessor.compute_sort_keys(centers, medoid_values) if break_ties else None
    return NearestCenterIndex(preprocessor.distance, centers, tie_break_keys)


@dataclass
class ClusterStatistics:
    """The per-cluster result of one pass over the rows."""

    totals: CompensatedSums  # (k, 4): weight, distance, squared distance and row count
    sums: CompensatedSums | None  # (k, feature_count): the weighted sums of the points
    farthest_rows: TopKAccumulator | None  # the rows farthest from their centers
    block_assignments: list[tuple[Array, Array]] = field(default_factory=list)

    def merge(self, other: ClusterStatistics) -> None:
        """Add the statistics of another partition."""
        self.totals.merge(other.totals)
        if self.sums and other.sums:
            self.sums.merge(other.sums)
        if self.farthest_rows and other.farthest_rows:
            self.farthest_rows.merge(other.farthest_rows)
        self.block_assignments += other.block_assignments

    @property
    def weights(self) -> Array:
        """The total weight of each cluster, shape (k,)."""
        return self.totals.get_totals()[:, 0]

    @property
    def distances(self) -> Array:
        """The weighted sum of distances in each cluster, shape (k,)."""
        return self.totals.get_totals()[:, 1]

    @property
    def squared_distances(self) -> Array:
        """The weighted sum of `Distance.squared` in each cluster, shape (k,)."""
        return self.totals.get_totals()[:, 2]

    @property
    def sizes(self) -> Array:
        """The row count of each cluster, shape (k,)."""
        return self.totals.get_totals()[:, 3]

    def compute_cost(self, squared: bool) -> float:
        """Return the weighted sum of the distances, or of their squares."""
        return float((self.squared_distances if squared else self.distances).sum())

    def compute_means(self) -> Array:
        """Return the weighted mean of each cluster, shape (k, feature_count)."""
        assert self.sums is not None
        return self.sums.divide_by(self.totals)

    def compute_centers(self, distance: Distance, previous_centers: Matrix) -> Array:
        """Return the next k-means centers. A center whose unit vectors sum to 0 does not move."""
        centers = self.compute_means()
        if distance.center_type == "unit":
            zero_indices = np.flatnonzero(~centers.any(axis=1))
            centers = normalize_rows(centers)
            centers[zero_indices] = to_dense(previous_centers[zero_indices])
        return centers

    def get_labels_and_reduced_distances(self) -> tuple[Array, Array]:
        """Return two arrays of shape (row_count,). The pass must have set `keep_labels`."""
        labels, reduced_distances = zip(*self.block_assignments, strict=True)
        return np.concatenate(labels), np.concatenate(reduced_distances)


@dataclass(frozen=True)
class AssignmentAggregator:
    """Assigns blocks of rows to centers and accumulates `ClusterStatistics`."""

    center_index: NearestCenterIndex
    compute_sums: bool = True
    farthest_row_count: int = 0
    seed: int = 0
    keep_labels: bool = False  # with each row's reduced distance; only for rows in memory

    @property
    def nbytes(self) -> int:
        """The estimated size of one partial result."""
        k, feature_count = self.center_index.centers.shape
        farthest_value_count = self.farthest_row_count * min(feature_count, 4096)
        return int(16 * (k * feature_count * self.compute_sums + 4 * k + farthest_value_count))

    def start(self) -> ClusterStatistics:
        """Return empty statistics."""
        k, feature_count = self.center_index.centers.shape
        sums = CompensatedSums(k, feature_count) if self.compute_sums else None
        row_count = self.farthest_row_count
        farthest_rows = TopKAccumulator(row_count, self.seed) if row_count else None
        return ClusterStatistics(CompensatedSums(k, 4), sums, farthest_rows)

    def add(self, statistics: ClusterStatistics, block: Block) -> None:
        """Add `block` to `statistics`."""
        self.assign_block(statistics, block)

    def assign_block(self, statistics: ClusterStatistics, block: Block) -> tuple[Array, Array]:
        """Add `block` to `statistics`, and return its labels and reduced distances."""
        labels, reduced_distances = self.center_index.find_nearest(block.points)
        self.add_assigned(statistics, block, labels, reduced_distances)
        return labels, reduced_distances

    def add_assigned(
        self, statistics: ClusterStatistics, block: Block, labels: Array, reduced_distances: Array
    ) -> None:
        """Add `block` to `statistics`, with the labels of the index or of an assignment policy."""
        self.add_sums(statistics, block, labels, reduced_distances)
        if statistics.farthest_rows:
            statistics.farthest_rows.add_rows(block, reduced_distances)
        if self.keep_labels:
            statistics.block_assignments.append((labels, reduced_distances))

    def add_sums(
        self, statistics: ClusterStatistics, block: Block, labels: Array, reduced_distances: Array
    ) -> None:
        """Update only the sums of `statistics`. Negative weights and counts remove rows."""
        distance = self.center_index.distance
        weights = as_contiguous_array(block.weights)
        terms = (
            distance.from_reduced(reduced_distances),
            distance.compute_squared_distances(reduced_distances),
            as_contiguous_array(block.counts),
        )
        add_totals(labels, weights, *terms, statistics.totals.highs, statistics.totals.lows)
        if statistics.sums:
            statistics.sums.add(block.points, labels, weights)
