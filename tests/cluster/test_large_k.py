"""The two-level search, on small inputs for which its thresholds are lowered."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from centroidal import InputError
from centroidal.cluster import limits, sample_size
from centroidal.cluster.kmeans import two_level
from centroidal.cluster.kmeans.graph_merge import merge_nearest_centroids
from centroidal.cluster.kmeans.split_merge import WeightedCentroids
from centroidal.data.dataset import LocalDataset
from tests import fits

ROWS = np.random.default_rng(0).normal(size=(6000, 20)).astype(np.float32)


@pytest.fixture(autouse=True)
def solved_cells(monkeypatch):
    """Select the two-level search for every k, and return the row count of each solved cell."""
    monkeypatch.setattr(sample_size, "_MIN_TWO_LEVEL_K", 0)
    monkeypatch.setattr(sample_size, "_MIN_TWO_LEVEL_WORK", 0)
    row_counts = []
    cluster_cell = two_level._cluster_cell

    def record_cell(rows, *args):
        row_counts.append(len(rows))
        return cluster_cell(rows, *args)

    monkeypatch.setattr(two_level, "_cluster_cell", record_cell)
    return row_counts


@pytest.mark.parametrize("max_iter", [0, 1, 3, 100])
@pytest.mark.parametrize(("distance", "metric"), [("euclidean", "sqeuclidean"), ("cosine",) * 2])
def test_sizes_and_cost_are_exact(solved_cells, max_iter, distance, metric):
    result = fits.fit_model(
        ROWS, 200, distance_measure=distance, max_iter=max_iter, sample_size=999
    )
    distances = cdist(ROWS, fits.get_centers(result), metric)
    assert sum(solved_cells) == len(ROWS)
    assert result.fitted_model.sizes.tolist() == np.bincount(distances.argmin(axis=1)).tolist()
    assert result.cost == pytest.approx(distances.min(axis=1).sum(), rel=1e-12)
    assert len(result.history) <= max_iter
    assert result.converged or max_iter < 100


def test_zero_tolerance_reaches_a_fixed_point_of_exact_passes():
    result = fits.fit_model(ROWS, 50, tol=0, max_iter=500, sample_size=999)
    labels = fits.predict_labels(result, ROWS)
    means = [ROWS[labels == label].mean(axis=0, dtype=float) for label in range(50)]
    assert result.converged
    np.testing.assert_allclose(fits.get_centers(result), means, atol=1e-12)


@pytest.mark.parametrize("k", [30, 300])  # the cells are sampled, or complete
def test_model_is_independent_of_partitioning_and_order(k):
    rng = np.random.default_rng(1)
    rows = rng.integers(4, size=(8000, 7)).astype(float)
    weights = rng.random(8000) * (rng.random(8000) < 0.9)
    order = rng.permutation(8000)
    first = fits.fit_model(rows, k, weights=weights, sample_size=999)
    second = fits.fit_model(
        rows[order], k, weights=weights[order], sample_size=999, partition_count=7
    )
    np.testing.assert_array_equal(fits.get_centers(first), fits.get_centers(second))


def test_separated_groups_are_found_across_cell_boundaries():
    rows, true_labels = fits.make_blobs(np.random.default_rng(0), 150, 9000, 8)
    true_centers = np.array([rows[true_labels == label].mean(axis=0) for label in range(150)])
    result = fits.fit_model(rows, 150, sample_size=999)
    assert result.cost <= 1.001 * ((rows - true_centers[true_labels]) ** 2).sum()


def test_isotropic_wide_rows_are_searched_on_the_driver(solved_cells):
    fits.fit_model(np.random.default_rng(0).normal(size=(2000, 200)), 16, max_iter=0)
    assert solved_cells == []


def test_distant_rows_outside_the_samples_get_centers():
    outliers = 1e6 * np.eye(10, 20, dtype=np.float32)
    result = fits.fit_model(np.vstack([ROWS, outliers]), 20, sample_size=200)
    assert (result.fitted_model.sizes == 1).sum() == 10


def test_every_distinct_row_can_be_a_center():
    rows = np.repeat(ROWS[:300], 5, axis=0)
    assert fits.fit_model(rows, 300, sample_size=50).cost == 0
    with pytest.raises(InputError, match="the data has 300"):
        fits.fit_model(rows, 301)


def test_parallel_rows_are_too_few_under_cosine():
    rows = np.vstack([ROWS[:40] * 2**power for power in range(10)])
    with pytest.raises(InputError, match="the data has 40"):
        fits.fit_model(rows, 60, distance_measure="cosine")


def test_sweep_and_warm_start_use_the_cells():
    small, large = fits.fit_k_values(ROWS, [40, 80], sample_size=999)
    rerun = fits.fit_model(ROWS, 80, previous=large, sample_size=999)
    assert rerun.cost <= large.cost < small.cost
    assert rerun.drift["kept_warm_start"]


def test_graph_merge_follows_wards_criterion():
    means = np.array([[0.0], [1.0], [10.0], [12.0], [30.0], [31.5]])
    weights = np.array([100.0, 100.0, 1.0, 3.0, 1.0, 2.0])
    merged = merge_nearest_centroids(WeightedCentroids(means, weights), 4, LocalDataset([]))
    assert sorted(merged[:, 0]) == pytest.approx([0, 1, 11.5, 31])


def test_center_limit_is_131072_centers_of_1024_features():
    limits.check_center_count(131_072, 1024)
    with pytest.raises(InputError, match="above the limit of 134,217,728"):
        fits.fit_model(np.zeros((2, 1024)), 131_073)
