"""Meeting size limits on the driver: the minimum-cost flow of the rows near a boundary."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from centroidal.kernels.matrix import Array, rank_within_groups
from centroidal.kernels.transport import FlowGraph, solve_transport


class Portions(NamedTuple):
    """An assignment in which a row can be split. Each array has one entry per (row, cluster)."""

    rows: Array
    labels: Array
    amounts: Array  # in units of weight

    def select(self, indices: Array) -> Portions:
        """Return the portions at `indices`."""
        return Portions(*(column[indices] for column in self))

    def find_moved_rows(self, labels: Array) -> Array:
        """Return a mask of the rows that have a portion outside their cluster in `labels`."""
        is_moved = np.zeros(len(labels), bool)
        is_moved[self.rows[self.labels != labels[self.rows]]] = True
        return is_moved


@dataclass(frozen=True)
class Flow:
    """A solution of the transportation problem.

    Attributes:
        portions: The assignment, in which each portion minimizes its cost plus the offset.
        offsets: Positive for a cluster at its upper bound, and negative at its lower bound.
        is_feasible: Whether the rows sufficed to meet the bounds.
        edge_costs: Upper bounds on offsets[a] - offsets[b] under which the assignment stays
            optimal, shape (k + 1, k + 1). The last node has the offset 0.
    """

    portions: Portions
    offsets: Array
    is_feasible: bool
    edge_costs: Array


def solve_flow(
    costs: Array, start: Portions, loads: Array, bounds: Array, offsets: Array, tolerance: float
) -> Flow:
    """Reassign rows at minimum cost so that each cluster's load is within `bounds`, shape (2, k).

    `start` has one portion per row of `costs`, and must be optimal under `offsets`. `loads` are
    the clusters' weights under `start`, and may include other rows, which do not move.
    """
    row_count, k = costs.shape
    lower, upper = bounds
    outflows = np.where(offsets > 0, upper, np.where(offsets < 0, lower, loads.clip(lower, upper)))
    excesses = np.append(loads - outflows, (outflows - loads).sum())
    capacities = np.stack([outflows - lower, upper - outflows])
    potentials = np.append(offsets, 0.0)
    graph = FlowGraph(
        np.empty((k, row_count), np.int32),
        np.empty((k, row_count)),
        np.zeros(k, np.int64),
        np.full((k, k), np.inf),
        np.full((k, k), -1, np.int64),
    )
    solve_transport(
        graph, costs, start.labels, start.amounts, excesses, capacities, tolerance, potentials
    )
    labels = np.repeat(np.arange(k, dtype=np.int32), graph.slot_counts)
    slots = (labels, rank_within_groups(labels))
    edge_costs = np.empty((k + 1, k + 1))
    edge_costs[:k, :k] = graph.edge_costs
    edge_costs[k, :k], edge_costs[:k, k] = np.where(capacities > tolerance, 0.0, np.inf)
    np.fill_diagonal(edge_costs, 0.0)
    # Rounding must not leave an offset on a cluster that is not at that bound.
    offsets = (potentials[:k] - potentials[k]).clip(-edge_costs[k, :k], edge_costs[:k, k])
    return Flow(
        Portions(graph.members[slots], labels, graph.amounts[slots]),
        offsets + 0.0,
        bool(np.abs(excesses).max() <= (k + 1) * tolerance),
        edge_costs,
    )


def center_offsets(offsets: Array, edge_costs: Array) -> Array | None:
    """Return offsets that keep the assignment, and leave no row on a boundary unless it is split.

    `solve_flow` returns a vertex of the optimal offsets, where up to k - 1 rows tie. The shortest
    paths from or to any one node are optimal too, and their mean is in the relative interior.
    Return None if every row is strictly nearest to its own center.
    """
    k = len(offsets)
    if (edge_costs[:k, :k] + np.eye(k) > 0).all():
        return None
    potentials = np.append(offsets, 0.0)
    slacks = np.maximum(edge_costs + potentials - potentials[:, None], 0)
    slacks = np.minimum(slacks, slacks[np.isfinite(slacks)].max())
    for node in range(k + 1):  # Floyd-Warshall
        np.minimum(slacks, slacks[:, node, None] + slacks[node], out=slacks)
    potentials += (slacks.mean(axis=1) - slacks.mean(axis=0)) / 2
    centered: Array = potentials[:k] - potentials[:k].min()
    return centered
