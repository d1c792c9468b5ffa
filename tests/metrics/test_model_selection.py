"""The choice of k, and the test for cluster structure."""

import numpy as np
import pandas as pd
import pytest

from centroidal.metrics.model_selection import find_elbow
from tests import fits
from tests.scoring import run_k_selection

FAST_OPTIONS = {"init_mode": "k-means++"}
NOISE_GENERATORS = {
    "uniform": lambda rng, shape: rng.random(shape),
    "gaussian": lambda rng, shape: rng.normal(size=shape),
    "slanted": lambda rng, shape: rng.normal(size=shape) @ rng.normal(size=(shape[1],) * 2),
}


@pytest.mark.parametrize(
    ("name", "max_k", "k"), [("s1", 25, 15), ("s2", 25, 15), ("ruspini", 20, 4), ("testSet", 20, 4)]
)
def test_selection_matches_published_k(data, name, max_k, k):
    if name == "testSet":
        rows = np.loadtxt(data / "classic/testSet")
    else:
        rows = pd.read_csv(data / f"quality/{name}.csv.gz")[["x1", "x2"]].to_numpy(float)
    selection = run_k_selection(rows, range(2, max_k + 1))
    assert (selection.k, selection.elbow, selection.has_structure, selection.notes) == (
        k,
        k,
        True,
        [],
    )
    costs = [row["cost"] for row in selection.table]
    assert costs == sorted(costs, reverse=True)


@pytest.mark.parametrize("shape", [(300, 1), (50, 2), (500, 2), (300, 10), (100, 300)])
@pytest.mark.parametrize("noise", NOISE_GENERATORS)
def test_noise_has_no_structure(noise, shape):
    selection = run_k_selection(
        NOISE_GENERATORS[noise](np.random.default_rng(0), shape), [2, 4, 8], **FAST_OPTIONS
    )
    assert selection.has_structure is False
    assert selection.notes[0].startswith("No cluster structure")


@pytest.mark.parametrize("distance", ["cosine", "mahalanobis", "manhattan", "gower", "haversine"])
def test_structure_test_supports_every_distance_type(distance):
    rng, settings = np.random.default_rng(1), {"algorithm": "kmedoids", **FAST_OPTIONS}
    noise = rng.normal(size=(200, 2))
    groups = noise + np.array([[12, 0], [0, 12], [-9, -9]])[rng.integers(3, size=200)]
    assert (
        run_k_selection(noise, [2, 3, 9], distance_measure=distance, **settings).has_structure
        is False
    )
    selection = run_k_selection(groups, [2, 3, 9], distance_measure=distance, **settings)
    assert (selection.k, selection.has_structure) == (3, True)


@pytest.mark.parametrize(
    ("row_count", "feature_count", "separation", "fraction"),
    [(400, 2, 4.5, 0.5), (600, 2, 6, 0.1), (300, 10, 6, 0.2), (200, 300, 10, 0.5)],
)
def test_structure_is_detected_with_overlap_or_many_features(
    row_count, feature_count, separation, fraction
):
    rows = np.random.default_rng(2).normal(size=(row_count, feature_count))
    rows[: int(fraction * row_count), 0] += separation
    selection = run_k_selection(rows, [2, 3, 4], restarts=5, **FAST_OPTIONS)
    assert (selection.k, selection.has_structure) == (2, True)


def test_unsampled_distant_cluster_counts_as_structure():
    rng = np.random.default_rng(3)
    rows = np.vstack([rng.normal(size=(20_000, 2)), rng.normal(1e6, 1, (3, 2))])
    selection = run_k_selection(rows, [2, 3], sample_size=200)
    assert (selection.k, selection.has_structure) == (2, True)


def test_one_cluster_is_chosen_only_for_noise():
    rng = np.random.default_rng(4)
    selection = run_k_selection(rng.normal(size=(200, 3)), [1, 2, 3], **FAST_OPTIONS)
    assert (selection.k, selection.rule, selection.table[0]["silhouette"]) == (
        1,
        "no cluster structure",
        None,
    )
    assert run_k_selection(fits.make_blobs(rng, 2, 200, 3)[0], [1, 2, 3], **FAST_OPTIONS).k == 2


def test_inconclusive_selection_adds_a_note():
    selection = run_k_selection([0, 1, 5, 6], [2, 3, 4], **FAST_OPTIONS)
    assert (selection.k, selection.has_structure) == (2, None)
    assert "too few" in selection.notes[0]
    rows = np.repeat([0, 100, 200, 300], 30) + np.random.default_rng(5).normal(size=120)
    assert "largest that was tried" in run_k_selection(rows, [2, 3, 4], **FAST_OPTIONS).notes[0]


def test_find_elbow():
    assert find_elbow([2, 3, 4, 5], [100, 10, 9, 8]) == 3
    assert find_elbow([2, 3, 4], [5, 0, 0]) == 3
    assert find_elbow([1, 2, 4], [8, 4, 2]) is None
    assert find_elbow([2, 3], [2, 1]) is None


@pytest.mark.parametrize("feature_count", [2, 10])
@pytest.mark.parametrize("distant_row_count", [1, 100])
def test_distant_cluster_does_not_mask_other_clusters(feature_count, distant_row_count):
    means = np.zeros((6, feature_count))
    means[:, :2] = [[0, 0], [15, 0], [0, 15], [15, 15], [30, 0], [3000, 3000]]
    rows = np.repeat(means, [100] * 5 + [distant_row_count], axis=0)
    rows += np.random.default_rng(0).normal(size=rows.shape)
    assert run_k_selection(rows, range(2, 13)).k == 6
    assert run_k_selection(rows, range(2, 7)).k == 6


@pytest.mark.parametrize(("name", "k"), [("s3", 15), ("s4", 15), ("unbalance", 8)])
def test_default_sweep_finds_the_reference_k(data, name, k):
    rows = pd.read_csv(data / f"quality/{name}.csv.gz")[["x1", "x2"]].to_numpy(float)
    assert run_k_selection(rows, range(2, 21)).k == k
