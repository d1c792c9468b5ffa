import numpy as np
import pytest

from centroidal.kernels.gemm import (
    PANEL_SIZE,
    compute_quantization_error,
    multiply_panels,
    pack_panels,
    quantize_matrix,
)


def compute_error_to_bound_ratios(factors, points):
    factors = factors.astype(np.float32)
    points = points.astype(np.float32)
    left = quantize_matrix(factors)
    right = quantize_matrix(points)
    panels = np.empty((len(points) // PANEL_SIZE, right.pairs.shape[1], PANEL_SIZE), np.int32)
    pack_panels(right.pairs, panels)
    products = np.empty((len(factors), len(points)), np.float32)
    multiply_panels(left.pairs, panels, left.scales, right.scales, products)
    factors = factors.astype(float)
    bound = compute_quantization_error(points.shape[1]) * np.outer(
        np.linalg.norm(factors, axis=1), right.scales
    )
    return np.abs(products - factors @ points.T) / bound


@pytest.mark.parametrize("feature_count", [17, 256, 5001])
def test_quantized_products_are_within_error_bound(feature_count):
    rng = np.random.default_rng(0)
    rows = rng.standard_t(1, (2 * PANEL_SIZE, feature_count)) * 10 ** rng.uniform(
        -9, 9, (2 * PANEL_SIZE, 1)
    )
    # The extreme cases for int16 values and int32 products.
    rows[:4] = (
        np.eye(1, feature_count)[0],
        -np.eye(1, feature_count)[0],
        np.ones(feature_count),
        -np.ones(feature_count),
    )
    assert compute_error_to_bound_ratios(rows[:7], rows).max() < 1


def test_error_bound_is_tight_when_all_values_round_alike():
    rows = (np.ones((PANEL_SIZE, feature_count)) for feature_count in range(17, 200))
    assert (
        0.95 < max(compute_error_to_bound_ratios(matrix[:1], matrix).max() for matrix in rows) < 1
    )
