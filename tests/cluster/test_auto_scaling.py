"""Automatic, robust and logarithmic scaling."""

import logging

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score

from tests.fits import fit_k_values, fit_model, get_centers, predict_labels

each_algorithm = pytest.mark.parametrize("algorithm", ["kmeans", "kmedoids"])


def to_columns(matrix):
    return {f"x{index}": values for index, values in enumerate(np.asarray(matrix, float).T)}


def make_customers(row_count=600):
    rng = np.random.default_rng(0)
    age = 25 + 30 * (np.arange(row_count) % 2) + rng.normal(size=row_count)
    return {"age": age, "income": rng.normal(5e4, 1e4, row_count)}


@pytest.mark.parametrize(
    ("name", "expected"),
    [("wine", "standard"), ("breast_cancer", "standard"), ("digits", "none"), ("iris", "none")],
)
def test_auto_scaling_on_reference_data(name, expected):
    matrix, classes = getattr(datasets, f"load_{name}")(return_X_y=True)
    result = fit_model(to_columns(matrix), len(set(classes)))
    assert result.scaling == expected
    if name == "wine":
        predicted = predict_labels(result, to_columns(matrix))
        assert adjusted_rand_score(classes, predicted) == pytest.approx(0.8975, abs=1e-4)
        assert result.fitted_model.sizes.tolist() == [65, 62, 51]


@pytest.mark.parametrize(("name", "k"), [("s1", 15), ("unbalance", 8)])
def test_auto_scaling_keeps_coordinates_unscaled(data, name, k):
    matrix = pd.read_csv(data / f"quality/{name}.csv.gz")[["x1", "x2"]]
    assert fit_model(to_columns(matrix), k).scaling == "none"


@pytest.mark.parametrize("deviation", [0, 0.01, 1])
def test_auto_scaling_keeps_separated_groups_unscaled(deviation):
    matrix = np.random.default_rng(0).normal(size=(300, 2)) * [deviation, 1]
    matrix[:, 0] += np.arange(300) % 3 * 1000
    assert fit_model(to_columns(matrix), 3).scaling == "none"


@each_algorithm
@pytest.mark.parametrize("sample_size", [None, 4])
def test_auto_scaling_equals_standard_under_any_partitioning(algorithm, sample_size, caplog):
    rows = make_customers()
    expected = fit_model(rows, 2, algorithm, scaling="standard", sample_size=sample_size)
    for partition_count in (1, 7):
        with caplog.at_level(logging.INFO, "centroidal"):
            result = fit_model(
                rows, 2, algorithm, partition_count=partition_count, sample_size=sample_size
            )
        assert np.array_equal(get_centers(result), get_centers(expected))
    assert "Scaling: standard (auto: the deviation of 'income'" in caplog.text


def test_auto_scaling_is_none_for_vectors_initial_centers_and_other_distances():
    rows = make_customers()
    assert fit_model(np.column_stack(list(rows.values())), 2).scaling == "none"
    assert fit_model(rows, 2, initial_centers=[[25, 4e4], [55, 6e4]]).scaling == "none"
    for distance in ("cosine", "mahalanobis", "gower"):
        assert fit_model(rows, 2, "kmedoids", distance_measure=distance).scaling == "none"
    assert fit_model(rows, 2, "kmedoids", distance_measure="manhattan").scaling == "standard"


def test_auto_scaling_counts_categories_and_ignores_constant_columns():
    income = make_customers()["income"]
    assert fit_model({"income": income, "plan": ["a", "b"] * 300}, 2).scaling == "standard"
    assert (
        fit_model({"income": income, "rate": [1.0, 1.0000000000000004] * 300}, 2).scaling == "none"
    )


@pytest.mark.parametrize("row_count", [12, 600])
def test_sweep_shares_one_scaling(row_count):
    results = fit_k_values(make_customers(row_count), [2, 3, 12])
    assert [result.scaling for result in results] == ["standard"] * 3


@each_algorithm
@pytest.mark.parametrize("sample_size", [None, 5])
def test_robust_scaling_uses_weighted_quartiles(algorithm, sample_size):
    rng = np.random.default_rng(0)
    matrix, weights = rng.lognormal([0, 5], 1, (81, 2)), rng.integers(0, 4, 81)
    options = {"weights": weights.astype(float), "sample_size": sample_size, "partition_count": 3}
    preprocessor = fit_model(
        matrix, 3, algorithm, scaling="robust", **options
    ).fitted_model.preprocessor
    low, median, high = np.percentile(np.repeat(matrix, weights, axis=0), [25, 50, 75], axis=0)
    np.testing.assert_allclose([preprocessor.shift, preprocessor.scale], [median, high - low])


def test_robust_scaling_of_sparse_rows_with_zero_interquartile_range():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(100, 3)) * (rng.random((100, 3)) < [1, 0.8, 0.1])
    preprocessor = fit_model(
        sparse.csr_array(matrix), 2, scaling="robust"
    ).fitted_model.preprocessor
    low, high = np.percentile(matrix, [25, 75], axis=0)
    assert preprocessor.shift is None
    np.testing.assert_allclose(preprocessor.scale[:3], [*(high - low)[:2], matrix[:, 2].std()])


@each_algorithm
@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_log_scaling_equals_standard_scaling_of_logarithms(algorithm, to_matrix):
    rng = np.random.default_rng(0)
    matrix = rng.lognormal(3, 2, (90, 2)) * rng.choice([-1, 0, 1], (90, 2))
    logarithms = np.sign(matrix) * np.log1p(np.abs(matrix))
    result = fit_model(to_matrix(matrix), 3, algorithm, scaling="log")
    expected = fit_model(logarithms, 3, algorithm, scaling="standard")
    assert result.cost == pytest.approx(expected.cost)
    restored = np.sign(get_centers(expected)) * np.expm1(np.abs(get_centers(expected)))
    np.testing.assert_allclose(sparse.csr_array(get_centers(result)).toarray(), restored, atol=1e-9)


@pytest.mark.parametrize("scaling", ["robust", "log"])
def test_scaling_applies_after_imputation_and_skips_categories(scaling):
    rows = {"size": [1, 2, 3, 10, 11, 15, None], "plan": list("aaababb")}
    result = fit_model(rows, 2, missing="impute", scaling=scaling)
    expected = fit_model(rows | {"size": [1, 2, 3, 10, 11, 15, 7]}, 2, scaling=scaling)
    np.testing.assert_allclose(get_centers(result), get_centers(expected))
    np.testing.assert_allclose(get_centers(result)[:, 1:].sum(axis=1), 1)


def test_log_scaling_balances_skewed_amounts(data):
    table = pd.read_csv(data / "tables/CC GENERAL.csv").drop(columns="CUST_ID")
    result = fit_model(to_columns(table), 5, scaling="log", missing="impute")
    assert result.fitted_model.sizes.min() >= 0.1 * len(table)
    assert get_centers(result)[:, 0].max() > 1000


@pytest.mark.parametrize("magnitude", [1.0, 2.0**70])
@pytest.mark.parametrize("method", ["standard", "minmax", "robust", "log", "gower", "mahalanobis"])
def test_rounding_error_does_not_make_a_column_vary(method, magnitude):
    rows = {"spend": [1, 2, 11, 12], "rate": np.array([1.0, 1.0000000000000004] * 2) * magnitude}
    setting = "distance_measure" if method in ("gower", "mahalanobis") else "scaling"
    result = fit_model(rows, 2, "kmedoids" if method == "gower" else "kmeans", **{setting: method})
    assert predict_labels(result, rows).tolist() == [0, 0, 1, 1]
