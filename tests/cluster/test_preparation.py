"""Scaling, invalid rows and text columns, for both algorithms."""

import numpy as np
import pytest
from scipy import sparse

from centroidal import InputError
from tests.fits import fit_model, get_centers, predict_labels, to_arrow_columns

pytestmark = pytest.mark.parametrize("algorithm", ["kmeans", "kmedoids"])

VALID_ROWS = [[float(index % 2 * 10), float(index)] for index in range(100)]
MIXED_ROWS = {"features": [*VALID_ROWS, None, [np.nan, 1.0], [np.inf, 1.0], [1.0]]}


@pytest.mark.parametrize("partition_count", [1, 104])
def test_invalid_rows_are_skipped_and_unlabeled(algorithm, partition_count):
    result = fit_model(MIXED_ROWS, 2, algorithm, partition_count=partition_count)
    assert (
        result.row_count,
        result.invalid_rows.skipped_row_count,
        result.invalid_rows.counts,
    ) == (
        104,
        4,
        {"features": 4},
    )
    assert np.flatnonzero(predict_labels(result, MIXED_ROWS) < 0).tolist() == [100, 101, 102, 103]
    assert np.array_equal(get_centers(result), get_centers(fit_model(VALID_ROWS, 2, algorithm)))


def test_error_names_the_column_the_count_and_a_value(algorithm):
    with pytest.raises(InputError, match=r"1 in 'age' \(such as 'ten'\)"):
        fit_model({"age": ["1", "2", "ten", "4", "5"]}, 2, algorithm, missing="error")


def test_too_many_skipped_rows_fail_the_fit(algorithm):
    rows = {"a": [1, 2, None, None, None], "b": [1, 2, 3, 4, 5]}
    with pytest.raises(InputError, match=r"3 of 5 rows .* 3 in 'a'.*maxSkipped"):
        fit_model(rows, 2, algorithm)
    assert fit_model(rows, 2, algorithm, max_skipped=0.6).invalid_rows.skipped_row_count == 3


@pytest.mark.parametrize("scaling", ["none", "standard", "minmax"])
def test_imputation_matches_manual_imputation(algorithm, scaling):
    size = [1, 2, 3, 10, 11, 15, 7]
    with_missing = {
        "size": [*size[:6], -999],
        "kind": ["a", "a", None, "b", "a", "b", "b"],
        "n": size,
    }
    filled = with_missing | {"size": size, "kind": ["a", "a", "a", "b", "a", "b", "b"]}
    result = fit_model(
        with_missing, 2, algorithm, missing="impute", null_values=["-999"], scaling=scaling
    )
    expected = fit_model(filled, 2, algorithm, scaling=scaling)
    assert result.cost == pytest.approx(expected.cost)
    assert np.array_equal(predict_labels(result, with_missing), predict_labels(expected, filled))


@pytest.mark.parametrize("scaling", ["standard", "minmax"])
def test_scaling_matches_manual_scaling(algorithm, scaling):
    rows = np.random.default_rng(0).normal([5, 1e6, 3], [1, 1e4, 0], (80, 3))
    scale = rows.std(axis=0) if scaling == "standard" else np.ptp(rows, axis=0)
    expected = (rows / np.where(scale > 0, scale, 1))[:, :2]
    result = fit_model(rows, 3, algorithm, scaling=scaling)
    assert result.cost == pytest.approx(fit_model(expected, 3, algorithm).cost)
    assert np.all(
        (rows.min(axis=0) <= get_centers(result)) & (get_centers(result) <= rows.max(axis=0))
    )


def test_scaling_does_not_center_sparse_rows(algorithm):
    rows = np.random.default_rng(0).random((50, 4)) * [1, 10, 100, 0]
    result = fit_model(
        sparse.csr_array(rows), 3, algorithm, scaling="standard", distance_measure="cosine"
    )
    expected = fit_model(
        rows[:, :3] / rows[:, :3].std(axis=0), 3, algorithm, distance_measure="cosine"
    )
    assert result.cost == pytest.approx(expected.cost)


def test_row_scaled_to_zero_is_counted_as_skipped(algorithm):
    result = fit_model(
        [[1, 1], [2, 2], [3, 3]], 2, algorithm, scaling="standard", distance_measure="cosine"
    )
    assert (result.invalid_rows.skipped_row_count, result.fitted_model.sizes.tolist()) == (
        1,
        [1, 1],
    )


def test_text_is_one_hot_encoded(algorithm):
    rows = {"plan": ["gold", " gold", "gold", "tin", "tin"], "x": [0.0, 0.1, 0.2, 0.1, 0.1]}
    result = fit_model(rows, 2, algorithm).fitted_model
    if algorithm == "kmeans":
        assert result.get_feature_names() == ["plan=gold", "plan=tin", "x"]
        np.testing.assert_allclose(result.center_values, [[1, 0, 0.1], [0, 1, 0.1]])
    else:
        assert result.get_center_rows() == [["gold", 0.1], ["tin", 0.1]]
    distances = result.predict_arrays(
        list(to_arrow_columns({"plan": ["new"], "x": [0.1]}).values())
    )[1]
    assert distances == pytest.approx([1])


def test_too_many_categories_are_rejected(algorithm):
    with pytest.raises(InputError, match="'name' has more than 1,000 different values"):
        fit_model({"name": [f"n{index}" for index in range(1001)]}, 2, algorithm, partition_count=3)
