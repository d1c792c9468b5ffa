import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from centroidal.kernels import screening
from centroidal.kernels.distances import DISTANCES
from centroidal.kernels.nearest import NearestCenterIndex, RestrictedCenterIndex

EUCLIDEAN = DISTANCES["euclidean"]


@pytest.fixture(scope="module", autouse=True, params=["float32", "int16"])
def screening_dtype(request):
    """Run each test with both screening precisions, regardless of the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(screening, "IS_QUANTIZATION_FASTER", request.param == "int16")
        yield request.param


def find_nearest_naive(points, centers):
    """Search in float64, adding features in order. The center that sorts first wins a tie."""
    order = sorted(range(len(centers)), key=lambda j: tuple(centers[j]))
    distances = sum(
        (points[:, None, feature] - centers[order][:, feature]) ** 2
        for feature in range(points.shape[1])
    )
    return np.array(order)[distances.argmin(axis=1)], distances.min(axis=1)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(st.integers(1, 600), st.integers(1, 40), st.integers(1, 40)),
    offset=st.sampled_from([0, 1e4, 1.7e12]),
    scale=st.sampled_from([1e-30, 1e-3, 1, 1e30]),
    ties=st.booleans(),
    outlier=st.sampled_from([1, 1e6, 1e45]),
)
def test_labels_match_float64_search(seed, shape, offset, scale, ties, outlier):
    rng = np.random.default_rng(seed)
    point_count, feature_count, k = shape
    rows = (
        rng.integers(0, 4, (point_count + k, feature_count))
        if ties
        else rng.normal(size=(point_count + k, feature_count))
    )
    rows = (rows + offset) * float(scale)
    rows[0] *= outlier
    centers = rows[:k]
    points = rows[k:]
    labels, distances = NearestCenterIndex(EUCLIDEAN, centers, centers).find_nearest(points)
    expected_labels, expected_distances = find_nearest_naive(points, centers)
    assert np.array_equal(labels, expected_labels)
    np.testing.assert_allclose(distances, expected_distances, rtol=1e-13)


def test_margin_below_float32_precision_is_resolved():
    centers = np.array([[-1e6], [0.0], [1.0], [1e6]])
    points = 0.5 + np.array([[-1e-12], [0.0], [1e-12]])
    labels, _ = NearestCenterIndex(EUCLIDEAN, centers, centers).find_nearest(points)
    assert labels.tolist() == [1, 1, 2]


@pytest.mark.parametrize(("k", "feature_count"), [(65, 17), (130, 255), (40, 1001)])
@pytest.mark.parametrize("separation", [0, 1e4])
def test_points_near_boundary_in_high_dimensions(screening_dtype, k, feature_count, separation):
    """Two distant groups of centers exceed int16 precision, so the search falls back to float32."""
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(k, feature_count))
    centers[::2] += separation
    first_centers, second_centers = rng.integers(k, size=(2, 3000))
    fractions = 0.5 + rng.normal(size=3000) * 10 ** rng.uniform(-9, -3, 3000)
    fractions *= np.arange(3000) % 25 == 0
    points = centers[first_centers] + fractions[:, None] * (
        centers[second_centers] - centers[first_centers]
    )
    center_index = NearestCenterIndex(EUCLIDEAN, centers, centers)
    labels, distances = center_index.find_nearest(points)
    expected_labels, expected_distances = find_nearest_naive(points, centers)
    assert np.array_equal(labels, expected_labels)
    np.testing.assert_allclose(distances, expected_distances, rtol=1e-13)
    assert (center_index._quantized_centers is not None) == (
        screening_dtype == "int16" and not separation
    )


@pytest.mark.parametrize("feature_count", [2, 33])
def test_point_outside_float32_range_is_assigned(feature_count):
    centers = np.eye(3, feature_count, -1) * 1e30
    points = np.eye(2, feature_count) * 1e44
    labels, _ = NearestCenterIndex(EUCLIDEAN, centers * 1e-1, centers).find_nearest(points)
    assert labels.tolist() == [1, 2]


@pytest.mark.parametrize("offset", [0, 1.7e12])
def test_sparse_labels_match_dense_labels(offset):
    rng = np.random.default_rng(0)
    rows = rng.integers(1, 5, (500, 60)) * (rng.random((500, 60)) < 0.1).astype(float)
    rows[:, 0] += offset
    centers = rows[:20]
    labels, distances = NearestCenterIndex(EUCLIDEAN, centers, centers).find_nearest(
        sparse.csr_array(rows)
    )
    expected_labels, expected_distances = find_nearest_naive(rows, centers)
    assert np.array_equal(labels, expected_labels)
    np.testing.assert_allclose(distances, expected_distances, atol=1e-6)


@pytest.mark.parametrize("case", ["random", "ties", "equal centers", "distant groups", "outliers"])
@pytest.mark.parametrize(("feature_count", "count"), [(3, 1), (37, 1), (37, 5), (8, 34)])
def test_tiled_neighbors_match_float64_search(case, feature_count, count):
    rng = np.random.default_rng(count)
    rows = rng.normal(size=(1700, feature_count)).astype(np.float32 if count == 5 else float)
    if case == "ties":
        rows = rows.round()
    elif case == "equal centers":
        rows[:1100:3] = rows[0]
    elif case == "distant groups":
        rows[::2] += 1e4
    elif case == "outliers":
        rows[[0, -1, -2]] *= np.array([[1e10], [1e36], [1e-36]])
    centers, points = rows[:1100].astype(float), rows[1100:]
    distances = sum(
        (points[:, None, feature] - centers[:, feature]) ** 2 for feature in range(feature_count)
    )
    expected = np.argsort(distances, axis=1, kind="stable")[:, :count]
    index = NearestCenterIndex(EUCLIDEAN, centers)
    neighbors, neighbor_distances = index.find_neighbors(points, count)
    assert np.array_equal(neighbors, expected)
    assert np.array_equal(index.find_nearest(points)[0], expected[:, 0])
    np.testing.assert_allclose(
        neighbor_distances, np.take_along_axis(distances, expected, 1), 1e-13
    )


def test_restricted_search_considers_only_the_listed_centers():
    centers = np.array([[0.0], [1.0], [2.0], [10.0]])
    cell_index = NearestCenterIndex(EUCLIDEAN, np.array([[0.0], [10.0]]))
    is_listed = np.array([[True, False, True, False], [False, True, False, False]])
    index = RestrictedCenterIndex(
        NearestCenterIndex(EUCLIDEAN, centers, -centers), cell_index, is_listed
    )
    labels, distances = index.find_nearest(np.array([[0.0], [10.0], [1.0]]))
    assert (labels.tolist(), distances.tolist()) == ([0, 1, 2], [0, 81, 1])


@pytest.mark.parametrize("feature_count", [3, 8, 45])
def test_float32_points_give_the_distances_of_float64_points(feature_count):
    points = np.random.default_rng(0).random((200, feature_count), np.float32)
    index = NearestCenterIndex(EUCLIDEAN, points[:9] / np.float64(3))
    np.testing.assert_array_equal(
        index.find_nearest(points), index.find_nearest(points.astype(float))
    )
