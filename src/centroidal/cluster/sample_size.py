"""The size of the sample that each algorithm holds on the driver."""

import math

from centroidal.data.preprocessing import Preprocessor
from centroidal.data.sampling import estimate_row_bytes
from centroidal.data.statistics import FeatureStatistics
from centroidal.errors import InputError
from centroidal.settings import SEARCH_INIT_MODES, Settings

MAX_MEDOID_SAMPLE_ROWS = 1 << 15  # a float32 distance matrix of 4 GiB
MAX_SAMPLE_BYTES = 8 << 30
_DEFAULT_SAMPLE_BYTES = 128 << 20  # as stored, since the sample reaches the driver through its JVM
_MIN_TWO_LEVEL_K = 1000
MAX_FLAT_SEARCH_K = 3000  # up to this k, the driver's search can replace the two-level search
_MIN_TWO_LEVEL_WORK = 1e9  # the estimated nanoseconds of one pass over a flat search's sample
_TWO_LEVEL_SAMPLE_VALUES = 1 << 23


def uses_two_levels(
    settings: Settings, k: int, statistics: FeatureStatistics, preprocessor: Preprocessor
) -> bool:
    """Return whether the size of the problem calls for the search of `kmeans.two_level`."""
    row_count = min(statistics.weighted_row_count, 256 * k)
    pass_work = row_count * k * (0.5 + 0.03 * preprocessor.encoded_feature_count)
    return (
        k >= _MIN_TWO_LEVEL_K
        and pass_work >= _MIN_TWO_LEVEL_WORK
        and preprocessor.distance.is_euclidean
        and not (preprocessor.keeps_sparsity or settings.has_constraints or settings.group_col)
        and settings.initial_centers is None
        and settings.init_mode in SEARCH_INIT_MODES
    )


def compute_kmeans_sample_size(
    settings: Settings, k: int, statistics: FeatureStatistics, preprocessor: Preprocessor
) -> int:
    """Return the row count of the sample for the k-means search."""
    if settings.sample_size is None:
        max_row_count = get_max_sample_rows(statistics, preprocessor)
        has_cells = k > MAX_FLAT_SEARCH_K and uses_two_levels(settings, k, statistics, preprocessor)
        if has_cells and not settings.initial_model:
            row_count = _TWO_LEVEL_SAMPLE_VALUES // preprocessor.encoded_feature_count
            return max(min(100_000, row_count), 32 * math.isqrt(k))
        is_source_of_centers = settings.initial_centers is None or settings.has_constraints
        return max(min(max(100_000, 256 * k), max_row_count), 2 * k * is_source_of_centers)
    row_count = min(settings.sample_size, statistics.row_count)
    sample_bytes = row_count * _estimate_sample_row_bytes(statistics, preprocessor)
    if sample_bytes > MAX_SAMPLE_BYTES:
        raise InputError(
            f"A sample of {row_count:,} rows would take {sample_bytes / 2**30:,.1f} GiB on the"
            f" driver, above the limit of {MAX_SAMPLE_BYTES >> 30} GiB."
            " Lower sampleSize (--sample-size)."
        )
    return max(settings.sample_size, k)


def compute_kmedoids_sample_size(
    settings: Settings, k: int, statistics: FeatureStatistics, preprocessor: Preprocessor
) -> int:
    """Return the row count of the sample from which the CLARA samples are drawn."""
    clara_size = compute_clara_sample_size(settings, k, preprocessor.keeps_sparsity)
    max_row_count = get_max_sample_rows(statistics, preprocessor)
    return max(clara_size, min(clara_size * settings.num_samples, max_row_count))


def compute_clara_sample_size(settings: Settings, k: int, is_sparse: bool) -> int:
    """Return the row count of each CLARA sample. Distances between sparse rows cost more."""
    default = min(max(2000 if is_sparse else 4000, 4 * k), MAX_MEDOID_SAMPLE_ROWS)
    return max(settings.sample_size or default, k)


def get_max_sample_rows(statistics: FeatureStatistics, preprocessor: Preprocessor) -> int:
    """Return how many rows fit in the memory budget of a default sample."""
    row_bytes = _estimate_sample_row_bytes(statistics, preprocessor)
    return max(1, int(_DEFAULT_SAMPLE_BYTES / row_bytes))


def _estimate_sample_row_bytes(statistics: FeatureStatistics, preprocessor: Preprocessor) -> float:
    stored_bytes = estimate_row_bytes(statistics)
    if preprocessor.keeps_sparsity:
        return stored_bytes
    return max(stored_bytes, 2.0 * preprocessor.encoded_feature_count)
