"""The transportation problem between many rows and few clusters with size limits.

Successive shortest paths (Ahuja, Magnanti and Orlin 1993, section 9.7) on a graph with one node per
cluster: the edge from a to b is the row of a that is cheapest to move to b. One more node, the
sink, absorbs each cluster's load within its limits. The node potentials are the clusters' offsets.
"""

from typing import NamedTuple

import numpy as np

from centroidal.kernels.matrix import Array
from centroidal.kernels.runtime import compile_kernel


class FlowGraph(NamedTuple):
    """The rows of each cluster, and the cheapest move between each pair of clusters.

    A row that is split has a slot in several clusters.
    """

    members: Array  # (k, row_count): the row in each slot
    amounts: Array  # (k, row_count): its weight in that cluster
    slot_counts: Array  # (k,)
    edge_costs: Array  # (k, k): the lowest cost change per unit of weight, or infinity
    edge_slots: Array  # (k, k): the slot that attains it


@compile_kernel
def perturb_costs(costs: Array, center_factors: Array, row_factors: Array, floor: float) -> Array:
    """Return `costs`, shape (k, n), each raised by its two factors times max(cost, `floor`)."""
    out = np.empty_like(costs)
    for j in range(costs.shape[0]):
        for i in range(costs.shape[1]):
            out[j, i] = costs[j, i] + center_factors[j] * row_factors[i] * max(costs[j, i], floor)
    return out


@compile_kernel
def _add_slot(graph: FlowGraph, costs: Array, cluster: int, row: int, amount: float) -> None:
    slot = graph.slot_counts[cluster]
    graph.slot_counts[cluster] += 1
    graph.members[cluster, slot] = row
    graph.amounts[cluster, slot] = amount
    row_costs = costs[row]
    edge_costs = graph.edge_costs[cluster]
    edge_slots = graph.edge_slots[cluster]
    own_cost = row_costs[cluster]
    for target in range(len(row_costs)):
        if row_costs[target] - own_cost < edge_costs[target]:
            edge_costs[target] = row_costs[target] - own_cost
            edge_slots[target] = slot


@compile_kernel
def _remove_slot(graph: FlowGraph, costs: Array, cluster: int, slot: int) -> None:
    """Move the last slot into `slot`, and recompute the edges that used the removed row."""
    last = graph.slot_counts[cluster] - 1
    graph.slot_counts[cluster] = last
    members = graph.members[cluster]
    members[slot] = members[last]
    graph.amounts[cluster, slot] = graph.amounts[cluster, last]
    for target in range(costs.shape[1]):
        if graph.edge_slots[cluster, target] == slot:
            lowest = np.inf
            lowest_slot = -1
            for other in range(last):
                row = np.uint64(members[other])
                change = costs[row, np.uint64(target)] - costs[row, np.uint64(cluster)]
                if change < lowest:
                    lowest = change
                    lowest_slot = other
            graph.edge_costs[cluster, target] = lowest
            graph.edge_slots[cluster, target] = lowest_slot
        elif graph.edge_slots[cluster, target] == last:
            graph.edge_slots[cluster, target] = slot


@compile_kernel
def _move_amount(
    graph: FlowGraph, costs: Array, source: int, target: int, amount: float, tolerance: float
) -> None:
    slot = graph.edge_slots[source, target]
    row = graph.members[source, slot]
    if graph.amounts[source, slot] - amount <= tolerance:
        amount = graph.amounts[source, slot]
        _remove_slot(graph, costs, source, slot)
    else:
        graph.amounts[source, slot] -= amount
    for other in range(graph.slot_counts[target]):
        if graph.members[target, other] == row:
            graph.amounts[target, other] += amount
            return
    _add_slot(graph, costs, target, row, amount)


@compile_kernel
def _find_shortest_path(
    graph: FlowGraph,
    source: int,
    excesses: Array,
    sink_capacities: Array,
    tolerance: float,
    offsets: Array,
    parents: Array,
) -> int:
    """Run Dijkstra's algorithm to the nearest node with a deficit, and return it, or -1.

    Update `offsets` so that the path in `parents` has a reduced cost of zero.
    """
    sink = len(offsets) - 1
    distances = np.full(sink + 1, np.inf)
    is_done = np.zeros(sink + 1, np.bool_)
    distances[source] = 0.0
    parents[source] = sink
    node = source
    while excesses[node] >= -tolerance:
        is_done[node] = True
        base = distances[node] - offsets[node]
        incoming_row = -1
        if node != sink and parents[node] != sink:
            incoming_row = graph.members[parents[node], graph.edge_slots[parents[node], node]]
        nearest = -1
        nearest_distance = np.inf
        for target in range(sink + 1):
            if is_done[target]:
                continue
            if node == sink:
                edge_cost = 0.0 if sink_capacities[0, target] > tolerance else np.inf
            elif target == sink:
                edge_cost = 0.0 if sink_capacities[1, node] > tolerance else np.inf
            else:
                edge_cost = graph.edge_costs[node, target]
            distance = max(base + edge_cost + offsets[target], distances[node])
            # Moving one row twice costs as much as moving it directly, with a lower capacity.
            if distance < distances[target] and (
                incoming_row < 0
                or target == sink
                or graph.members[node, graph.edge_slots[node, target]] != incoming_row
            ):
                distances[target] = distance
                parents[target] = node
            if distances[target] < nearest_distance:
                nearest = target
                nearest_distance = distances[target]
        if nearest < 0:
            return -1
        node = nearest
    for other in range(sink + 1):
        if is_done[other]:
            offsets[other] += distances[node] - distances[other]
    return node


@compile_kernel
def solve_transport(
    graph: FlowGraph,
    costs: Array,
    labels: Array,
    weights: Array,
    excesses: Array,
    sink_capacities: Array,
    tolerance: float,
    offsets: Array,
) -> None:
    """Fill the empty `graph`, and move rows at minimum cost until no excess can be reduced.

    Args:
        graph: Receives the solution.
        costs: The cost per unit of weight, shape (row_count, k).
        labels: Each row's cluster that minimizes the cost plus the offset.
        weights: The weight of each row.
        excesses: Each node's inflow minus its outflow, shape (k + 1,). Updated in place.
        sink_capacities: How far each cluster's flow to the sink can fall and rise, shape (2, k).
        tolerance: The largest weight that counts as zero.
        offsets: The node potentials, shape (k + 1,). Updated in place.
    """
    sink = costs.shape[1]
    for cluster in range(sink):
        graph.edge_costs[cluster, cluster] = -np.inf  # never replaced, and never used
    for row in range(len(labels)):
        _add_slot(graph, costs, int(labels[row]), row, weights[row])
    parents = np.empty(sink + 1, np.int64)
    for source in range(sink + 1):
        while excesses[source] > tolerance:
            end = _find_shortest_path(
                graph, source, excesses, sink_capacities, tolerance, offsets, parents
            )
            if end < 0:
                break
            amount = min(excesses[source], -excesses[end])
            node = end
            while node != source:
                parent = parents[node]
                if parent == sink:
                    amount = min(amount, sink_capacities[0, node])
                elif node == sink:
                    amount = min(amount, sink_capacities[1, parent])
                else:
                    amount = min(amount, graph.amounts[parent, graph.edge_slots[parent, node]])
                node = parent
            excesses[source] -= amount
            excesses[end] += amount
            node = end
            while node != source:
                parent = parents[node]
                if parent == sink:
                    sink_capacities[0, node] -= amount
                    sink_capacities[1, node] += amount
                elif node == sink:
                    sink_capacities[0, parent] += amount
                    sink_capacities[1, parent] -= amount
                else:
                    _move_amount(graph, costs, parent, node, amount, tolerance)
                node = parent
