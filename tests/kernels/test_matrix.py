import numpy as np

from centroidal.kernels.matrix import argsort_rows


def test_argsort_rows_is_lexicographic():
    rows = np.random.default_rng(0).choice([-1e9, -1.5, -0.0, 0.0, 1e-300, 2.0], (200, 3))
    expected = sorted(range(200), key=lambda index: tuple(rows[index]))
    assert argsort_rows(rows).tolist() == expected


def test_rows_that_tie_on_the_leading_columns_sort_by_the_others():
    rows = np.random.default_rng(0).integers(-1, 2, size=(300, 7)).astype(float)
    assert argsort_rows(rows).tolist() == sorted(range(300), key=lambda index: tuple(rows[index]))
