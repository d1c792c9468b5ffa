"""Warm starts, cluster ids and drift."""

import numpy as np
import pytest

from centroidal import InputError
from tests.fits import fit_k_values, fit_model, get_centers, make_blobs, predict_labels

pytestmark = [
    pytest.mark.parametrize("algorithm", ["kmeans", "kmedoids"]),
    pytest.mark.parametrize("sample_size", [None, 6]),
]


def make_rows_around(*locations):
    return [location + offset for location in locations for offset in np.linspace(-0.5, 0.5, 21)]


@pytest.fixture
def refit(algorithm, sample_size):
    def fit_with_options(rows, k, previous=None, **options):
        return fit_model(rows, k, algorithm, previous=previous, sample_size=sample_size, **options)

    return fit_with_options


def test_new_cluster_gets_a_new_id(refit):
    result = refit(make_rows_around(1, 11, 21, -30), 4, refit(make_rows_around(0, 10, 20), 3))
    assert predict_labels(result, [1, 11, 21, -30]).tolist() == [0, 1, 2, 3]
    assert [entry["move"] for entry in result.drift["clusters"]] == pytest.approx([1, 1, 1, None])
    assert (result.drift["new_ids"], result.drift["retired_ids"]) == ([3], [])
    assert result.drift["reassigned"] == 0.25


def test_retired_id_is_not_reused(refit):
    second = refit(make_rows_around(1, 11, -30), 3, refit(make_rows_around(0, 10, 20), 3))
    assert predict_labels(second, [1, 11, -30]).tolist() == [0, 1, 3]
    assert second.drift["retired_ids"] == [2]
    third = refit(make_rows_around(1, 11), 2, second)
    assert refit(make_rows_around(1, 11, 20), 3, third).fitted_model.ids.tolist() == [0, 1, 4]


def test_unchanged_rows_keep_their_ids(refit):
    rows = np.random.default_rng(0).integers(1, 6, (500, 3)).astype(float)
    first = refit(rows, 7, scaling="standard")
    second = refit(rows, 7, first, scaling="standard")
    assert np.array_equal(predict_labels(first, rows), predict_labels(second, rows))
    assert second.drift["reassigned"] == 0


def test_cold_start_replaces_poor_warm_start(refit):
    previous = refit(make_rows_around(0, 1.2, 60), 3)
    result = refit(make_rows_around(0.5, 40, 80), 3, previous)
    assert sorted(get_centers(result).ravel()) == pytest.approx([0.5, 40, 80])


def test_columns_and_categories_are_matched_by_name(refit):
    previous = refit(
        {"x": make_rows_around(0, 10), "plan": ["b"] * 21 + ["c"] * 21}, 2, scaling="standard"
    )
    rows = {"plan": ["a"] + ["b"] * 20 + ["c"] * 22, "x": [*make_rows_around(0, 10), 10]}
    result = refit(rows, 2, previous, scaling="standard")
    assert predict_labels(result, rows).tolist() == [0] * 21 + [1] * 22
    assert [entry["size_change"] for entry in result.drift["clusters"]] == [0, 1]
    assert result.drift["reassigned"] == 0
    with pytest.raises(InputError, match=r"earlier model has the features 'x', 'plan'.*has 'x'"):
        refit({"x": make_rows_around(0, 10)}, 2, previous)


def test_cost_is_monotonic_over_a_sweep(algorithm, sample_size):
    rows = make_blobs(np.random.default_rng(0), 5, 300, spread=2)[0]
    costs = [
        result.cost
        for result in fit_k_values(rows, range(1, 9), algorithm, sample_size=sample_size)
    ]
    assert costs == sorted(costs, reverse=True)


def test_each_k_of_a_sweep_counts_its_own_reassigned_rows(algorithm, sample_size):
    rows = np.random.default_rng(0).random((500, 2))
    previous = fit_model(rows, 4, algorithm)
    results = fit_k_values(rows, [2, 4, 7], algorithm, previous=previous, sample_size=sample_size)
    changed = [
        np.mean(predict_labels(result, rows) != predict_labels(previous, rows))
        for result in results
    ]
    assert [result.drift["reassigned"] for result in results] == changed
    assert len(set(changed)) == 3


def test_id_is_kept_after_large_center_shift(refit):
    second = refit(make_rows_around(0, 10, 45), 3, refit(make_rows_around(0, 10, 20), 3))
    assert predict_labels(second, [0, 10, 45]).tolist() == [0, 1, 2]
    assert predict_labels(refit(make_rows_around(0, 10, 22), 3, second), [0, 10, 22]).tolist() == [
        0,
        1,
        2,
    ]


def test_closest_unmatched_cluster_inherits_the_id(refit):
    result = refit(make_rows_around(0, 10, 45, 70), 4, refit(make_rows_around(0, 10, 20), 3))
    assert predict_labels(result, [0, 10, 45, 70]).tolist() == [0, 1, 2, 3]
