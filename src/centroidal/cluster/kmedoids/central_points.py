"""The central point of each cluster, near which medoid candidates are collected."""

import numpy as np

from centroidal.cluster.kmeans.split_merge import WeightedCentroids
from centroidal.cluster.preparation import PreparedDataset
from centroidal.data.blocks import Block
from centroidal.kernels.matrix import Array

_MAX_CLUSTER_VALUES = 1 << 21  # per cluster; the rows with the largest weights are used


def compute_central_points(dataset: PreparedDataset, rows: Block, labels: Array, k: int) -> Array:
    """Return each cluster's mean, median or mode, as the distance specifies.

    The shape is (k, feature_count). A column of category codes always uses its mode.
    """
    distance = dataset.preprocessor.distance
    feature_count = rows.points.shape[1]
    if distance.central_statistic == "mean":
        return WeightedCentroids.from_labels(rows, labels, k).means
    # Unless the distance compares categories, they are one-hot encoded, and the median applies.
    use_mode = distance.central_statistic == "mode" or (
        distance.compares_categories and dataset.feature_schema.categorical_mask
    )
    central_points = np.zeros((k, feature_count))
    order = np.lexsort((-rows.weights, labels))
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        indices = members[: 1 + _MAX_CLUSTER_VALUES // feature_count]
        medians, modes = _compute_medians_and_modes(rows.points[indices], rows.weights[indices])
        central_points[labels[indices[0]]] = np.where(use_mode, modes, medians)
    return central_points


def _compute_medians_and_modes(points: Array, weights: Array) -> tuple[Array, Array]:
    """Return the weighted median and mode of each column, ignoring NaN."""
    order = np.argsort(points, axis=0, kind="stable")
    columns = np.arange(points.shape[1])
    sorted_values = points[order, columns]
    sorted_weights = np.where(np.isnan(sorted_values), 0.0, weights[order])
    cumulative = sorted_weights.cumsum(axis=0)
    is_run_start = np.diff(sorted_values, axis=0, prepend=np.nan) != 0
    run_offsets = np.where(is_run_start, cumulative - sorted_weights, 0.0)
    run_weights = cumulative - np.maximum.accumulate(run_offsets, axis=0)
    median_rows = (cumulative >= cumulative[-1] / 2).argmax(axis=0)
    return sorted_values[median_rows, columns], sorted_values[run_weights.argmax(axis=0), columns]
