"""Running an algorithm's iterations under an assignment policy."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from centroidal.cluster.assignment import AssignmentAggregator
from centroidal.cluster.iteration import FARTHEST_ROW_COUNT, IterativeOptimizer, Solution
from centroidal.cluster.policy.boundary import (
    BoundaryAggregator,
    BoundaryStatistics,
    LabeledAggregator,
    get_cluster_statistics,
)
from centroidal.cluster.policy.constraints import Constraints
from centroidal.cluster.policy.labeling import RowLabeler, compute_row_keys
from centroidal.cluster.policy.resolution import Resolution
from centroidal.data.blocks import Block
from centroidal.data.dataset import BlockDataset
from centroidal.errors import InputError
from centroidal.kernels.nearest import NearestCenterIndex

# The rows that a pass collects per cluster under size limits, or per side of the threshold.
_ROWS_PER_CLUSTER = 256
_ROWS_PER_SIDE = 2048
_MIN_GROUP_SIZE = 16
_MAX_COLLECTED_VALUES = 1 << 23  # in the rows' features, and in their costs to all centers
_MAX_GROWTH = 8  # of these bounds, while passes with the same centers fail to meet the constraints
_MAX_COMPLETE_ROWS = 4096  # fewer rows are all collected
_MAX_REPEATED_PASSES = 40
_MAX_FAILED_ROUNDINGS = 2


class AssignmentPolicy:
    """The offsets and the trimming threshold of one run, which each pass corrects."""

    def __init__(self, constraints: Constraints, is_squared: bool, seed: int) -> None:
        self.constraints = constraints
        self.offsets = np.zeros(constraints.limits.bounds.shape[1]) if constraints.limits else None
        self.threshold = None if constraints.trim_weight is None else 0.0
        self._is_squared = is_squared
        self._seed = seed
        shape = (
            1 if self.threshold is None else 2,
            1 if self.offsets is None else len(self.offsets),
        )
        self._max_cutoffs = np.full(shape, np.inf)
        self._certain_keys = np.empty(0, np.uint64)
        self._repeat_count = 0

    def start_from(self, other: AssignmentPolicy) -> AssignmentPolicy:
        """Copy the offsets and the threshold of `other`, and return self."""
        self.offsets = other.offsets
        self.threshold = other.threshold
        # The cutoffs shrink in proportion to the density of the rows.
        row_ratio = other.constraints.row_count / self.constraints.row_count
        if self.offsets is not None and self.constraints.row_count > _MAX_COMPLETE_ROWS:
            self._max_cutoffs = other._max_cutoffs * min(4 * row_ratio, 1)
        return self

    def register_duplicates(self, sample_rows: Block) -> None:
        """Always collect the most repeated rows, since one of them can outweigh a correction."""
        counts = sample_rows.counts
        indices = np.argsort(-counts, kind="stable")[: _ROWS_PER_CLUSTER // 2]
        rows = sample_rows[indices[counts[indices] > 8 * np.median(counts)]]
        self._certain_keys = compute_row_keys(rows, self._seed, self.constraints.is_weighted)

    def create_aggregator(
        self, aggregator: LabeledAggregator, is_final: bool
    ) -> BoundaryAggregator:
        """Return the aggregator that runs `aggregator` under the current offsets and threshold.

        A pass that `is_final` or repeated collects more rows, so that it is more likely exact.
        """
        growth = min(2 ** (self._repeat_count + is_final), _MAX_GROWTH)
        group_size = self._compute_group_size(aggregator.center_index, growth)
        return BoundaryAggregator(
            aggregator,
            RowLabeler(aggregator.center_index, self._is_squared, self.offsets),
            self.constraints,
            self.threshold,
            group_size,
            self._max_cutoffs * growth,
            np.sort(self._certain_keys[: group_size // 2]),
            self._seed,
        )

    def resolve_pass(
        self, aggregator: BoundaryAggregator, result: BoundaryStatistics, is_final: bool
    ) -> Resolution | None:
        """Correct the pass. Return None if it must be repeated with the same centers.

        If `is_final`, only an exact resolution is returned.
        """
        resolution = None
        if result.boundary_rows.get_entries() is None:
            self._max_cutoffs = np.full_like(self._max_cutoffs, np.inf)
        else:
            resolution = Resolution(aggregator, result, is_final)
            self._update_state(resolution)
            if resolution.is_exact if is_final else resolution.is_usable:
                self._repeat_count = 0
                return resolution
        self._repeat_count += 1
        self._check_progress(resolution)
        return None

    def solve_assignment(self, blocks: BlockDataset, aggregator: LabeledAggregator) -> Resolution:
        """Repeat passes with the centers of `aggregator` until the assignment is exact."""
        while True:
            boundary_aggregator = self.create_aggregator(aggregator, is_final=True)
            [result] = blocks.aggregate_blocks([boundary_aggregator], "assign the rows")
            if resolution := self.resolve_pass(boundary_aggregator, result, is_final=True):
                return resolution

    def _compute_group_size(self, center_index: NearestCenterIndex, growth: int) -> int:
        k, feature_count = center_index.centers.shape
        row_count = self.constraints.row_count
        size, group_count, value_count = _ROWS_PER_SIDE, 2, min(feature_count, 4096)
        if self.offsets is not None:
            size, group_count, value_count = _ROWS_PER_CLUSTER, k, max(value_count, k)
        size //= 2 if self.constraints.is_estimate else 1
        size = max(min(size, _MAX_COLLECTED_VALUES // (group_count * value_count)), _MIN_GROUP_SIZE)
        size *= growth
        return row_count + 1 if row_count <= max(size * group_count, _MAX_COMPLETE_ROWS) else size

    def _update_state(self, resolution: Resolution) -> None:
        self.offsets = resolution.flow.offsets if resolution.flow else None
        self.threshold = resolution.threshold
        sample = resolution.sample
        # Aim slightly above a full group, or remove the bound if the group was far from full.
        center_index = resolution.aggregator.labeler.center_index
        fill_ratios = sample.group_sizes / self._compute_group_size(center_index, growth=1)
        is_bounded = (fill_ratios > 0.1) & (sample.cutoffs > 0)
        self._max_cutoffs = np.where(
            is_bounded, 1.1 * sample.cutoffs / np.maximum(fill_ratios, 0.1), np.inf
        )

    def _check_progress(self, resolution: Resolution | None) -> None:
        limits = self.constraints.limits
        is_unrounded = resolution is not None and resolution.is_optimal and not resolution.is_whole
        if limits and is_unrounded and self._repeat_count > _MAX_FAILED_ROUNDINGS:
            raise InputError(
                f"Found no assignment of whole rows that meets {limits.description}:"
                f" k={limits.bounds.shape[1]:,} clusters share {self.constraints.row_count:,} rows"
                f" with a weight of {self.constraints.total_weight:,.12g}. Widen the limits, or"
                " split the heaviest rows."
            )
        if self._repeat_count > _MAX_REPEATED_PASSES:
            description = limits.description if limits else "trim (--trim)"
            raise InputError(
                f"{_MAX_REPEATED_PASSES} passes found no assignment that meets {description}."
                " Relax that setting, or lower k."
            )


class PolicyRun(IterativeOptimizer):
    """Gives `optimizer` the statistics of a constrained assignment in place of the nearest one.

    While the centers move, an estimated correction suffices. On all rows, passes with the final
    centers then repeat until the assignment is exact.
    """

    def __init__(self, optimizer: IterativeOptimizer, policy: AssignmentPolicy) -> None:
        super().__init__()
        self.history = optimizer.history
        self.policy = policy
        self._optimizer = optimizer
        self._resolution: Resolution | None = None
        self._aggregator: BoundaryAggregator | None = None
        self._final_index: NearestCenterIndex | None = None  # of `optimizer.solution`
        self._stalled_pass_count = 0

    @property
    def resolution(self) -> Resolution:
        """The assignment of `solution`. Requires `has_solution`."""
        assert self._resolution is not None
        return self._resolution

    def create_aggregator(self) -> BoundaryAggregator:
        """Return the aggregator of the optimizer, or the one that evaluates its final centers."""
        aggregator: LabeledAggregator
        if self._optimizer.is_finished:
            assert self._final_index is not None
            aggregator = AssignmentAggregator(self._final_index, True, FARTHEST_ROW_COUNT)
        else:
            aggregator = cast(LabeledAggregator, self._optimizer.create_aggregator())
        self._aggregator = self.policy.create_aggregator(aggregator, self._optimizer.is_finished)
        return self._aggregator

    def update_state(self, statistics: Any) -> None:
        """Correct the pass, and advance the optimizer unless the pass must be repeated."""
        assert self._aggregator is not None
        optimizer = self._optimizer
        is_final = optimizer.is_finished
        resolution = self.policy.resolve_pass(self._aggregator, statistics, is_final)
        if resolution is None:
            return
        if not is_final:
            optimizer.update_state(resolution.statistics)
            self.converged = optimizer.converged
        cluster_statistics = get_cluster_statistics(resolution.statistics)
        is_solution = is_final or (
            optimizer.has_solution and optimizer.solution.statistics is cluster_statistics
        )
        is_accepted = resolution.is_exact or self.policy.constraints.is_estimate
        if is_solution:
            self._final_index = None if is_accepted else self._aggregator.labeler.center_index
        if is_solution and is_accepted:
            self._update_solution(optimizer.solution, resolution)
        if self._stalled_pass_count > 2:  # rounding to whole rows can make the cost cycle
            self.converged = self.is_finished = True
        elif optimizer.is_finished and self._final_index is None:
            self.is_finished = True

    def _update_solution(self, solution: Solution, resolution: Resolution) -> None:
        """Keep the lowest cost. A tie goes to the later centers, which are the clusters' means."""
        statistics = resolution.get_final_statistics()
        cost = statistics.compute_cost(resolution.aggregator.labeler.is_squared)
        if self.has_solution and cost > self.solution.cost * (1 + 1e-12):
            self._stalled_pass_count += resolution.is_exact
            return
        self._solution = replace(solution, statistics=statistics, cost=cost)
        self._resolution = resolution
