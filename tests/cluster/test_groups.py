"""One clustering per group, without Spark, on both routes: in one task, and by shared passes."""

import logging
import threading

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.cluster import KMeans as ScikitLearnKMeans

from centroidal import InputError
from centroidal.cluster.groups import partitioning
from centroidal.data.dataset import LocalDataset
from centroidal.kernels.distances import DISTANCES
from centroidal.serialization.model_format import decode_model, encode_model
from tests.fits import fit_grouped_model, fit_model, make_blobs, to_arrow_columns

GROUPS = ["a", "a", "a", "a", "b", None, None]
VALUES = [0, 1, 10, 11, 5, 7, 9]


@pytest.fixture(params=["task", "shared_passes"])
def route(request, monkeypatch):
    if request.param == "shared_passes":
        monkeypatch.setattr(partitioning, "MAX_TASK_GROUP_BYTES", 0)


def predict_groups(model, rows, groups):
    return model.predict_arrays([*to_arrow_columns(rows).values(), pa.array(groups)])[0].tolist()


def list_centers(result):
    return [
        np.sort(model.center_values, axis=0).ravel().tolist()
        for model in result.fitted_model.models
    ]


def make_groups(row_counts, feature_count=2):
    rng = np.random.default_rng(0)
    rows = np.concatenate([make_blobs(rng, 3, count, feature_count)[0] for count in row_counts])
    order = rng.permutation(len(rows))
    return rows[order], np.repeat(np.arange(len(row_counts)), row_counts)[order]


@pytest.mark.parametrize("options", [{}, {"sample_size": 1, "partition_count": 3}])
def test_small_and_null_groups(route, options):
    result = fit_grouped_model(VALUES, GROUPS, 2, **options)
    assert result.fitted_model.keys == ("a", "b", None)
    assert list_centers(result) == [[0.5, 10.5], [5], [7, 9]]
    assert sum(item.cost for item in result.results) == 1
    labels = predict_groups(result.fitted_model, [*VALUES, 0], [*GROUPS, "c"])
    assert labels == [0, 0, 1, 1, 0, 0, 1, -1]
    assert "In 1 of 3 groups, such as g='b': Fewer than k=2" in result.warnings[0]


@pytest.mark.parametrize(
    "options",
    [
        {"scaling": "standard"},
        {"sample_size": 50, "scaling": "robust"},
        {"algorithm": "kmedoids", "sample_size": 40, "distance_measure": "manhattan"},
        {"balanced": True, "sample_size": 50},
        {"trim": 0.05, "contamination": 0.1},
        {"fixed_centers": [[0, 0]]},
        {"init_mode": "first"},
    ],
    ids=str,
)
def test_each_group_equals_a_separate_fit(route, options):
    rows, groups = make_groups([150, 200])
    result = fit_grouped_model(rows, groups, 3, partition_count=3, **options)
    for group, model in enumerate(result.fitted_model.models):
        expected = fit_model(rows[groups == group], 3, **options).fitted_model
        np.testing.assert_array_equal(model.centers, expected.centers)
        np.testing.assert_array_equal(model.sizes, expected.sizes)
        np.testing.assert_array_equal(model.offsets, expected.offsets)
        assert model.outlier_threshold == expected.outlier_threshold


def test_model_does_not_depend_on_order_partitions_or_route(monkeypatch):
    rows, groups = make_groups([30] * 60 + [900])
    expected = list_centers(fit_grouped_model(rows, groups, 3))
    monkeypatch.setattr(partitioning, "MAX_TASK_GROUP_BYTES", 10_000)
    assert (
        list_centers(fit_grouped_model(rows[::-1], groups[::-1], 3, partition_count=7)) == expected
    )


def test_many_small_groups_cost_no_more_than_scikit_learn():
    rng = np.random.default_rng(1)
    blocks = [make_blobs(rng, 5, 200, 4, spread=2)[0] for _ in range(50)]
    result = fit_grouped_model(np.concatenate(blocks), np.repeat(np.arange(50), 200), 5)
    peer_cost = sum(ScikitLearnKMeans(5, n_init=10, random_state=0).fit(b).inertia_ for b in blocks)
    assert sum(item.cost for item in result.results) <= peer_cost


def test_pass_count_does_not_grow_with_the_large_groups(monkeypatch):
    monkeypatch.setattr(partitioning, "MAX_TASK_GROUP_BYTES", 0)
    aggregate_blocks = LocalDataset.aggregate_blocks
    labels = []

    def record_pass(self, aggregators, label=""):
        labels.append(label)
        return aggregate_blocks(self, aggregators, label)

    monkeypatch.setattr(LocalDataset, "aggregate_blocks", record_pass)
    rows, _ = make_groups([100])
    pass_counts = []
    for group_count in (1, 12):
        labels.clear()
        groups = np.repeat(np.arange(group_count), 100)
        fit_grouped_model(
            np.tile(rows, (group_count, 1)), groups, 3, sample_size=20, init_mode="random"
        )
        pass_counts.append(labels.count("pass over the large groups"))
    assert pass_counts[0] == pass_counts[1] > 2


@pytest.mark.parametrize("name", DISTANCES)
def test_single_row_group_under_every_distance(name):
    rows = np.array([[1, 2], [2, 0], [8, 9], [0, 7], [3, 4], [5, 1], [5, 1]])
    groups = list("aaaabcc")
    result = fit_grouped_model(rows, groups, 2, "kmedoids", distance_measure=name)
    model = decode_model(*encode_model(result.fitted_model))
    assert [len(item.ids) for item in model.models] == [2, 1, 1]
    assert predict_groups(model, rows, groups)[4:] == [0, 0, 0]


@pytest.mark.parametrize(
    "options",
    [
        {},  # "auto" scales only some groups
        {"scaling": "log", "missing": "impute"},
        {"distance_measure": "cosine"},
        {"distance_measure": "gower", "algorithm": "kmedoids"},
    ],
    ids=str,
)
def test_prediction_for_many_groups_equals_that_of_each_model(options):
    rng = np.random.default_rng(0)
    groups = np.minimum(rng.integers(0, 45, 400), 39)
    groups[0] = 40  # fewer clusters than the others
    rows = rng.integers(0, 3, (400, 3)) * 1.0
    rows[groups % 2 == 0, 0] = rng.random(np.sum(groups % 2 == 0)) * 1000
    rows[1::50, 1] = np.nan
    columns = dict(zip("xyz", rows.T, strict=True))
    model = fit_grouped_model(columns, groups, 3, init_mode="random", **options).fitted_model
    assert model._stacked_models is not None
    groups = np.where(np.arange(400) % 9, groups[::-1], 99)
    ids, distances, _ = model.predict_arrays([*map(pa.array, rows.T), pa.array(groups)])
    assert set(ids[groups == 99]) == {-1}
    for key, group_model in zip(model.keys, model.models, strict=True):
        members = groups == int(key)
        expected = group_model.predict_arrays(list(map(pa.array, rows[members].T)))
        np.testing.assert_array_equal(ids[members], expected[0])
        np.testing.assert_allclose(distances[members], expected[1], rtol=1e-14)


def test_groups_without_usable_rows_are_skipped(route):
    rows = [0, 1, np.nan, np.nan, 5, 6, 7]
    result = fit_grouped_model(rows, list("aaabcdd"), 2, weights=[1, 1, 1, 1, 0, 1, 1])
    assert result.fitted_model.keys == ("a", "d")
    assert result.invalid_rows.skipped_row_count == 3
    assert "the group g='b', which has no usable row" in result.warnings[0]
    with pytest.raises(InputError, match="2 of 7 rows have invalid values"):
        fit_grouped_model(rows, list("aaabcdd"), 2, max_skipped=0.2)
    with pytest.raises(InputError, match="In the group g='a': Invalid values"):
        fit_grouped_model(rows, list("aaabcdd"), 2, missing="error")


def test_vector_length_is_that_of_most_rows_in_all_groups():
    rows = {"features": [[0.0, 1.0], [1.0, 1.0], [5.0, 5.0], [7.0]]}
    result = fit_grouped_model(rows, list("aaab"), 2)
    assert (result.fitted_model.keys, result.invalid_rows.skipped_row_count) == (("a",), 1)


def test_categories_are_shared_and_scaling_is_not():
    rows = {"x": [0, 1, 10, 11, 0, 1000, 10_000, 11_000], "plan": list("ppqqqqrr")}
    model = fit_grouped_model(rows, list("aaaabbbb"), 2, scaling="minmax").fitted_model
    assert model.feature_schema.columns[1].categories == ("p", "q", "r")
    assert [item.preprocessor.scale[0] for item in model.models] == [11, 11_000]


def test_impossible_size_limit_names_the_group(route):
    thread_names = {thread.name for thread in threading.enumerate()}
    with pytest.raises(InputError, match=r"In the group g='a': .*sizeMax"):
        fit_grouped_model(VALUES, GROUPS, 2, size_max=1)
    for thread in threading.enumerate():
        if thread.name not in thread_names and "_run" in thread.name:
            thread.join(10)
            assert not thread.is_alive()


def test_too_many_groups_are_refused():
    count = partitioning.MAX_GROUP_COUNT + 1
    with pytest.raises(InputError, match="20,001 different values, above the limit of 20,000"):
        fit_grouped_model(np.zeros(count), np.arange(count), 2)


def test_warm_start_keeps_ids_and_never_reuses_them(route):
    first = fit_grouped_model([0, 1, 2, 10, 0, 10, 11], list("aaaabbb"), 2).fitted_model
    result = fit_grouped_model([0, 10, 11, 12, 3, 4], list("aaaacc"), 2, previous=first)
    second = result.fitted_model
    assert predict_groups(second, [0, 11, 3, 4, 0], list("aaccb")) == [0, 1, 0, 1, -1]
    assert (result.drift["new_groups"], result.drift["retired_groups"]) == (["c"], ["b"])
    assert result.drift["retired_ids"] == [{"group": "b", "id": 0}, {"group": "b", "id": 1}]
    assert result.drift["reassigned"] == pytest.approx(2 / 6)
    third = fit_grouped_model([0, 10], list("bb"), 2, previous=decode_model(*encode_model(second)))
    assert third.fitted_model.ids.tolist() == [2, 3]


def test_sparse_and_dense_groups_round_trip():
    rows = sparse.csr_array(np.eye(6)[[0, 0, 1, 3, 4, 4]] * np.arange(1, 7)[:, None])
    groups = list("aaabbb")
    model = fit_grouped_model(rows, groups, 2, "kmedoids", ids=list("uvwxyz")).fitted_model
    loaded = decode_model(*encode_model(model))
    assert predict_groups(loaded, rows, groups) == predict_groups(model, rows, groups)
    assert [item.medoid_ids for item in loaded.models] == [item.medoid_ids for item in model.models]


def test_groups_do_not_log_their_passes(route, caplog):
    with caplog.at_level(logging.INFO, "centroidal"):
        fit_grouped_model(VALUES, GROUPS, 2)
    assert [message[:23] for message in caplog.messages] == ["Read 7 rows in 3 groups"]
