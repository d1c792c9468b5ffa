"""Cluster profiles in the input's units, and typical and outlying example rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from centroidal.cluster.evaluation_sample import LabeledSample
from centroidal.kernels.matrix import Array, Matrix, as_contiguous_array, to_dense
from centroidal.report.formatting import MISSING, format_feature_value, format_significant

_MAX_SPARSE_COLUMNS = 500  # those with the most non-zeros
_MAX_CATEGORIES = 20  # per column, the most frequent
_MAX_DEVIATIONS = 3
_MIN_Z_SCORE = 0.25  # a smaller deviation is not reported


@dataclass(frozen=True)
class ProfileFeature:
    """A numeric column, or one category of a text column."""

    name: str
    logical_type: str  # that of the column, or "share"
    column: int
    code: int | None = None


@dataclass(frozen=True)
class FeatureDeviation:
    name: str
    value: str
    reference: str
    is_higher: bool


class ClusterProfiles:
    """Each cluster's feature means: exact if they are its center, else from the sample."""

    def __init__(self, labeled_sample: LabeledSample) -> None:
        self.labeled_sample = labeled_sample
        self.features = _list_profile_features(labeled_sample)
        features, weights = (
            self.extract_features(labeled_sample.evaluation_sample.rows.values),
            labeled_sample.evaluation_sample.rows.weights,
        )
        is_present = ~np.isnan(features)
        features[~is_present] = 0
        totals = np.maximum(weights @ is_present, 1e-300)
        self.means = self._compute_means(features, is_present)
        features -= weights @ features / totals
        features *= is_present
        self.standard_deviations = np.sqrt(
            np.einsum("i,ij,ij->j", weights, features, features) / totals
        )
        cluster_weights = labeled_sample.weights[:, None] * ~np.isnan(self.means)
        self.overall_means = np.nansum(cluster_weights * self.means, axis=0) / np.maximum(
            cluster_weights.sum(0), 1e-300
        )
        # The sample can miss a small distant cluster, and with it most of the variance.
        between_variance = np.nansum(
            cluster_weights * (self.means - self.overall_means) ** 2, axis=0
        )
        self.standard_deviations = np.maximum(
            self.standard_deviations, np.sqrt(between_variance / labeled_sample.weights.sum())
        )
        self.standard_deviations[self.standard_deviations <= 1e-13 * np.abs(self.overall_means)] = 0
        self.deviations = self.standardize(self.means)

    @cached_property
    def ranked_features(self) -> Array:
        """Feature indices: each large cluster's most distinctive, then by explained variance."""
        weights = self.labeled_sample.weights
        shares = weights @ self.deviations**2 / weights.sum()
        leading = np.abs(self.deviations[np.argsort(-weights, kind="stable")[:8]]).argmax(axis=1)
        shares[leading] += 1
        return np.argsort(-shares, kind="stable")

    def describe_axis(self, values: Matrix, coordinates: Array) -> list[str]:
        """Name the features that correlate most with the rows' coordinates on an axis."""
        z_scores, coordinates = (
            self.standardize(self.extract_features(values)),
            coordinates - coordinates.mean(),
        )
        correlations = coordinates @ z_scores / max(len(coordinates) * coordinates.std(), 1e-300)
        return [
            f"{'higher' if correlations[index] > 0 else 'lower'} {self.features[index].name}"
            for index in np.argsort(-np.abs(correlations), kind="stable")[:2]
            if abs(correlations[index]) >= _MIN_Z_SCORE
        ]

    def extract_features(self, values: Matrix) -> Array:
        """Return the profile features of raw rows, shape (rows, features); NaN if missing."""
        features = to_dense(values[:, [feature.column for feature in self.features]])
        for index, feature in enumerate(self.features):
            if feature.code is not None:
                features[:, index] = features[:, index] == feature.code
        return features

    def standardize(self, features: Array) -> Array:
        z_scores: Array = (features - self.overall_means) / np.where(
            self.standard_deviations > 0, self.standard_deviations, np.inf
        )
        return np.nan_to_num(z_scores)

    def format_mean(self, index: int, value: float) -> str:
        return format_feature_value(
            float(value), self.features[index].logical_type, float(self.standard_deviations[index])
        )

    def find_deviations(
        self, features: Array, reference: Array, max_count: int = _MAX_DEVIATIONS
    ) -> list[FeatureDeviation]:
        """Return the features in which a mean or a row deviates most from `reference`."""
        z_scores = self.standardize(features - reference + self.overall_means)
        return [
            FeatureDeviation(
                self.features[index].name,
                self.format_mean(index, features[index]),
                self.format_mean(index, reference[index]),
                bool(z_scores[index] > 0),
            )
            for index in np.argsort(-np.abs(z_scores), kind="stable")[:max_count]
            if abs(z_scores[index]) >= _MIN_Z_SCORE
        ]

    def _compute_means(self, features: Array, is_present: Array) -> Array:
        labeled_sample, model = self.labeled_sample, self.labeled_sample.fitted_model
        shares = labeled_sample.compute_cluster_means(as_contiguous_array(is_present))
        means: Array = labeled_sample.compute_cluster_means(features) / np.where(
            shares > 0, shares, np.nan
        )
        if model.medoids is not None:
            unseen = np.flatnonzero(labeled_sample.sample_weights == 0)
            means[unseen] = self.extract_features(model.medoids[unseen])
        elif (
            model.preprocessor.distance.center_type == "mean"
            and model.preprocessor.log_mask is None
            and model.is_fixed is None  # a fixed center is not its cluster's mean
        ):
            levels = model.preprocessor.category_counts
            encoded_counts = (
                np.ones(model.preprocessor.feature_count, int) if levels is None else np.abs(levels)
            )
            starts = np.cumsum(encoded_counts) - encoded_counts
            center_columns = [
                starts[feature.column] + (feature.code or 0) for feature in self.features
            ]
            return to_dense(model.center_values[:, center_columns])
        return means


def _list_profile_features(labeled_sample: LabeledSample) -> list[ProfileFeature]:
    feature_schema, rows = (
        labeled_sample.fitted_model.feature_schema,
        labeled_sample.evaluation_sample.rows,
    )
    if feature_schema.is_vector:
        columns = np.arange(rows.values.shape[1])
        if sparse.issparse(rows.values):
            nonzero_counts = np.bincount(rows.values.indices, minlength=1)
            densest = np.argsort(-nonzero_counts, kind="stable")[:_MAX_SPARSE_COLUMNS]
            columns = np.sort(densest[: max(1, np.count_nonzero(nonzero_counts))])
        return [
            ProfileFeature(f"{feature_schema.label}[{index}]", "number", index)
            for index in columns.tolist()
        ]
    features = []
    for index, column in enumerate(feature_schema.columns):
        if column.logical_type != "category":
            logical_type = "share" if column.logical_type == "boolean" else column.logical_type
            features.append(ProfileFeature(column.name, logical_type, index))
            continue
        is_known = rows.values[:, index] >= 0
        codes = rows.values[is_known, index].astype(int)
        totals = np.bincount(codes, rows.weights[is_known], len(column.categories))
        for code in np.sort(np.argsort(-totals, kind="stable")[:_MAX_CATEGORIES]).tolist():
            features.append(
                ProfileFeature(f"{column.name}={column.categories[code]}", "share", index, code)
            )
    return features


_MAX_EXAMPLE_COLUMNS = 6
_MAX_OUTLIERS = 10


@dataclass(frozen=True)
class ExampleRow:
    cluster_index: int
    name: Any  # from the id column, if there is one
    distance: float
    values: list[str]
    deviations: Sequence[FeatureDeviation] = ()  # from its cluster's mean


class ExampleRows:
    def __init__(self, labeled_sample: LabeledSample, profiles: ClusterProfiles) -> None:
        self.labeled_sample, self._profiles = labeled_sample, profiles
        ranked_columns = dict.fromkeys(
            profiles.features[index].column for index in profiles.ranked_features
        )
        self._columns = sorted(list(ranked_columns)[:_MAX_EXAMPLE_COLUMNS])
        self.has_all_columns = (
            len(self._columns) == labeled_sample.fitted_model.preprocessor.feature_count
        )
        self.has_names = labeled_sample.evaluation_sample.rows.ids is not None

    @property
    def headers(self) -> list[str]:
        feature_schema = self.labeled_sample.fitted_model.feature_schema
        if feature_schema.is_vector:
            return [f"{feature_schema.label}[{index}]" for index in self._columns]
        return [feature_schema.columns[index].name for index in self._columns]

    def find_typical_rows(self, cluster_indices: Array, rows_per_cluster: int) -> list[ExampleRow]:
        """Return each cluster's medoid, if any, then the sampled rows nearest its center."""
        model, rows = (
            self.labeled_sample.fitted_model,
            self.labeled_sample.evaluation_sample.rows,
        )
        labels, distances = self.labeled_sample.assignments
        examples = []
        for cluster_index in cluster_indices.tolist():
            row_indices = np.flatnonzero(labels == cluster_index)
            row_indices = row_indices[
                np.argsort(distances[row_indices], kind="stable")[:rows_per_cluster]
            ]
            if model.medoids is not None and not (distances[row_indices] == 0).any():
                examples.append(
                    self._create_row(cluster_index, model.medoids, model.medoid_ids, cluster_index)
                )
                row_indices = row_indices[: rows_per_cluster - 1]
            for row in row_indices.tolist():
                examples.append(
                    self._create_row(cluster_index, rows.values, rows.ids, row, distances[row])
                )
        return examples

    def find_outlying_rows(self) -> list[ExampleRow]:
        """Return the rows farthest from their centers, among all rows of the data."""
        cluster_statistics, model = (
            self.labeled_sample.cluster_statistics,
            self.labeled_sample.fitted_model,
        )
        farthest = (
            cluster_statistics.farthest_rows.get_entries()
            if cluster_statistics.farthest_rows
            else None
        )
        if farthest is None:
            return []
        rows = farthest.rows[:_MAX_OUTLIERS]
        labels, reduced_distances = model.center_index.find_nearest(rows.points)
        features, means = self._profiles.extract_features(rows.values), self._profiles.means[labels]
        return [
            replace(
                self._create_row(int(labels[index]), rows.values, rows.ids, index, distance),
                deviations=self._profiles.find_deviations(
                    features[index], means[index], max_count=1
                ),
            )
            for index, distance in enumerate(
                model.preprocessor.distance.from_reduced(reduced_distances)
            )
            if distance > 0
        ]

    def _create_row(
        self,
        cluster_index: int,
        values: Matrix,
        ids: pa.Array | None,
        row_index: int,
        distance: float = 0.0,
    ) -> ExampleRow:
        row_values = to_dense(values[[row_index]][:, self._columns])[0].tolist()
        return ExampleRow(
            cluster_index,
            None if ids is None else ids[int(row_index)].as_py(),
            float(distance),
            [self._format_value(*pair) for pair in zip(self._columns, row_values, strict=True)],
        )

    def _format_value(self, index: int, value: float) -> str:
        feature_schema = self.labeled_sample.fitted_model.feature_schema
        column = feature_schema.columns[0 if feature_schema.is_vector else index]
        if np.isnan(value):
            return MISSING
        if column.logical_type == "category":
            return column.categories[int(value)] if value >= 0 else MISSING
        if column.logical_type == "boolean":
            return "true" if value else "false"
        if column.logical_type in ("date", "time"):
            return format_feature_value(value, column.logical_type)
        standard_deviation = next(
            standard_deviation
            for feature, standard_deviation in zip(
                self._profiles.features, self._profiles.standard_deviations, strict=True
            )
            if feature.column == index
        )
        return format_significant(value, min(float(standard_deviation) / 10, abs(value)))
