"""k-medoids in memory, and the distances other than Euclidean."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist

from centroidal import InputError
from centroidal.cluster.kmedoids import pam
from tests.fits import (
    fit_k_values,
    fit_model,
    get_centers,
    make_blobs,
    predict_labels,
    to_arrow_columns,
)


def fit_kmedoids(rows, k, **options):
    count = (
        rows.shape[0]
        if hasattr(rows, "shape")
        else len(next(iter(to_arrow_columns(rows).values())))
    )
    return fit_model(rows, k, "kmedoids", ids=np.arange(1, count + 1), **options)


def get_medoid_ids(result):
    return result.fitted_model.medoid_ids.to_pylist()


def test_outlier_does_not_affect_medoid():
    assert get_medoid_ids(fit_kmedoids([1, 2, 3, 4, 1000], 1)) == [3]


def test_weights_affect_medoid():
    result = fit_kmedoids([0, 1, 10], 1, weights=[1, 1, 5])
    assert (get_centers(result).tolist(), result.cost) == ([[10]], 19)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(seed=st.integers(0, 2**32), k=st.integers(1, 4))
def test_small_dataset_matches_exhaustive_search(seed, k):
    rng = np.random.default_rng(seed)
    rows, weights = rng.normal(size=(14, 3)), rng.uniform(0.1, 3, 14)
    table = cdist(rows, rows, "cityblock")
    optimal_cost = min(
        weights @ table[list(indices)].min(0) for indices in itertools.combinations(range(14), k)
    )
    assert fit_kmedoids(
        rows, k, weights=weights, distance_measure="manhattan"
    ).cost == pytest.approx(optimal_cost)


@pytest.mark.parametrize(
    ("name", "rows", "mean"),
    [("ruspini", [10, 32, 52, 70], 11.48637), ("xclara", [78, 1411, 2535], 12.67655)],
)
def test_medoids_match_published_pam_results(data, name, rows, mean):
    table = np.loadtxt(data / f"quality/{name}.csv.gz", delimiter=",", skiprows=1, usecols=(0, 1))
    result = fit_kmedoids(table, len(rows))
    assert sorted(get_medoid_ids(result)) == rows
    assert result.cost / len(table) == pytest.approx(mean)


def test_medoid_ids_identify_input_rows():
    rows = np.random.default_rng(0).normal(size=(600, 2)) + 100 * (np.arange(600) // 200)[:, None]
    result = fit_kmedoids(rows, 3, sample_size=50, partition_count=4, scaling="standard")
    indices = np.array(get_medoid_ids(result)) - 1
    assert np.array_equal(rows[indices], get_centers(result))
    assert predict_labels(result, rows)[indices].tolist() == [0, 1, 2]
    assert result.cost == pytest.approx(fit_kmedoids(rows, 3, scaling="standard").cost, rel=1e-3)


def test_small_distant_cluster_gets_a_medoid():
    rows = np.random.default_rng(0).normal(size=(10_020, 2))
    rows[-20:] += 1e6
    assert fit_kmedoids(rows, 2, sample_size=44).fitted_model.sizes.tolist() == [10_000, 20]


@pytest.mark.parametrize("sample_size", [None, 3])
@pytest.mark.parametrize("distance", ["euclidean", "hamming", "jaccard"])
def test_duplicate_rows_reach_zero_cost(distance, sample_size):
    rows = np.repeat([[1.0, 0, 0], [0, 1, 1], [1, 1, 0]], [90, 5, 5], axis=0)
    result = fit_kmedoids(rows, 3, distance_measure=distance, sample_size=sample_size)
    assert (get_medoid_ids(result), result.cost) == ([1, 91, 96], 0)


@pytest.mark.parametrize("sample_size", [None, 10])
@pytest.mark.parametrize("distance", ["manhattan", "cosine", "gower"])
def test_order_and_partitions_do_not_change_the_medoids(distance, sample_size):
    rng = np.random.default_rng(0)
    rows, results = rng.integers(1, 6, (2000, 3)).astype(float), []
    for partition_count in (1, 16):
        indices = rng.permutation(2000)
        options = {
            "distance_measure": distance,
            "sample_size": sample_size,
            "partition_count": partition_count,
        }
        results.append(fit_model(rows[indices], 6, "kmedoids", ids=indices, **options))
    assert get_medoid_ids(results[0]) == get_medoid_ids(results[1])
    assert np.array_equal(
        np.bincount(predict_labels(results[0], rows)), results[1].fitted_model.sizes
    )


def test_refinement_lowers_cost_of_sample_solution():
    rows = make_blobs(np.random.default_rng(0), 8, 3000, feature_count=12, spread=2)[0]
    result = fit_kmedoids(rows, 8, sample_size=60)
    costs = [entry["cost"] for entry in result.history]
    assert costs == sorted(costs, reverse=True)
    assert result.cost < 0.98 * fit_kmedoids(rows, 8, sample_size=60, max_iter=0).cost
    assert result.cost < 1.001 * fit_kmedoids(rows, 8).cost


@pytest.mark.parametrize("init_mode", ["k-means++", "random", "range", "first"])
def test_every_init_mode_returns_input_rows(init_mode):
    assert get_centers(fit_kmedoids([0, 1, 2, 20, 21, 22], 2, init_mode=init_mode)).tolist() == [
        [1],
        [21],
    ]


def test_initial_centers_keep_their_order():
    result = fit_kmedoids([0, 1, 2, 20, 21, 22], 2, initial_centers=[[30], [-5]])
    assert get_centers(result).tolist() == [[21], [1]]


def test_oversized_sample_error_reports_memory():
    with pytest.raises(InputError, match=r"200,000 rows would need 149\.0 GiB"):
        fit_kmedoids([1, 2, 3], 2, sample_size=200_000)


def test_clark_from_class_means_reaches_known_cost(data):
    table = np.loadtxt(data / "classic/wine.data", delimiter=",")
    initial_centers = [table[table[:, 0] == label, 1:].mean(axis=0) for label in (1, 2, 3)]
    result = fit_model(table[:, 1:], 3, distance_measure="clark", initial_centers=initial_centers)
    assert result.fitted_model.sizes.tolist() == [63, 65, 50]
    assert result.cost == pytest.approx(68.16077)


def read_count_matrix(path):
    return np.array([line.split("\t")[1:] for line in path.read_text().splitlines()[1:]], float)


def test_pearson_reaches_known_cost(data):
    rows = read_count_matrix(data / "classic/blogdata.txt")
    assert round(fit_kmedoids(rows, 4, distance_measure="pearson").cost, 5) <= 65.60057
    assert fit_model(rows, 4, distance_measure="pearson").cost <= 54.9


def test_tanimoto_reaches_known_cost(data):
    result = fit_kmedoids(
        read_count_matrix(data / "classic/zebo.txt"), 4, distance_measure="tanimoto"
    )
    assert round(result.cost, 5) <= 27.75837


@pytest.mark.parametrize("algorithm", ["kmeans", "kmedoids"])
def test_haversine_clusters_span_the_antimeridian(algorithm):
    rows = {"lat": [0, 0, 0, 0, 95], "lon": [179.5, -179.5, 0.5, -0.5, 0]}
    result = fit_model(rows, 2, algorithm, distance_measure="haversine")
    a, b, c, d, invalid = predict_labels(result, rows)
    assert (a, c, invalid) == (b, d, -1)
    assert a != c
    assert result.invalid_rows.counts == {"lat, lon": 1}


def test_cosine_skips_zero_rows_and_avoids_nan_centers():
    rows = [[1, 0], [3, 0], [0, 2], [0, 0]]
    assert predict_labels(fit_model(rows, 2, distance_measure="cosine"), rows).tolist() == [
        0,
        0,
        1,
        -1,
    ]
    opposed = fit_model([[1, 0], [-1, 0]], 1, distance_measure="cosine")
    assert np.abs(get_centers(opposed)).tolist() == [[1, 0]]
    assert opposed.cost == 2


def test_gower_weights_categorical_and_numeric_columns_equally():
    income = np.random.default_rng(0).normal(50_000, 20_000, 40)
    income[3] = np.nan
    rows = {"income": income, "plan": ["a", "b"] * 20, "city": ["Oslo", "Lima"] * 20}
    result = fit_kmedoids(rows, 2, distance_measure="gower")
    first, second = predict_labels(result, rows)[:2]
    assert predict_labels(result, rows).tolist() == [first, second] * 20
    assert result.fitted_model.get_center_rows()[first][1:] == ["a", "Oslo"]
    assert predict_labels(result, {"income": [5e4], "plan": ["b"], "city": ["Pune"]}).tolist() == [
        second
    ]


@pytest.mark.parametrize("algorithm", ["kmeans", "kmedoids"])
def test_wide_sparse_rows_are_not_densified(algorithm):
    rng = np.random.default_rng(0)
    columns = np.sort(rng.choice(2**20, (1000, 5), replace=False)).ravel()
    rows = sparse.csr_array((rng.random(5000), columns, np.arange(1001) * 5), (1000, 2**20))
    tracemalloc.start()
    result = fit_model(rows, 200, algorithm, distance_measure="cosine")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500e6
    assert get_centers(result).shape == (200, 2**20)
    assert np.array_equal(np.bincount(predict_labels(result, rows)), result.fitted_model.sizes)


@pytest.mark.parametrize("sample_size", [None, 30])
@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_sparse_and_dense_input_give_same_model(distance, sample_size):
    rng = np.random.default_rng(0)
    rows = rng.random((300, 40)) * (rng.random((300, 40)) < 0.3)
    new_rows, rows[:, 30:] = rows.copy(), 0  # columns unused in training affect prediction
    options = {
        "distance_measure": distance,
        "initial_centers": rows[:4],
        "sample_size": sample_size,
    }
    sparse_result, dense_result = (
        fit_model(sparse.csr_array(rows), 4, **options),
        fit_model(rows, 4, **options),
    )
    np.testing.assert_allclose(
        get_centers(sparse_result).toarray(), get_centers(dense_result), atol=1e-12
    )
    distances = [
        result.fitted_model.predict_arrays(list(to_arrow_columns(new_rows).values()))[1]
        for result in (sparse_result, dense_result)
    ]
    np.testing.assert_allclose(*distances)


def test_dense_only_distance_rejects_wide_sparse_rows():
    with pytest.raises(InputError, match=r"pearson needs dense rows.*has 262,144"):
        fit_model(sparse.eye_array(5, 2**18, format="csr"), 2, distance_measure="pearson")


@pytest.mark.parametrize("distance", ["hamming", "gower"])
def test_refinement_finds_modal_row_outside_the_samples(distance):
    rng = np.random.default_rng(0)
    codes = rng.choice(38, (20_000, 8), p=[0.075] + [0.025] * 37)
    codes[1234] = 0
    table = {
        f"c{index}": np.char.add("kind ", values.astype(str))
        for index, values in enumerate(codes.T)
    }
    result = fit_kmedoids(table, 1, distance_measure=distance, sample_size=200, max_iter=2)
    assert get_medoid_ids(result) == [1235]


@pytest.mark.parametrize(("distance", "missing"), [("manhattan", 0), ("gower", 0), ("gower", 0.01)])
def test_refinement_finds_median_row_in_skewed_data(distance, missing):
    rng = np.random.default_rng(0)
    rows = rng.lognormal(0, 1.5, (20_000, 16))
    rows[rng.random(rows.shape) < missing] = np.nan
    rows[1234] = np.nanmedian(rows, axis=0)
    assert get_medoid_ids(fit_kmedoids(rows, 1, distance_measure=distance, sample_size=50)) == [
        1235
    ]


@pytest.mark.parametrize("distance", ["euclidean", "manhattan"])
def test_divided_samples_cost_little_more_than_whole_ones(monkeypatch, distance):
    rows, _ = make_blobs(np.random.default_rng(0), 40, 3000, 3)
    options = {"distance_measure": distance, "sample_size": 1000}
    expected = fit_k_values(rows, [150, 200], "kmedoids", **options)
    monkeypatch.setattr(pam, "_MAX_UNDIVIDED_K", 100)
    monkeypatch.setattr(pam, "_MAX_CELL_ROWS", 300)
    results = fit_k_values(rows, [150, 200], "kmedoids", **options)
    assert [len(result.fitted_model.ids) for result in results] == [150, 200]
    for result, whole in zip(results, expected, strict=True):
        assert whole.cost != result.cost < 1.02 * whole.cost
