"""The two-dimensional coordinates of the rows and centers in the scatter plot."""

from dataclasses import dataclass

import numpy as np

from centroidal.cluster.evaluation_sample import EvaluationSample, LabeledSample
from centroidal.kernels.blas import limit_blas_threads
from centroidal.kernels.matrix import Array, Matrix, stack_rows, to_dense
from centroidal.metrics.internal import estimate_pair_work
from centroidal.metrics.mds import LandmarkMDS

_MAX_ROWS = 6000
_MAX_LANDMARKS = 800
_WORK_BUDGET = 1.5e9  # in the units of estimate_pair_work
_MAX_CENTERS = 2000
_MAX_CENTER_VALUES = 1 << 22  # above this, a center is drawn at the mean of its rows


@dataclass(frozen=True)
class ScatterProjection:
    rows: Array  # (rows, 2)
    values: Matrix  # the same rows, raw
    labels: Array
    centers: Array  # (shown clusters, 2)
    cluster_indices: Array  # of the shown clusters
    titles: tuple[str, str]
    logical_types: tuple[str, str]
    caption: str
    is_projection: bool = False


def select_largest_clusters(sizes: Array, max_count: int) -> Array:
    """Return the indices of the largest clusters, ascending."""
    return np.sort(np.argsort(-sizes, kind="stable")[:max_count])


def project_sample(labeled_sample: LabeledSample) -> ScatterProjection:
    model = labeled_sample.fitted_model
    cluster_indices = select_largest_clusters(model.sizes, _MAX_CENTERS)
    if model.preprocessor.feature_count > 2 or model.feature_schema.has_categories:
        with limit_blas_threads():  # Spark may be using every core
            return _project_with_mds(labeled_sample, cluster_indices)
    return _select_feature_axes(labeled_sample, cluster_indices)


def _describe_sample(sample: EvaluationSample) -> str:
    return "every distinct row" if sample.is_complete else f"a sample of {len(sample):,} rows"


def _select_feature_axes(
    labeled_sample: LabeledSample, cluster_indices: Array
) -> ScatterProjection:
    model, sample = (
        labeled_sample.fitted_model,
        labeled_sample.evaluation_sample.draw_priority_sample(_MAX_ROWS),
    )
    labels, description = labeled_sample.labels[sample.source_indices], _describe_sample(sample)
    names, distance = model.get_feature_names(), model.preprocessor.distance
    logical_types = [column.logical_type for column in model.feature_schema.columns] * 2
    rows, centers = to_dense(sample.rows.values), to_dense(model.center_values[cluster_indices])
    caption = f"The features themselves, for {description}."
    if model.medoids is None and distance.center_type == "unit" and distance.is_scalable:
        centers = _compute_projected_means(rows, labels, sample, cluster_indices)
        caption += " A center is a direction, and is marked at the mean of its rows."
    if len(names) == 1:
        rows = np.column_stack([rows, sample.create_rng().random(len(rows))])
        centers = np.column_stack([centers, np.full(len(centers), 0.5)])
        names, caption = [*names, ""], f"The one feature, for {description}, with vertical jitter."
    x, y = (1, 0) if distance.has_ordered_features else (0, 1)
    rows, centers, axes = rows[:, [x, y]], centers[:, [x, y]], (names[x], names[y])
    return ScatterProjection(
        rows,
        sample.rows.values,
        labels,
        centers,
        cluster_indices,
        axes,
        (logical_types[x], logical_types[y]),
        caption,
    )


def _project_with_mds(labeled_sample: LabeledSample, cluster_indices: Array) -> ScatterProjection:
    model, evaluation_sample = labeled_sample.fitted_model, labeled_sample.evaluation_sample
    pair_budget = _WORK_BUDGET / estimate_pair_work(
        evaluation_sample.preprocessor.distance, evaluation_sample.points
    )
    share = min(1, (pair_budget / _MAX_ROWS / _MAX_LANDMARKS) ** 0.5)
    sample = evaluation_sample.draw_priority_sample(max(100, int(share * _MAX_ROWS)))
    labels, landmarks = (
        labeled_sample.labels[sample.source_indices],
        sample.draw_priority_sample(max(50, int(share * _MAX_LANDMARKS))),
    )
    projects_centers = len(cluster_indices) * model.centers.shape[1] <= _MAX_CENTER_VALUES
    unrepresented = np.setdiff1d(cluster_indices, labels[landmarks.source_indices])[
        : len(landmarks) // 8 + 1 if projects_centers else 0
    ]
    mds = LandmarkMDS(model, stack_rows([landmarks.points, model.centers[unrepresented]]), 2)
    rows = mds.transform_points(sample.points)
    if projects_centers:
        centers = mds.transform_points(model.centers[cluster_indices])
    else:
        centers = _compute_projected_means(rows, labels, sample, cluster_indices)
    padding = 2 - len(mds.explained_variance_ratio)
    first, second = (
        f"Axis {index + 1}: {share:.0%} of the variance"
        for index, share in enumerate(np.pad(mds.explained_variance_ratio, (0, padding)))
    )
    rows, centers = (np.pad(points, ((0, 0), (0, padding))) for points in (rows, centers))
    caption = (
        f"A projection of {_describe_sample(sample)} onto the two axes of greatest variance."
        " Clusters that overlap here may lie apart in other directions."
    )
    return ScatterProjection(
        rows,
        sample.rows.values,
        labels,
        centers,
        cluster_indices,
        (first, second),
        ("", ""),
        caption,
        True,
    )


def _compute_projected_means(
    rows: Array, labels: Array, sample: EvaluationSample, cluster_indices: Array
) -> Array:
    """Return each cluster's mean coordinates, or NaN if `sample` has none of its rows."""
    weights, count = sample.rows.weights, cluster_indices[-1] + 1
    totals = np.bincount(labels, weights, count)[cluster_indices, None]
    sums = np.array(
        [np.bincount(labels, weights * axis, count)[cluster_indices] for axis in rows.T]
    )
    means: Array = sums.reshape(-1, len(cluster_indices)).T / np.where(totals > 0, totals, np.nan)
    return means
