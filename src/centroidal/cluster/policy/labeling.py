"""Labeling rows by costs that a hash of each row perturbs, so that distinct rows never tie.

Discrete data can have millions of distinct rows on one boundary. An offset or a threshold could
move only all of them or none. With the perturbation, it moves any number.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from centroidal.cluster.offsets import OffsetCenterIndex, convert_to_costs
from centroidal.data.blocks import Block
from centroidal.kernels import screening
from centroidal.kernels.hashing import hash_rows
from centroidal.kernels.matrix import Array, Matrix
from centroidal.kernels.nearest import NearestCenterIndex
from centroidal.kernels.transport import perturb_costs

PERTURBATION = 2.0**-26  # the largest relative increase of a cost
_SEED_OFFSET = 0x51ED  # makes the keys independent of those that select the driver's sample
# The cost below which the perturbation is absolute, under a distance without a unit. There,
# distinct rows can be at distance zero from a center.
_UNITLESS_COST_FLOOR = 1e-3


class RowLabels(NamedTuple):
    """The assignment of rows. Each array has the shape (row_count,)."""

    labels: Array
    reduced_distances: Array
    margins: Array  # how much more the second-best center costs; infinite without size limits


def compute_row_keys(block: Block, seed: int, is_weighted: bool) -> Array:
    """Return a hash of each row's values and, if `is_weighted`, of its weight."""
    keys = hash_rows(block.values, seed + _SEED_OFFSET)
    if is_weighted:
        keys ^= hash_rows((block.weights / block.counts)[:, None], seed)
    return keys


@dataclass(frozen=True)
class RowLabeler:
    """Labels rows by `center_index`, or with `offsets` by the perturbed cost plus the offset."""

    center_index: NearestCenterIndex
    is_squared: bool  # whether the cost is a squared distance
    offsets: Array | None

    def assign_rows(
        self,
        points: Matrix,
        keys: Array,
        cutoffs: Array | None = None,
        factors: Array | None = None,
    ) -> RowLabels:
        """Return the assignment of `points`, whose hashes are `keys`.

        With `cutoffs`, shape (k,), and per-row `factors`, a margin may be only a lower bound if
        its product with the factor exceeds the cutoff of the row's cluster.
        """
        if self.offsets is None:
            return RowLabels(*self.center_index.find_nearest(points), np.full(len(keys), np.inf))
        if cutoffs is None or np.isinf(cutoffs).all() or not self._offset_index.can_screen(points):
            return self._assign_exactly(points, keys)
        result = RowLabels(*self._offset_index.screen_points(points))
        result.margins[:] -= PERTURBATION * self._cost_floor
        indices = np.flatnonzero(result.margins * factors <= cutoffs.take(result.labels))
        exact = self._assign_exactly(points[indices], keys[indices])
        for column, exact_column in zip(result, exact, strict=True):
            column[indices] = exact_column
        return result

    def _assign_exactly(self, points: Matrix, keys: Array) -> RowLabels:
        assert self.offsets is not None
        labels = np.empty(len(keys), np.int32)
        reduced_distances, best, second = np.empty((3, len(keys)))
        for chunk, distances, costs in self._generate_costs(points, keys):
            screening.find_two_lowest(
                costs, self.offsets, best[chunk], second[chunk], labels[chunk]
            )
            reduced_distances[chunk] = distances[labels[chunk], np.arange(costs.shape[1])]
        return RowLabels(labels, reduced_distances, second - best)

    def compute_cost_matrix(self, points: Matrix, keys: Array) -> tuple[Array, Array]:
        """Return the reduced distances and the perturbed costs, each of shape (row_count, k)."""
        shape = (len(keys), self.center_index.centers.shape[0])
        reduced_distances, costs = np.empty(shape), np.empty(shape)
        for chunk, chunk_distances, chunk_costs in self._generate_costs(points, keys):
            reduced_distances[chunk] = chunk_distances.T
            costs[chunk] = chunk_costs.T
        return reduced_distances, costs

    def compute_trim_costs(self, reduced_distances: Array, keys: Array) -> Array:
        """Return the perturbed costs by which trimming ranks rows, shape (row_count,)."""
        return self._perturb(reduced_distances[None], np.ones(1), keys)[0, :]

    def _generate_costs(self, points: Matrix, keys: Array) -> Iterator[tuple[slice, Array, Array]]:
        center_factors = self.center_ranks / len(self.center_ranks)
        for chunk, distances in self._offset_index.generate_reduced_distances(points):
            yield chunk, distances, self._perturb(distances, center_factors, keys[chunk])

    def _perturb(self, reduced_distances: Array, center_factors: Array, keys: Array) -> Array:
        return perturb_costs(
            convert_to_costs(self.center_index.distance, reduced_distances, self.is_squared),
            center_factors,
            (keys >> np.uint64(11)).view(np.int64) * (PERTURBATION * 2.0**-53),
            self._cost_floor,
        )

    @cached_property
    def center_ranks(self) -> Array:
        """Each center's rank in the order that breaks ties, which a rerun reproduces."""
        order = self.center_index.order
        return np.arange(self.center_index.centers.shape[0]) if order is None else np.argsort(order)

    @property
    def _cost_floor(self) -> float:
        distance = self.center_index.distance
        is_unitless = distance.center_type in ("unit", "inexact") or distance.is_range_normalized
        return _UNITLESS_COST_FLOOR if is_unitless else 0.0

    @cached_property
    def _offset_index(self) -> OffsetCenterIndex:
        assert self.offsets is not None
        return OffsetCenterIndex(self.center_index, self.offsets, self.is_squared)
