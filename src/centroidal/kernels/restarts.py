"""Many k-means restarts in one call, for inputs so small that Python's overhead would dominate."""

import numpy as np

from centroidal.kernels.hartigan import Partition, apply_hartigan_moves
from centroidal.kernels.local_search import merge_by_ward
from centroidal.kernels.matrix import Array
from centroidal.kernels.runtime import compile_kernel


@compile_kernel
def _assign_to_center(
    columns: Array, center: Array, label: int, labels: Array, distances: Array, scratch: Array
) -> None:
    """Give `label` to the points that are nearer to `center` than their squared `distances`."""
    scratch[:] = 0.0
    for feature in range(len(center)):
        value = center[feature]
        for i in range(len(scratch)):
            scratch[i] += (columns[feature, i] - value) * (columns[feature, i] - value)
    for i in range(len(scratch)):
        labels[i] = label if scratch[i] < distances[i] else labels[i]
        distances[i] = min(scratch[i], distances[i])


@compile_kernel
def _compute_means(points: Array, weights: Array, labels: Array, k: int) -> tuple[Array, Array]:
    """Return each cluster's mean, or zeros if it is empty, and its weight."""
    means = np.zeros((k, points.shape[1]))
    cluster_weights = np.zeros(k)
    for i in range(len(points)):
        label = np.uint64(labels[i])
        cluster_weights[label] += weights[i]
        for feature in range(points.shape[1]):
            means[label, feature] += weights[i] * points[i, feature]
    for j in range(k):
        for feature in range(points.shape[1]):
            means[j, feature] /= cluster_weights[j] if cluster_weights[j] else 1.0
    return means, cluster_weights


@compile_kernel
def _seed_labels(
    points: Array, columns: Array, weights: Array, uniforms: Array
) -> tuple[Array, int]:
    """Return the labels of k-means++ with one seed per value of `uniforms`, and the seed count."""
    labels = np.zeros(len(points), np.int32)
    distances = np.full(len(points), np.inf)
    scratch = weights.copy()
    for seed in range(len(uniforms)):
        total = 0.0
        for i in range(len(points)):
            total += weights[i] * distances[i] if seed else weights[i]
            scratch[i] = total
        index = np.searchsorted(scratch, uniforms[seed] * total, "right")
        if index == len(points):  # every point is a seed
            return labels, seed
        _assign_to_center(columns, points[index], seed, labels, distances, scratch)
    return labels, len(uniforms)


@compile_kernel
def _merge_labels(points: Array, weights: Array, labels: Array, seed_count: int, k: int) -> None:
    """Merge the `seed_count` clusters of `labels` to `k` by Ward's criterion, in place."""
    means, totals = _compute_means(points, weights, labels, seed_count)
    costs = np.full((seed_count, seed_count), np.inf)
    for a in range(seed_count):
        for b in range(a):
            squared_distance = 0.0
            for feature in range(points.shape[1]):
                squared_distance += (means[a, feature] - means[b, feature]) ** 2
            costs[a, b] = totals[a] / (totals[a] + totals[b]) * totals[b] * squared_distance
            costs[b, a] = costs[a, b]
    representatives = merge_by_ward(costs, totals, k)
    ranks = np.cumsum(representatives == np.arange(seed_count)) - 1
    for i in range(len(labels)):
        labels[i] = ranks[representatives[labels[i]]]


@compile_kernel
def run_restarts(
    points: Array, weights: Array, k: int, uniforms: Array, repeat_limit: int
) -> tuple[Array, float]:
    """Return the best means of up to one restart per row of `uniforms`, and their cost.

    A restart seeds one center per column of `uniforms`, merges them to `k`, and applies Hartigan's
    method. The search stops once `repeat_limit` restarts have reached the best cost. The cost is
    infinite if `points` has fewer than `k` distinct rows. All `weights` must be positive.
    """
    columns = np.ascontiguousarray(points.T)
    best_means = np.zeros((k, points.shape[1]))
    best_cost = np.inf
    repeat_count = 0
    for restart in range(len(uniforms)):
        labels, seed_count = _seed_labels(points, columns, weights, uniforms[restart])
        if seed_count < k:
            break
        _merge_labels(points, weights, labels, seed_count, k)
        means, cluster_weights = _compute_means(points, weights, labels, k)
        apply_hartigan_moves(Partition(False, points, weights, labels, means, cluster_weights))
        cost = 0.0
        for i in range(len(points)):
            squared_distance = 0.0
            for feature in range(points.shape[1]):
                squared_distance += (points[i, feature] - means[labels[i], feature]) ** 2
            cost += weights[i] * squared_distance
        repeat_count = 0 if cost < best_cost * (1 - 1e-4) else repeat_count
        repeat_count += cost <= best_cost * (1 + 1e-4)
        if cost < best_cost:
            best_means, best_cost = means, cost
        if repeat_count >= repeat_limit:
            break
    return best_means, best_cost
