"""Samples and top-k lists of distinct rows that do not depend on partitioning or row order.

Rows are sampled by their hash keys. Equal rows share a key, so they are included or excluded
together. A heavy hitter, a row with a large fraction of the total weight, is always included.
Otherwise a value that fills 90% of a table would be either absent from the sample or dominate it.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from centroidal.data.blocks import Block, PackedBlock
from centroidal.data.dataset import BlockDataset
from centroidal.data.preprocessing import Preprocessor
from centroidal.data.statistics import DatasetStatistics, FeatureStatistics
from centroidal.kernels.hashing import hash_rows
from centroidal.kernels.matrix import Array, rank_within_groups
from centroidal.kernels.summation import CompensatedSums

_MAX_COLLECTED_SAMPLE_BYTES = 160 << 20  # a larger sample is merged on the executors


@dataclass(frozen=True)
class TopKEntries:
    """The rows of a `TopKAccumulator`, each with its hash key, score and group."""

    rows: Block
    keys: Array
    scores: Array
    groups: Array
    weight_residuals: Array  # the low parts of the compensated weights

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, indices: Array) -> TopKEntries:
        columns = (self.keys, self.scores, self.groups, self.weight_residuals)
        return TopKEntries(self.rows[indices], *(column[indices] for column in columns))


class TopKAccumulator:
    """The `size` highest-scoring distinct rows of each group, or all if `size` is None.

    Ties are broken by key. Equal rows are merged into one with their total weight, total count and
    lowest id.
    """

    def __init__(self, size: int | None, seed: int, group_count: int = 1) -> None:
        self._size = size
        self._seed = seed
        self._thresholds = np.full(group_count, np.finfo(float).min)  # excludes a score of -inf
        self._parts: list[TopKEntries] = []
        self._compacted_count = self._pending_count = 0

    def add_rows(
        self, block: Block, scores: Array, groups: Array | None = None, keys: Array | None = None
    ) -> None:
        """Consider the rows of `block`. Rows with a score of -inf or zero weight are ignored.

        `keys` identify equal rows. By default they are the hashes of the values.
        """
        row_indices = np.flatnonzero(
            scores >= (self._thresholds[0] if groups is None else self._thresholds[groups])
        )
        row_indices = row_indices[block.weights[row_indices] > 0]
        if len(row_indices):
            rows = block[row_indices]
            row_groups = (
                np.zeros(len(row_indices), np.int32) if groups is None else groups[row_indices]
            )
            keys = hash_rows(rows.values, self._seed) if keys is None else keys[row_indices]
            residuals = np.zeros(len(row_indices))
            self._extend([TopKEntries(rows, keys, scores[row_indices], row_groups, residuals)])

    def merge(self, other: TopKAccumulator) -> None:
        """Accumulate the rows of `other` in place."""
        self._extend(other._parts)

    def get_entries(self) -> TopKEntries | None:
        """Return the entries sorted by group, descending score and key, or None if there are none.

        If `size` is None, they are sorted by key alone.
        """
        if self._pending_count:
            self._compact()
        return self._parts[0] if self._parts else None

    def __getstate__(self) -> dict[str, object]:
        self.get_entries()
        return self.__dict__

    def _extend(self, parts: list[TopKEntries]) -> None:
        self._parts += parts
        self._pending_count += sum(map(len, parts))
        if self._pending_count > max(self._compacted_count, self._size or 1 << 17):
            self._compact()

    def _compact(self) -> None:
        """Merge equal rows, and keep only the top rows of each group."""
        parts = self._parts
        self._parts = []
        rows = Block.concatenate([part.rows for part in parts])
        columns = [(part.keys, part.scores, part.groups, part.weight_residuals) for part in parts]
        entries = TopKEntries(rows, *map(np.concatenate, zip(*columns, strict=True)))
        del parts
        order = _argsort_entries(entries)
        keys = entries.keys[order]
        is_first = np.append(True, keys[1:] != keys[:-1])
        first_indices = order[is_first]
        distinct_indices = np.cumsum(is_first) - 1
        totals = CompensatedSums(len(first_indices), 1)
        totals.add(np.ones((len(order), 1)), distinct_indices, rows.weights[order])
        totals.lows[:, 0] += np.bincount(distinct_indices, entries.weight_residuals[order])
        weights = totals.get_totals()[:, 0]
        weight_residuals = totals.highs[:, 0] - weights + totals.lows[:, 0]
        counts = np.bincount(distinct_indices, rows.counts[order])
        top_indices = self._select_top(entries.scores[first_indices], entries.groups[first_indices])
        top_entries = entries[first_indices[top_indices]]
        rows = replace(top_entries.rows, weights=weights[top_indices], counts=counts[top_indices])
        self._parts = [
            replace(top_entries, rows=rows, weight_residuals=weight_residuals[top_indices])
        ]
        self._compacted_count = len(top_indices)
        self._pending_count = 0

    def _select_top(self, scores: Array, groups: Array) -> Array:
        if self._size is None:
            return np.arange(len(scores))
        order = np.lexsort((-scores, groups))
        ranks = rank_within_groups(groups[order])
        last_indices = order[ranks == self._size - 1]
        self._thresholds[groups[last_indices]] = scores[last_indices]
        return order[ranks < self._size]


def _argsort_entries(entries: TopKEntries) -> Array:
    """Return the order by key. Equal rows sort by descending score, then by id."""
    order = np.argsort(entries.keys)
    keys = entries.keys[order]
    scores = entries.scores[order]
    ids = entries.rows.ids
    is_duplicate = keys[1:] == keys[:-1]
    if not is_duplicate.any() or (ids is None and (scores[1:] == scores[:-1])[is_duplicate].all()):
        return order
    columns = {"key": entries.keys, "score": -entries.scores} | ({} if ids is None else {"id": ids})
    sort_keys = [(name, "ascending") for name in columns]
    return np.asarray(pc.sort_indices(pa.table(columns), sort_keys)).astype(np.int64)


@dataclass(frozen=True)
class Sample:
    """A weighted sample of distinct rows.

    Attributes:
        rows: The rows, with weights and counts scaled to represent the whole dataset.
        keys: The hash key of each row.
        is_certain: Per row, whether it was included with certainty and so represents only itself.
        is_complete: Whether the sample has every row of positive weight.
    """

    rows: Block
    keys: Array
    is_certain: Array
    is_complete: bool

    @staticmethod
    def from_rows(rows: Block) -> Sample:
        """Return a subsample's `rows` as an incomplete sample."""
        return Sample(rows, hash_rows(rows.values, 0), np.zeros(len(rows), bool), is_complete=False)

    def __getitem__(self, indices: Array) -> Sample:
        """Return the sample of the dataset that remains when all other rows are excluded."""
        return Sample(
            self.rows[indices], self.keys[indices], self.is_certain[indices], self.is_complete
        )

    def add_farthest_rows(self, farthest_rows: TopKEntries | None) -> Sample:
        """Return the sample plus the rows of a full pass that are farthest from their centers."""
        if farthest_rows is None or self.is_complete:
            return self
        other_indices = np.flatnonzero(~np.isin(self.keys, farthest_rows.keys))
        return Sample(
            Block.concatenate([self.rows[other_indices], farthest_rows.rows]),
            np.concatenate([self.keys[other_indices], farthest_rows.keys]),
            np.concatenate([self.is_certain[other_indices], np.ones(len(farthest_rows), bool)]),
            is_complete=False,
        )

    def calibrate_weights(self, labels: Array, cluster_weights: Array) -> Sample:
        """Return the sample reweighted so that each cluster has its weight from a full pass."""
        row_weights = self.rows.weights
        k = len(cluster_weights)
        certain_weights = np.bincount(labels, row_weights * self.is_certain, k)
        estimated_weights = np.bincount(labels, row_weights * ~self.is_certain, k)
        target_weights = np.maximum(cluster_weights - certain_weights, 1e-6 * estimated_weights)
        factors = target_weights / np.where(estimated_weights > 0, estimated_weights, 1)
        rows = replace(
            self.rows, weights=row_weights * np.where(self.is_certain, 1.0, factors[labels])
        )
        return replace(self, rows=rows)

    def draw_priority_sample(self, size: int, rng: np.random.Generator) -> Block:
        """Draw `size` rows with unbiased weights (priority sampling: Duffield, Lund, Thorup)."""
        rows = self.rows
        if len(rows) <= size:
            return rows
        priorities = rows.weights / (1 - rng.random(len(rows)))
        order = np.argpartition(-priorities, size)
        selected = rows[np.sort(order[:size])]
        weights = np.maximum(selected.weights, priorities[order[size]])
        return replace(
            selected, weights=weights, counts=selected.counts * weights / selected.weights
        )


@dataclass(frozen=True)
class _SampleAggregator:
    feature_count: int
    seed: int
    max_key: np.uint64
    heavy_hitter_keys: Array
    nbytes: int

    def start(self) -> TopKAccumulator:
        return TopKAccumulator(None, self.seed)

    def add(self, accumulator: TopKAccumulator, packed: PackedBlock) -> None:
        if packed.values.shape[1] == self.feature_count:
            keys = hash_rows(packed.values, self.seed)
            is_selected = keys <= self.max_key
            if len(self.heavy_hitter_keys):
                indices = self.heavy_hitter_keys.searchsorted(keys)
                is_selected |= self.heavy_hitter_keys.take(indices, mode="clip") == keys
            accumulator.add_rows(packed.to_block(), np.where(is_selected, 0.0, -np.inf))


def draw_sample(
    dataset: BlockDataset,
    dataset_statistics: DatasetStatistics,
    feature_statistics: FeatureStatistics,
    size: int,
    seed: int,
) -> Sample:
    """Draw about `size` raw rows in one pass: the heavy hitters, and those with the lowest keys.

    `dataset` holds `PackedBlock`s, and `seed` must be the seed of `dataset_statistics`.
    """
    sketch = dataset_statistics.sketch
    distinct_count = max(sketch.estimate_distinct_count(), 1)
    heavy_fraction = 2 / size
    # The margin covers the estimation error of the sketch and the sampling variance.
    sampling_fraction = min(1.0, (1.08 * size + 5 * size**0.5 + 10) / distinct_count)
    max_key = np.uint64(min(int(sampling_fraction * 2**64), 2**64 - 1))
    heavy_hitter_keys = (
        sketch.get_heavy_hitter_candidates(heavy_fraction)
        if sampling_fraction < 1
        else np.empty(0, np.uint64)
    )
    # A task's partial result is small if rows are distinct, and can be the whole sample if rows
    # repeat.
    duplicates_per_row = feature_statistics.weighted_row_count / distinct_count - 1
    nbytes = int(min(size, distinct_count) * estimate_row_bytes(feature_statistics))
    if nbytes <= _MAX_COLLECTED_SAMPLE_BYTES:
        nbytes = int(nbytes * min(1.0, duplicates_per_row)) if duplicates_per_row > 0.1 else 0
    aggregator = _SampleAggregator(
        feature_statistics.feature_count, seed, max_key, heavy_hitter_keys, nbytes
    )
    entries = dataset.aggregate_blocks([aggregator], "sample")[0].get_entries()
    assert entries is not None
    rows = entries.rows
    keys = entries.keys
    if len(entries) <= size and rows.counts.sum() == feature_statistics.weighted_row_count:
        return Sample(rows, keys, np.ones(len(entries), bool), is_complete=True)
    is_heavy = sketch.identify_heavy_hitters(keys, rows.weights, heavy_fraction)
    is_sampled = ~is_heavy & (keys <= max_key)
    selected_indices = np.flatnonzero(
        is_heavy | (is_sampled & (np.cumsum(is_sampled) <= size - is_heavy.sum()))
    )
    rows = rows[selected_indices]
    is_heavy = is_heavy[selected_indices]
    weights = _scale_to_total(rows.weights, is_heavy, feature_statistics.total_weight)
    counts = _scale_to_total(rows.counts, is_heavy, feature_statistics.weighted_row_count)
    return Sample(
        replace(rows, weights=weights, counts=counts),
        keys[selected_indices],
        is_heavy,
        is_complete=False,
    )


def _scale_to_total(values: Array, is_certain: Array, total: float) -> Array:
    sampled_total = values[~is_certain].sum()
    factor = max(1.0, (total - values[is_certain].sum()) / sampled_total) if sampled_total else 1.0
    return np.where(is_certain, values, values * factor)


def transform_sample(
    sample: Sample, preprocessor: Preprocessor, keeps_float32: bool = False
) -> Sample:
    """Return `sample` with its points, without the rows on which the distance is undefined."""
    points, valid_indices = preprocessor.transform_rows(sample.rows.values, keeps_float32)
    rows = replace(sample.rows, points=points)
    sample = replace(sample, rows=rows)
    return sample if valid_indices is None else sample[valid_indices]


def estimate_row_bytes(feature_statistics: FeatureStatistics) -> float:
    """Return the average storage size of a raw row."""
    if feature_statistics.is_sparse:
        entries_per_row = max(
            1.0, feature_statistics.stored_value_count / feature_statistics.row_count
        )
        return entries_per_row * (feature_statistics.itemsize + 4)  # plus an int32 index
    return feature_statistics.feature_count * feature_statistics.itemsize
