"""The driver's half of an assignment policy: correcting a pass so that it meets the constraints."""

from dataclasses import replace
from typing import Any

import numpy as np

from centroidal.cluster.assignment import ClusterStatistics
from centroidal.cluster.policy.boundary import (
    BoundaryAggregator,
    BoundarySample,
    BoundaryStatistics,
    get_cluster_statistics,
)
from centroidal.cluster.policy.flow import Flow, Portions, center_offsets, solve_flow
from centroidal.cluster.policy.labeling import PERTURBATION
from centroidal.cluster.policy.rounding import RoundingProblem
from centroidal.kernels.matrix import Array, to_dense

# An estimated correction of more than this share of the weight is too noisy to move the centers.
_MAX_ESTIMATED_SHARE = 0.1
# Likewise if the threshold falls by more than this factor: gross outliers may remain in the sums.
_MAX_THRESHOLD_RATIO = 2


class Resolution:
    """The assignment that meets the constraints for the centers of one pass.

    It reassigns the collected rows by a minimum-cost flow, then trims them, and corrects the pass's
    statistics for the rows that changed.

    Attributes:
        statistics: The algorithm's corrected statistics.
        trimmed_weights: The trimmed weight of each cluster, shape (k,).
        flow: The solution under size limits, else None.
        threshold: The highest perturbed cost of a row that is not trimmed, or None.
        max_distance: With trimming, the distance of that row.
        is_optimal: Whether the rows that were not collected provably keep their assignment.
        is_whole: Whether no single row is split between clusters.
        is_usable: Whether `statistics` are accurate enough to move the centers.
        labels: The cluster of each collected row in the pass.
        portions: The assignment of the collected rows.
    """

    def __init__(
        self, aggregator: BoundaryAggregator, result: BoundaryStatistics, is_final: bool
    ) -> None:
        entries = result.boundary_rows.get_entries()
        assert entries is not None
        self.aggregator = aggregator
        self.sample: BoundarySample = aggregator.create_sample(entries)
        self.statistics = result.statistics
        self.trimmed_weights = result.trimmed_weights.get_totals()[:, 0]
        self.flow: Flow | None = None
        self.threshold = aggregator.threshold
        self.max_distance = np.inf
        self.is_optimal = self.is_whole = self.is_usable = True
        self._constraints = aggregator.constraints
        self._scales = self.sample.scales.copy()
        self._has_all_rows = bool(np.isinf(self.sample.cutoffs).all())
        self._farthest_rows = result.farthest_rows
        rows = self.sample.rows
        if self._constraints.limits:
            self.labels = entries.groups % np.int32(len(self.trimmed_weights))
            reduced_distances = self._meet_limits(is_final)
        else:
            self.labels, reduced_distances = aggregator.labeler.center_index.find_nearest(
                rows.points
            )
            self.portions = self._get_initial_portions()
        kept_amounts = self.portions.amounts
        if self.threshold is not None:
            kept_amounts = self._trim_portions(self._select(reduced_distances, self.portions))
        self._correct_statistics(reduced_distances, kept_amounts)

    @property
    def is_exact(self) -> bool:
        """Whether `statistics` are those of an assignment that meets the constraints."""
        return self.is_optimal and self.is_whole and self.is_usable

    def get_final_statistics(self) -> ClusterStatistics:
        """Return the cluster statistics, with the trimmed rows among the farthest ones."""
        statistics = get_cluster_statistics(self.statistics)
        return replace(statistics, farthest_rows=self._farthest_rows or statistics.farthest_rows)

    def compute_model_offsets(self) -> Array | None:
        """Return the offsets for `transform`, or None if it needs none."""
        pass_offsets = self.aggregator.labeler.offsets
        if self.flow is None or pass_offsets is None:
            return None
        edge_costs = self.flow.edge_costs.copy()
        uncollected_costs = (pass_offsets + self.sample.cutoffs.min(axis=0))[:, None] - pass_offsets
        edge_costs[:-1, :-1] = np.minimum(edge_costs[:-1, :-1], uncollected_costs)
        offsets = center_offsets(self.flow.offsets, edge_costs)
        if offsets is None:
            return None
        # The offsets of equal centers differ only by the perturbation, which would pick the label.
        centers = to_dense(self.aggregator.labeler.center_index.centers)
        _, originals, inverse = np.unique(centers, True, True, axis=0)
        # The factor outweighs the perturbation, so that a split row gets the nearer center.
        return np.asarray(offsets[originals[inverse]] * (1 - 4 * PERTURBATION))

    def _get_initial_portions(self) -> Portions:
        weights = self.sample.rows.weights
        return Portions(np.arange(len(weights)), self.labels, weights * self._scales)

    @staticmethod
    def _select(reduced_distances: Array, portions: Portions) -> Array:
        """Return each portion's entry of a matrix by (row, cluster), or of a vector by row."""
        if reduced_distances.ndim == 1:
            return np.asarray(reduced_distances[portions.rows])
        return np.asarray(reduced_distances[portions.rows, portions.labels])

    def _meet_limits(self, is_final: bool) -> Array:
        """Set `flow` and `portions`. Return the reduced distances, shape (row_count, k)."""
        constraints = self._constraints
        labeler = self.aggregator.labeler
        rows = self.sample.rows
        assert constraints.limits is not None
        assert labeler.offsets is not None
        reduced_distances, costs = labeler.compute_cost_matrix(rows.points, self.sample.keys)
        loads = get_cluster_statistics(self.statistics).weights + self.trimmed_weights
        bounds = constraints.limits.flow_bounds
        start = self._get_initial_portions()
        flow = solve_flow(costs, start, loads, bounds, labeler.offsets, constraints.tolerance)
        self.flow = flow
        self.portions = flow.portions
        shifts = flow.offsets - labeler.offsets
        self.is_usable = flow.is_feasible
        self.is_optimal = flow.is_feasible and bool(
            (shifts - shifts.min() <= self.sample.cutoffs).all()
            and (self._scales[flow.portions.find_moved_rows(self.labels)] == 1).all()
        )
        self.is_whole = constraints.is_estimate or not constraints.is_weighted
        if self.is_optimal and not self.is_whole and (is_final or self._has_all_rows):
            other_loads = loads - np.bincount(self.labels, rows.weights, len(loads))
            problem = RoundingProblem(
                costs,
                flow.offsets,
                rows.weights / rows.counts,
                other_loads,
                constraints.limits,
                constraints.tolerance,
            )
            self._round_portions(problem)
        return reduced_distances

    def _round_portions(self, problem: RoundingProblem) -> None:
        portions = self.portions
        whole = problem.round_portions(
            portions._replace(amounts=portions.amounts / self._scales[portions.rows])
        )
        if whole is not None:
            self._scales[whole.find_moved_rows(self.labels)] = 1  # they represent only themselves
            self.portions = whole._replace(amounts=whole.amounts * self._scales[whole.rows])
            self.is_whole = True

    def _trim_portions(self, reduced_distances: Array) -> Array:
        """Set `threshold`, and return the amount of each portion that is not trimmed."""
        pass_threshold = self.aggregator.threshold
        tolerance = self._constraints.tolerance
        assert pass_threshold is not None
        assert self._constraints.trim_weight is not None
        rows, _, amounts = self.portions
        was_trimmed = self.sample.is_trimmed[rows]
        other_weight = self.trimmed_weights.sum() - amounts[was_trimmed].sum()
        budget = self._constraints.trim_weight - other_weight
        costs = self.aggregator.labeler.compute_trim_costs(
            reduced_distances, self.sample.keys[rows]
        )
        order = np.argsort(-costs, kind="stable")
        kept = np.empty(len(amounts))
        kept[order] = amounts[order].cumsum() - budget
        kept = np.where(kept >= amounts - tolerance, amounts, np.where(kept <= tolerance, 0, kept))
        self.threshold = float(costs.max(where=kept > 0, initial=costs.min()))
        distances = self.aggregator.labeler.center_index.distance.from_reduced(reduced_distances)
        self.max_distance = float(distances.max(where=kept > 0, initial=0))
        is_changed = kept != np.where(was_trimmed, 0, amounts)
        kept_cutoff, trimmed_cutoff = self.sample.cutoffs.min(axis=1)
        is_feasible = bool(-tolerance <= budget < amounts.sum())
        self.is_optimal &= bool(
            -kept_cutoff <= self.threshold - pass_threshold <= trimmed_cutoff
            and (self._scales[rows[is_changed]] == 1).all()
        )
        self.is_usable &= is_feasible and (
            self._has_all_rows or pass_threshold <= _MAX_THRESHOLD_RATIO * self.threshold
        )
        return kept

    def _correct_statistics(self, reduced_distances: Array, kept_amounts: Array) -> None:
        initial = self._get_initial_portions()
        initial_kept = np.where(self.sample.is_trimmed, 0, initial.amounts)
        portions = self.portions
        k = len(self.trimmed_weights)
        is_changed = portions.find_moved_rows(self.labels)
        was_trimmed = self.sample.is_trimmed[portions.rows]
        is_changed[portions.rows[kept_amounts != np.where(was_trimmed, 0, portions.amounts)]] = True
        pass_statistics = get_cluster_statistics(self.statistics)
        pass_weights = pass_statistics.weights
        aggregator = self.aggregator.aggregator

        def add_portions(add: Any, portions: Portions, kept: Array, sign: int = 1) -> None:
            rows = self.sample.rows[portions.rows]
            counts = sign * portions.amounts / rows.weights * rows.counts
            block = replace(rows, weights=sign * kept, counts=counts)
            add(self.statistics, block, portions.labels, self._select(reduced_distances, portions))
            self.trimmed_weights += sign * np.bincount(portions.labels, portions.amounts - kept, k)

        if not is_changed.any():
            return
        # Rows of zero weight are never collected, and count in the sizes.
        if self._has_all_rows and np.isclose(
            self.sample.rows.counts.sum(), pass_statistics.sizes.sum(), rtol=1e-12
        ):
            self.statistics = aggregator.start()
            self.trimmed_weights = np.zeros(k)
            add_portions(aggregator.add_assigned, portions, kept_amounts)
            return
        is_added = is_changed[portions.rows]
        add_portions(aggregator.add_sums, initial.select(is_changed), initial_kept[is_changed], -1)
        add_portions(aggregator.add_sums, portions.select(is_added), kept_amounts[is_added])
        is_empty = pass_statistics.weights <= 1e-12 * pass_weights
        pass_statistics.totals.highs[is_empty, :3] = pass_statistics.totals.lows[is_empty, :3] = 0
        changed_share = initial.amounts[is_changed].sum() / self._constraints.total_weight
        self.is_usable &= self.is_optimal or changed_share <= _MAX_ESTIMATED_SHARE
        if self.threshold is not None and self.aggregator.threshold is not None:
            # Relocation takes the pass's farthest rows, which must not be trimmed ones.
            relocates = not self.flow and is_empty[self._constraints.fixed_count :].any()
            self.is_usable &= not (relocates and self.threshold < self.aggregator.threshold)
            # Subtracting a gross outlier leaves its rounding error in the sums.
            self.is_usable &= self.aggregator.threshold <= _MAX_THRESHOLD_RATIO * self.threshold
