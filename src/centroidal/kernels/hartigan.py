"""Hartigan's method: moving single points between clusters, including the shift of both means."""

from typing import NamedTuple

import numpy as np

from centroidal.kernels import gemm, screening
from centroidal.kernels.matrix import Array
from centroidal.kernels.runtime import (
    compile_fastmath_kernel,
    compile_inline_kernel,
    compile_kernel,
)

_BATCH_SIZE = 64  # a multiple of every CPU's panel size, so that the moves do not depend on it


class Partition(NamedTuple):
    """Weighted points and their clusters. A move updates the last three arrays in place."""

    is_spherical: bool
    points: Array
    weights: Array
    labels: Array
    means: Array
    cluster_weights: Array


@compile_fastmath_kernel
def _compute_squared_distance(a: Array, i: int, b: Array, j: int) -> float:
    total = 0.0
    for feature in range(a.shape[1]):
        total += (a[np.uint64(i), feature] - b[np.uint64(j), feature]) ** 2
    return total


@compile_inline_kernel
def _compute_insertion_cost(
    weight: float,
    cluster_weight: float,
    squared_distance: float,
    squared_norm: float,
    is_spherical: bool,
) -> float:
    """Return the change in a cluster's cost from adding a row, or removing it if `weight` < 0."""
    if not is_spherical:
        return weight * cluster_weight / (cluster_weight + weight) * squared_distance
    # The cost of unit-norm rows is their total weight minus the norm of their weighted sum.
    cross_term = cluster_weight * weight * (squared_norm + 1 - squared_distance)
    sum_norm = np.sqrt(
        max(cluster_weight * cluster_weight * squared_norm + cross_term + weight * weight, 0.0)
    )
    return float(weight - sum_norm + cluster_weight * np.sqrt(squared_norm))


@compile_fastmath_kernel
def _update_mean(
    means: Array, cluster_weights: Array, squared_norms: Array, j: int, point: Array, weight: float
) -> None:
    cluster_weights[j] += weight
    share = weight / cluster_weights[j]
    mean = means[j]
    for feature in range(len(point)):
        mean[feature] += share * (point[feature] - mean[feature])
    squared_norm = 0.0
    for feature in range(len(point)):
        squared_norm += mean[feature] ** 2
    squared_norms[j] = squared_norm


@compile_kernel
def apply_hartigan_moves(partition: Partition) -> int:
    """Move single points while the cost decreases, and return the number of distances computed."""
    is_spherical, points, weights, labels, means, cluster_weights = partition
    point_count = len(points)
    k = len(means)
    squared_norms = np.zeros(k)
    last_changed_step = np.zeros(k, np.int64)
    for j in range(k):
        _update_mean(means, cluster_weights, squared_norms, j, means[j], 0.0)
    last_move_step = distance_count = 0
    for step in range(100 * point_count):
        if step - last_move_step > point_count:
            break
        i = step % point_count
        previous_visit_step = step - point_count
        source = labels[i]
        weight = weights[i]
        if cluster_weights[source] <= weight * (1 + 1e-9):
            continue
        squared_distance = _compute_squared_distance(points, i, means, source)
        best_cost = -_compute_insertion_cost(
            -weight, cluster_weights[source], squared_distance, squared_norms[source], is_spherical
        ) * (1 - 1e-9)
        target = source
        has_source_changed = last_changed_step[source] >= previous_visit_step
        for j in range(k):
            if j != source and (has_source_changed or last_changed_step[j] >= previous_visit_step):
                distance_count += 1
                squared_distance = _compute_squared_distance(points, i, means, j)
                cost = _compute_insertion_cost(
                    weight, cluster_weights[j], squared_distance, squared_norms[j], is_spherical
                )
                if cost < best_cost:
                    target = j
                    best_cost = cost
        if target != source:
            _update_mean(means, cluster_weights, squared_norms, source, points[i], -weight)
            _update_mean(means, cluster_weights, squared_norms, target, points[i], weight)
            labels[i] = target
            last_changed_step[source] = step
            last_changed_step[target] = step
            last_move_step = step
    return distance_count


def apply_screened_moves(partition: Partition, min_gain: float, max_sweep_count: int) -> None:
    """Approximate `apply_hartigan_moves`, until a sweep lowers the cost by at most `min_gain`.

    An int16 matrix product, which is the same on every CPU, proposes one target for each point.
    The move is made if it lowers the float64 cost.
    """
    points = partition.points
    point_count, feature_count = points.shape
    origin = screening.compute_origin(partition.means)
    point_norms = screening.compute_origin_distances(points, origin)
    scale = screening.compute_scale(point_norms.max())
    rows = np.zeros((-(-point_count // _BATCH_SIZE) * _BATCH_SIZE, feature_count), np.float32)
    screening.convert_rows(points, origin, scale, rows)
    pairs, scales = gemm.quantize_matrix(rows)
    panels = np.empty((len(rows) // gemm.PANEL_SIZE, pairs.shape[1], gemm.PANEL_SIZE), np.int32)
    gemm.pack_panels(pairs, panels)
    for _ in range(max_sweep_count):
        if _run_screened_sweep(partition, panels, scales, point_norms, origin, scale) <= min_gain:
            break


@compile_kernel
def _run_screened_sweep(
    partition: Partition,
    panels: Array,
    point_scales: Array,
    point_norms: Array,
    origin: Array,
    scale: float,
) -> float:
    """Visit each point once, and return the decrease of the cost."""
    is_spherical, points, weights, labels, means, cluster_weights = partition
    k, feature_count = means.shape
    squared_norms = np.zeros(k)
    for j in range(k):
        _update_mean(means, cluster_weights, squared_norms, j, means[j], 0.0)
    quantized_means = gemm.allocate_quantized_matrix(k, feature_count)
    mean_row = np.empty((1, feature_count), np.float32)
    origins = origin.reshape(1, -1)
    mean_norms = np.empty(k)  # squared and from `origin`, as `point_norms` are
    is_changed = np.ones(k, np.bool_)
    products = np.empty((k, _BATCH_SIZE), np.float32)
    costs = np.zeros((k, _BATCH_SIZE))
    zeros = np.zeros(k)
    lowest_costs = np.empty(_BATCH_SIZE)
    second_costs = np.empty(_BATCH_SIZE)
    targets = np.empty(_BATCH_SIZE, np.int32)
    product_factor = 2 / scale / scale
    gain = 0.0
    for start in range(0, len(points), _BATCH_SIZE):
        for j in range(k):
            if is_changed[j]:
                is_changed[j] = False
                screening.convert_rows(means[j : j + 1], origin, scale, mean_row)
                pairs, scales = quantized_means
                gemm.quantize_rows(mean_row, gemm.QuantizedMatrix(pairs[j:], scales[j:]))
                mean_norms[j] = _compute_squared_distance(means, j, origins, 0)
        gemm.multiply_panels(
            quantized_means.pairs,
            panels[start // gemm.PANEL_SIZE :],
            quantized_means.scales,
            point_scales[start:],
            products,
        )
        batch_weights = weights[start : start + _BATCH_SIZE]
        batch_norms = point_norms[start:]
        for j in range(k):
            mean_norm, cluster_weight, norm = mean_norms[j], cluster_weights[j], squared_norms[j]
            for offset in range(len(batch_weights)):
                distance = batch_norms[offset] + mean_norm - product_factor * products[j, offset]
                costs[j, offset] = _compute_insertion_cost(
                    batch_weights[offset], cluster_weight, distance, norm, is_spherical
                )
        for offset in range(len(batch_weights)):
            costs[labels[start + offset], offset] = np.inf
        screening.find_two_lowest(costs, zeros, lowest_costs, second_costs, targets)
        for offset in range(len(batch_weights)):
            i = start + offset
            source, target, weight = labels[i], targets[offset], weights[i]
            if source == target or cluster_weights[source] <= weight * (1 + 1e-9):
                continue
            distance = _compute_squared_distance(points, i, means, source)
            removal_gain = -_compute_insertion_cost(
                -weight, cluster_weights[source], distance, squared_norms[source], is_spherical
            )
            if lowest_costs[offset] > 1.001 * removal_gain:
                continue
            distance = _compute_squared_distance(points, i, means, target)
            cost = _compute_insertion_cost(
                weight, cluster_weights[target], distance, squared_norms[target], is_spherical
            )
            if cost < removal_gain * (1 - 1e-9):
                _update_mean(means, cluster_weights, squared_norms, source, points[i], -weight)
                _update_mean(means, cluster_weights, squared_norms, target, points[i], weight)
                labels[i] = target
                is_changed[source] = is_changed[target] = True
                gain += removal_gain - cost
    return gain
