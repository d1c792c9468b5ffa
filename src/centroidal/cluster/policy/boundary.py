"""The pass of an assignment policy: the algorithm's statistics, and the rows near a boundary.

A row's margin is the change of an offset, or of the trimming threshold, that would reassign it.
Each cluster collects a priority sample (Duffield, Lund and Thorup 2007) by margin / hash: every row
with a margin below some cutoff, and other rows with a probability proportional to cutoff / margin.
The driver can therefore correct a small imbalance exactly, and estimate a larger correction.
"""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from centroidal.cluster.assignment import ClusterStatistics
from centroidal.cluster.policy.constraints import Constraints
from centroidal.cluster.policy.labeling import RowLabeler, compute_row_keys
from centroidal.data.blocks import Block
from centroidal.data.sampling import TopKAccumulator, TopKEntries
from centroidal.kernels.matrix import Array
from centroidal.kernels.nearest import NearestCenterIndex
from centroidal.kernels.summation import CompensatedSums

_OUTLIER_ROW_COUNT = 32  # the farthest rows, for the report
_PRIORITY_BITS = 26
_THINNING = 2  # of the rows beyond the cutoff, which leaves more of the sample within it


class LabeledAggregator(Protocol):
    """An algorithm's aggregator that accepts the labels of a policy."""

    @property
    def center_index(self) -> NearestCenterIndex:
        """The centers of the pass."""

    @property
    def nbytes(self) -> int:
        """The estimated size of one partial result."""

    def start(self) -> Any:
        """Return empty statistics: `ClusterStatistics`, or an object with `cluster_statistics`."""

    def add_assigned(self, statistics: Any, block: Block, labels: Array, reduced: Array, /) -> None:
        """Add rows with the given labels and reduced distances."""

    def add_sums(self, statistics: Any, block: Block, labels: Array, reduced: Array, /) -> None:
        """Like `add_assigned`, but update only sums. Negative weights and counts remove rows."""


def get_cluster_statistics(statistics: Any) -> ClusterStatistics:
    """Return the `ClusterStatistics` within the result of a `LabeledAggregator`."""
    cluster_statistics: ClusterStatistics = getattr(statistics, "cluster_statistics", statistics)
    return cluster_statistics


@dataclass
class BoundaryStatistics:
    """The result of one pass."""

    statistics: Any  # the algorithm's. A trimmed row counts in the sizes, but has no weight
    trimmed_weights: CompensatedSums  # (k, 1)
    boundary_rows: TopKAccumulator
    farthest_rows: TopKAccumulator | None  # including the trimmed rows

    def merge(self, other: BoundaryStatistics) -> None:
        """Add the statistics of another partition."""
        self.statistics.merge(other.statistics)
        self.trimmed_weights.merge(other.trimmed_weights)
        self.boundary_rows.merge(other.boundary_rows)
        if self.farthest_rows and other.farthest_rows:
            self.farthest_rows.merge(other.farthest_rows)


@dataclass(frozen=True)
class BoundarySample:
    """The distinct rows that a pass collected.

    Attributes:
        rows: The rows, each with the total weight and count of its duplicates.
        keys: The hash of each row.
        is_trimmed: Whether the pass trimmed the row.
        scales: The inverse of the row's inclusion probability, rounded to an integer.
        cutoffs: For each group, a lower bound on the margins of the rows that were not collected.
            It has a row for the kept rows, and one for any trimmed rows. It has a column per
            cluster under size limits, and otherwise one column.
        group_sizes: The number of collected rows in each group, with the shape of `cutoffs`.
    """

    rows: Block
    keys: Array
    is_trimmed: Array
    scales: Array
    cutoffs: Array
    group_sizes: Array


@dataclass(frozen=True)
class BoundaryAggregator:
    """Runs an algorithm's aggregator with the labels and weights of a policy.

    Attributes:
        aggregator: The algorithm's aggregator.
        labeler: Assigns the rows.
        constraints: The constraints on the rows.
        threshold: The perturbed cost above which a row is trimmed, or None without trimming.
        group_size: The maximum number of rows to collect per group.
        max_cutoffs: Upper bounds for `BoundarySample.cutoffs`. They spare tasks from sorting rows
            that other tasks' rows would displace.
        certain_keys: The sorted keys of rows with many duplicates, which are always collected.
        seed: The seed of the keys.
    """

    aggregator: LabeledAggregator
    labeler: RowLabeler
    constraints: Constraints
    threshold: float | None
    group_size: int
    max_cutoffs: Array
    certain_keys: Array
    seed: int

    @property
    def nbytes(self) -> int:
        """The estimated size of one partial result."""
        feature_count = min(self.aggregator.center_index.centers.shape[1], 4096)
        row_count = min(self.group_size * self.max_cutoffs.size, self.constraints.row_count)
        return int(self.aggregator.nbytes + 8 * row_count * (feature_count + 6))

    def start(self) -> BoundaryStatistics:
        """Return empty statistics."""
        has_outliers = self.threshold is not None and not self.constraints.is_estimate
        return BoundaryStatistics(
            self.aggregator.start(),
            CompensatedSums(self.aggregator.center_index.centers.shape[0], 1),
            TopKAccumulator(self.group_size, self.seed, self.max_cutoffs.size),
            TopKAccumulator(_OUTLIER_ROW_COUNT, self.seed) if has_outliers else None,
        )

    def add(self, result: BoundaryStatistics, block: Block) -> None:
        """Add `block` to `result`."""
        keys = compute_row_keys(block, self.seed, self.constraints.is_weighted)
        factors = self._compute_priority_factors(block, keys)
        labels, reduced_distances, margins = self.labeler.assign_rows(
            block.points, keys, self.max_cutoffs.max(axis=0), factors
        )
        groups = labels if self.constraints.limits else np.zeros_like(labels)
        kept = block
        if self.threshold is not None:
            costs = self.labeler.compute_trim_costs(reduced_distances, keys)
            is_trimmed = costs > self.threshold
            margins = np.minimum(margins, np.abs(costs - self.threshold))
            groups = groups + np.int32(self.max_cutoffs.shape[1]) * is_trimmed
            kept = replace(block, weights=np.where(is_trimmed, 0.0, block.weights))
            weights = block.weights[is_trimmed]
            result.trimmed_weights.add(np.ones((len(weights), 1)), labels[is_trimmed], weights)
        self.aggregator.add_assigned(result.statistics, kept, labels, reduced_distances)
        if result.farthest_rows:
            result.farthest_rows.add_rows(block, reduced_distances)
        priorities = margins * factors
        scores = np.where(priorities <= self.max_cutoffs.take(groups), -priorities, -np.inf)
        result.boundary_rows.add_rows(block, scores, groups, keys)

    def _compute_priority_factors(self, block: Block, keys: Array) -> Array:
        """Return factors in [0, 1]. The rows with the lowest margin x factor are collected."""
        factors = np.minimum(_convert_to_uniform(keys), 1)
        if self.constraints.is_weighted or self.constraints.is_estimate:
            mean_weight = self.constraints.total_weight / self.constraints.row_count
            factors /= np.maximum(block.weights / mean_weight, 1)
        if len(self.certain_keys):
            indices = self.certain_keys.searchsorted(keys)
            factors[self.certain_keys.take(indices, mode="clip") == keys] = 0
        return factors

    def create_sample(self, entries: TopKEntries) -> BoundarySample:
        """Return the sample of the merged `entries` of `boundary_rows`."""
        shape = self.max_cutoffs.shape
        group_sizes = np.bincount(entries.groups, minlength=self.max_cutoffs.size)
        last_priorities = -entries.scores[group_sizes.cumsum() - 1]
        cutoffs = np.where(group_sizes < self.group_size, self.max_cutoffs.ravel(), last_priorities)
        margins = -entries.scores / np.minimum(_convert_to_uniform(entries.keys), 1)
        row_cutoffs = cutoffs[entries.groups]
        scales = np.divide(
            _THINNING * margins, row_cutoffs, out=np.ones(len(entries)), where=margins > row_cutoffs
        )
        return BoundarySample(
            entries.rows,
            entries.keys,
            entries.groups >= shape[1],
            np.rint(scales),
            cutoffs.reshape(shape),
            group_sizes.reshape(shape),
        )


def _convert_to_uniform(keys: Array) -> Array:
    """Return values in (0, _THINNING] from bits that hardly affect the costs' perturbation."""
    bits = (keys.view(np.int64) >> 11) & ((1 << _PRIORITY_BITS) - 1)
    return (bits + 1) * (_THINNING * 2.0**-_PRIORITY_BITS)
