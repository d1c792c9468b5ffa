"""Trimming, the outlier threshold and fixed centers."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from centroidal.errors import InputError
from tests.fits import fit_model, get_centers, make_blobs, predict_labels

EXECUTIONS = [{}, {"sample_size": 2}, {"sample_size": 2, "partition_count": 5}]
ALGORITHMS = ["kmeans", "kmedoids"]
ROWS = [0, 1, 2, 10, 11, 12, 13, 14, 1000, -1000]


def flag_outliers(result, rows):
    model = result.fitted_model
    return model.flag_outliers(model.predict_matrix(np.reshape(rows, (len(rows), -1)) * 1.0)[1])


@pytest.mark.parametrize("execution", EXECUTIONS)
@pytest.mark.parametrize(("algorithm", "cost"), [("kmeans", 12), ("kmedoids", 8)])
def test_trimmed_rows_do_not_affect_centers_or_cost(algorithm, cost, execution):
    result = fit_model(ROWS, 2, algorithm, trim=0.2, outlier_col="outlier", **execution)
    assert get_centers(result).ravel().tolist() == [12, 1]
    assert result.cost == cost
    assert result.fitted_model.sizes.tolist() == [6, 4]
    assert result.policy.outlier_counts.tolist() == [1, 1]
    assert flag_outliers(result, [*ROWS, 500]).tolist() == [False] * 8 + [True] * 3


@pytest.mark.parametrize("execution", [{}, {"sample_size": 500, "partition_count": 3}])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_group_is_found_despite_noise(data, algorithm, execution):
    table = np.loadtxt(data / "quality/s1.csv.gz", delimiter=",", skiprows=1)
    rows, labels = table[:, :2], table[:, 2]
    noise = rows.mean(axis=0) + np.random.default_rng(0).uniform(-50, 50, (100, 2)) * np.ptp(
        rows, 0
    )
    result = fit_model(np.vstack([rows, noise]), 15, algorithm, trim=0.02, **execution)
    means = [rows[labels == label].mean(axis=0) for label in np.unique(labels)]
    assert len(set(cdist(get_centers(result), means).argmin(axis=1))) == 15
    assert cdist(get_centers(result), means).min(axis=0).max() < 20_000


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("row_count", [600, 20_000])
def test_tight_group_of_corrupt_rows_gets_no_cluster(algorithm, row_count):
    rng = np.random.default_rng(1)
    rows = make_blobs(rng, 4, row_count)[0]
    rows[:15] = 1e9 + rng.normal(size=(15, 2))
    result = fit_model(rows, 4, algorithm, trim=0.03, sample_size=300)
    assert np.abs(get_centers(result)).max() < 100
    assert flag_outliers(result, rows)[:15].all()


@pytest.mark.parametrize("is_discrete", [False, True])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_cost_is_that_of_the_nearest_share(is_discrete, is_weighted):
    rng = np.random.default_rng(2)
    rows = rng.standard_t(2, (30_000, 3))
    rows = rows.round() if is_discrete else rows
    weights = rng.integers(0, 4, len(rows)) if is_weighted else np.ones(len(rows), int)
    options = {"trim": 0.1, "sample_size": 100, "weights": weights * 1.0 if is_weighted else None}
    result = fit_model(rows, 3, **options)
    costs = np.sort(cdist(rows, get_centers(result), "sqeuclidean").min(axis=1).repeat(weights))
    kept = costs[: len(costs) - len(costs) // 10]
    assert result.cost == pytest.approx(kept.sum(), rel=1e-9)
    assert result.fitted_model.outlier_threshold == pytest.approx(kept[-1] ** 0.5)
    assert result.fitted_model.sizes.sum() == len(rows)
    other = fit_model(rows, 3, partition_count=7, **options)
    assert get_centers(other).tolist() == get_centers(result).tolist()


@pytest.mark.parametrize("options", [{"scaling": "standard"}, {"distance_measure": "mahalanobis"}])
def test_trimmed_rows_do_not_affect_scaling_or_imputation(options):
    rng = np.random.default_rng(3)
    clean = make_blobs(rng, 3, 490)[0] * [1, 1000]
    rows = np.vstack([clean, rng.uniform(1e8, 1e9, (10, 2))])
    columns = {"x": rows[:, 0], "y": rows[:, 1]}
    model = fit_model(columns, 3, trim=0.02, missing="impute", **options).fitted_model
    np.testing.assert_allclose(model.preprocessor.scale, clean.std(axis=0))
    np.testing.assert_allclose(model.preprocessor.fill_values, clean.mean(axis=0))
    points = model.preprocessor.transform_rows(clean)[0]
    np.testing.assert_allclose(points.std(axis=0), 1, rtol=0.01)


@pytest.mark.parametrize(
    ("options", "outlier_count"),
    [
        ({"outlier_col": "outlier"}, 100),
        ({"contamination": 0.25}, 2500),
        ({"contamination": 0.0}, 0),
        ({"contamination": 0.001, "trim": 0.1}, 10),
        ({"contamination": 0.02, "balanced": True}, 200),
    ],
)
def test_contamination_sets_the_share_of_outliers(options, outlier_count):
    rows = np.random.default_rng(4).standard_t(3, (10_000, 2))
    result = fit_model(rows, 2, sample_size=100, partition_count=3, **options)
    assert flag_outliers(result, rows).sum() == outlier_count
    assert result.policy.outlier_counts.sum() == outlier_count


def test_outlier_column_does_not_change_the_clusters():
    rows = make_blobs(np.random.default_rng(5), 3, 500)[0]
    plain, flagged = fit_model(rows, 3), fit_model(rows, 3, outlier_col="outlier")
    assert get_centers(plain).tolist() == get_centers(flagged).tolist()
    assert plain.cost == flagged.cost
    with pytest.raises(InputError, match="no outlier threshold"):
        flag_outliers(plain, rows)


@pytest.mark.parametrize("execution", EXECUTIONS)
@pytest.mark.parametrize(("algorithm", "cost"), [("kmeans", 31), ("kmedoids", 11)])
def test_fixed_center_does_not_move(algorithm, cost, execution):
    result = fit_model([0, 1, 2, 10, 11, 12], 2, algorithm, fixed_centers=[[4]], **execution)
    assert get_centers(result).ravel().tolist() == [4, 11]
    assert result.fitted_model.is_fixed.tolist() == [True, False]
    assert result.cost == cost


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("start", [{}, {"init_mode": "first"}, {"initial_centers": [[0]]}])
def test_fixed_centers_keep_their_order_and_values_and_may_be_empty(algorithm, start):
    rows = [0, 1, 2, 10, 11, 12]
    options = {"fixed_centers": [[1000.1], [11.3]], "scaling": "log", "ids": list("abcdef")}
    result = fit_model(rows, 3, algorithm, **options, **start)
    assert get_centers(result)[:2].ravel().tolist() == [1000.1, 11.3]
    assert predict_labels(result, rows).tolist() == [2, 2, 2, 1, 1, 1]
    if algorithm == "kmedoids":
        assert result.fitted_model.medoid_ids.to_pylist() == [None, None, "b"]


def test_warm_start_adds_a_fixed_center_and_keeps_the_ids():
    rows = [0, 1, 2, 10, 11, 12, 13]
    first = fit_model(rows, 2)
    second = fit_model(rows, 3, fixed_centers=[[50]], previous=first)
    assert get_centers(second).ravel().tolist() == [11.5, 1, 50]
    assert second.fitted_model.is_fixed.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("centers", "message"),
    [([[1], [2], [3]], "has 3 rows, .* k is 2"), ([[1, 2]], "fixedCenters .* needs 1 values")],
)
def test_invalid_fixed_centers_are_errors(centers, message):
    with pytest.raises(InputError, match=message):
        fit_model(ROWS, 2, fixed_centers=centers)
