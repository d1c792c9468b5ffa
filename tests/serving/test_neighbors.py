"""The `neighborsCol` output, without Spark."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

from centroidal.kernels.distances import DISTANCES
from centroidal.serving.batch import BatchPredictor
from centroidal.settings import Settings
from tests.fits import fit_grouped_model, fit_model, to_arrow_columns


def predict_outputs(model, rows, count, groups=None):
    settings = Settings(distance_col="distance", neighbors_col="neighbors", num_neighbors=count)
    arrays = [*to_arrow_columns(rows).values(), *([pa.array(groups)] if groups else [])]
    outputs = BatchPredictor(model, (), settings).predict_columns(arrays)
    return [output.to_pylist() for output in outputs]


def list_pairs(neighbors):
    return [row and [(item["cluster"], item["distance"]) for item in row] for row in neighbors]


def test_nearest_first_with_ties_invalid_rows_and_a_count_above_k():
    model = fit_model([0, 10, 20], 3).fitted_model
    assert list_pairs(predict_outputs(model, [12, np.nan, 5], 2)[2]) == [
        [(1, 2), (2, 8)],
        None,
        [(0, 5), (1, 5)],
    ]
    assert list_pairs(predict_outputs(model, [12], 10**9)[2]) == [[(1, 2), (2, 8), (0, 12)]]
    assert predict_outputs(model, [np.nan], 2)[2] == [None]


@pytest.mark.parametrize("count", [3, 20])
@pytest.mark.parametrize("name", [*DISTANCES, "sparse"])
def test_neighbors_equal_a_naive_search_and_start_with_the_prediction(name, count):
    rows = np.random.default_rng(0).integers(0, 4, (120, 2 if name == "haversine" else 6)) * 7.0
    rows, name = (sparse.csr_array(rows), "cosine") if name == "sparse" else (rows, name)
    k = 8 if name == "haversine" else 20
    model = fit_model(rows, k, "kmedoids", distance_measure=name, init_mode="random").fitted_model
    points, _ = model.preprocessor.transform_rows(rows)
    expected = np.sort(DISTANCES[name].compute_distances(points, model.centers), axis=1)[:, :count]
    for *first, neighbors, row in zip(*predict_outputs(model, rows, count), expected, strict=True):
        if first[0] is not None:
            assert list(neighbors[0].values()) == first
            assert [item["distance"] for item in neighbors] == pytest.approx(row)
            assert len({item["cluster"] for item in neighbors}) == len(row)


def test_size_offsets_do_not_change_the_order():
    model = replace(fit_model([0, 10], 2).fitted_model, offsets=np.array([100.0, 0.0]))
    clusters, _, neighbors = predict_outputs(model, [4], 2)
    assert (clusters, list_pairs(neighbors)) == ([1], [[(0, 4), (1, 6)]])


def test_each_group_lists_its_own_centers():
    model = fit_grouped_model([0, 10, 5], list("aab"), 2).fitted_model
    neighbors = predict_outputs(model, [9, 9, 9], 2, list("bca"))[2]
    assert list_pairs(neighbors) == [[(0, 4)], None, [(1, 1), (0, 9)]]
