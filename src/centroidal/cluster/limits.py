"""The checks of the settings and of the model size that run before training."""

from centroidal.cluster.algorithms import get_algorithm
from centroidal.cluster.policy.constraints import (
    MAX_SIZE_LIMITED_K,
    check_fixed_count,
    describe_size_limits,
)
from centroidal.errors import InputError
from centroidal.kernels.distances import Distance, get_distance
from centroidal.settings import Settings

MAX_CENTER_VALUES = 1 << 27  # k x feature_count: 1 GiB of centers, which every worker holds


def validate_settings(algorithm: str, settings: Settings) -> Distance:
    """Raise `InputError` if the settings conflict; otherwise return their distance."""
    distance = get_distance(settings.distance_measure)
    get_algorithm(algorithm).validate_settings(settings, distance)
    if settings.scaling not in ("auto", "none") and not distance.is_scalable:
        raise InputError(
            f"{settings.distance_measure} requires unscaled values, so it cannot be used with"
            f" scaling={settings.scaling}. Set scaling (--scaling) to auto or none."
        )
    if settings.initial_centers is not None and settings.initial_model is not None:
        raise InputError("Set initialCenters (--init-centers) or initialModel, not both.")
    if settings.size_max is not None and (settings.size_min or 0) > settings.size_max:
        raise InputError(
            f"sizeMin (--size-min) is {settings.size_min:,.12g}, above sizeMax (--size-max), which"
            f" is {settings.size_max:,.12g}. Lower sizeMin, or raise sizeMax."
        )
    if settings.has_size_limits and settings.k > MAX_SIZE_LIMITED_K:
        raise InputError(
            f"k is {settings.k:,}, but {describe_size_limits(settings)} supports up to"
            f" {MAX_SIZE_LIMITED_K:,} clusters. Lower k, or remove the size limits."
        )
    check_fixed_count(settings, settings.k)
    return distance


def check_center_count(k: int, feature_count: int) -> None:
    """Raise `InputError` if the centers would hold more than `MAX_CENTER_VALUES` values."""
    if k * feature_count > MAX_CENTER_VALUES:
        raise InputError(
            f"k x width is {k:,} x {feature_count:,} = {k * feature_count:,}, above the limit of"
            f" {MAX_CENTER_VALUES:,} values for the centers. Lower k, or use fewer features."
        )
