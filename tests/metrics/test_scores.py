"""Internal and external scores, compared with scikit-learn's."""

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn import metrics

from centroidal.data.blocks import BlockPacker
from centroidal.data.dataset import LocalDataset
from centroidal.errors import InputError
from centroidal.metrics import external, internal
from centroidal.metrics.evaluation import evaluate_dataset
from tests import fits
from tests.scoring import compute_scores, create_labeled_sample

SCORE_NAMES = ("silhouette", "calinski_harabasz", "davies_bouldin")
FAST_OPTIONS = {"init_mode": "k-means++"}


def get_score_values(scores):
    return [scores[name] for name in SCORE_NAMES]


def compute_sklearn_scores(rows, labels):
    variance_scores = (metrics.calinski_harabasz_score, metrics.davies_bouldin_score)
    values = [score(rows, labels) for score in (metrics.silhouette_score, *variance_scores)]
    return pytest.approx(values, rel=1e-6)


def evaluate_rows(result, rows, labels=None, partition_count=1):
    table = pa.table(fits.to_arrow_columns(rows) | ({} if labels is None else {"id": labels}))
    packer = BlockPacker(result.fitted_model.feature_schema)
    blocks = [
        block
        for batch in table.to_batches(-(-len(table) // partition_count))
        for block in packer([batch])
    ]
    name = None if labels is None else "label"
    return evaluate_dataset(LocalDataset(blocks), result.fitted_model, 0, name).compute_scores()


def test_silhouette_uses_unsquared_distances():
    assert compute_scores(fits.fit_model([0, 1, 5, 6], 2))["silhouette"] == pytest.approx(
        0.798, abs=5e-4
    )


def test_scores_match_published_values(data):
    scores = compute_scores(fits.fit_model(np.loadtxt(data / "classic/testSet"), 4))
    assert get_score_values(scores) == pytest.approx([0.655821, 222.2623, 0.425302], rel=2e-6)
    assert (scores["silhouette_rows"], scores["silhouette_error"]) == (80, 0)
    wine = np.loadtxt(data / "classic/wine.data", delimiter=",")
    scores = evaluate_rows(
        fits.fit_model(wine[:, 1:], 3, scaling="standard"), wine[:, 1:], wine[:, 0]
    )
    assert scores["adjusted_rand"] == pytest.approx(0.8975, abs=5e-5)


@pytest.mark.parametrize("algorithm", ["kmeans", "kmedoids"])
@pytest.mark.parametrize(("feature_count", "max_iter"), [(2, 100), (2, 0), (40, 1)])
def test_scores_match_sklearn_with_duplicates_and_a_singleton(algorithm, feature_count, max_iter):
    rows = fits.make_blobs(np.random.default_rng(0), 4, 300, feature_count, spread=2)[0].round()
    rows = np.vstack([rows, rows[:90], np.full(feature_count, 500)])
    result = fits.fit_model(rows, 5, algorithm, max_iter=max_iter, **FAST_OPTIONS)
    labels, scores = fits.predict_labels(result, rows), compute_scores(result)
    assert 1 in result.fitted_model.sizes
    assert get_score_values(scores) == compute_sklearn_scores(rows, labels)
    assert (scores["silhouette_exact"], scores["silhouette_rows"]) == (True, 391)
    widths = metrics.silhouette_samples(rows, labels)
    by_cluster = [widths[labels == index].mean() for index in range(5)]
    assert scores["silhouette_by_cluster"] == pytest.approx(by_cluster)


@pytest.mark.parametrize(
    ("distance", "metric"),
    [("cosine", "cosine"), ("pearson", "correlation"), ("manhattan", "cityblock")],
)
@pytest.mark.parametrize("feature_count", [5, 30])
def test_silhouette_uses_model_distance(distance, metric, feature_count):
    rows = fits.make_blobs(np.random.default_rng(1), 3, 150, feature_count, spread=1)[0]
    result = fits.fit_model(rows, 3, "kmedoids", distance_measure=distance, **FAST_OPTIONS)
    expected = metrics.silhouette_score(rows, fits.predict_labels(result, rows), metric=metric)
    assert get_score_values(compute_scores(result)) == [pytest.approx(expected), None, None]


def test_sparse_and_dense_input_give_same_scores():
    rng = np.random.default_rng(2)
    rows = rng.random((200, 300)) * (rng.random((200, 300)) < 0.05)
    result = fits.fit_model(sparse.csr_array(rows), 4, **FAST_OPTIONS)
    assert get_score_values(compute_scores(result)) == compute_sklearn_scores(
        rows, fits.predict_labels(result, sparse.csr_array(rows))
    )


@pytest.mark.parametrize("feature_count", [1, 30])
def test_large_offset_preserves_silhouette_precision(feature_count):
    near = np.repeat([[0.0], [1], [5], [6]], feature_count, axis=1)
    initial_centers = np.repeat(
        [[0.0], [6], [1.7e12], [1.7e12 + 6]], feature_count, axis=1
    ).tolist()
    result = fits.fit_model(np.vstack([near, near + 1.7e12]), 4, initial_centers=initial_centers)
    assert compute_scores(result)["silhouette"] == pytest.approx(79 / 99)


def test_integer_and_fractional_weights_match_sklearn():
    rng = np.random.default_rng(3)
    rows, copies = fits.make_blobs(rng, 3, 60)[0], rng.integers(0, 4, 60)
    result, duplicated = (
        fits.fit_model(rows, 3, weights=copies * 1.0, **FAST_OPTIONS),
        np.repeat(rows, copies, axis=0),
    )
    assert get_score_values(compute_scores(result)) == compute_sklearn_scores(
        duplicated, fits.predict_labels(result, duplicated)
    )
    result = fits.fit_model(rows, 3, weights=np.full(60, 1 / 60), **FAST_OPTIONS)
    assert get_score_values(compute_scores(result)) == compute_sklearn_scores(
        rows, fits.predict_labels(result, rows)
    )


def test_undefined_scores_are_null():
    assert get_score_values(compute_scores(fits.fit_model([0, 1, 5], 1))) == [None] * 3
    assert get_score_values(compute_scores(fits.fit_model([0, 1, 5], 3))) == [None] * 3
    assert get_score_values(compute_scores(fits.fit_model([0, 0, 5, 5], 2))) == [1, None, 0]
    result = fits.fit_model([0, 1, 5, 6], 2)
    assert get_score_values(evaluate_rows(result, [0, 1, 2])) == [None] * 3
    assert get_score_values(evaluate_rows(result, [np.nan])) == [None] * 3


def test_silhouette_standard_error_is_calibrated():
    rows = fits.make_blobs(np.random.default_rng(4), 4, 3000, spread=3)[0]
    rows = np.vstack([rows, np.repeat(rows[:1], 1000, axis=0)])
    initial_centers = fits.get_centers(fits.fit_model(rows, 4, **FAST_OPTIONS)).tolist()
    z_scores, exact = [], compute_scores(fits.fit_model(rows, 4, initial_centers=initial_centers))
    for seed in range(20):
        scores = compute_scores(
            fits.fit_model(rows, 4, initial_centers=initial_centers, sample_size=400, seed=seed)
        )
        assert (scores["silhouette_exact"], scores["silhouette_rows"]) == (False, 400)
        assert get_score_values(scores)[1:] == pytest.approx(get_score_values(exact)[1:], rel=1e-2)
        z_scores.append((scores["silhouette"] - exact["silhouette"]) / scores["silhouette_error"])
    assert 0.5 < np.sqrt(np.mean(np.square(z_scores))) < 1.6


def test_unsampled_distant_cluster_affects_silhouette():
    rng = np.random.default_rng(5)
    rows = np.append(rng.normal(size=20_000), rng.normal(1e6, 1, 3))
    result = fits.fit_model(rows, 2, initial_centers=[[0], [1e6]], sample_size=100)
    assert create_labeled_sample(result).sample_weights[1] == 0
    assert compute_scores(result)["silhouette"] > 0.999


def test_evaluation_sample_is_bounded_and_order_independent():
    rng = np.random.default_rng(6)
    rows = fits.make_blobs(rng, 3, 30_000)[0]
    first, second = (
        fits.fit_model(matrix, 3, partition_count=partition_count, **FAST_OPTIONS)
        for matrix, partition_count in ((rows, 1), (rows[::-1], 7))
    )
    assert len(first.evaluation_sample) == 10_000
    assert compute_scores(first) == compute_scores(second)
    assert evaluate_rows(first, rows) == evaluate_rows(
        first, rng.permutation(rows), partition_count=5
    )


def test_sweep_shares_distances_and_matches_individual_scores(monkeypatch):
    rows = fits.make_blobs(np.random.default_rng(7), 4, 200)[0]
    results = fits.fit_k_values(rows, [1, 2, 5], **FAST_OPTIONS)
    point_counts, pairwise_class = [], internal.ChunkedPairwiseDistances
    monkeypatch.setattr(
        internal,
        "ChunkedPairwiseDistances",
        lambda *args: point_counts.append(len(args[1])) or pairwise_class(*args),
    )
    shared_scores = internal.compute_internal_scores(
        [create_labeled_sample(result) for result in results]
    )
    assert point_counts.count(200) == 1
    assert shared_scores == [compute_scores(result) for result in results]


def test_evaluation_on_new_rows_with_labels_and_an_empty_cluster():
    rng = np.random.default_rng(8)
    result = fits.fit_model([0, 10, 20, 1000], 4, initial_centers=[[0], [10], [20], [1000]])
    rows = rng.uniform(-5, 25, (300, 1))
    true_labels, labels = (
        (rows[:, 0] + rng.normal(0, 3, 300)) // 7,
        fits.predict_labels(result, rows),
    )
    label_array = pa.array([None, np.nan, *true_labels[2:]])
    scores = evaluate_rows(result, rows, label_array, partition_count=3)
    assert get_score_values(scores) == compute_sklearn_scores(rows, labels)
    pair = true_labels[2:], labels[2:]
    assert scores["adjusted_rand"] == pytest.approx(metrics.adjusted_rand_score(*pair))
    expected = metrics.normalized_mutual_info_score(*pair)
    assert scores["normalized_mutual_info"] == pytest.approx(expected)
    table = scores["contingency"]
    assert (table["labels"], table["clusters"]) == (sorted(set(true_labels[2:])), [0, 1, 2, 3])
    counts = np.pad(metrics.cluster.contingency_matrix(*pair), ((0, 0), (0, 1)))
    assert table["counts"] == counts.tolist()


def test_external_scores_do_not_overflow():
    table = external.ContingencyTable("label", 10)
    table.get_counter("10").update({0: 3 * 10**10, 1: 10**10})
    table.get_counter("9").update({0: 10**10, 1: 3 * 10**10})
    scores = external.compute_external_scores(table, np.array([4, 7]))
    assert scores["adjusted_rand"] == pytest.approx(0.25)
    assert scores["contingency"]["labels"] == ["9", "10"]


def test_high_cardinality_label_column_is_rejected():
    rows = np.arange(10_001.0)
    with pytest.raises(InputError, match="'label' has more than 10,000 different"):
        evaluate_rows(fits.fit_model([0, 1], 2), rows, rows)
