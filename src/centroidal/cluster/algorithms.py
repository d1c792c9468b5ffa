"""The registry of clustering algorithms. To add one, implement `Solver` and add an entry."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from centroidal.cluster import sample_size
from centroidal.data.preprocessing import Preprocessor
from centroidal.data.statistics import FeatureStatistics
from centroidal.errors import InputError
from centroidal.kernels.distances import Distance
from centroidal.settings import Settings

if TYPE_CHECKING:
    from centroidal.cluster.iteration import IterationDriver
    from centroidal.cluster.preparation import PreparedDataset
    from centroidal.cluster.training import Solver


@dataclass(frozen=True)
class Algorithm:
    """The behavior that differs between clustering algorithms.

    Attributes:
        name: The value of `--algorithm`, which is also stored in saved models.
        display_name: The name in messages and reports.
        has_medoids: Whether the centers are rows of the data.
        create_solver: Creates the solver for a prepared dataset and its iteration driver.
        validate_settings: Raises `InputError` for settings that the algorithm does not support.
        compute_sample_size: Returns the row count of the driver's sample for a given k.
        is_cost_squared: Returns whether the cost under a distance sums squared distances.
    """

    name: str
    display_name: str
    has_medoids: bool
    create_solver: Callable[[PreparedDataset, IterationDriver], Solver]
    validate_settings: Callable[[Settings, Distance], None]
    compute_sample_size: Callable[[Settings, int, FeatureStatistics, Preprocessor], int]
    is_cost_squared: Callable[[Distance], bool]


# The solvers are imported on first use: executors that only predict do not need their kernels.
def _create_kmeans_solver(dataset: PreparedDataset, driver: IterationDriver) -> Solver:
    from centroidal.cluster.kmeans.solver import KMeansSolver

    return KMeansSolver(dataset, driver)


def _create_kmedoids_solver(dataset: PreparedDataset, driver: IterationDriver) -> Solver:
    from centroidal.cluster.kmedoids.clara import KMedoidsSolver

    return KMedoidsSolver(dataset)


def _validate_kmeans_settings(settings: Settings, distance: Distance) -> None:
    if distance.center_type is None:
        raise InputError(
            f"k-means does not support {distance.name}: the mean does not minimize this distance."
            " Use KMedoids (--algorithm kmedoids)."
        )


def _validate_kmedoids_settings(settings: Settings, distance: Distance) -> None:
    row_count = max(settings.k, settings.sample_size or 0)
    if row_count > sample_size.MAX_MEDOID_SAMPLE_ROWS:
        matrix_gib = 4 * row_count**2 / 2**30
        raise InputError(
            f"A k-medoids sample of {row_count:,} rows would need {matrix_gib:,.1f} GiB for its"
            " distance matrix. Keep sampleSize (--sample-size) and k at or below"
            f" {sample_size.MAX_MEDOID_SAMPLE_ROWS:,}; the medoids are refined on all rows."
        )


_ENTRIES = (
    Algorithm(
        name="kmeans",
        display_name="k-means",
        has_medoids=False,
        create_solver=_create_kmeans_solver,
        validate_settings=_validate_kmeans_settings,
        compute_sample_size=sample_size.compute_kmeans_sample_size,
        is_cost_squared=lambda distance: distance.center_type == "mean",
    ),
    Algorithm(
        name="kmedoids",
        display_name="k-medoids",
        has_medoids=True,
        create_solver=_create_kmedoids_solver,
        validate_settings=_validate_kmedoids_settings,
        compute_sample_size=sample_size.compute_kmedoids_sample_size,
        is_cost_squared=lambda distance: False,
    ),
)
ALGORITHMS: dict[str, Algorithm] = {algorithm.name: algorithm for algorithm in _ENTRIES}


def get_algorithm(name: str) -> Algorithm:
    """Return the algorithm registered as `name`, or raise `InputError`."""
    if name not in ALGORITHMS:
        raise InputError(f"Unknown algorithm {name!r}. Choose from: {', '.join(ALGORITHMS)}.")
    return ALGORITHMS[name]
