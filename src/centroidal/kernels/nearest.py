"""Exact nearest-center assignment under any distance.

`NearestCenterIndex` is the entry point for training and prediction. It selects a backend:

- `tiles`: dense points and the squared Euclidean distance, for many centers, a subset of them, or
  several neighbors.
- `screening`: the same for few centers, and for sparse points.
- `pairwise`: dense points under any other distance.

A backend must return the labels of an exact float64 search, where the first center in `order` wins
a tie, so that a model does not depend on the hardware or on the partitioning. Its state belongs in
a `cached_property`: these are not pickled, so each executor builds its own.

`tests/kernels/test_nearest.py` checks the labels against a naive search.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from centroidal.kernels import screening
from centroidal.kernels.distances import Distance
from centroidal.kernels.gemm import PANEL_SIZE, QuantizedMatrix
from centroidal.kernels.matrix import (
    Array,
    Matrix,
    argsort_rows,
    compress_if_sparse,
    flatten_matrix,
    is_sparse,
    split_by_label,
    to_dense,
)
from centroidal.kernels.pairwise import compute_squared_norms
from centroidal.kernels.tiles import TiledSearch

# Point-center scores per chunk. They should fit in the per-core cache.
_BRUTE_FORCE_CHUNK_SCORES = 1 << 17
# Larger for screening, whose matrix product is efficient only with many points per chunk.
_SCREENING_CHUNK_SCORES = 1 << 19
# From either size, one chunk's centers or scores no longer fit in the per-core cache.
_MIN_TILED_K = 1 << 14
_MIN_TILED_VALUES = 1 << 20
_MIN_TILED_CENTERS_PER_NEIGHBOR = 32
_MAX_SCANNED_NEIGHBORS = 16  # for more, a sort is faster than one scan per neighbor


class NearestCenterIndex:
    """An index of centers for exact nearest-center queries.

    Args:
        distance: The distance measure.
        centers: The centers as points, shape (k, feature_count).
        sort_keys: One row per center. A tie goes to the center whose row sorts first
            lexicographically or, if None, to the center with the lowest index.
    """

    def __init__(
        self, distance: Distance, centers: Matrix, sort_keys: Matrix | None = None
    ) -> None:
        self.distance = distance
        self.centers = centers
        self.order = None if sort_keys is None else argsort_rows(sort_keys).astype(np.int32)

    def __getstate__(self) -> dict[str, object]:
        return {
            "distance": self.distance,
            "centers": compress_if_sparse(self.centers),
            "order": self.order,
        }

    def find_nearest(self, points: Matrix) -> tuple[Array, Array]:
        """Return each point's index into `centers` and its reduced distance, each of shape (n,)."""
        k, feature_count = self.centers.shape
        if self._supports_tiles(points) and (
            k >= _MIN_TILED_K or k * feature_count >= _MIN_TILED_VALUES
        ):
            neighbors, distances = self.find_neighbors(points, 1)
            return neighbors[:, 0], distances[:, 0]
        labels = np.zeros(points.shape[0], np.int32)
        distances = np.empty(points.shape[0])
        if is_sparse(points):
            self._search_sparse(points, labels, distances)
        elif self.distance.is_euclidean:
            self._search_dense(to_dense(points, keeps_float32=True), labels, distances)
        else:
            self._search_brute_force(points, labels, distances)
        return labels if self.order is None else self.order.take(labels), distances

    def find_neighbors(self, points: Matrix, count: int) -> tuple[Array, Array]:
        """Return the `count` nearest centers and their reduced distances, shape (n, count).

        `count` must not exceed k.
        """
        order = self._search_order
        if self._supports_tiles(points) and len(order) >= _MIN_TILED_CENTERS_PER_NEIGHBOR * count:
            points = to_dense(points, keeps_float32=True)
            neighbors = self._tiled_search.find_neighbors(points, order, count)
            distances = [self._compute_distances(points, labels.copy()) for labels in neighbors.T]
            return neighbors, np.column_stack(distances)
        row_count = points.shape[0]
        columns = np.empty((row_count, count), np.intp)
        reduced_distances = np.empty((row_count, count))
        chunk_size = max(16, _BRUTE_FORCE_CHUNK_SCORES // len(order))
        for start in range(0, row_count, chunk_size):
            chunk = slice(start, start + chunk_size)
            scores = self._compute_all_distances(
                points[chunk], np.zeros(len(columns[chunk]), np.int32)
            )
            columns[chunk] = _find_lowest_columns(scores, count)
            reduced_distances[chunk] = np.take_along_axis(scores, columns[chunk], axis=1)
        return order[columns], reduced_distances

    def _share_centers(self, index: NearestCenterIndex) -> None:
        """Initialize a subclass from `index`, without sorting its centers again."""
        self.distance, self.centers, self.order = index.distance, index.centers, index.order

    def _supports_tiles(self, points: Matrix) -> bool:
        return self.distance.is_euclidean and not is_sparse(points)

    def _compute_distances(self, points: Array, labels: Array) -> Array:
        distances = np.empty(len(labels))
        screening.compute_assigned_distances(points, self._dense_centers, labels, distances)
        return distances

    def _search_sparse(self, points: Matrix, labels: Array, distances: Array) -> None:
        screening.search_sparse(
            flatten_matrix(points),
            self._sorted_centers,
            self._exact_squared_norms,
            self._sparse_float32_centers,
            labels,
            distances,
        )

    def _search_dense(self, points: Array, labels: Array, distances: Array) -> None:
        centers = self._sorted_centers
        target_chunk_size = min(256, len(points), _SCREENING_CHUNK_SCORES // len(centers))
        chunk_size = PANEL_SIZE * max(1, -(-target_chunk_size // PANEL_SIZE))
        labeled_count = screening.search_dense(
            points,
            centers,
            self._dense_float32_centers,
            self._quantized_centers,
            chunk_size,
            labels,
            distances,
        )
        if labeled_count < len(points):
            # int16 is too imprecise for these centers: use float32 from now on.
            self._quantized_centers = None
            remaining = slice(labeled_count, None)
            self._search_dense(points[remaining], labels[remaining], distances[remaining])

    def _search_brute_force(self, points: Array, labels: Array, distances: Array) -> None:
        centers = self._sorted_centers
        chunk_size = min(512, max(16, _BRUTE_FORCE_CHUNK_SCORES // len(centers)))
        zero_norms = np.zeros(len(centers))
        for start in range(0, len(points), chunk_size):
            chunk = slice(start, start + chunk_size)
            scores = self.distance.compute_reduced_distances(centers, points[chunk])
            screening.find_two_lowest(
                scores, zero_norms, distances[chunk], np.empty(chunk_size), labels[chunk]
            )

    @cached_property
    def _tiled_search(self) -> TiledSearch:
        return TiledSearch(self._dense_centers)

    @cached_property
    def _compute_all_distances(self) -> Callable[[Matrix, Array], Array]:
        return self.distance.create_grouped_distance_function(self.centers[self._search_order], 1)

    @cached_property
    def _search_order(self) -> Array:
        k = self.centers.shape[0]
        return np.arange(k, dtype=np.int32) if self.order is None else self.order

    @cached_property
    def _dense_centers(self) -> Array:
        return to_dense(self.centers)

    @cached_property
    def _sorted_centers(self) -> Array:
        return to_dense(self.centers if self.order is None else self.centers[self.order])

    @cached_property
    def _exact_squared_norms(self) -> Array:
        return compute_squared_norms(self._sorted_centers)

    @cached_property
    def _dense_float32_centers(self) -> screening.Float32Centers:
        centers = self._sorted_centers
        return screening.create_float32_centers(centers, screening.compute_origin(centers))

    @cached_property
    def _quantized_centers(self) -> QuantizedMatrix | None:
        return screening.quantize_centers(self._dense_float32_centers)

    @cached_property
    def _sparse_float32_centers(self) -> screening.Float32Centers:
        origin = np.zeros(self.centers.shape[1])
        centers = screening.create_float32_centers(self._sorted_centers, origin, "F")
        return centers._replace(factors=centers.factors.T)


class RestrictedCenterIndex(NearestCenterIndex):
    """An index that compares a dense point only with the centers that its cell lists.

    Args:
        index: The centers, under a Euclidean distance.
        cell_index: A point's cell is its nearest center in this index.
        is_listed: Shape (cell_count, k). Each cell lists at least one center.
    """

    def __init__(
        self, index: NearestCenterIndex, cell_index: NearestCenterIndex, is_listed: Array
    ) -> None:
        self._share_centers(index)
        self.cell_index = cell_index
        self.is_listed = is_listed

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"cell_index": self.cell_index, "is_listed": self.is_listed}

    def find_nearest(self, points: Matrix) -> tuple[Array, Array]:
        """Return each point's nearest listed center and its reduced distance."""
        cells, _ = self.cell_index.find_nearest(points)
        points = to_dense(points, keeps_float32=True)
        labels = np.empty(len(points), np.int32)
        for cell, indices in split_by_label(cells):
            neighbors = self._tiled_search.find_neighbors(points[indices], self._lists[cell], 1)
            labels[indices] = neighbors[:, 0]
        return labels, self._compute_distances(points, labels)

    @cached_property
    def _lists(self) -> list[Array]:
        order = self._search_order
        return [order[is_listed[order]] for is_listed in self.is_listed]


def _find_lowest_columns(scores: Array, count: int) -> Array:
    """Return the columns of each row's `count` lowest scores, in stable ascending order."""
    if count > _MAX_SCANNED_NEIGHBORS:
        return np.argsort(scores, axis=1, kind="stable")[:, :count]
    remaining = np.minimum(scores, np.finfo(float).max)
    columns = np.empty((len(scores), count), np.intp)
    for rank in range(count):
        columns[:, rank] = remaining.argmin(axis=1)
        remaining[np.arange(len(scores)), columns[:, rank]] = np.inf
    return columns
