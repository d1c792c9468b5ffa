"""Weighted FasterPAM on a distance matrix of shape (candidate_count, row_count).

Schubert and Rousseeuw 2021, https://doi.org/10.1016/j.is.2021.101804. Given the two nearest medoids
of each row, one scan of a candidate evaluates its swap with every medoid.

`medoids` holds candidate indices, and a slot is an index into `medoids`. `max_distance` is an upper
bound on the matrix, and serves as the distance to the second medoid when k is 1.
"""

from typing import NamedTuple

import numpy as np

from centroidal.kernels.matrix import Array
from centroidal.kernels.runtime import compile_kernel

_CHUNK_SIZE = 64  # rows compared at once with SIMD instructions


class NearestMedoids(NamedTuple):
    """The slots of each row's nearest and second nearest medoid, and the distances to them."""

    nearest_slots: Array
    second_slots: Array
    nearest_distances: Array
    second_distances: Array


@compile_kernel
def _update_neighbors(neighbors: NearestMedoids, row: int, slot: int, distance: float) -> None:
    if distance < neighbors.nearest_distances[row]:
        neighbors.second_slots[row] = neighbors.nearest_slots[row]
        neighbors.second_distances[row] = neighbors.nearest_distances[row]
        neighbors.nearest_slots[row] = slot
        neighbors.nearest_distances[row] = distance
    elif distance < neighbors.second_distances[row]:
        neighbors.second_slots[row] = slot
        neighbors.second_distances[row] = distance


@compile_kernel
def _recompute_neighbors(
    distance_matrix: Array, medoids: Array, neighbors: NearestMedoids, row: int, max_distance: float
) -> None:
    """Find the two nearest medoids of `row` again, skipping removed medoids (-1)."""
    neighbors.nearest_slots[row] = 0
    neighbors.second_slots[row] = 0
    neighbors.nearest_distances[row] = max_distance
    neighbors.second_distances[row] = max_distance
    for slot in range(len(medoids)):
        if medoids[slot] >= 0:
            _update_neighbors(neighbors, row, slot, distance_matrix[medoids[slot], row])


@compile_kernel
def _find_neighbors(distance_matrix: Array, medoids: Array, max_distance: float) -> NearestMedoids:
    row_count = distance_matrix.shape[1]
    slots = np.zeros((2, row_count), np.int64)
    distances = np.empty((2, row_count), np.float32)
    neighbors = NearestMedoids(slots[0], slots[1], distances[0], distances[1])
    for row in range(row_count):
        neighbors.nearest_distances[row] = max_distance
        neighbors.second_distances[row] = max_distance
    for slot in range(len(medoids)):
        medoid_distances = distance_matrix[medoids[slot]]
        for row in range(row_count):
            if medoid_distances[row] < neighbors.second_distances[row]:
                _update_neighbors(neighbors, row, slot, medoid_distances[row])
    return neighbors


@compile_kernel
def _compute_removal_losses(neighbors: NearestMedoids, weights: Array, losses: Array) -> float:
    """Write the cost of removing each medoid to `losses`, and return the current total cost."""
    cost = 0.0
    for slot in range(len(losses)):
        losses[slot] = 0.0
    for row in range(len(weights)):
        cost += weights[row] * neighbors.nearest_distances[row]
        losses[neighbors.nearest_slots[row]] += weights[row] * (
            np.float64(neighbors.second_distances[row]) - neighbors.nearest_distances[row]
        )
    return cost


@compile_kernel
def _find_best_swap(
    distances: Array, weights: Array, neighbors: NearestMedoids, losses: Array, cost_changes: Array
) -> tuple[int, float]:
    """Return the best slot for the candidate with these `distances`, and the change in cost."""
    nearest_slots = neighbors.nearest_slots
    nearest_distances = neighbors.nearest_distances
    second_distances = neighbors.second_distances
    shared_change = 0.0
    for slot in range(len(losses)):
        cost_changes[slot] = losses[slot]
    for start in range(0, len(weights), _CHUNK_SIZE):
        # In most chunks, the candidate is not among the two nearest of any row.
        if start + _CHUNK_SIZE <= len(weights):
            is_any_row_affected = False
            for offset in range(_CHUNK_SIZE):
                is_any_row_affected |= (
                    distances[np.uint64(start + offset)]
                    < second_distances[np.uint64(start + offset)]
                )
            if not is_any_row_affected:
                continue
        for row in range(np.uint64(start), np.uint64(min(start + _CHUNK_SIZE, len(weights)))):
            if distances[row] < second_distances[row]:
                distance = np.float64(distances[row])
                nearest_slot = np.uint64(nearest_slots[row])
                shared_change += weights[row] * min(distance - nearest_distances[row], 0.0)
                cost_changes[nearest_slot] += weights[row] * (
                    max(distance, nearest_distances[row]) - second_distances[row]
                )
    best_slot = 0
    for slot in range(len(losses)):
        best_slot = slot if cost_changes[slot] < cost_changes[best_slot] else best_slot
    return best_slot, cost_changes[best_slot] + shared_change


@compile_kernel
def run_fasterpam(
    distance_matrix: Array, weights: Array, medoids: Array, order: Array, max_distance: float
) -> tuple[float, int]:
    """Swap candidates into `medoids` in place, cycling through `order`, until no swap helps.

    Return the final cost and the number of candidates evaluated.
    """
    neighbors = _find_neighbors(distance_matrix, medoids, max_distance)
    losses = np.empty(len(medoids))
    cost_changes = np.empty(len(medoids))
    cost = _compute_removal_losses(neighbors, weights, losses)
    evaluation_count = last_swap = 0
    while evaluation_count - last_swap < len(order) and evaluation_count < 50 * len(order):
        candidate = order[evaluation_count % len(order)]
        evaluation_count += 1
        distances = distance_matrix[candidate]
        slot, cost_change = _find_best_swap(distances, weights, neighbors, losses, cost_changes)
        # The decrease must exceed the rounding error.
        if cost_change < -1e-10 * cost - 1e-13 * losses[slot]:
            medoids[slot] = candidate
            last_swap = evaluation_count
            for row in range(len(weights)):
                if neighbors.nearest_slots[row] == slot or neighbors.second_slots[row] == slot:
                    _recompute_neighbors(distance_matrix, medoids, neighbors, row, max_distance)
                elif distances[row] < neighbors.second_distances[row]:
                    _update_neighbors(neighbors, row, slot, distances[row])
            cost = _compute_removal_losses(neighbors, weights, losses)
    return cost, evaluation_count


@compile_kernel
def remove_cheapest_medoids(
    distance_matrix: Array, weights: Array, medoids: Array, k: int, max_distance: float
) -> None:
    """Set the medoid with the lowest removal loss to -1, repeatedly, until `k` remain."""
    neighbors = _find_neighbors(distance_matrix, medoids, max_distance)
    losses = np.empty(len(medoids))
    for _ in range(len(medoids) - k):
        _compute_removal_losses(neighbors, weights, losses)
        slot = -1
        for other_slot in range(len(medoids)):
            if medoids[other_slot] >= 0 and (slot < 0 or losses[other_slot] < losses[slot]):
                slot = other_slot
        medoids[slot] = -1
        for row in range(len(weights)):
            if neighbors.nearest_slots[row] == slot or neighbors.second_slots[row] == slot:
                _recompute_neighbors(distance_matrix, medoids, neighbors, row, max_distance)
