"""The registry of algorithms."""

import pytest

from centroidal import InputError
from centroidal.cluster.algorithms import ALGORITHMS, get_algorithm
from centroidal.kernels.distances import get_distance
from tests.fits import fit_model


@pytest.mark.parametrize("name", ALGORITHMS)
def test_fit_matches_the_registered_properties(name):
    algorithm = get_algorithm(name)
    result = fit_model([0, 3, 6], 1, name)
    assert (result.fitted_model.medoids is not None) == algorithm.has_medoids
    assert result.cost == (18 if algorithm.is_cost_squared(get_distance("euclidean")) else 6)


def test_unknown_algorithm_error_lists_the_choices():
    with pytest.raises(InputError, match=r"'dbscan'.*kmeans, kmedoids"):
        get_algorithm("dbscan")
