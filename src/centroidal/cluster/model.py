"""The fitted model, independent of Spark: everything that prediction needs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from centroidal.cluster.algorithms import get_algorithm
from centroidal.cluster.assignment import create_center_index
from centroidal.cluster.offsets import OffsetCenterIndex
from centroidal.data.invalid_rows import InvalidRowCounts
from centroidal.data.preprocessing import Preprocessor
from centroidal.data.schema import FeatureColumn, FeatureSchema
from centroidal.errors import InputError
from centroidal.kernels.matrix import Array, Matrix, to_dense
from centroidal.kernels.nearest import NearestCenterIndex
from centroidal.settings import Settings


@dataclass(frozen=True)
class FittedModel:
    """Centers with their schema and preprocessor. Arrays have a row per id, in ascending order."""

    algorithm: str
    feature_schema: FeatureSchema
    preprocessor: Preprocessor
    centers: Matrix  # preprocessed
    ids: Array
    next_id: int  # greater than every id that this model or its predecessors used
    sizes: Array
    medoids: Matrix | None = None  # raw feature values
    medoid_ids: pa.Array | None = None
    # Under size limits, a row's cluster minimizes its cost plus this offset. The unit is that of
    # the cost: a squared distance if `is_cost_squared`, else a distance.
    offsets: Array | None = None
    outlier_threshold: float | None = None  # an outlier is farther than this from its center
    is_fixed: Array | None = None  # whether the center is one of `fixedCenters`
    fixed_values: Array | None = None  # for k-means, the rows of `center_values` where `is_fixed`

    def __getstate__(self) -> dict[str, object]:
        # Cached properties are rebuilt after unpickling.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def is_cost_squared(self) -> bool:
        """Whether the cost sums squared distances."""
        return get_algorithm(self.algorithm).is_cost_squared(self.preprocessor.distance)

    @cached_property
    def center_index(self) -> NearestCenterIndex:
        """The index that finds the center of preprocessed points, with any `offsets`."""
        index = create_center_index(self.preprocessor, self.centers, self.medoids)
        if self.offsets is None:
            return index
        return OffsetCenterIndex(index, self.offsets, self.is_cost_squared)

    @cached_property
    def center_values(self) -> Matrix:
        """The centers in input units: the medoids' raw values, or means with category shares."""
        if self.medoids is not None:
            return self.medoids
        values = self.preprocessor.inverse_transform(self.centers)
        if self.fixed_values is not None:  # as given, without the rounding error of the scaler
            values = values.copy()
            values[self.is_fixed] = self.fixed_values
        return values

    def flag_outliers(self, distances: Array) -> Array:
        """Return whether each of the rows' `distances` is beyond the outlier threshold."""
        if self.outlier_threshold is None:
            raise InputError(
                "The model has no outlier threshold for outlierCol (--outlier-col). Fit it with"
                " outlierCol, contamination (--contamination) or trim (--trim)."
            )
        return distances > self.outlier_threshold

    def get_feature_names(self) -> list[str]:
        """Return a name for each column of `center_values`."""
        schema = self.feature_schema
        if schema.is_vector:
            return [f"{schema.label}[{index}]" for index in range(self.preprocessor.feature_count)]
        return schema.get_feature_names(one_hot=self.medoids is None)

    def get_center_rows(self) -> list[list[Any]]:
        """Return `center_values` as lists, with a medoid's category codes decoded."""
        rows: list[list[Any]] = to_dense(self.center_values).tolist()
        for index, column in enumerate(self.feature_schema.columns):
            if column.logical_type == "category" and self.medoids is not None:
                for row in rows:
                    row[index] = column.categories[int(row[index])] if row[index] >= 0 else None
        return rows

    def replace_parse_options(
        self, sources: Sequence[FeatureColumn], settings: Settings
    ) -> FittedModel:
        """Return a copy with the text formats of `sources` and the null handling of `settings`."""
        if settings.missing == "impute" and self.preprocessor.fill_values is None:
            raise InputError(
                "The model has no values to impute. Fit it with missing (--missing) set to impute."
            )
        columns = tuple(
            replace(
                column, decimal=source.decimal, date_order=source.date_order or column.date_order
            )
            for column, source in zip(self.feature_schema.columns, sources, strict=True)
        )
        feature_schema = replace(
            FeatureSchema.from_settings(columns, settings, self.preprocessor.distance),
            domain=self.feature_schema.domain,
        )
        return replace(self, feature_schema=feature_schema)

    def predict_arrays(self, arrays: Sequence[pa.Array]) -> tuple[Array, Array, InvalidRowCounts]:
        """Return each row's cluster id and distance (-1 and NaN if invalid), and error counts."""
        feature_count = self.preprocessor.feature_count
        matrices, invalid_rows = self.feature_schema.read_arrays(arrays)
        is_single_matrix = len(matrices) == 1 and not invalid_rows.skipped_row_count
        if is_single_matrix and matrices[0][1].shape[1] == feature_count:
            ids, distances = self.predict_matrix(matrices[0][1])
            self.record_unassigned_rows(invalid_rows, int(np.count_nonzero(ids < 0)), feature_count)
            return ids, distances, invalid_rows
        ids = np.full(len(arrays[0]), -1, np.int32)
        distances = np.full(len(arrays[0]), np.nan)
        for row_indices, values in matrices:
            if values.shape[1] == feature_count:
                ids[row_indices], distances[row_indices] = self.predict_matrix(values)
            unassigned_count = int(np.sum(ids[row_indices] < 0))
            self.record_unassigned_rows(invalid_rows, unassigned_count, values.shape[1])
        return ids, distances, invalid_rows

    def record_unassigned_rows(
        self, invalid_rows: InvalidRowCounts, row_count: int, feature_count: int
    ) -> None:
        """Count parsed rows that have the wrong length or are invalid after preprocessing."""
        expected_count = self.preprocessor.feature_count
        if feature_count == expected_count:
            cause = self.preprocessor.distance.invalid_row_description
        else:
            cause = f"an array of length {feature_count}, where the model has {expected_count}"
        invalid_rows.record_invalid_values(self.feature_schema.label, row_count, cause)
        invalid_rows.skipped_row_count += row_count

    def predict_matrix(self, values: Matrix) -> tuple[Array, Array]:
        """Return the cluster id and distance of each raw row; -1 and NaN if it is invalid."""
        row_count = values.shape[0]
        ids = np.full(row_count, -1, np.int32)
        distances = np.full(row_count, np.nan)
        chunks = self.preprocessor.split_into_chunks(row_count)
        for chunk in chunks:
            points, valid_indices = self.preprocessor.transform_rows(
                values if len(chunks) == 1 else values[chunk], keeps_float32=self.offsets is None
            )
            labels, reduced_distances = self.center_index.find_nearest(
                points if valid_indices is None else points[valid_indices]
            )
            row_indices = chunk if valid_indices is None else chunk.start + valid_indices
            ids[row_indices] = self.ids.take(labels)
            distances[row_indices] = self.preprocessor.distance.from_reduced(reduced_distances)
        return ids, distances
