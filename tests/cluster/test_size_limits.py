"""Size limits: exact sizes, optimal assignments, and independence of the partitioning."""

from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from scipy import optimize, sparse
from scipy.spatial.distance import cdist

from centroidal.cluster.policy.training_labels import TrainingModel
from centroidal.data.schema import FeatureColumn
from centroidal.errors import InputError
from centroidal.kernels.distances import DISTANCES
from tests.fits import (
    fit_k_values,
    fit_model,
    get_centers,
    make_blobs,
    predict_labels,
    to_arrow_columns,
)

# In memory, and with distributed passes under two partitionings.
EXECUTIONS = [{}, {"sample_size": 2}, {"sample_size": 2, "partition_count": 5}]
ALGORITHMS = ["kmeans", "kmedoids"]


def get_training_labels(result, rows, weights=None):
    """Label the rows as `summary.predictions` does."""
    arrays = list(to_arrow_columns(rows).values())
    arrays += [] if weights is None else [pa.array(weights)]
    fields = result.fitted_model.__getstate__() | {
        "training_labels": result.policy.training_labels,
        "weight_column": None if weights is None else FeatureColumn("weight", "number"),
    }
    groups = TrainingModel(**fields, returns_split_groups=True).predict_arrays(arrays)[0]
    ranks = np.zeros(len(groups), int)
    for group in np.unique(groups[groups >= 0]):
        ranks[groups == group] = np.arange(np.sum(groups == group))
    return TrainingModel(**fields).predict_arrays([*arrays, pa.array(ranks)])[0]


def get_clusters(rows, labels):
    return sorted(np.asarray(rows)[labels == label].tolist() for label in np.unique(labels))


def solve_transportation(costs, supplies, lower, upper):
    row_count, k = costs.shape
    loads = sparse.kron(np.ones((1, row_count)), sparse.eye(k))
    return optimize.linprog(
        costs.ravel(),
        A_ub=sparse.vstack([loads, -loads]),
        b_ub=np.repeat([upper, -lower], k),
        A_eq=sparse.kron(sparse.eye(row_count), np.ones((1, k))),
        b_eq=supplies,
    ).fun


@pytest.mark.parametrize("execution", EXECUTIONS)
@pytest.mark.parametrize(
    ("rows", "options", "clusters", "cost"),
    [
        ([0, 1, 2, 3, 10, 11], {"balanced": True}, [[0, 1, 2], [3, 10, 11]], 40),
        ([0] * 6 + [10] * 2, {"balanced": True}, [[0, 0, 0, 0], [0, 0, 10, 10]], 100),
        ([0, 1, 2, 10], {"size_max": 9, "weights": [4.0, 4, 4, 1]}, [[0, 1], [2, 10]], 53.2),
        ([0, 1, 2, 3, 10], {"size_min": 2}, [[0, 1, 2], [3, 10]], 26.5),
    ],
)
def test_small_cases(rows, options, clusters, cost, execution):
    result = fit_model(rows, 2, **options, **execution)
    labels = get_training_labels(result, rows, options.get("weights"))
    assert get_clusters(rows, labels) == clusters
    assert result.fitted_model.sizes.tolist() == np.bincount(labels).tolist()
    assert result.cost == pytest.approx(cost)


@pytest.mark.parametrize("execution", EXECUTIONS)
def test_balanced_iris(data, execution):
    rows = np.loadtxt(data / "classic/iris.data", delimiter=",", usecols=range(4))
    result = fit_model(rows, 3, balanced=True, **execution)
    assert np.bincount(get_training_labels(result, rows)).tolist() == [50, 50, 50]
    assert np.bincount(predict_labels(result, rows)).tolist() == [50, 50, 50]
    assert result.cost == pytest.approx(81.3672)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"size_max": 3},
            "is 3, so k=3 clusters hold at most 9 rows, but the data has 10.*least 4",
        ),
        ({"size_max": 3.9}, "at most 9 rows"),
        ({"size_max": 0}, "at most 0 rows"),
        (
            {"size_min": 4},
            "is 4, so k=3 clusters need at least 12 rows, but the data has 10.*most 3",
        ),
        ({"size_min": 4, "balanced": True}, "need at least 12 rows"),
        ({"size_min": 5, "size_max": 4}, "sizeMin .* is 5, above sizeMax .* is 4"),
        ({"size_max": 8, "weights": [9.0] + [1.0] * 9}, "is 8, but one row has a weight of 9"),
        (
            {"size_max": 9, "weights": [5.0] * 4 + [0.5] * 6},
            "no assignment of whole rows that meets sizeMax .* 9: k=3 .* 10 rows .* weight of 23",
        ),
    ],
)
def test_impossible_limits_are_errors_with_the_numbers(options, message):
    with pytest.raises(InputError, match=message):
        fit_model(range(10), 3, **options)


def test_too_many_clusters_is_an_error():
    with pytest.raises(InputError, match=r"k is 2,000, but balanced .* up to 1,024"):
        fit_model(range(10), 2000, balanced=True)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("row_count", "lower", "upper", "is_discrete"),
    [(60, 0, 13, False), (60, 12, 12, True), (6000, 1000, 1300, False), (6000, 1200, 1200, True)],
)
def test_assignment_to_fixed_centers_is_optimal(algorithm, row_count, lower, upper, is_discrete):
    rng = np.random.default_rng(row_count)
    rows, centers = rng.normal(0, 4, (row_count, 4)), rng.normal(0, 4, (5, 4))
    rows, centers = (rows.round(), centers.round()) if is_discrete else (rows, centers)
    options = {"size_min": lower, "size_max": upper, "sample_size": 10, "partition_count": 3}
    result = fit_model(rows, 5, algorithm, fixed_centers=centers.tolist(), **options)
    costs = cdist(rows, centers, "sqeuclidean" if algorithm == "kmeans" else "euclidean")
    labels = get_training_labels(result, rows)
    assigned_costs = costs[np.arange(row_count), labels]
    assert result.cost == pytest.approx(assigned_costs.sum(), rel=1e-12)
    expected = solve_transportation(costs, np.ones(row_count), lower, upper)
    assert result.cost == pytest.approx(expected, rel=1e-8)
    assert lower <= np.bincount(labels, minlength=5).min() <= np.bincount(labels).max() <= upper
    offsets = result.fitted_model.offsets
    np.testing.assert_allclose(
        assigned_costs + offsets[labels], (costs + offsets).min(axis=1), 1e-6
    )
    assert is_discrete or predict_labels(result, rows).tolist() == labels.tolist()


@pytest.mark.parametrize("seed", range(4))
def test_weighted_assignment_of_few_rows_is_optimal(seed):
    rng = np.random.default_rng(seed)
    rows, centers, weights = rng.random((8, 2)), rng.random((3, 2)), rng.uniform(1, 3, 8)
    limit = 0.38 * weights.sum()
    result = fit_model(rows, 3, weights=weights, fixed_centers=centers.tolist(), size_max=limit)
    costs = weights[:, None] * cdist(rows, centers, "sqeuclidean")
    expected = min(
        costs[np.arange(8), labels].sum()
        for labels in product(range(3), repeat=8)
        if np.bincount(labels, weights).max() <= limit
    )
    assert result.cost == pytest.approx(expected)


@pytest.mark.parametrize("row_count", [300, 12_000])
@pytest.mark.parametrize("is_balanced", [False, True])
def test_weighted_limits_hold_with_duplicates_and_zero_weights(row_count, is_balanced):
    rng = np.random.default_rng(row_count)
    rows = make_blobs(rng, 3, row_count)[0].round(1)
    weights = rng.choice([0, 0.3, 1, 2.5, 7], row_count)
    mean = weights.sum() / 5
    options = {"balanced": True} if is_balanced else {"size_min": mean - 5, "size_max": mean + 5}
    result = fit_model(rows, 5, weights=weights, partition_count=3, **options)
    labels = get_training_labels(result, rows, weights)
    loads = np.bincount(labels, weights)
    assert np.ptp(loads) <= 7 + 1e-9 if is_balanced else np.abs(loads - mean).max() <= 5
    assert np.bincount(labels).tolist() == result.fitted_model.sizes.tolist()
    assert np.mean(labels != predict_labels(result, rows)) < 30 / row_count
    costs = ((rows - get_centers(result)[labels]) ** 2).sum(axis=1)
    assert result.cost == pytest.approx(weights @ costs)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_model_does_not_depend_on_partitioning_or_order(algorithm):
    rng = np.random.default_rng(0)
    rows = make_blobs(rng, 3, 15_000, 3)[0].round()
    rows[:6000] = rows[0]  # more duplicates than a cluster can hold
    options = {"balanced": True, "sample_size": 200, "trim": 0.01}
    first = fit_model(rows, 4, algorithm, **options)
    second = fit_model(rng.permutation(rows), 4, algorithm, partition_count=7, **options)
    assert np.bincount(get_training_labels(first, rows)).tolist() == [3750] * 4
    assert get_centers(first).tolist() == get_centers(second).tolist()
    assert first.fitted_model.offsets.tolist() == second.fitted_model.offsets.tolist()
    assert first.cost == second.cost


@pytest.mark.parametrize("name", sorted(DISTANCES.keys() - {"jaccard"}))
def test_every_distance_supports_all_constraints(name):
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 3, (203, 2 if name == "haversine" else 6)).astype(float)
    rows[:, :2] += [[0, 3]]
    algorithm = "kmeans" if DISTANCES[name].center_type else "kmedoids"
    options = {"balanced": True, "trim": 0.05, "fixed_centers": [rows[0].tolist()], "max_iter": 5}
    result = fit_model(rows, 3, algorithm, distance_measure=name, **options)
    assert sorted(np.bincount(get_training_labels(result, rows))) == [67, 68, 68]
    assert result.policy.trimmed_weights.sum() == pytest.approx(10)
    assert get_centers(result)[0].tolist() == rows[0].tolist()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_sparse_rows(algorithm):
    rows = sparse.random_array((90, 3000), density=0.01, format="csr", rng=0)
    result = fit_model(rows, 3, algorithm, distance_measure="cosine", balanced=True)
    assert np.bincount(get_training_labels(result, rows)).tolist() == [30] * 3


def test_distinct_rows_on_one_boundary_are_split():
    heights = np.arange(30_000.0) / 30_000
    rows = np.column_stack([np.zeros(30_000), heights])
    options = {"fixed_centers": [[-1, 0], [1, 0]], "size_max": 20_000, "size_min": 12_345}
    result = fit_model(rows, 2, sample_size=10, **options)
    assert sorted(np.bincount(get_training_labels(result, rows))) == [12_345, 17_655]
    assert len(result.policy.training_labels.keys) < 5000


def test_limits_that_do_not_bind_leave_no_offsets():
    result = fit_model([0, 1, 2, 10, 11], 2, size_max=3)
    assert result.fitted_model.offsets is None
    assert result.cost == 2.5


def test_sweep_skips_k_that_cannot_meet_the_limits():
    results = fit_k_values(range(12), [2, 3, 4, 5], size_min=3, size_max=4)
    assert [result.fitted_model.sizes.tolist() for result in results] == [[4] * 3, [3] * 4]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("has_equal_centers", [False, True])
def test_warm_start_on_the_same_rows_keeps_the_clusters(algorithm, has_equal_centers):
    rows = make_blobs(np.random.default_rng(0), 3, 400)[0]
    rows[: 250 * has_equal_centers] = 0
    first = fit_model(rows, 4, algorithm, balanced=True)
    second = fit_model(rows, 4, algorithm, balanced=True, previous=first, seed=1)
    assert second.fitted_model.sizes.tolist() == [100] * 4
    assert second.drift["new_ids"] == []
    assert second.drift["reassigned"] == 0
