"""Initial centers: k-means++ sampling and the other values of `initMode`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from centroidal.data.blocks import Block
from centroidal.data.dataset import BlockDataset, LocalDataset
from centroidal.data.sampling import TopKAccumulator
from centroidal.kernels.distances import Distance
from centroidal.kernels.matrix import Array, Matrix, to_dense
from centroidal.kernels.nearest import NearestCenterIndex

if TYPE_CHECKING:
    from centroidal.cluster.preparation import PreparedDataset


class KMeansPlusPlusSampler:
    """Samples centers from rows on the driver, computing distances on all its cores."""

    def __init__(self, block: Block, distance: Distance) -> None:
        self.block = block
        self.distance = distance
        self.dataset = LocalDataset.from_block(block)

    def find_nearest(self, centers: Matrix) -> tuple[Array, Array]:
        """Return the index of each row's nearest center, and the reduced distance to it."""
        center_index = NearestCenterIndex(self.distance, centers)
        assignments = self.dataset.map_items(
            lambda block: center_index.find_nearest(block.points), self.dataset.blocks
        )
        labels, reduced_distances = zip(*assignments, strict=True)
        return np.concatenate(labels), np.concatenate(reduced_distances)

    def sample_indices(
        self,
        count: int,
        rng: np.random.Generator,
        reduced_distances: Array | None = None,
        round_count: int = 0,
    ) -> Array:
        """Return the indices of `count` rows drawn by k-means++; fewer if too few are distinct.

        `reduced_distances` are those to the existing centers, if any. With a `round_count`, the
        rows are drawn in about that many batches, each of which takes one matrix product.
        """
        indices = np.empty(0, np.int64)
        while len(indices) < count:
            is_batched = reduced_distances is not None and round_count
            batch_size = -(-count // round_count) if is_batched else 1
            weights = self.block.weights
            if reduced_distances is not None:
                is_distinct = reduced_distances > self.distance.resolution
                weights = weights * np.where(is_distinct, reduced_distances, 0.0)
            batch = sample_weighted(weights, min(batch_size, count - len(indices)), rng)
            if len(batch) == 0:
                break
            indices = np.append(indices, batch)
            if len(indices) < count:
                _, batch_distances = self.find_nearest(self.block.points[batch])
                if reduced_distances is None:
                    reduced_distances = batch_distances
                else:
                    reduced_distances = np.minimum(reduced_distances, batch_distances)
        return indices

    def get_points(self, indices: Array) -> Array:
        """Return the rows at `indices` as dense points."""
        return to_dense(self.block.points[indices])


def sample_weighted(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw `count` indices in proportion to `weights`, and return the distinct ones."""
    cumulative = np.cumsum(weights)
    if not cumulative[-1] > 0:
        return np.empty(0, np.int64)
    return np.unique(cumulative.searchsorted((1 - rng.random(count)) * cumulative[-1]))


def pad_centers(centers: Array, k: int) -> Array:
    """Repeat the first center up to `k`. The copies get no rows, so a full pass relocates them."""
    return np.concatenate([centers, np.repeat(centers[:1], k - len(centers), axis=0)])


def initialize_centers(dataset: PreparedDataset, k: int, restart: int) -> Array:
    """Return `k` centers for the `initMode` "first", "k-means++", "random" or "range"."""
    init_mode = dataset.request.settings.init_mode
    rng = dataset.create_rng(k, restart)
    sampler = KMeansPlusPlusSampler(dataset.sample.rows, dataset.preprocessor.distance)
    if init_mode == "first":
        return pad_centers(select_first_rows(dataset.blocks, k), k)
    if init_mode == "k-means++":
        indices = sampler.sample_indices(k, rng, round_count=0 if k <= 256 else 256)
        return pad_centers(sampler.get_points(indices), k)
    if init_mode == "random":
        order = np.argsort(rng.exponential(size=len(sampler.block)) / sampler.block.weights)
        return pad_centers(sampler.get_points(order[:k]), k)
    return _sample_bounding_box(dataset, k, rng)


def _sample_bounding_box(dataset: PreparedDataset, k: int, rng: np.random.Generator) -> Array:
    preprocessor = dataset.preprocessor
    moments = dataset.feature_statistics.moments
    assert moments is not None
    low, high = to_dense(preprocessor.encode_rows(np.stack(moments.get_bounds())))
    if preprocessor.category_counts is not None:
        is_numeric = np.repeat(
            preprocessor.category_counts < 0, np.abs(preprocessor.category_counts)
        )
        low, high = np.where(is_numeric, low, 0.0), np.where(is_numeric, high, 1.0)
    return preprocessor.transform_centers(low + (high - low) * rng.random((k, len(low))))


@dataclass(frozen=True)
class _FirstRowsAggregator:
    k: int
    nbytes = 1 << 20

    def start(self) -> TopKAccumulator:
        return TopKAccumulator(self.k, 0)

    def add(self, accumulator: TopKAccumulator, block: Block) -> None:
        assert block.positions is not None
        # Spark's row ids are (partition << 33) + the index in the partition: exact in float64.
        accumulator.add_rows(block, -block.positions.astype(np.float64))


def select_first_rows(blocks: BlockDataset, k: int) -> Array:
    """Return the points of the first `k` distinct rows, in one pass."""
    entries = blocks.aggregate_blocks([_FirstRowsAggregator(k)], "first rows")[0].get_entries()
    assert entries is not None
    return to_dense(entries.rows.points)
