import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from centroidal import InputError
from centroidal.kernels.distances import DISTANCES
from tests.fits import fit_model, to_arrow_columns

RNG = np.random.default_rng(0)
ROWS = RNG.integers(0, 6, (60, 7)) * RNG.choice([0.5, 1.0], (60, 7))
COORDINATES = RNG.uniform([-90, -180], [90, 180], (60, 2))


def compute_haversine(a, b):
    a = np.radians(a)[:, None]
    b = np.radians(b)
    haversines = np.sin((a - b) / 2) ** 2
    central_haversine = (
        haversines[..., 0] + np.cos(a[..., 0]) * np.cos(b[..., 0]) * haversines[..., 1]
    )
    return 2 * 6371.0088 * np.arcsin(np.sqrt(central_haversine))


def compute_clark(a, b):
    sums = a[:, None] + b
    return np.sqrt((((a[:, None] - b) / np.where(sums == 0, 1, sums)) ** 2).sum(axis=2))


REFERENCE_DISTANCES = {
    "euclidean": cdist,
    "cosine": lambda a, b: cdist(a, b, "cosine"),
    "pearson": lambda a, b: cdist(a, b, "correlation"),
    "mahalanobis": lambda a, b: cdist(a, b, "mahalanobis", VI=np.linalg.inv(np.cov(a.T))),
    "haversine": compute_haversine,
    "clark": compute_clark,
    "tanimoto": lambda a, b: cdist(a != 0, b != 0, "jaccard"),
    "jaccard": lambda a, b: cdist(a != 0, b != 0, "jaccard"),
    "manhattan": lambda a, b: cdist(a, b, "cityblock"),
    "hamming": lambda a, b: cdist(a, b, "hamming"),
    "gower": lambda a, b: (np.abs(a[:, None] - b) / np.ptp(a, axis=0)).mean(axis=2),
}


@pytest.mark.parametrize("to_matrix", [np.array, sparse.csr_array])
@pytest.mark.parametrize("name", DISTANCES)
def test_fit_and_prediction_match_reference(name, to_matrix):
    rows = COORDINATES if name == "haversine" else ROWS
    result = fit_model(to_matrix(rows), 4, "kmedoids", ids=np.arange(60), distance_measure=name)
    expected = REFERENCE_DISTANCES[name](rows, rows[result.fitted_model.medoid_ids.to_pylist()])
    labels, distances, _ = result.fitted_model.predict_arrays(
        list(to_arrow_columns(to_matrix(rows)).values())
    )
    np.testing.assert_allclose(distances, expected.min(axis=1), atol=1e-9)
    np.testing.assert_allclose(expected[np.arange(60), labels], distances, atol=1e-9)
    assert result.cost == pytest.approx(distances.sum())


@pytest.mark.parametrize(
    "name", [name for name, distance in DISTANCES.items() if distance.center_type]
)
def test_kmeans_cost_matches_reported_centers(name):
    rows = COORDINATES if name == "haversine" else ROWS
    result = fit_model(rows, 4, distance_measure=name)
    centers = result.fitted_model.center_values
    if name in ("tanimoto", "jaccard"):
        dots = (rows != 0) @ centers.T
        distances = 1 - dots / ((rows != 0).sum(1)[:, None] + (centers**2).sum(1) - dots)
    else:
        distances = REFERENCE_DISTANCES[name](rows, centers)
    power = 2 if name in ("euclidean", "mahalanobis") else 1
    assert result.cost == pytest.approx((distances.min(axis=1) ** power).sum())


def test_mahalanobis_accepts_singular_covariance():
    collinear_rows = np.column_stack([ROWS, ROWS[:, 0] - 2 * ROWS[:, 1], np.full(60, 3.0)])
    result = fit_model(collinear_rows, 1, distance_measure="mahalanobis")
    assert result.cost == pytest.approx(59 * 7)
    np.testing.assert_allclose(result.fitted_model.center_values[0], collinear_rows.mean(axis=0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distance_measure": "manhattan"}, "Use KMedoids"),
        ({"distance_measure": "gower"}, "Use KMedoids"),
        ({"distance_measure": "taxi"}, "Choose from: euclidean"),
        ({"distance_measure": "clark", "scaling": "minmax"}, "cannot be used with scaling"),
        ({"distance_measure": "haversine"}, "takes 2 features.*have 7"),
    ],
)
def test_incompatible_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        fit_model(ROWS, 2, **settings)
