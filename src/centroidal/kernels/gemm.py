"""Center-by-point matrix products for the cases where BLAS is slower: few features, and int16.

Points are packed into panels, shape (panel_count, feature_count, PANEL_SIZE), so that one feature
of a panel fills four SIMD registers.
"""

from typing import Any, NamedTuple

import numpy as np

from centroidal.kernels.matrix import Array
from centroidal.kernels.runtime import (
    compile_fastmath_kernel,
    compile_inline_kernel,
    compile_kernel,
)
from centroidal.kernels.simd import (
    CPU_FEATURES,
    FLOAT32_LANE_COUNT,
    broadcast_vector,
    convert_to_float32,
    fma,
    load_vector,
    store_vector,
)

PANEL_SIZE = 4 * FLOAT32_LANE_COUNT
# The norm of a quantized row: its values fit in int16, and a dot product of two rows in int32.
_QUANTIZED_NORM = 32_000.0

# AVX2 multiplies twice as many int16 values as float32 values per instruction.
IS_QUANTIZATION_FASTER = "+avx2" in CPU_FEATURES


class QuantizedMatrix(NamedTuple):
    """Rows as int16 multiples of a per-row scale. Each int32 of `pairs` packs two values."""

    pairs: Array
    scales: Array


@compile_inline_kernel
def allocate_quantized_matrix(row_count: int, feature_count: int) -> QuantizedMatrix:
    """Return a zeroed `QuantizedMatrix`."""
    return QuantizedMatrix(
        np.zeros((row_count, (feature_count + 1) // 2), np.int32), np.zeros(row_count, np.float32)
    )


@compile_fastmath_kernel
def quantize_rows(rows: Array, out: QuantizedMatrix) -> None:
    """Quantize `rows`, shape (row_count, feature_count), into `out`."""
    values = out.pairs.view(np.int16)
    for i in range(rows.shape[0]):
        squared_norm = 1e-60  # keeps the scale and its inverse within float32
        for feature in range(rows.shape[1]):
            squared_norm += np.float64(rows[i, feature]) ** 2
        out.scales[i] = np.sqrt(squared_norm) / _QUANTIZED_NORM
    for i in range(rows.shape[0]):
        inverse_scale = np.float32(1) / out.scales[i]
        for feature in range(rows.shape[1]):
            values[i, feature] = np.int32(np.rint(rows[i, feature] * inverse_scale))


@compile_kernel
def quantize_matrix(rows: Array) -> QuantizedMatrix:
    """Return `rows` as a new `QuantizedMatrix`."""
    out = allocate_quantized_matrix(len(rows), rows.shape[1])
    quantize_rows(rows, out)
    return out


@compile_inline_kernel
def compute_quantization_error(feature_count: int) -> float:
    """Return the error bound of a quantized dot product a . b, in units of scale(a) * norm(b)."""
    # the norm of a row's rounding errors, in units of its scale
    error_norm = 0.51 * np.sqrt(feature_count)
    return float(error_norm * (2 + error_norm / _QUANTIZED_NORM))


@compile_kernel
def pack_panels(rows: Array, out: Array) -> None:
    """Transpose `rows` into panels, shape (panel_count, column_count, PANEL_SIZE)."""
    for panel in range(out.shape[0]):
        for feature in range(out.shape[1]):
            for i in range(PANEL_SIZE):
                out[panel, feature, i] = rows[np.uint64(panel * PANEL_SIZE + i), feature]


@compile_kernel
def multiply_panels(
    factors: Array, panels: Array, scales: Array | None, point_scales: Array | None, out: Array
) -> None:
    """Compute `out = factors @ points.T`, two centers by one panel at a time.

    `scales` and `point_scales` are those of quantized operands, and None for float32 operands.
    """
    k, feature_count = factors.shape
    point_count = out.shape[1]
    for i in range(0, point_count, PANEL_SIZE):
        for center in range(0, k, 2):
            center_a = np.uint64(center)
            center_b = np.uint64(min(center + 1, k - 1))
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = broadcast_vector((factors.dtype.type(0),))
            for feature in range(feature_count):
                a = broadcast_vector((factors[center_a, feature],))
                b = broadcast_vector((factors[center_b, feature],))
                index = i * feature_count + feature * PANEL_SIZE
                x0 = load_vector(panels, index)
                x1 = load_vector(panels, index + FLOAT32_LANE_COUNT)
                x2 = load_vector(panels, index + 2 * FLOAT32_LANE_COUNT)
                x3 = load_vector(panels, index + 3 * FLOAT32_LANE_COUNT)
                a0, a1, a2, a3 = fma(a, x0, a0), fma(a, x1, a1), fma(a, x2, a2), fma(a, x3, a3)
                b0, b1, b2, b3 = fma(b, x0, b0), fma(b, x1, b1), fma(b, x2, b2), fma(b, x3, b3)
            _store_panel_scores(out, center_a, i, (a0, a1, a2, a3), scales, point_scales)
            _store_panel_scores(out, center_b, i, (b0, b1, b2, b3), scales, point_scales)


@compile_inline_kernel
def _store_panel_scores(
    out: Array, center: Any, first_point: int, sums: Any, scales: Any, point_scales: Any
) -> None:
    for register in range(4):
        scores = convert_to_float32(sums[register])
        index = first_point + register * FLOAT32_LANE_COUNT
        if scales is not None:
            scores = scores * broadcast_vector((scales[center],)) * load_vector(point_scales, index)
        store_vector(out, np.int64(center) * out.shape[1] + index, scores)
