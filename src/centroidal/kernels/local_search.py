"""Kernels for k-means local search: cluster splits and Ward merges."""

import numpy as np

from centroidal.kernels.matrix import Array
from centroidal.kernels.runtime import (
    compile_kernel,
)


@compile_kernel
def project_on_directions(
    data: Array, indptr: Array, indices: Array | None, labels: Array, directions: Array
) -> Array:
    """Return the dot product of each `FlatMatrix` row with `directions[label]`."""
    out = np.empty(len(labels))
    for i in range(len(labels)):
        start = np.uint64(indptr[i])
        label = np.uint64(labels[i])
        total = 0.0
        for offset in range(np.uint64(indptr[i + 1]) - start):
            unsigned_offset = np.uint64(offset)
            feature = (
                unsigned_offset if indices is None else np.uint64(indices[start + unsigned_offset])
            )
            total += data[start + unsigned_offset] * directions[label, feature]
        out[i] = total
    return out


@compile_kernel
def _find_argmin(values: Array) -> int:
    best_index = 0
    for j in range(len(values)):
        best_index = j if values[j] < values[best_index] else best_index
    return best_index


@compile_kernel
def merge_by_ward(costs: Array, weights: Array, k: int) -> Array:
    """Merge the lowest-cost pair of centroids until `k` groups remain.

    `costs`, shape (n, n), is the increase in the sum of squares from merging each pair, with an
    infinite diagonal. It is updated by the Lance-Williams formula. Both `costs` and `weights` are
    overwritten. Return, for each centroid, the index of the centroid that represents its group.
    """
    centroid_count = len(weights)
    merged_labels = np.empty(centroid_count, np.int64)
    neighbors = np.empty(centroid_count, np.int64)
    neighbor_costs = np.empty(centroid_count)
    for i in range(centroid_count):
        merged_labels[i] = i
        neighbors[i] = _find_argmin(costs[i])
        neighbor_costs[i] = costs[i, neighbors[i]]
    for _ in range(centroid_count - k):
        target = _find_argmin(neighbor_costs)
        source = neighbors[target]
        merge_cost = neighbor_costs[target]
        for j in range(centroid_count):
            target_term = (weights[target] + weights[j]) * costs[target, j]
            source_term = (weights[source] + weights[j]) * costs[source, j]
            total_weight = weights[target] + weights[source] + weights[j]
            costs[target, j] = (target_term + source_term - weights[j] * merge_cost) / total_weight
            costs[j, target] = costs[target, j]
            costs[j, source] = np.inf
            merged_labels[j] = target if merged_labels[j] == source else merged_labels[j]
        weights[target] += weights[source]
        neighbor_costs[source] = np.inf
        # Ward's criterion is reducible: a merge never lowers the cost to a third group. Only the
        # merged group and its former neighbors need a new nearest neighbor.
        for j in range(centroid_count):
            if merged_labels[j] == j and (
                j == target or neighbors[j] == target or neighbors[j] == source
            ):
                neighbors[j] = _find_argmin(costs[j])
                neighbor_costs[j] = costs[j, neighbors[j]]
    return merged_labels
