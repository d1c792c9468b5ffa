"""The CPU search for many centers, for a subset of them, or for several neighbors of each point.

A chunk of points is screened against one tile of centers at a time, so that both stay in the cache
for any k. The score |c|^2 - 2 c.x is computed in float32 or int16, with an error bound of
`slope(x) |c| + _NORM_ERROR |c|^2 + slack(x)`. A center remains a candidate while the lower bound of
its score is at most the upper bound of the best ones. The candidates are compared in float64.
"""

from typing import NamedTuple

import numpy as np

from centroidal.kernels import screening
from centroidal.kernels.gemm import (
    PANEL_SIZE,
    allocate_quantized_matrix,
    compute_quantization_error,
    multiply_panels,
    pack_panels,
    quantize_rows,
)
from centroidal.kernels.matrix import Array
from centroidal.kernels.runtime import compile_inline_kernel, compile_kernel
from centroidal.kernels.screening import Float32Centers, compute_exact_distance, convert_rows
from centroidal.kernels.simd import (
    FLOAT32_LANE_COUNT,
    broadcast_vector,
    fma,
    load_vector,
    select_minimum,
    store_vector,
)

_NORM_ERROR = 2.0**-20
_MIN_NORM = 1e-30  # a lower limit on each norm, which covers underflow
_MAX_NORM = 1e30  # every center is a candidate for a point with a larger norm
_TILE_SIZE = 128
_CHUNK_SIZE = 512
_SPARE_CANDIDATE_COUNT = 32
# int16 saves the time of one float64 distance for about this many centers.
_CENTERS_PER_EXACT_DISTANCE = 64


class TiledSearch:
    """Finds the nearest of `centers`, shape (k, feature_count), for dense points."""

    def __init__(self, centers: Array) -> None:
        self._centers = centers
        origin = screening.compute_origin(centers)
        self._float32_centers = screening.create_float32_centers(centers, origin)
        self._quantized_centers = screening.quantize_centers(self._float32_centers)

    def find_neighbors(self, points: Array, center_indices: Array, count: int) -> Array:
        """Return each point's `count` nearest of `center_indices`, shape (n, count), in order.

        The center that is listed first wins a tie.
        """
        neighbors = np.empty((len(points), count), np.int32)
        for start in range(0, len(points), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            factors, scales = self._quantized_centers or (self._float32_centers.factors, None)
            exact_count = _search_chunk(
                points[chunk],
                self._centers,
                self._float32_centers,
                factors,
                scales,
                center_indices,
                neighbors[chunk],
            )
            budget = 2 * count + len(center_indices) / _CENTERS_PER_EXACT_DISTANCE
            if exact_count > budget * _CHUNK_SIZE:  # int16 is too imprecise for these centers
                self._quantized_centers = None
        return neighbors


class _Candidates(NamedTuple):
    """The state of each point of a chunk."""

    indices: Array  # (point_count, capacity), in the order that breaks ties
    lower_bounds: Array  # the same shape
    counts: Array
    upper_bounds: Array  # (point_count, neighbor_count), ascending: the last is the threshold
    exact_distances: Array  # (capacity,), a buffer


@compile_kernel
def _search_chunk(
    points: Array,
    centers: Array,
    float32_centers: Float32Centers,
    factors: Array,
    scales: Array | None,
    center_indices: Array,
    neighbors: Array,
) -> int:
    """Fill `neighbors`, and return the number of float64 distances computed.

    `factors` and `scales` are a `QuantizedMatrix`, or the float32 factors and None.
    """
    point_count, feature_count = points.shape
    neighbor_count = neighbors.shape[1]
    panel_count = -(-point_count // PANEL_SIZE)
    rows = np.zeros((panel_count * PANEL_SIZE, feature_count), np.float32)
    convert_rows(points, float32_centers.origin, float32_centers.scale, rows)
    slopes, slacks = _compute_error_terms(rows)
    panels = np.empty((panel_count, factors.shape[1], PANEL_SIZE), factors.dtype)
    quantized_rows = allocate_quantized_matrix(len(rows), 0 if scales is None else feature_count)
    if scales is None:
        pack_panels(rows, panels)
    else:
        quantize_rows(rows, quantized_rows)
        pack_panels(quantized_rows.pairs, panels)
        for i in range(point_count):
            slopes[i] += 2 * compute_quantization_error(feature_count) * quantized_rows.scales[i]
    capacity = 2 * neighbor_count + _SPARE_CANDIDATE_COUNT
    candidates = _Candidates(
        np.empty((point_count, capacity), np.int32),
        np.empty((point_count, capacity), np.float32),
        np.zeros(point_count, np.int64),
        np.full((point_count, neighbor_count), np.inf),
        np.empty(capacity),
    )
    tile = np.empty((_TILE_SIZE, factors.shape[1]), factors.dtype)
    tile_scales = np.empty(_TILE_SIZE, np.float32)
    norms = np.empty(_TILE_SIZE, np.float32)
    constants = np.empty(_TILE_SIZE, np.float32)
    scores = np.empty((_TILE_SIZE, PANEL_SIZE), np.float32)
    minima = np.empty(PANEL_SIZE, np.float32)
    exact_count = 0
    for tile_start in range(0, len(center_indices), _TILE_SIZE):
        indices = center_indices[tile_start : tile_start + _TILE_SIZE]
        for j in range(len(indices)):
            index = np.uint64(indices[j])
            for column in range(factors.shape[1]):
                tile[j, column] = factors[index, column]
            if scales is not None:
                tile_scales[j] = scales[index]
            squared_norm = np.float64(float32_centers.squared_norms[index])
            norms[j] = np.sqrt(squared_norm + 1e-44)  # the square may have underflowed
            constants[j] = squared_norm * (1 - _NORM_ERROR)
        tile_factors = tile[: len(indices)]
        for panel in range(panel_count):
            first = panel * PANEL_SIZE
            if scales is None:
                multiply_panels(tile_factors, panels[panel:], None, None, scores)
            else:
                row_scales = quantized_rows.scales[first:]
                multiply_panels(tile_factors, panels[panel:], tile_scales, row_scales, scores)
            _convert_to_lower_bounds(scores, len(indices), constants, norms, slopes[first:], minima)
            for lane in range(min(PANEL_SIZE, point_count - first)):
                i = first + lane
                threshold = candidates.upper_bounds[i, neighbor_count - 1]
                if minima[lane] > threshold:
                    continue
                for j in range(len(indices)):
                    lower_bound = scores[j, lane]
                    if lower_bound > threshold:
                        continue
                    error = (slopes[i] + _NORM_ERROR * norms[j]) * np.float64(norms[j]) + slacks[i]
                    threshold = _add_candidate(candidates, i, indices[j], lower_bound, 2 * error)
                    if candidates.counts[i] == capacity:
                        exact_count += _reduce_candidates(
                            candidates, i, points[i], centers, capacity // 2
                        )
    for i in range(point_count):
        exact_count += _reduce_candidates(candidates, i, points[i], centers, 1)
        for rank in range(neighbor_count):
            neighbors[i, rank] = candidates.indices[i, rank]
    return exact_count


@compile_kernel
def _compute_error_terms(rows: Array) -> tuple[Array, Array]:
    """Return the slope and slack of each float32 row. A row above `_MAX_NORM` is set to zero.

    The slack covers underflow, and the rounding of the float64 distances that define the labels.
    """
    row_count, feature_count = rows.shape
    slopes = np.zeros(row_count, np.float32)
    slacks = screening.compute_origin_distances(rows, np.zeros(feature_count))
    for i in range(row_count):
        squared_norm = slacks[i]
        if squared_norm < _MAX_NORM**2:
            slopes[i] = (feature_count + 8) * 2.0**-23 * 1.01 * (np.sqrt(squared_norm) + _MIN_NORM)
            slacks[i] = (feature_count + 8) * (2.0**-50 * squared_norm + 1e-36)
        else:
            slacks[i] = np.inf
            for feature in range(feature_count):
                rows[i, feature] = 0
    return slopes, slacks


@compile_inline_kernel
def _convert_to_lower_bounds(
    scores: Array, center_count: int, constants: Array, norms: Array, slopes: Array, minima: Array
) -> None:
    """Replace a panel's products by lower bounds, and write each point's lowest to `minima`."""
    for offset in range(0, PANEL_SIZE, FLOAT32_LANE_COUNT):
        point_slopes = load_vector(slopes, offset)
        lowest = broadcast_vector((np.float32(np.inf),))
        for j in range(center_count):
            index = j * PANEL_SIZE + offset
            bounds = load_vector(scores, index) + broadcast_vector((constants[j],))
            bounds = fma(point_slopes, broadcast_vector((-norms[j],)), bounds)
            store_vector(scores, index, bounds)
            lowest = select_minimum(bounds, lowest)
        store_vector(minima, offset, lowest)


@compile_inline_kernel
def _add_candidate(
    candidates: _Candidates, i: int, center_index: int, lower_bound: float, width: float
) -> float:
    """Append a candidate of point `i`, and return the point's new threshold."""
    position = candidates.counts[i]
    candidates.indices[i, position] = center_index
    candidates.lower_bounds[i, position] = lower_bound
    candidates.counts[i] = position + 1
    upper_bound = lower_bound + width
    threshold = np.inf
    for rank in range(candidates.upper_bounds.shape[1]):
        threshold = min(upper_bound, candidates.upper_bounds[i, rank])
        upper_bound = max(upper_bound, candidates.upper_bounds[i, rank])
        candidates.upper_bounds[i, rank] = threshold
    return threshold


@compile_kernel
def _reduce_candidates(
    candidates: _Candidates, i: int, point: Array, centers: Array, max_count: int
) -> int:
    """Remove the candidates of point `i` that are above its threshold.

    If more than `max_count` remain, sort them by float64 distance, keep the neighbors, and return
    the number of distances computed.
    """
    indices, lower_bounds, counts, upper_bounds, distances = candidates
    neighbor_count = upper_bounds.shape[1]
    count = 0
    for position in range(counts[i]):
        if lower_bounds[i, position] <= upper_bounds[i, neighbor_count - 1]:
            indices[i, count] = indices[i, position]
            lower_bounds[i, count] = lower_bounds[i, position]
            count += 1
    counts[i] = count
    if count <= max_count:
        return 0
    for position in range(count):  # a stable insertion sort
        index = indices[i, position]
        lower_bound = lower_bounds[i, position]
        distance = compute_exact_distance(point, centers, index)
        target = position
        while target > 0 and distances[target - 1] > distance:
            distances[target] = distances[target - 1]
            indices[i, target] = indices[i, target - 1]
            lower_bounds[i, target] = lower_bounds[i, target - 1]
            target -= 1
        distances[target] = distance
        indices[i, target] = index
        lower_bounds[i, target] = lower_bound
    counts[i] = neighbor_count
    return count
