"""The k-means search for large k, which runs on the executors.

1. The driver's sample is divided into about sqrt(k) cells, and one pass measures them.
2. Each cell gets a share of the centers. A hash sample of its rows is shuffled to one task, which
   clusters it and splits some clusters once more.
3. The centroids of all cells are merged down to k. That corrects the shares, and joins the parts of
   a cluster that a cell boundary has cut.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from centroidal.cluster.assignment import (
    AssignmentAggregator,
    ClusterStatistics,
    create_center_index,
)
from centroidal.cluster.initialization import pad_centers
from centroidal.cluster.iteration import FARTHEST_ROW_COUNT, InsufficientRowsError, Solution
from centroidal.cluster.kmeans.graph_merge import merge_nearest_centroids
from centroidal.cluster.kmeans.local_search import LocalSearch
from centroidal.cluster.kmeans.split_merge import ClusterSplits, WeightedCentroids
from centroidal.cluster.preparation import PreparedDataset
from centroidal.data.blocks import Block
from centroidal.data.dataset import use_single_thread
from centroidal.data.preprocessing import Preprocessor
from centroidal.data.sampling import TopKAccumulator, estimate_row_bytes
from centroidal.kernels.blas import limit_blas_threads
from centroidal.kernels.distances import normalize_rows
from centroidal.kernels.hashing import hash_rows
from centroidal.kernels.matrix import Array, split_by_label, to_dense
from centroidal.kernels.nearest import NearestCenterIndex

log = logging.getLogger("centroidal")

_COARSE_ROWS_PER_CELL = 128
_VARIANCE_SAMPLE_SIZE = 8192
_MIN_EXPLAINED_SHARE = 0.04
_ROWS_PER_CENTER = 64
_MAX_CELL_VALUES = 1 << 26
_SPLIT_SHARE = 0.5  # of a cell's clusters


@dataclass(frozen=True)
class _CellSolver:
    """A `KeyedTask` from the sampled raw rows of a cell to its centroids."""

    preprocessor: Preprocessor
    center_counts: Array  # by cell
    sampling_fractions: Array
    seed: tuple[int, ...]
    input_bytes: int
    nbytes: int

    def __call__(self, cell: int, blocks: list[Block]) -> WeightedCentroids:
        distinct_rows = TopKAccumulator(None, 0)  # sorts them independently of the partitioning
        rows = Block.concatenate(blocks)
        distinct_rows.add_rows(rows, np.zeros(len(rows)))
        entries = distinct_rows.get_entries()
        assert entries is not None
        rows = self.preprocessor.transform_block(entries.rows)
        rows = replace(rows, weights=rows.weights / self.sampling_fractions[cell])
        rng = np.random.default_rng([*self.seed, cell])
        k = int(self.center_counts[cell])
        with use_single_thread(), limit_blas_threads():
            return _cluster_cell(rows, self.preprocessor, k, rng)


class TwoLevelSearch:
    """Finds initial centers for the large values of k of one dataset. They share the cells."""

    def __init__(self, dataset: PreparedDataset) -> None:
        self._dataset = dataset
        self._preprocessor = dataset.preprocessor
        self._settings = dataset.request.settings

    @cached_property
    def cell_index(self) -> NearestCenterIndex:
        """The index whose nearest center is a row's cell."""
        dataset = self._dataset
        cell_count = math.isqrt(dataset.request.k_values[-1])
        rng = dataset.create_rng(cell_count)
        rows = dataset.sample.draw_priority_sample(_COARSE_ROWS_PER_CELL * cell_count, rng)
        centers = _find_solution(rows, self._preprocessor, cell_count, rng).centers
        return create_center_index(self._preprocessor, centers)

    @cached_property
    def has_informative_cells(self) -> bool:
        """Whether the cells explain enough variance for a cluster to lie in only a few of them.

        They do not for wide rows with equal variance in all directions.
        """
        rows = self._dataset.sample.draw_priority_sample(
            _VARIANCE_SAMPLE_SIZE, self._dataset.create_rng()
        )
        cells, _ = self.cell_index.find_nearest(rows.points)
        cell_cost, total_cost = (
            _compute_cost(rows, labels) for labels in (cells, np.zeros_like(cells))
        )
        return cell_cost <= (1 - _MIN_EXPLAINED_SHARE) * total_cost

    def find_centers(self, k: int, restart: int) -> Array:
        """Return `k` centers. If the sample has too few distinct rows, some are copies."""
        dataset = self._dataset
        solver = self._create_cell_solver(k, restart)
        route_rows = partial(_route_rows, self.cell_index, solver.sampling_fractions, solver.seed)
        results = dataset.blocks.map_partitions(route_rows).reduce_by_key(solver, "solve the cells")
        log.info("Solved %d cells for k=%s", len(results), f"{k:,}")
        parts = [results.pop(cell) for cell in sorted(results)]
        farthest_rows = self._cell_statistics.farthest_rows
        if farthest_rows and (farthest := farthest_rows.get_entries()):  # the sample may omit them
            parts.append(WeightedCentroids(to_dense(farthest.rows.points), farthest.rows.weights))
        centroids = WeightedCentroids(
            np.concatenate([part.means for part in parts]),
            np.concatenate([part.weights for part in parts]),
        )
        del parts
        means = merge_nearest_centroids(centroids, k, dataset.blocks)
        if self._preprocessor.distance.center_type == "unit":
            means = normalize_rows(means if means.any(axis=1).all() else means[means.any(axis=1)])
        return means if len(means) == k else pad_centers(means, k)

    @cached_property
    def _cell_statistics(self) -> ClusterStatistics:
        aggregator = AssignmentAggregator(
            self.cell_index, False, FARTHEST_ROW_COUNT, self._settings.seed
        )
        return self._dataset.blocks.aggregate_blocks([aggregator], "measure the cells")[0]

    def _create_cell_solver(self, k: int, restart: int) -> _CellSolver:
        dataset = self._dataset
        statistics = dataset.feature_statistics
        feature_count = self.cell_index.centers.shape[1]
        sizes = np.maximum(self._cell_statistics.sizes, 1)
        distinct_count = dataset.dataset_statistics.sketch.estimate_distinct_count()
        distinct_sizes = sizes * min(1.0, distinct_count / statistics.weighted_row_count)
        fractions = np.minimum(
            min(1.0, _ROWS_PER_CENTER * k / distinct_count),
            _MAX_CELL_VALUES / feature_count / distinct_sizes,
        )
        # With c centers, a cell's cost falls as c^(-2/d). These shares minimize the total.
        shares = self._cell_statistics.squared_distances ** (feature_count / (feature_count + 2))
        return _CellSolver(
            self._preprocessor,
            _allocate_centers(k, shares, np.ceil(distinct_sizes * fractions)),
            fractions,
            (self._settings.seed % 2**64, k, restart),
            int((sizes * fractions).sum() * estimate_row_bytes(statistics)),
            int(8 * (1 + _SPLIT_SHARE) * k * feature_count),
        )


def _compute_cost(rows: Block, labels: Array) -> float:
    """Return the weighted sum of squared distances to the means of `labels`."""
    residuals = (
        rows.points - WeightedCentroids.from_labels(rows, labels, labels.max() + 1).means[labels]
    )
    return float(np.einsum("i,ij,ij->", rows.weights, residuals, residuals))


def _allocate_centers(k: int, shares: Array, limits: Array) -> Array:
    """Return a count for each cell, in proportion to its share and from 1 up to its limit."""
    counts = np.zeros(len(shares))
    is_uncapped = shares > 0
    while is_uncapped.any():
        remaining_count = k - counts[~is_uncapped].sum()
        counts[is_uncapped] = remaining_count * (shares[is_uncapped] / shares[is_uncapped].sum())
        if not (counts > limits).any():
            break
        is_uncapped &= counts < limits
        counts = np.minimum(counts, limits)
    return np.maximum(np.rint(counts), 1).astype(np.int64)


def _route_rows(
    cell_index: NearestCenterIndex, fractions: Array, seed: tuple[int, ...], blocks: Iterable[Block]
) -> Iterator[tuple[int, Block]]:
    """Yield the raw rows of each cell whose hash is within the cell's sampling fraction."""
    hash_seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
    for block in blocks:
        cells, _ = cell_index.find_nearest(block.points)
        is_sampled = block.weights > 0
        if fractions.min() < 1:
            is_sampled &= hash_rows(block.values, hash_seed) <= fractions[cells] * 2.0**64
        rows = Block(block.values, block.values, block.weights, block.counts)
        for cell, indices in split_by_label(np.where(is_sampled, cells, -1)):
            yield cell, rows[indices]


def _find_solution(
    rows: Block, preprocessor: Preprocessor, k: int, rng: np.random.Generator
) -> Solution:
    """Return `k` clusters of `rows`, or one for each distinct point if there are fewer."""
    try:
        return LocalSearch(rows, preprocessor, k, rng, True).create_quick_solution()
    except InsufficientRowsError as error:
        return _find_solution(rows, preprocessor, error.distinct_count, rng)


def _cluster_cell(
    rows: Block, preprocessor: Preprocessor, k: int, rng: np.random.Generator
) -> WeightedCentroids:
    """Return the centroids of `k` clusters of `rows`, after `_SPLIT_SHARE` of them are split."""
    split_count = math.ceil(_SPLIT_SHARE * k)
    if len(rows) <= k + split_count:
        return WeightedCentroids(rows.points, rows.weights)
    solution = _find_solution(rows, preprocessor, k, rng)
    return ClusterSplits(rows, solution).split_clusters(split_count)[0]
