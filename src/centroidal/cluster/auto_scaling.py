"""Automatic scaling: standardize only if the units of a column would dominate the clustering."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from centroidal.cluster.iteration import InsufficientRowsError
from centroidal.cluster.kmeans.local_search import LocalSearch
from centroidal.data.blocks import Block
from centroidal.data.preprocessing import Preprocessor
from centroidal.data.sampling import Sample
from centroidal.data.scaling import is_rounding_error
from centroidal.data.schema import FeatureSchema
from centroidal.kernels.distances import DISTANCES, Distance
from centroidal.kernels.matrix import Array
from centroidal.settings import Settings

# These three limits bound the work of the pilot fit.
PILOT_ROWS = 4000
_MAX_PILOT_VALUES = 1 << 20
_MAX_PILOT_K = 256
_MAX_DEVIATION_RATIO = 10


class ScalingChoice(NamedTuple):
    """A scaling method and the reason for it, which is logged."""

    method: str
    reason: str


def choose_from_settings(
    settings: Settings, distance: Distance, is_vector: bool
) -> ScalingChoice | None:
    """Return the scaling where the settings determine it, or None if it depends on the rows."""
    if settings.scaling != "auto":
        return ScalingChoice(settings.scaling, "set or inherited")
    if is_vector:
        return ScalingChoice("none", "auto: the features are a Vector or array column")
    if settings.initial_centers is not None:
        return ScalingChoice("none", "auto: initialCenters is set")
    if not distance.is_scalable or distance.requires_whitening or distance.center_type == "unit":
        return ScalingChoice("none", f"auto: the distance is {distance.name}")
    return None


def choose_from_sample(
    sample: Sample,
    feature_schema: FeatureSchema,
    preprocessor: Preprocessor,
    k_values: Sequence[int],
    rng: np.random.Generator,
) -> ScalingChoice:
    """Compare the largest within-cluster deviation with the lower median of the total deviations.

    If a column's variance comes from separating clusters, an unscaled pilot fit leaves it a small
    within-cluster deviation. If it comes from the column's unit, the deviation stays large.
    """
    rows = sample.draw_priority_sample(
        min(PILOT_ROWS, max(100, _MAX_PILOT_VALUES // preprocessor.encoded_feature_count)), rng
    )
    points = preprocessor.encode_rows(rows.values)
    is_constant = is_rounding_error(points.min(axis=0), points.max(axis=0), rows.values.itemsize)
    rows = replace(rows, points=np.where(is_constant, 0.0, points))
    residuals = rows.points - np.average(rows.points, axis=0, weights=rows.weights)
    deviations = _compute_deviations(residuals, rows.weights, preprocessor)
    nonzero_deviations = np.sort(deviations[deviations > 0])
    median = (
        nonzero_deviations[(len(nonzero_deviations) - 1) // 2] if len(nonzero_deviations) else 0.0
    )
    if deviations.max() > _MAX_DEVIATION_RATIO * median:  # an upper bound within clusters
        # A sweep over few rows can end at one cluster per row, which leaves nothing to measure.
        k = min(max(k_values[0], min(k_values[-1], len(rows) // 3)), _MAX_PILOT_K)
        deviations = _compute_deviations(
            _compute_kmeans_residuals(rows, k, rng), rows.weights, preprocessor
        )
    if deviations.max() <= _MAX_DEVIATION_RATIO * median:
        return ScalingChoice(
            "none",
            f"auto: no column's deviation within clusters exceeds {_MAX_DEVIATION_RATIO} times the"
            " median column's deviation",
        )
    name = feature_schema.columns[int(deviations.argmax())].name
    return ScalingChoice(
        "standard",
        f"auto: the deviation of {name!r} within clusters is {deviations.max() / median:,.0f} times"
        " the median column's deviation",
    )


def _compute_kmeans_residuals(rows: Block, k: int, rng: np.random.Generator) -> Array:
    """Return each point minus its center under k-means."""
    preprocessor = Preprocessor(DISTANCES["euclidean"], rows.points.shape[1])
    try:
        solution = LocalSearch(rows, preprocessor, k, rng, is_full_dataset=True).create_solution()
    except InsufficientRowsError:
        return np.zeros(rows.points.shape)
    labels, _ = solution.statistics.get_labels_and_reduced_distances()
    residuals: Array = rows.points - solution.centers[labels]
    return residuals


def _compute_deviations(residuals: Array, weights: Array, preprocessor: Preprocessor) -> Array:
    """Return the root mean square for each raw column. A category's one-hot columns add up."""
    variances = np.average(residuals**2, axis=0, weights=weights / weights.max())
    if preprocessor.category_counts is not None:
        raw_columns = np.repeat(
            np.arange(preprocessor.feature_count), np.abs(preprocessor.category_counts)
        )
        variances = np.bincount(raw_columns, variances, preprocessor.feature_count)
    deviations: Array = np.sqrt(variances)
    return deviations
