"""Statistics of the first pass (row counts, invalid rows, moments), and weighted quartiles."""

from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from centroidal.data.blocks import Block, PackedBlock
from centroidal.data.invalid_rows import InvalidRowCounts
from centroidal.data.vectors import MAX_DENSIFIED_FEATURE_COUNT
from centroidal.errors import InputError
from centroidal.kernels.hashing import KeySketch, hash_rows
from centroidal.kernels.matrix import Array, get_stored_values, is_sparse, to_dense
from centroidal.kernels.summation import ColumnMoments, CompensatedSums

MAX_MOMENT_FEATURES = 1 << 22  # moments take 72 bytes per feature


@dataclass
class FeatureStatistics:
    """Statistics of the valid rows that have one feature count."""

    feature_count: int
    moments: ColumnMoments | None
    row_count: int = 0
    weighted_row_count: int = 0  # rows of positive weight
    sparse_row_count: int = 0
    stored_value_count: int = 0  # for sparse rows, only the stored entries
    itemsize: int = 4
    weight_sum: CompensatedSums = field(default_factory=lambda: CompensatedSums(1, 1))
    _used_columns: list[Array] = field(default_factory=list)

    @property
    def total_weight(self) -> float:
        """The total weight of the rows."""
        return float(self.weight_sum.get_totals()[0, 0])

    @property
    def is_sparse(self) -> bool:
        """Whether to treat the dataset as sparse. See MAX_DENSIFIED_FEATURE_COUNT."""
        return self.sparse_row_count == self.row_count or (
            self.sparse_row_count > 0 and self.feature_count > MAX_DENSIFIED_FEATURE_COUNT
        )

    def get_used_columns(self) -> Array:
        """Return the sorted indices of the columns with a nonzero value. Requires `is_sparse`."""
        is_used = np.zeros(self.feature_count, bool)
        for columns in self._used_columns:
            is_used[columns] = True
        self._used_columns = [np.flatnonzero(is_used).astype(np.int32)]
        return self._used_columns[0]

    def add(self, packed: PackedBlock, weights: Array) -> None:
        """Accumulate the rows of `packed` with their `weights`."""
        values = packed.values
        self.row_count += len(weights)
        self.weighted_row_count += int(np.count_nonzero(weights))
        self.stored_value_count += get_stored_values(values).size
        self.itemsize = max(self.itemsize, values.dtype.itemsize)
        terms = np.array([float(len(weights))]) if packed.weights is None else weights
        self.weight_sum.add(np.ones((len(terms), 1)), np.zeros(len(terms)), terms)
        if self.moments:
            self.moments.add(values, weights)
        if is_sparse(values):
            self.sparse_row_count += len(weights)
            self._record_used_columns(values.indices[values.data != 0])
        elif self.feature_count > MAX_DENSIFIED_FEATURE_COUNT:
            self._record_used_columns(np.flatnonzero(values.any(axis=0)))

    def _record_used_columns(self, columns: Array) -> None:
        self._used_columns.append(columns)
        if len(self._used_columns) > 32:
            self.get_used_columns()

    def merge(self, other: FeatureStatistics) -> None:
        """Accumulate the statistics of `other` in place."""
        self.row_count += other.row_count
        self.weighted_row_count += other.weighted_row_count
        self.sparse_row_count += other.sparse_row_count
        self.stored_value_count += other.stored_value_count
        self.itemsize = max(self.itemsize, other.itemsize)
        self.weight_sum.merge(other.weight_sum)
        if self.moments and other.moments:
            self.moments.merge(other.moments)
        for columns in other._used_columns:
            self._record_used_columns(columns)

    def __getstate__(self) -> dict[str, object]:
        if len(self._used_columns) > 1:
            self.get_used_columns()
        return self.__dict__


@dataclass
class DatasetStatistics:
    """The result of the first pass: statistics per feature count, invalid rows and a key sketch."""

    by_feature_count: dict[int, FeatureStatistics] = field(default_factory=dict)
    invalid_rows: InvalidRowCounts = field(default_factory=InvalidRowCounts)
    invalid_weights: InvalidRowCounts = field(default_factory=InvalidRowCounts)
    sketch: KeySketch = field(default_factory=KeySketch)

    @property
    def row_count(self) -> int:
        """The number of input rows, including skipped ones."""
        return self.invalid_rows.skipped_row_count + sum(
            feature_statistics.row_count for feature_statistics in self.by_feature_count.values()
        )

    def merge(self, other: DatasetStatistics) -> None:
        """Accumulate the statistics of `other` in place."""
        for feature_count, statistics in other.by_feature_count.items():
            if self.by_feature_count.setdefault(feature_count, statistics) is not statistics:
                self.by_feature_count[feature_count].merge(statistics)
        self.invalid_rows.merge(other.invalid_rows)
        self.invalid_weights.merge(other.invalid_weights)
        self.sketch.merge(other.sketch)

    def select_majority_feature_count(self, column: str) -> FeatureStatistics | None:
        """Return the statistics of the most frequent feature count, or None if no row is valid.

        Rows with any other feature count are recorded as invalid under `column`.
        """
        candidates = sorted(
            self.by_feature_count.values(),
            key=lambda statistics: (-statistics.row_count, -statistics.feature_count),
        )
        for minority in candidates[1:]:
            expected_count = candidates[0].feature_count
            example = f"an array of length {minority.feature_count} instead of {expected_count}"
            self.invalid_rows.record_invalid_values(column, minority.row_count, example)
            self.invalid_rows.skipped_row_count += self.by_feature_count.pop(
                minority.feature_count
            ).row_count
        return candidates[0] if candidates else None


@dataclass(frozen=True)
class StatisticsAggregator:
    """An `Aggregator` of `DatasetStatistics` over `PackedBlock`s."""

    seed: int
    computes_moments: bool  # only scaling, imputation and some initializations need them
    nbytes = 1 << 20

    def start(self) -> DatasetStatistics:
        return DatasetStatistics()

    def add(self, dataset_statistics: DatasetStatistics, packed: PackedBlock) -> None:
        dataset_statistics.invalid_rows.merge(packed.invalid_rows)
        dataset_statistics.invalid_weights.merge(packed.invalid_weights)
        row_count, feature_count = packed.values.shape
        if row_count == 0:
            return
        if feature_count not in dataset_statistics.by_feature_count:
            if self.computes_moments and feature_count > MAX_MOMENT_FEATURES:
                raise InputError(
                    f"Scaling and imputation accept up to {MAX_MOMENT_FEATURES:,} features, but the"
                    f" rows have {feature_count:,}. Disable them, or hash into fewer features."
                )
            dataset_statistics.by_feature_count[feature_count] = FeatureStatistics(
                feature_count, ColumnMoments(feature_count) if self.computes_moments else None
            )
        weights = packed.to_block().weights
        dataset_statistics.by_feature_count[feature_count].add(packed, weights)
        keys = hash_rows(packed.values, self.seed)
        included = slice(None) if packed.weights is None else weights > 0
        dataset_statistics.sketch.add(keys[included], weights[included])


def compute_quartiles(block: Block, fill_values: Array) -> Array:
    """Return the quartiles of each raw column, shape (3, feature_count).

    NaN counts as the column's entry of `fill_values`. For integer weights, the result equals
    `numpy.percentile` of the repeated rows.
    """
    values = block.values
    weights = block.weights
    total_weight = weights.sum()
    # The weight of one observation. The lower limit keeps it above the total's rounding error.
    unit_weight = max(min(1.0, (weights / block.counts).min()), 1e-12 * total_weight)
    columns = np.arange(values.shape[1])
    if is_sparse(values):  # a column that is zero in more than 75% of the rows has zero quartiles
        entry_weights = np.repeat(weights, np.diff(values.indptr))
        nonzero_weights = np.bincount(values.indices, entry_weights, values.shape[1])
        columns = np.flatnonzero(nonzero_weights > (total_weight - unit_weight) / 4)
        values = sparse.csc_array(values)
    quartiles = np.zeros((3, values.shape[1]))
    for column in columns:
        column_values = to_dense(values[:, [column]]).ravel()
        column_values = np.where(np.isnan(column_values), fill_values[column], column_values)
        order = np.argsort(column_values, kind="stable")
        quartiles[:, column] = _interpolate_quartiles(
            column_values[order], weights[order], unit_weight
        )
    return quartiles


def _interpolate_quartiles(sorted_values: Array, weights: Array, unit_weight: float) -> list[float]:
    """Average the quantile function over a window of `unit_weight` at each quartile."""
    cumulative_weights = np.cumsum(weights)
    quartiles = []
    for start in np.array([0.25, 0.5, 0.75]) * (cumulative_weights[-1] - unit_weight):
        first, last = cumulative_weights.searchsorted([start, start + unit_weight])
        overlaps = np.diff(
            np.minimum(cumulative_weights[first : last + 1], start + unit_weight), prepend=start
        )
        values = sorted_values[first : last + 1]
        quartiles.append(values[-1] + np.average(values - values[-1], weights=overlaps))
    return quartiles
