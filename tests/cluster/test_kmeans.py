"""k-means, in memory. A small sample_size forces the passes that a large dataset requires."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cluster import KMeans as SklearnKMeans
from sklearn.metrics import adjusted_rand_score

from centroidal import InputError
from tests.fits import fit_model, get_centers, make_blobs, predict_labels

with_and_without_sampling = pytest.mark.parametrize("sample_size", [None, 4])


def test_small_dataset_reaches_optimal_cost():
    x, y = [1, 2, 3, 5, 5, 6, 10, 7, 11, 14, 14], [2, 1, 1, 4, 5, 5, 8, 9, 5, 9, 14]
    result = fit_model({"x": x, "y": y}, 3)
    assert result.cost == pytest.approx(67.16667)
    assert result.fitted_model.sizes.tolist() == [6, 3, 2]


def test_reference_dataset_reaches_known_cost(data):
    result = fit_model(np.loadtxt(data / "classic/testSet"), 4)
    assert result.cost == pytest.approx(149.954305)
    assert result.fitted_model.sizes.tolist() == [20] * 4


def test_wine_reaches_known_cost(data):
    table = np.loadtxt(data / "classic/wine.data", delimiter=",")
    rows = table[:, 1:]
    unscaled, scaled = fit_model(rows, 3), fit_model(rows, 3, scaling="standard")
    assert unscaled.cost == pytest.approx(2370689.687)
    assert "'features[12]' holds 99.8% of the variance" in unscaled.warnings[0]
    assert scaled.cost == pytest.approx(1277.92849)
    assert scaled.fitted_model.sizes.tolist() == [65, 62, 51]
    assert adjusted_rand_score(table[:, 0], predict_labels(scaled, rows)) == pytest.approx(
        0.8975, abs=5e-5
    )
    np.testing.assert_allclose(
        get_centers(scaled)[0], rows[predict_labels(scaled, rows) == 0].mean(axis=0)
    )


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    seed=st.integers(0, 2**32), max_iter=st.integers(1, 12), sample_size=st.sampled_from([None, 10])
)
def test_initial_centers_match_sklearn_lloyd(seed, max_iter, sample_size):
    rng = np.random.default_rng(seed)
    rows, weights = rng.normal(size=(300, 3)), rng.uniform(0.5, 2, 300)
    initial_centers = rows[:5]
    expected = SklearnKMeans(5, init=initial_centers, n_init=1, max_iter=max_iter, tol=0).fit(
        rows, None, weights
    )
    options = {"max_iter": max_iter, "tol": 0, "sample_size": sample_size}
    result = fit_model(
        rows, 5, weights=weights, initial_centers=initial_centers, partition_count=3, **options
    )
    np.testing.assert_allclose(get_centers(result), expected.cluster_centers_, atol=1e-12)
    assert result.cost == pytest.approx(expected.inertia_)
    assert len(result.history) == expected.n_iter_


@pytest.mark.parametrize("sample_size", [None, 40])
@pytest.mark.parametrize("init_mode", ["auto", "k-means++", "random", "range"])
def test_order_and_partitions_do_not_change_the_model(init_mode, sample_size):
    rng = np.random.default_rng(0)
    rows, weights = rng.random((200, 2)), rng.random(200)
    results = []
    for partition_count in (1, 3, 16):
        order = rng.permutation(200)
        options = {
            "partition_count": partition_count,
            "init_mode": init_mode,
            "sample_size": sample_size,
        }
        results.append(get_centers(fit_model(rows[order], 5, weights=weights[order], **options)))
    assert np.array_equal(results[0], results[1])
    assert np.array_equal(results[0], results[2])


@pytest.mark.parametrize("seed", range(20))
def test_ties_are_broken_independently_of_row_order(seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(1, 6, (5000, 3)).astype(float)
    options = {"scaling": "standard", "seed": seed, "sample_size": 60 if seed % 2 else None}
    unpartitioned, partitioned = (
        fit_model(rows, 6, **options),
        fit_model(rng.permutation(rows), 6, partition_count=16, **options),
    )
    assert np.array_equal(predict_labels(unpartitioned, rows), predict_labels(partitioned, rows))
    assert np.array_equal(
        np.bincount(predict_labels(partitioned, rows)), partitioned.fitted_model.sizes
    )


@with_and_without_sampling
def test_rare_distinct_values_get_their_own_centers(sample_size):
    result = fit_model([0] * 97 + [10, 20, 30], 4, sample_size=sample_size)
    assert get_centers(result).ravel().tolist() == [0, 10, 20, 30]
    assert result.cost == 0


@pytest.mark.parametrize("algorithm", ["kmeans", "kmedoids"])
@pytest.mark.parametrize(
    ("rows", "k", "options", "message"),
    [
        (np.empty((0, 2)), 2, {}, "0 rows, and k=2"),
        ([1, 2], 3, {}, "k=3 .* has 2"),
        ([0.1] * 10, 2, {}, "k=2 .* has 1"),
        ([1, 2, 3], 3, {"weights": [1, 1, 0]}, "k=3 .* has 2"),
        ([1, 2, 3], 1, {"weights": [0, 0, 0]}, "k=1 .* has 0"),
        (np.outer(np.arange(1, 99) / 10, [1, 3]), 2, {"distance_measure": "cosine"}, "has 1"),
        (
            np.outer(range(1, 99), [1, 3]),
            2,
            {"distance_measure": "cosine", "sample_size": 9},
            "s 1",
        ),
        ([1, 2, 3], 2, {"weights": [1, -1, None]}, "weights: 2 in 'weight' .such as -1"),
        (np.ones((3, 2**15)), 2**13, {}, "k x width is 8,192 x 32,768"),
    ],
)
def test_infeasible_fit_error_reports_counts(algorithm, rows, k, options, message):
    with pytest.raises(InputError, match=message):
        fit_model(rows, k, algorithm, **options)


def test_cost_is_monotonic_in_k_on_a_grid():
    grid = np.array([(x, y) for x in range(5) for y in range(5)]) * 10.0
    true_labels = np.arange(1000) % 25
    rows = grid[true_labels] + np.random.default_rng(0).normal(0, 0.3, (1000, 2))
    results = {k: fit_model(rows, k) for k in range(20, 31)}
    costs = [result.cost for result in results.values()]
    assert costs == sorted(costs, reverse=True)
    assert adjusted_rand_score(true_labels, predict_labels(results[25], rows)) == 1


@pytest.mark.parametrize("sample_size", [None, 300])
def test_fit_is_scale_invariant(sample_size):
    rows = make_blobs(np.random.default_rng(0), 6, 3000, spread=1.5)[0]
    scales = (2.0**-20, 1, 2.0**20)
    results = [fit_model(rows * scale, 8, sample_size=sample_size) for scale in scales]
    assert (
        len(
            {
                tuple(predict_labels(result, rows * s))
                for result, s in zip(results, scales, strict=True)
            }
        )
        == 1
    )
    assert len({len(result.history) for result in results}) == 1


@with_and_without_sampling
def test_large_offset_preserves_precision(sample_size):
    rows = 1.7e12 + np.array([0, 1, 2, 100, 101, 102])
    result = fit_model(rows, 2, sample_size=sample_size)
    assert result.cost == 4
    assert predict_labels(result, rows).tolist() == [0, 0, 0, 1, 1, 1]


def test_zero_weight_rows_do_not_affect_centers():
    result = fit_model([0, 10, 500], 2, weights=[1000, 1000, 0], scaling="minmax")
    assert get_centers(result).ravel().tolist() == [10, 0]
    assert result.fitted_model.sizes.tolist() == [2, 1]


@pytest.mark.parametrize("sample_size", [None, 20])
def test_integer_weights_equal_duplicate_rows(sample_size):
    rng = np.random.default_rng(0)
    rows, counts = rng.normal(size=(100, 2)), rng.integers(1, 4, 100)
    options = {"initial_centers": rows[:4], "scaling": "standard", "sample_size": sample_size}
    weighted, duplicated = (
        fit_model(rows, 4, weights=counts, **options),
        fit_model(rows.repeat(counts, 0), 4, **options),
    )
    assert np.array_equal(get_centers(weighted), get_centers(duplicated))
    assert weighted.cost == duplicated.cost


@with_and_without_sampling
def test_empty_clusters_are_relocated(sample_size):
    initial_centers = [[0], [100], [200]]
    result = fit_model(
        [0, 5, 9], 3, initial_centers=initial_centers, max_iter=1, sample_size=sample_size
    )
    assert sorted(predict_labels(result, [0, 5, 9])) == [0, 1, 2]
    assert (result.cost, result.fitted_model.sizes.tolist()) == (0, [1, 1, 1])


def test_initial_centers_keep_their_order():
    assert get_centers(fit_model([0, 2, 20, 22], 2, initial_centers=[[21], [1]])).tolist() == [
        [21],
        [1],
    ]
    with pytest.raises(InputError, match=r"needs 1 values.*they have 2"):
        fit_model([0, 2, 20, 22], 2, initial_centers=[[21, 0], [1, 0]])


@pytest.mark.parametrize("partition_count", [1, 4])
def test_init_mode_first_uses_first_distinct_rows(partition_count):
    result = fit_model(
        [7, 7, 7, 3, 7, 9, 3, 1], 3, init_mode="first", max_iter=0, partition_count=partition_count
    )
    assert sorted(get_centers(result).ravel()) == [3, 7, 9]


@pytest.mark.parametrize("sample_size", [None, 500])
def test_small_distant_cluster_is_found(sample_size):
    rows = np.random.default_rng(0).normal(size=(1_000_020, 2))
    rows[-20:] += 1e6
    assert fit_model(rows, 2, sample_size=sample_size).fitted_model.sizes.tolist() == [
        1_000_000,
        20,
    ]


@pytest.mark.parametrize(("data_seed", "best_known_cost"), [(8, 947_569), (13, 956_013)])
def test_unbalanced_overlapping_clusters_reach_best_cost_for_every_seed(data_seed, best_known_cost):
    rng = np.random.default_rng(data_seed)
    true_labels = rng.choice(16, 120_000, p=rng.dirichlet(np.full(16, 2.0)))
    rows = rng.normal(0, 2, (16, 8))[true_labels] + rng.normal(size=(120_000, 8))
    assert max(fit_model(rows, 16, seed=seed).cost for seed in range(6)) < 1.0005 * best_known_cost


@pytest.mark.parametrize("sample_size", [None, 2000])
def test_sampling_treats_duplicates_like_weights(sample_size):
    rows = np.random.default_rng(0).random((100_001, 2))
    counts = np.append(900_000, np.ones(100_000, int))
    duplicated = fit_model(rows.repeat(counts, 0), 8, sample_size=sample_size, partition_count=5)
    weighted = fit_model(rows, 8, weights=counts, sample_size=sample_size)
    assert duplicated.cost == pytest.approx(weighted.cost, rel=1e-3)
    assert np.abs(get_centers(duplicated)[0] - rows[0]).max() < 0.01


def test_large_k_does_not_allocate_quadratic_memory():
    rows = np.random.default_rng(0).random((60_000, 2))
    tracemalloc.start()
    result = fit_model(rows, 50_000, initial_centers=rows[:50_000], max_iter=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.fitted_model.sizes.min() == 1
    assert peak < 200e6


def test_stopping_criteria():
    rows = np.random.default_rng(0).random((3000, 2))
    capped = fit_model(rows, 9, init_mode="random", max_iter=2)
    assert (capped.converged, len(capped.history)) == (False, 2)
    assert "cap of 2 passes" in capped.warnings[0]
    shifts = [
        entry["shift"]
        for entry in fit_model(rows, 9, init_mode="random", shift_threshold=0.01).history
    ]
    assert shifts[-1] <= 0.01 < min(shifts[:-1])
    exact = fit_model(rows, 9, tol=0, sample_size=100)
    assert exact.history[-1]["shift"] == 0
    np.testing.assert_allclose(
        get_centers(exact)[3], rows[predict_labels(exact, rows) == 3].mean(axis=0)
    )


def test_restarts_select_lowest_cost():
    rows = make_blobs(np.random.default_rng(1), 12, 600)[0]
    single_cost, best_cost = (
        fit_model(rows, 12, init_mode="random", restarts=restarts).cost for restarts in (1, 12)
    )
    assert best_cost < single_cost


def test_skin_is_near_its_best_known_cost(data):
    rows = np.loadtxt(data / "quality/skin.csv.gz", delimiter=",", skiprows=1)
    assert fit_model(rows, 25).cost < 1.01 * 1.0228e8
