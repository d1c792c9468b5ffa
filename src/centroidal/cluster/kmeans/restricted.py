"""Lloyd's algorithm for large k, in which most passes compare a row with few centers.

An exact pass records which centers win rows in each cell of the two-level search. The following
restricted passes compare a row only with the centers that its cell lists. A run ends with an exact
pass, so its labels, sizes and cost are exact.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from centroidal.cluster.assignment import AssignmentAggregator, ClusterStatistics
from centroidal.cluster.kmeans.lloyd import Lloyd, LloydOptions
from centroidal.data.blocks import Block
from centroidal.data.preprocessing import Preprocessor
from centroidal.kernels.matrix import Array, Matrix
from centroidal.kernels.nearest import NearestCenterIndex, RestrictedCenterIndex

_MIN_LISTED_SHARE = 1 / 128  # of a center's rows, for a cell to list that center
# An exact pass moves some rows that the restricted passes could not, so it gets this multiple of
# `tol`. With a `tol` of 0 or a shift threshold, it must meet the same criterion as they do.
_EXACT_TOLERANCE_FACTOR = 10
_MAX_ROUND_COUNT = 4  # of restricted passes; all later passes are exact


@dataclass
class _CellStatistics(ClusterStatistics):
    cell_sizes: Matrix = None  # sparse, shape (cell_count, k): each center's rows in each cell

    def merge(self, other: ClusterStatistics) -> None:
        assert isinstance(other, _CellStatistics)
        super().merge(other)
        self.cell_sizes += other.cell_sizes


@dataclass(frozen=True, kw_only=True)
class _CellCountingAggregator(AssignmentAggregator):
    cell_index: NearestCenterIndex

    def start(self) -> _CellStatistics:
        shape = (len(self.cell_index.centers), len(self.center_index.centers))
        return _CellStatistics(**vars(super().start()), cell_sizes=sparse.csr_array(shape))

    def add(self, statistics: ClusterStatistics, block: Block) -> None:
        assert isinstance(statistics, _CellStatistics)
        labels, _ = self.assign_block(statistics, block)
        cells, _ = self.cell_index.find_nearest(block.points)
        shape = statistics.cell_sizes.shape
        statistics.cell_sizes += sparse.csr_array((block.counts, (cells, labels)), shape)


class RestrictedLloyd(Lloyd):
    """Alternates one exact pass with restricted passes until they converge."""

    def __init__(
        self,
        centers: Array,
        preprocessor: Preprocessor,
        options: LloydOptions,
        cell_index: NearestCenterIndex,
    ) -> None:
        super().__init__(centers, preprocessor, options)
        self._cell_index = cell_index
        self._tol = options.tol
        self._round_count = 0
        self._is_listed: Array | None = None  # None if the next pass is exact

    def create_aggregator(self) -> AssignmentAggregator:
        """Return the aggregator of an exact or a restricted pass."""
        aggregator = super().create_aggregator()
        if self._is_listed is None:
            return _CellCountingAggregator(**vars(aggregator), cell_index=self._cell_index)
        index = RestrictedCenterIndex(aggregator.center_index, self._cell_index, self._is_listed)
        return replace(aggregator, center_index=index)

    def update_state(self, statistics: ClusterStatistics) -> None:
        """Update the centers, and select the kind of the next pass."""
        is_exact = isinstance(statistics, _CellStatistics)
        is_verification = is_exact and len(self.history) > 0
        tol = self._tol * (_EXACT_TOLERANCE_FACTOR if is_verification else 1)
        self._options = replace(self._options, tol=tol)
        super().update_state(statistics)
        if isinstance(statistics, _CellStatistics):
            if self._round_count < _MAX_ROUND_COUNT:
                self._round_count += 1
                self._is_listed = _select_listed_centers(statistics)
        elif self.is_finished:
            self._visited_states.clear()  # a cycle through restricted passes is not convergence
            self.is_finished = self.converged = False
            self._is_last_pass = len(self.history) >= self._options.max_iter
            self._is_listed = None
        if self._is_last_pass:
            self._is_listed = None
        if self._is_listed is not None:  # an empty cluster's center has moved to an unknown cell
            self._is_listed[:, statistics.weights == 0] = True


def _select_listed_centers(statistics: _CellStatistics) -> Array:
    """Return a mask of shape (cell_count, k). Each cell lists at least its largest cluster."""
    entries = statistics.cell_sizes.tocoo()
    is_large = entries.data >= _MIN_LISTED_SHARE * statistics.sizes[entries.col]
    is_listed = np.zeros(entries.shape, bool)
    is_listed[entries.row[is_large], entries.col[is_large]] = True
    is_listed[np.arange(len(is_listed)), statistics.cell_sizes.argmax(axis=1)] = True
    return is_listed
