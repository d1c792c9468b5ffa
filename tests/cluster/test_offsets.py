"""Assignment by cost plus a per-cluster offset."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from centroidal.cluster.offsets import OffsetCenterIndex
from centroidal.kernels.distances import get_distance
from centroidal.kernels.nearest import NearestCenterIndex


@pytest.mark.parametrize(
    ("name", "metric", "is_sparse"),
    [
        ("euclidean", "sqeuclidean", False),
        ("euclidean", "sqeuclidean", True),
        ("euclidean", "euclidean", False),
        ("manhattan", "cityblock", False),
    ],
)
def test_labels_minimize_cost_plus_offset(name, metric, is_sparse):
    rng = np.random.default_rng(0)
    points, centers, offsets = rng.normal(size=(5000, 3)), rng.normal(size=(9, 3)), rng.random(9)
    distance = get_distance(name)
    index = NearestCenterIndex(distance, centers, centers)
    index = pickle.loads(pickle.dumps(OffsetCenterIndex(index, offsets, metric == "sqeuclidean")))
    labels, reduced = index.find_nearest(sparse.csr_array(points) if is_sparse else points)
    assert labels.tolist() == (cdist(points, centers, metric) + offsets).argmin(axis=1).tolist()
    expected = distance.compute_paired_reduced_distances(points, centers[labels])
    np.testing.assert_allclose(reduced, expected)
