"""The CPU search for nearest centers under the squared Euclidean distance.

Centers are screened in float32 or int16 by the score |c|^2 - 2 c.x. If the two best scores of a
point are within the rounding error bound, the remaining candidates are compared in float64. The
labels are therefore those of an exact float64 search.
"""

from typing import Any, NamedTuple

import numpy as np

from centroidal.kernels.gemm import (
    IS_QUANTIZATION_FASTER,
    PANEL_SIZE,
    QuantizedMatrix,
    allocate_quantized_matrix,
    compute_quantization_error,
    multiply_panels,
    pack_panels,
    quantize_matrix,
    quantize_rows,
)
from centroidal.kernels.matrix import Array
from centroidal.kernels.pairwise import compute_sparse_squared_distance
from centroidal.kernels.runtime import compile_inline_kernel, compile_kernel
from centroidal.kernels.simd import (
    FLOAT64_LANE_COUNT,
    broadcast_vector,
    get_lane,
    load_float64_vector,
)

# Up to this feature count, BLAS spends more time on packing than on the product.
_MAX_PANEL_FEATURES = 16
_MAX_ORIGIN_CENTERS = 256
_DISTANCE_LANE_COUNT = 2 * FLOAT64_LANE_COUNT


class Float32Centers(NamedTuple):
    """The centers in float32, translated by `-origin` and multiplied by `scale`."""

    origin: Array
    scale: float
    factors: Array  # -2 c, shape (k, feature_count); transposed for sparse points
    squared_norms: Array  # |c|^2
    max_squared_norm: float


def compute_origin(centers: Array) -> Array:
    """Return a median of the centers: one distant center must not reduce the others' precision."""
    subset = centers[:: -(-len(centers) // _MAX_ORIGIN_CENTERS)]
    origin: Array = np.partition(subset, len(subset) // 2, axis=0)[len(subset) // 2].copy()
    return origin


def compute_scale(max_squared_norm: float) -> float:
    """Return the power of two that brings the norm of each translated center below 1."""
    return 2.0 ** -int(np.frexp(np.sqrt(max_squared_norm))[1])


def create_float32_centers(centers: Array, origin: Array, order: str = "C") -> Float32Centers:
    """Convert `centers`, with `factors` in memory order "C" or "F"."""
    squared_norms = compute_origin_distances(centers, origin)
    scale = compute_scale(squared_norms.max())
    factors = np.empty(centers.shape, np.float32, order="F" if order == "F" else "C")
    convert_rows(centers, origin, -2 * scale, factors)
    squared_norms = squared_norms * scale * scale
    return Float32Centers(
        origin, scale, factors, squared_norms.astype(np.float32), float(squared_norms.max())
    )


def quantize_centers(float32_centers: Float32Centers) -> QuantizedMatrix | None:
    """Return the centers as int16 if that search is faster on this CPU, otherwise None."""
    is_faster = IS_QUANTIZATION_FASTER and float32_centers.factors.shape[1] > _MAX_PANEL_FEATURES
    return quantize_matrix(float32_centers.factors) if is_faster else None


@compile_inline_kernel
def _compute_squared_norm_bound(
    point_squared_norm: float, best_squared_norm: float, max_squared_norm: float
) -> float:
    """Return an upper bound on |c|^2 of the nearest center, since |c| <= 2|x| + |best|."""
    return min(max_squared_norm, 8 * point_squared_norm + 2 * best_squared_norm)


@compile_inline_kernel
def _compute_error_bound(
    term_count: int, point_squared_norm: float, best_squared_norm: float, max_squared_norm: float
) -> float:
    """Return how far rounding can raise the true nearest center's score above the best score.

    The error of a score is at most (term_count + 4) 2^-24 (2|c||x| + |c|^2). The constant 1e-36
    covers underflow.
    """
    center_squared_norm = _compute_squared_norm_bound(
        point_squared_norm, best_squared_norm, max_squared_norm
    )
    return (term_count + 4) * (
        2.0**-23 * 1.01 * (2 * center_squared_norm + point_squared_norm) + 1e-36
    )


@compile_inline_kernel
def _update_two_lowest(
    score: float, label: np.uint64, best: float, second: float, best_label: Any
) -> Any:
    larger = best if score < best else score
    second = second if second < larger else larger
    return (
        (score if score < best else best),
        second,
        (np.int32(label) if score < best else best_label),
    )


@compile_kernel
def find_two_lowest(
    scores: Array, squared_norms: Array, best: Array, second: Array, labels: Array
) -> None:
    """Find each point's two lowest values of `scores`, shape (k, n), plus `squared_norms`.

    Write them to `best` and `second`, and the center of the lowest to `labels`. The first center
    wins a tie. The loop is unrolled by four centers: a single center compiles to masked stores,
    which are four times slower.
    """
    k = len(squared_norms)
    infinity = np.float32(np.inf)
    for i in range(scores.shape[1]):
        best[i] = np.inf
        second[i] = np.inf
        labels[i] = 0
    for j in range(0, k, 4):
        a = np.uint64(j)
        b = np.uint64(min(j + 1, k - 1))
        c = np.uint64(min(j + 2, k - 1))
        d = np.uint64(min(j + 3, k - 1))
        norm_a = squared_norms[a]
        norm_b = squared_norms[b] if j + 1 < k else infinity
        norm_c = squared_norms[c] if j + 2 < k else infinity
        norm_d = squared_norms[d] if j + 3 < k else infinity
        for i in range(scores.shape[1]):
            lowest, second_lowest, label = _update_two_lowest(
                scores[a, i] + norm_a, a, best[i], second[i], labels[i]
            )
            lowest, second_lowest, label = _update_two_lowest(
                scores[b, i] + norm_b, b, lowest, second_lowest, label
            )
            lowest, second_lowest, label = _update_two_lowest(
                scores[c, i] + norm_c, c, lowest, second_lowest, label
            )
            best[i], second[i], labels[i] = _update_two_lowest(
                scores[d, i] + norm_d, d, lowest, second_lowest, label
            )


@compile_kernel
def convert_rows(points: Array, origin: Array, scale: float, out: Array) -> None:
    """Write `(points - origin) * scale` to the float32 array `out`."""
    for i in range(points.shape[0]):
        for feature in range(points.shape[1]):
            out[i, feature] = (points[i, feature] - origin[feature]) * scale


@compile_kernel
def _convert_to_panels(points: Array, origin: Array, scale: float, out: Array) -> None:
    """Fuse `convert_rows` and `pack_panels`. Separate calls slow the search by 10% or more."""
    for panel in range(len(out)):
        panel_points = points[panel * PANEL_SIZE : (panel + 1) * PANEL_SIZE]
        for feature in range(points.shape[1]):
            feature_origin = origin[feature]
            for i in range(len(panel_points)):
                out[panel, feature, i] = (panel_points[i, feature] - feature_origin) * scale


@compile_kernel
def compute_assigned_distances(
    points: Array, centers: Array, labels: Array, distances: Array
) -> None:
    """Write the squared distance from each point to the center of its label.

    The order of the sum is the same on every CPU: `_DISTANCE_LANE_COUNT` interleaved sums,
    folded in halves, and then the remaining features.
    """
    feature_count = points.shape[1]
    vectorized_count = feature_count - feature_count % _DISTANCE_LANE_COUNT
    for i in range(points.shape[0]):
        point_start = i * feature_count
        center_start = labels[i] * feature_count
        lower_sums = upper_sums = broadcast_vector((0.0,))
        for offset in range(0, vectorized_count, _DISTANCE_LANE_COUNT):
            upper_offset = offset + FLOAT64_LANE_COUNT
            lower = load_float64_vector(points, point_start + offset)
            lower = lower - load_float64_vector(centers, center_start + offset)
            upper = load_float64_vector(points, point_start + upper_offset)
            upper = upper - load_float64_vector(centers, center_start + upper_offset)
            lower_sums = lower_sums + lower * lower
            upper_sums = upper_sums + upper * upper
        sums = lower_sums + upper_sums
        distance = (get_lane(sums, 0) + get_lane(sums, 2)) + (get_lane(sums, 1) + get_lane(sums, 3))
        label = np.uint64(labels[i])
        for feature in range(np.uint64(vectorized_count), np.uint64(feature_count)):
            distance += (points[i, feature] - centers[label, feature]) ** 2
        distances[i] = distance


@compile_kernel
def compute_origin_distances(points: Array, origin: Array) -> Array:
    """Return the squared distance from each point to `origin`."""
    distances = np.empty(len(points))
    labels = np.zeros(len(points), np.int32)
    compute_assigned_distances(points, origin.reshape(1, -1), labels, distances)
    return distances


@compile_inline_kernel
def compute_exact_distance(point: Array, centers: Array, index: int) -> float:
    """Return the squared distance that decides a label: the features are added in order."""
    distance = 0.0
    for feature in range(len(point)):
        distance += (point[feature] - centers[index, feature]) ** 2
    return distance


@compile_kernel
def _find_nearest_exact(
    point: Array, centers: Array, scores: Array, squared_norms: Array, threshold: float
) -> tuple[int, int]:
    """Return the nearest center among scores up to `threshold`, and the candidate count."""
    label = 0
    best_distance = np.inf
    exact_count = 0
    for j in range(len(centers)):
        # A center whose score overflowed remains a candidate.
        if not threshold < scores[j] + squared_norms[j] < np.inf:
            distance = compute_exact_distance(point, centers, j)
            exact_count += 1
            if distance < best_distance:
                label = j
                best_distance = distance
    return label, exact_count


@compile_kernel
def search_dense(
    points: Array,
    centers: Array,
    float32_centers: Float32Centers,
    quantized_centers: QuantizedMatrix | None,
    chunk_size: int,
    labels: Array,
    distances: Array,
) -> int:
    """Write the nearest center and squared distance of dense points to `labels` and `distances`.

    Return the number of points labeled. That is all of them, unless `quantized_centers` leaves so
    many candidates that the exact distances cost more than the quantization saves. `chunk_size`
    must be a multiple of PANEL_SIZE.
    """
    point_count, feature_count = points.shape
    k = len(centers)
    rows = np.zeros((chunk_size, feature_count), np.float32)
    scores = np.empty((k, chunk_size), np.float32)
    panels = rows.reshape(chunk_size // PANEL_SIZE, feature_count, PANEL_SIZE)
    quantized_rows = allocate_quantized_matrix(chunk_size, feature_count)
    quantized_panels = np.empty(
        (chunk_size // PANEL_SIZE, quantized_rows.pairs.shape[1], PANEL_SIZE), np.int32
    )
    best = np.empty(chunk_size, np.float32)
    second = np.empty(chunk_size, np.float32)
    chunk_labels = np.empty(chunk_size, np.int32)
    squared_norms = float32_centers.squared_norms
    max_squared_norm = float32_centers.max_squared_norm
    squared_scale = float32_centers.scale**2
    # Two scores are compared, and each one contains 2 c.x.
    quantization_error = 4 * compute_quantization_error(feature_count)
    # The time that quantization saves per point, in exact distance computations.
    budget_per_point = min(k, feature_count) / 128
    exact_count = 0
    for start in range(0, point_count, chunk_size):
        chunk = points[start : start + chunk_size]
        chunk_distances = distances[start : start + chunk_size]
        if quantized_centers is not None:
            convert_rows(chunk, float32_centers.origin, float32_centers.scale, rows)
            quantize_rows(rows, quantized_rows)
            pack_panels(quantized_rows.pairs, quantized_panels)
            multiply_panels(
                quantized_centers.pairs,
                quantized_panels,
                quantized_centers.scales,
                quantized_rows.scales,
                scores,
            )
        elif feature_count <= _MAX_PANEL_FEATURES:
            _convert_to_panels(chunk, float32_centers.origin, float32_centers.scale, panels)
            multiply_panels(float32_centers.factors, panels, None, None, scores)
        else:
            convert_rows(chunk, float32_centers.origin, float32_centers.scale, rows)
            np.dot(float32_centers.factors, rows.T, scores)
        find_two_lowest(scores, squared_norms, best, second, chunk_labels)
        compute_assigned_distances(chunk, centers, chunk_labels, chunk_distances)
        for i in range(len(chunk)):
            best_squared_norm = squared_norms[np.uint64(chunk_labels[i])]
            # An upper bound, from |x| <= |x - c| + |c|.
            point_squared_norm = 2.01 * (chunk_distances[i] * squared_scale + best_squared_norm)
            threshold = best[i] + _compute_error_bound(
                feature_count, point_squared_norm, best_squared_norm, max_squared_norm
            )
            if quantized_centers is not None:
                bound = _compute_squared_norm_bound(
                    point_squared_norm, best_squared_norm, max_squared_norm
                )
                threshold += quantization_error * quantized_rows.scales[i] * np.sqrt(bound)
            if not (second[i] > threshold and point_squared_norm < 1e60):
                budget = budget_per_point * (start + 2 * chunk_size)
                if quantized_centers is not None and exact_count > budget:
                    return start + i
                threshold = threshold if point_squared_norm < 1e60 else np.inf
                chunk_labels[i], added_count = _find_nearest_exact(
                    chunk[i], centers, scores[:, i], squared_norms, threshold
                )
                exact_count += added_count
                compute_assigned_distances(
                    chunk[i : i + 1], centers, chunk_labels[i:], chunk_distances[i:]
                )
            labels[np.uint64(start + i)] = chunk_labels[i]
    return len(points)


@compile_kernel
def search_sparse(
    points: Any,
    centers: Array,
    exact_norms: Array,
    float32_centers: Float32Centers,
    labels: Array,
    distances: Array,
) -> None:
    """Write the nearest center and squared distance of `FlatMatrix` points, as `search_dense`."""
    data, indptr, indices = points
    factors = float32_centers.factors
    squared_norms = float32_centers.squared_norms
    scores = np.empty(len(centers), np.float32)
    for i in range(len(labels)):
        start = indptr[i]
        end = indptr[i + 1]
        point_squared_norm = 0.0
        for j in range(len(scores)):
            scores[j] = squared_norms[j]
        for offset in range(start, end):
            value = np.float32(data[offset] * float32_centers.scale)
            feature = np.uint64(indices[offset])
            point_squared_norm += (data[offset] * float32_centers.scale) ** 2
            for j in range(len(scores)):
                scores[j] += value * factors[feature, j]
        best = 0
        for j in range(len(scores)):
            best = j if scores[j] < scores[best] else best
        threshold = scores[best] + _compute_error_bound(
            end - start, point_squared_norm, squared_norms[best], float32_centers.max_squared_norm
        )
        threshold = threshold if point_squared_norm < 1e60 else np.inf
        distances[i] = np.inf
        for j in range(len(scores)):
            if not scores[j] > threshold:
                exact_norm = (exact_norms[j, 0], exact_norms[j, 1])
                distance = compute_sparse_squared_distance(
                    data[start:end], indices[start:end], centers[j], exact_norm
                )
                if distance < distances[i]:
                    labels[i] = j
                    distances[i] = distance
