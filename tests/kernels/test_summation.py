import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from centroidal.kernels.summation import ColumnMoments, CompensatedSums


@settings(derandomize=True, deadline=None, max_examples=50)
@given(seed=st.integers(0, 2**32), partition_count=st.integers(1, 9))
def test_sums_are_correctly_rounded_in_any_order(seed, partition_count):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(2000, 7)) * 10.0 ** rng.integers(-4, 5, (2000, 1))
    total = CompensatedSums(1, 7)
    for partition in np.array_split(rng.permutation(rows), partition_count):
        total.merge(
            CompensatedSums(1, 7).add(partition, np.zeros(len(partition)), np.ones(len(partition)))
        )
    assert total.get_totals()[0].tolist() == [math.fsum(column) for column in rows.T]


def test_dense_and_sparse_sums_are_bit_identical():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(500, 11))
    labels = rng.integers(3, size=500)
    weights = rng.random(500)
    dense_sums = CompensatedSums(3, 11).add(rows, labels, weights)
    sparse_sums = CompensatedSums(3, 11).add(sparse.csr_array(rows), labels, weights)
    assert np.array_equal(dense_sums.highs, sparse_sums.highs)
    assert np.array_equal(dense_sums.lows, sparse_sums.lows)


def test_mean_of_equal_rows_is_exact():
    labels = np.zeros(2)
    weights = np.array([3.0, 7.0])
    total_weight = CompensatedSums(1, 1).add(np.ones((2, 1)), labels, weights)
    assert (
        CompensatedSums(1, 1).add(np.full((2, 1), 0.1), labels, weights).divide_by(total_weight)
        == 0.1
    )


def test_moments_with_large_offset_and_missing_values():
    moments = ColumnMoments(3)
    rows = np.array([[1.7e12, 1, 0.1], [1.7e12 + 2, np.nan, 0.1], [1.7e12 + 4, 5, 0.1]])
    moments.add(np.vstack([rows, [[9e15, 9, 9]]]), np.array([1.0, 1, 1, 0]))
    mean, variance = moments.compute_mean_and_variance()
    assert mean.tolist() == [1.7e12 + 2, 3, 0.1]
    np.testing.assert_allclose(variance, [8 / 3, 8 / 3, 0], rtol=1e-7)


def test_sparse_moments_include_implicit_zeros():
    rows = np.array([[0, 2.0, 0], [0, 4, -3]])
    moments = ColumnMoments(3)
    moments.add(sparse.csr_array(rows), np.ones(2))
    assert np.array_equal(moments.compute_mean_and_variance(), (rows.mean(0), rows.var(0)))
    assert np.array_equal(moments.get_bounds(), (rows.min(0), rows.max(0)))
