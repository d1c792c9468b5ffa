"""Lloyd's algorithm, with over-relaxation and relocation of empty clusters."""

from dataclasses import dataclass

import numpy as np

from centroidal.cluster.assignment import (
    AssignmentAggregator,
    ClusterStatistics,
    create_center_index,
)
from centroidal.cluster.iteration import (
    FARTHEST_ROW_COUNT,
    UNCONSTRAINED,
    CenterConstraints,
    IterativeOptimizer,
    Solution,
    select_relocation_rows,
)
from centroidal.data.preprocessing import Preprocessor
from centroidal.kernels.matrix import Array, to_dense

_OVERRELAXATION = 0.8  # the relaxation factor minus 1


@dataclass(frozen=True)
class LloydOptions:
    """The stopping criteria and mode of a `Lloyd` run."""

    max_iter: int
    tol: float = 0.0
    shift_threshold: float | None = None
    # Standard Lloyd has no over-relaxation. It applies the final update too, which takes one more
    # pass to evaluate.
    is_standard: bool = False
    # On the driver's sample: keep the labels, and omit tie-breaking and the farthest rows.
    is_on_sample: bool = False
    seed: int = 0


class Lloyd(IterativeOptimizer):
    """Alternates assignment and mean updates until the centers converge."""

    def __init__(
        self,
        centers: Array,
        preprocessor: Preprocessor,
        options: LloydOptions,
        constraints: CenterConstraints = UNCONSTRAINED,
    ) -> None:
        super().__init__()
        self._constraints = constraints
        self._centers = centers
        self._preprocessor = preprocessor
        self._options = options
        self._farthest_row_count = 0 if options.is_on_sample else FARTHEST_ROW_COUNT
        self._is_last_pass = options.max_iter == 0
        self._previous_updates: Array | None = None
        self._visited_states: set[tuple[float, float]] = set()

    def create_aggregator(self) -> AssignmentAggregator:
        """Return the aggregator that assigns rows to the current centers."""
        is_on_sample = self._options.is_on_sample
        index = create_center_index(self._preprocessor, self._centers, break_ties=not is_on_sample)
        return AssignmentAggregator(
            index,
            compute_sums=is_on_sample or not self._is_last_pass,
            farthest_row_count=self._farthest_row_count,
            seed=self._options.seed,
            keep_labels=is_on_sample,
        )

    def update_state(self, statistics: ClusterStatistics) -> None:
        """Relocate empty clusters if there are any; otherwise update the centers."""
        distance = self._preprocessor.distance
        options = self._options
        if len(empty_clusters := self._constraints.find_empty(statistics.weights)):
            self._relocate_empty_clusters(statistics, empty_clusters)
            return
        cost = statistics.compute_cost(distance.center_type == "mean")
        self._update_solution(Solution(self._centers, statistics, cost))
        if self._is_last_pass:
            self.is_finished = True
            return
        means = statistics.compute_centers(distance, self._centers)
        is_pinned = self._constraints.find_pinned(statistics.weights)
        means[is_pinned] = self._centers[is_pinned]
        reduced_shifts = distance.compute_paired_reduced_distances(self._centers, means)
        shift = float(distance.from_reduced(reduced_shifts).max())
        # Rounding, or means that do not minimize the cost, can make the iteration cycle.
        is_cycle = (cost, shift) in self._visited_states
        self._visited_states.add((cost, shift))
        self.converged = is_cycle or self._has_converged(statistics, reduced_shifts, shift)
        self._record_pass(cost, shift)
        self.is_finished = self.converged and (not options.is_standard or shift == 0)
        self._is_last_pass = self.converged or len(self.history) >= options.max_iter
        use_means = self._is_last_pass or options.is_standard or distance.center_type != "mean"
        self._centers = means if use_means else self._apply_overrelaxation(means)

    def _apply_overrelaxation(self, means: Array) -> Array:
        """Return the next centers, shape (k, feature_count).

        A center moves past its mean if its last two updates have a positive dot product. Any step
        shorter than twice the distance to the mean lowers the cost.
        """
        updates = means - self._centers
        previous_updates, self._previous_updates = self._previous_updates, updates
        if previous_updates is None:
            return means
        is_same_direction = np.einsum("ij,ij->i", updates, previous_updates) > 0
        centers: Array = updates * (_OVERRELAXATION * is_same_direction[:, None])
        centers += means
        return centers

    def _has_converged(
        self, statistics: ClusterStatistics, reduced_shifts: Array, max_shift: float
    ) -> bool:
        if self._options.shift_threshold is not None:
            return max_shift <= self._options.shift_threshold
        squared_shifts = self._preprocessor.distance.compute_squared_distances(reduced_shifts)
        total_shift = (statistics.weights * squared_shifts).sum()
        return bool(total_shift <= self._options.tol * statistics.squared_distances.sum())

    def _update_solution(self, solution: Solution) -> None:
        """Keep the latest solution, or the best one if a mean update can increase the cost."""
        can_cost_increase = self._preprocessor.distance.center_type == "inexact"
        # User-provided centers are not means, so the first update always replaces them.
        is_initial = len(self.history) <= self._options.is_standard
        if not can_cost_increase or is_initial or solution.cost < self.solution.cost:
            self._solution = solution

    def _relocate_empty_clusters(
        self, statistics: ClusterStatistics, empty_clusters: Array
    ) -> None:
        if statistics.farthest_rows:
            clusters, rows = select_relocation_rows(
                statistics, self._preprocessor.distance, empty_clusters
            )
            self._centers = self._centers.copy()
            self._centers[clusters] = to_dense(rows.points)
        self._farthest_row_count = max(self._farthest_row_count, len(empty_clusters))
