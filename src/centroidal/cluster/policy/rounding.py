"""Turning a flow into an assignment of whole rows that meets limits on weight.

The flow splits at most k - 1 rows. With unequal weights, rounding them can break a limit, and the
repair is a generalized assignment problem, which is NP-hard. A bounded integer program over the
cheapest moves repairs it, and a greedy descent is the fallback.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
lazy from scipy import optimize

from centroidal.cluster.policy.constraints import SizeLimits
from centroidal.cluster.policy.flow import Portions
from centroidal.kernels.matrix import Array, rank_within_groups

_MOVES_PER_CLUSTER = 24  # variables of the integer program, for each direction
_MAX_ALL_MOVES = 600  # a smaller problem gets a variable for every move
_NODE_LIMIT = 200  # bounds the work; a time limit would not be reproducible
_RELATIVE_GAP = 1e-4


@dataclass(frozen=True)
class RoundingProblem:
    """Distinct rows with their duplicates, and the limits that they must meet.

    Attributes:
        costs: The cost per unit of weight, shape (row_count, k).
        offsets: The offsets of the flow.
        unit_weights: The weight of one duplicate of each row.
        other_loads: The weight in each cluster of the rows that are not part of the problem.
        limits: The size limits.
        tolerance: The largest weight that counts as zero.
    """

    costs: Array
    offsets: Array
    unit_weights: Array
    other_loads: Array
    limits: SizeLimits
    tolerance: float

    def round_portions(self, portions: Portions) -> Portions | None:
        """Return portions of whole rows that meet the limits, or None if none were found."""
        counts = np.zeros(self.costs.shape)
        exact_counts = portions.amounts / self.unit_weights[portions.rows]
        counts[portions.rows, portions.labels] = _round_counts(portions.rows, exact_counts)
        is_integral = np.abs(exact_counts - np.rint(exact_counts)).max() < 1e-6
        is_final = is_integral or self.limits.max_spread is not None
        if not (is_final and self._is_feasible(self._compute_loads(counts))):
            self._solve_integer_program(counts)
            if not self._repair_greedily(counts):
                return None
        rows, labels = np.nonzero(counts)
        amounts = counts[rows, labels] * self.unit_weights[rows]
        return Portions(rows, labels.astype(np.int32), amounts)

    def _compute_loads(self, counts: Array) -> Array:
        loads: Array = self.other_loads + np.einsum("i,ij->j", self.unit_weights, counts)
        return loads

    def _is_feasible(self, loads: Array) -> bool:
        max_spread = self.limits.max_spread
        if max_spread is not None and np.ptp(loads) > max_spread + self.tolerance:
            return False
        return bool(np.abs(loads - loads.clip(*self.limits.bounds)).max() <= self.tolerance)

    def _select_moves(self, rows: Array, labels: Array) -> tuple[Array, Array]:
        """Return the portion and target of the cheapest moves out of and into each cluster."""
        k = len(self.offsets)
        margins = self.costs[rows] + self.offsets
        margins -= margins[np.arange(len(rows)), labels, None]
        margins[np.arange(len(rows)), labels] = np.inf
        if margins.size <= _MAX_ALL_MOVES:
            portions, targets = np.nonzero(np.isfinite(margins))
            return portions, targets
        is_selected = np.zeros(margins.shape, bool)
        targets = margins.argmin(axis=1)
        order = np.lexsort((margins.min(axis=1), labels))
        outgoing = order[rank_within_groups(labels[order]) < _MOVES_PER_CLUSTER]
        is_selected[outgoing, targets[outgoing]] = True
        incoming = np.argsort(margins, axis=0, kind="stable")[:_MOVES_PER_CLUSTER]
        is_selected[incoming, np.arange(k)] = True
        portions, targets = np.nonzero(is_selected & np.isfinite(margins))
        return portions, targets

    def _solve_integer_program(self, counts: Array) -> None:
        """Apply the cheapest set of moves that meets the limits, if the solver finds one."""
        k = len(self.offsets)
        rows, labels = np.nonzero(counts)
        portions, targets = self._select_moves(rows, labels)
        moved_rows, sources = rows[portions], labels[portions]
        weights = self.unit_weights[moved_rows]
        changes = self.costs[moved_rows, targets] - self.costs[moved_rows, sources]
        if self.limits.max_spread is not None:  # stay near the offsets, however wide the spread is
            changes += self.offsets[targets] - self.offsets[sources]
        loads = self._compute_loads(counts)
        unit = weights.mean()
        # Two more variables: the lowest load, and a constant that makes the gap relative to the
        # cost of the rows that can move.
        moves = np.arange(len(portions))
        move_count = len(moves)
        supplies = sparse.coo_array(
            (np.ones(move_count), (np.unique(portions, return_inverse=True)[1], moves)),
            (len(np.unique(portions)), move_count + 2),
        )
        transfers = sparse.coo_array(
            (np.append(weights, -weights) / unit, (np.append(targets, sources), np.tile(moves, 2))),
            (k, move_count + 2),
        )
        constraints = [
            optimize.LinearConstraint(supplies, 0, counts[rows, labels][np.unique(portions)]),
            optimize.LinearConstraint(transfers, *(self.limits.bounds - loads) / unit),
        ]
        if (max_spread := self.limits.max_spread) is not None:
            lowest = sparse.coo_array(
                (np.ones(k), (np.arange(k), [move_count] * k)), transfers.shape
            )
            deviations = (loads - loads.mean()) / unit
            constraints.append(
                optimize.LinearConstraint(
                    transfers - lowest, -deviations, max_spread / unit - deviations
                )
            )
        objective = np.append(weights * changes, [0, weights @ self.costs[moved_rows, sources]])
        result = optimize.milp(
            objective / (np.abs(objective[:-1]).mean() or 1),
            integrality=np.append(np.ones(move_count), [0, 0]),
            bounds=optimize.Bounds(
                np.append(np.zeros(move_count), [-np.inf, 1]),
                np.append(counts[moved_rows, sources], [np.inf, 1]),
            ),
            constraints=constraints,
            options={"node_limit": _NODE_LIMIT, "mip_rel_gap": _RELATIVE_GAP},
        )
        if result.x is not None:
            np.subtract.at(counts, (moved_rows, sources), np.rint(result.x[:move_count]))
            np.add.at(counts, (moved_rows, targets), np.rint(result.x[:move_count]))

    def _repair_greedily(self, counts: Array) -> bool:
        """Move single rows while that lowers the squared violation. Return whether it succeeded.

        For `balanced` it does: a row of the heaviest cluster can always move to the lightest.
        """
        lower, upper = self.limits.flow_bounds

        def compute_violations(loads: Array, clusters: Array) -> Array:
            violations: Array = (loads - loads.clip(lower[clusters], upper[clusters])) ** 2
            return violations

        clusters = np.arange(len(lower))
        while not self._is_feasible(loads := self._compute_loads(counts)):
            violations = compute_violations(loads, clusters)
            worst = violations.argmax()
            rows, sources = np.nonzero(counts)
            targets = np.array([worst])
            if loads[worst] > upper[worst]:
                rows, sources, targets = rows[sources == worst], sources[sources == worst], clusters
            rows, sources = rows[:, None], sources[:, None]
            weights = self.unit_weights[rows]
            gains = violations[sources] - compute_violations(loads[sources] - weights, sources)
            gains = gains + violations[targets]
            gains -= compute_violations(loads[targets] + weights, targets)
            is_gain = (gains > self.tolerance * weights) & (sources != targets)
            if not is_gain.any():
                return False
            margins = self.costs[rows, targets] + self.offsets[targets]
            margins -= self.costs[rows, sources] + self.offsets[sources]
            prices = np.where(is_gain, weights * margins / np.where(is_gain, gains, 1), np.inf)
            portion, target = np.unravel_index(prices.argmin(), prices.shape)
            counts[rows[portion, 0], sources[portion, 0]] -= 1
            counts[rows[portion, 0], targets[target]] += 1
        return True


def _round_counts(rows: Array, counts: Array) -> Array:
    """Round the portions of each row to integers with the same sum, by largest remainder."""
    rounded: Array = np.floor(counts + 1e-6)
    remainders = counts - rounded
    missing_counts = np.rint(np.bincount(rows, remainders))
    order = np.lexsort((-remainders, rows))
    rounded[order] += rank_within_groups(rows[order]) < missing_counts[rows[order]]
    return rounded
