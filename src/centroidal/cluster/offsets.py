"""Assignment by cost plus a per-cluster offset, which is how size limits move the boundaries."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from centroidal.kernels import screening
from centroidal.kernels.distances import Distance
from centroidal.kernels.gemm import PANEL_SIZE, multiply_panels, pack_panels
from centroidal.kernels.matrix import Array, Matrix, as_contiguous_array, is_sparse, to_dense
from centroidal.kernels.nearest import NearestCenterIndex

# Point-center pairs per chunk. They should fit in the per-core cache.
_CHUNK_SCORES = 1 << 15
_SCREENING_CHUNK_SCORES = 1 << 16


def convert_to_costs(distance: Distance, reduced_distances: Array, is_squared: bool) -> Array:
    """Return the rows' unweighted terms of the objective: distances, or their squares."""
    return reduced_distances if is_squared else distance.from_reduced(reduced_distances)


class OffsetCenterIndex(NearestCenterIndex):
    """An index whose `find_nearest` minimizes the cost plus the center's entry of `offsets`.

    `offsets` has shape (k,), and the unit of the cost: a squared distance if `is_squared`. The
    returned reduced distances do not include it.
    """

    def __init__(self, index: NearestCenterIndex, offsets: Array, is_squared: bool) -> None:
        self._share_centers(index)
        self.offsets = offsets
        self.is_squared = is_squared

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"offsets": self.offsets, "is_squared": self.is_squared}

    def find_nearest(self, points: Matrix) -> tuple[Array, Array]:
        """Return each point's index into `centers` and its reduced distance, each of shape (n,)."""
        if not self.can_screen(points):
            return self._search_exactly(points)
        labels, distances, margins = self.screen_points(points)
        uncertain = np.flatnonzero(margins == 0)
        labels[uncertain], distances[uncertain] = self._search_exactly(points[uncertain])
        return labels, distances

    def can_screen(self, points: Matrix) -> bool:
        """Return whether the costs of `points` are linear in a dense matrix product."""
        return self._cost_factor is not None and not is_sparse(points)

    def screen_points(self, points: Array) -> tuple[Array, Array, Array]:
        """Return labels, their reduced distances and margins, from scores in float32.

        A margin is a lower bound on how much more any other center costs. The label is certain
        where it is positive, even if each cost is perturbed by a relative 2^-24.
        """
        assert self._cost_factor is not None
        row_count, feature_count = points.shape
        origin = self._dense_centers.mean(axis=0)
        centers = self._dense_centers - origin
        constants = np.einsum("ij,ij->i", centers, centers)
        max_constant = constants.max() + np.abs(self.offsets).max() / self._cost_factor
        rows = np.zeros((-(-row_count // PANEL_SIZE) * PANEL_SIZE, feature_count), np.float32)
        labels = np.empty(len(rows), np.int32)
        best, second = np.empty((2, len(rows)), np.float32)
        with np.errstate(all="ignore"):  # an overflow gives a margin of 0
            constants = (constants + self.offsets / self._cost_factor).astype(np.float32)
            factors = (-2 * centers).astype(np.float32)
            np.subtract(points, origin, out=rows[:row_count])
            for chunk in self._split_rows(len(rows), _SCREENING_CHUNK_SCORES):
                scores = np.empty((len(factors), len(rows[chunk])), np.float32)
                panels = np.empty((scores.shape[1] // PANEL_SIZE, feature_count, PANEL_SIZE), "f4")
                pack_panels(rows[chunk], panels)
                multiply_panels(factors, panels, None, None, scores)
                screening.find_two_lowest(
                    scores, constants, best[chunk], second[chunk], labels[chunk]
                )
            labels = labels[:row_count]
            distances = self._compute_assigned_distances(points, labels)[:, 0]
            # A score's error is at most (feature_count + 4) 2^-24 (|x|^2 + 2 max_constant), and
            # |x|^2 <= 2 (distance + max_constant). The constant 1e-36 covers underflow.
            magnitudes = distances + 2 * max_constant
            errors = (feature_count + 8) * (2.0**-22 * magnitudes + 1e-36)
            margins = self._cost_factor * ((second - best)[:row_count] - errors)
        return labels, distances, np.where((margins > 0) & (magnitudes < 1e37), margins, 0.0)

    def generate_reduced_distances(self, points: Matrix) -> Iterator[tuple[slice, Array]]:
        """Yield chunks of `points`, each with its distances to all centers, shape (k, size)."""
        for chunk in self._split_rows(points.shape[0], _CHUNK_SCORES):
            rows = points[chunk]
            if is_sparse(rows):
                distances = self._compute_sparse_distances(rows, np.zeros(rows.shape[0], np.int32))
                yield chunk, as_contiguous_array(distances.T)
            else:
                yield chunk, self.distance.compute_reduced_distances(self._dense_centers, rows)

    def _split_rows(self, row_count: int, score_count: int) -> list[slice]:
        size = PANEL_SIZE * min(128, max(2, score_count // len(self.offsets) // PANEL_SIZE))
        return [slice(start, start + size) for start in range(0, row_count, size)]

    def _search_exactly(self, points: Matrix) -> tuple[Array, Array]:
        order = np.arange(len(self.offsets), dtype=np.int32) if self.order is None else self.order
        offsets = self.offsets[order]
        labels = np.empty(points.shape[0], np.int32)
        distances = np.empty(points.shape[0])
        for chunk, reduced_distances in self.generate_reduced_distances(points):
            costs = convert_to_costs(self.distance, reduced_distances[order], self.is_squared)
            best, second = np.empty((2, costs.shape[1]))
            screening.find_two_lowest(costs, offsets, best, second, labels[chunk])
            labels[chunk] = order[labels[chunk]]
            distances[chunk] = reduced_distances[labels[chunk], np.arange(costs.shape[1])]
        return labels, distances

    @cached_property
    def _cost_factor(self) -> float | None:
        """The cost per unit of squared Euclidean distance, or None if it is not proportional."""
        one, two = convert_to_costs(self.distance, np.array([1.0, 2.0]), self.is_squared)
        return float(one) if self.distance.is_euclidean and two == 2 * one else None

    @cached_property
    def _compute_assigned_distances(self) -> Callable[[Matrix, Array], Array]:
        return self.distance.create_grouped_distance_function(
            self._dense_centers, len(self.offsets)
        )

    @cached_property
    def _dense_centers(self) -> Array:
        return to_dense(self.centers)

    @cached_property
    def _compute_sparse_distances(self) -> Callable[[Matrix, Array], Array]:
        return self.distance.create_grouped_distance_function(self._dense_centers, 1)
