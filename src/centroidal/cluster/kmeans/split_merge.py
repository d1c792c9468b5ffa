"""Splitting clusters along their principal directions, and merging them by Ward's criterion.

These moves escape local minima of Lloyd's algorithm: two centers in one true cluster, and one
center between two.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from centroidal.cluster.iteration import Solution
from centroidal.data.blocks import Block
from centroidal.kernels import local_search
from centroidal.kernels.distances import DISTANCES
from centroidal.kernels.matrix import Array, as_contiguous_array, flatten_matrix, to_dense
from centroidal.kernels.summation import CompensatedSums

MAX_MERGED_CENTROIDS = 6000  # merging holds a square matrix of this size
_MAX_DIRECT_TERMS = 1 << 21  # above this, pairwise distances come from a matrix product
_POWER_ITERATIONS = 1
# The candidate split thresholds are the bin edges of a histogram of the projected rows.
_BIN_COUNT = 32
_BINS_PER_SIGMA = 2
_MIN_EXCHANGE_GAIN_RATIO = 0.7  # of a split's gain to a merge's cost


@dataclass(frozen=True)
class WeightedCentroids:
    """Means of shape (count, feature_count), and their weights."""

    means: Array
    weights: Array

    @staticmethod
    def from_labels(rows: Block, labels: Array, count: int) -> WeightedCentroids:
        """Return the centroid of each of `count` labels. An unused label has weight 0."""
        weights = np.bincount(labels, rows.weights, count)
        sums = CompensatedSums(count, rows.points.shape[1])
        means = sums.add(rows.points, labels, rows.weights).highs
        means /= np.where(weights > 0, weights, 1)[:, None]
        return WeightedCentroids(means, weights)

    def drop_empty(self) -> WeightedCentroids:
        """Return the centroids that have a positive weight."""
        is_used = self.weights > 0
        if is_used.all():
            return self
        return WeightedCentroids(self.means[is_used], self.weights[is_used])

    def compute_merge_costs(self) -> Array:
        """Return Ward's cost for each pair, shape (count, count), with an infinite diagonal."""
        costs = _compute_squared_distances(self.means - self.means[self.weights.argmax()])
        costs /= 1 / self.weights[:, None] + 1 / self.weights
        np.fill_diagonal(costs, np.inf)
        return costs

    def merge_centroids(self, k: int) -> tuple[Array, Array]:
        """Return at most `k` merged means, and for each centroid the index of its merged mean."""
        if len(self.weights) <= k:
            return self.means, np.arange(len(self.weights))
        roots = local_search.merge_by_ward(self.compute_merge_costs(), self.weights.copy(), k)
        merged_labels = np.unique(roots, return_inverse=True)[1]
        centroids = Block(self.means, self.means, self.weights, self.weights)
        return WeightedCentroids.from_labels(centroids, merged_labels, k).means, merged_labels


class ClusterSplits:
    """Two candidate splits per cluster: along its principal direction, and of its farthest row."""

    def __init__(self, rows: Block, solution: Solution) -> None:
        statistics = solution.statistics
        self._rows = rows
        self._k = len(solution.centers)
        self._labels, reduced_distances = statistics.get_labels_and_reduced_distances()
        row_costs = reduced_distances * rows.weights
        self._farthest_rows = _find_argmax_by_label(row_costs, self._labels, self._k)
        self._centroids = WeightedCentroids(statistics.compute_means(), statistics.weights)
        projections = self._project_on_principal_directions(self._centroids.means)
        self._is_above_threshold, self._split_gains = self._find_best_splits(projections)
        self._singleton_gains = row_costs[self._farthest_rows]

    def split_and_merge(self, split_count: int) -> Array | None:
        """Split the `split_count` clusters with the highest gains, and merge back to k.

        Return the new means, or None if the merges only undo the splits.
        """
        k = self._k
        centroids, parents = self.split_clusters(split_count)
        means, merged_labels = centroids.merge_centroids(k)
        return None if len(np.unique(parents * k + merged_labels)) == k else means

    def split_clusters(self, split_count: int) -> tuple[WeightedCentroids, Array]:
        """Split the `split_count` clusters with the highest gains.

        Return the centroids of all parts and of the other clusters, and the cluster of each.
        """
        k = self._k
        gains = np.maximum(self._split_gains, self._singleton_gains)
        split = np.argsort(-gains, kind="stable")[:split_count]
        singletons = split[self._singleton_gains[split] > 0.25 * self._split_gains[split]]
        upper_labels = np.arange(k)
        upper_labels[split] = k + np.arange(len(split))
        labels = np.where(self._is_above_threshold, upper_labels[self._labels], self._labels)
        labels[self._farthest_rows[singletons]] = k + len(split) + np.arange(len(singletons))
        centroid_count = k + len(split) + len(singletons)
        centroids = WeightedCentroids.from_labels(self._rows, labels, centroid_count)
        parents = np.concatenate([np.arange(k), split, singletons])[centroids.weights > 0]
        return centroids.drop_empty(), parents

    def generate_exchanges(self) -> Iterator[Array]:
        """Yield the means after the cheapest merge and one split whose gain nearly offsets it.

        Both estimates assume that no other row is reassigned, so Lloyd iterations often turn such
        an exchange into a net gain.
        """
        costs = self._centroids.compute_merge_costs()
        kept, freed = np.unravel_index(costs.argmin(), costs.shape)
        best_splits = np.argsort(-self._split_gains, kind="stable")[:4]
        candidates = [cluster for cluster in best_splits if cluster not in (kept, freed)]
        for cluster in candidates[:2]:
            if self._split_gains[cluster] > _MIN_EXCHANGE_GAIN_RATIO * costs[kept, freed]:
                labels = np.where(self._labels == freed, kept, self._labels)
                labels[self._is_above_threshold & (self._labels == cluster)] = freed
                yield WeightedCentroids.from_labels(self._rows, labels, self._k).means

    def _project_on_principal_directions(self, means: Array) -> Array:
        """Return each row's coordinate on its cluster's principal direction (power iteration)."""
        rows = self._rows
        labels = as_contiguous_array(self._labels, np.int32)
        directions = to_dense(rows.points[self._farthest_rows]) - means
        for iteration in range(_POWER_ITERATIONS + 1):
            norms = np.sqrt(np.einsum("ij,ij->i", directions, directions))
            projections: Array = local_search.project_on_directions(
                *flatten_matrix(rows.points, keeps_float32=True), labels, directions
            )
            projections -= np.einsum("ij,ij->i", means, directions)[labels]
            projections /= np.where(norms > 0, norms, 1)[labels]
            if iteration < _POWER_ITERATIONS:
                weighted = projections * rows.weights
                directions = CompensatedSums(*means.shape).add(rows.points, labels, weighted).highs
                directions -= means * np.bincount(labels, weighted, self._k)[:, None]
        return projections

    def _find_best_splits(self, projections: Array) -> tuple[Array, Array]:
        """Return whether each row is above its cluster's best threshold, and each split's gain.

        The threshold is searched because a small cluster next to a large one separates far from
        their common mean.
        """
        k = self._k
        labels = self._labels
        weights = self._rows.weights
        weighted = weights * projections
        variances = np.bincount(labels, weighted * projections, k) / self._centroids.weights
        scales = _BINS_PER_SIGMA / np.sqrt(np.where(variances > 0, variances, 1))
        bins = projections * scales[labels] + _BIN_COUNT / 2
        bins = np.clip(bins, 0, _BIN_COUNT - 1).astype(np.int64)
        flat_bins = labels * _BIN_COUNT + bins
        lower_weights, lower_sums = (
            np.bincount(flat_bins, values, k * _BIN_COUNT).reshape(k, -1).cumsum(axis=1)
            for values in (weights, weighted)
        )
        # A split gains s^2 (1 / w1 + 1 / w2), where s is the sum of the projections on one side.
        total_weights = lower_weights[:, -1:]
        products = lower_weights * (total_weights - lower_weights)
        gains = lower_sums**2 * total_weights / np.where(products > 0, products, np.inf)
        return bins > gains.argmax(axis=1)[labels], gains.max(axis=1)


def _compute_squared_distances(points: Array) -> Array:
    """Return all pairwise squared distances, bit-identical under every BLAS kernel."""
    count, feature_count = points.shape
    if count * count * feature_count <= _MAX_DIRECT_TERMS:
        return DISTANCES["euclidean"].compute_reduced_distances(points, points)
    # Each row is rounded to so few bits that its dot products are exact in any summation order.
    bits = (53 - feature_count.bit_length()) // 2
    exponents = np.frexp(np.maximum(points.max(axis=1), -points.min(axis=1)))[1]
    units = np.ldexp(1.0, np.maximum(exponents, -400) - bits)[:, None]
    rounded = points / units
    np.rint(rounded, out=rounded)
    rounded *= units
    squared_distances: Array = rounded @ rounded.T
    squared_norms = squared_distances.diagonal().copy()
    squared_distances *= -2
    squared_distances += squared_norms[:, None] + squared_norms
    return np.maximum(squared_distances, 0, out=squared_distances)


def _find_argmax_by_label(values: Array, labels: Array, k: int) -> Array:
    maxima = np.full(k, -np.inf)
    np.maximum.at(maxima, labels, values)
    row_indices = np.flatnonzero(values == maxima[labels])
    argmax = np.zeros(k, np.int64)
    argmax[labels[row_indices]] = row_indices
    return argmax
