"""Mapping `initialCenters` and the centers of a previous model into the current feature space."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from centroidal.cluster.model import FittedModel
from centroidal.data.column_names import find_matching_columns, format_column_names
from centroidal.data.preprocessing import Preprocessor
from centroidal.data.schema import UNSEEN_CATEGORY, FeatureColumn, FeatureSchema
from centroidal.errors import InputError
from centroidal.kernels.matrix import Array, Matrix, to_dense
from centroidal.settings import SETTINGS

_COLD_START_HINT = "or fit without initialModel (--fresh)."


def transform_initial_centers(
    rows: Sequence[Any], schema: FeatureSchema, preprocessor: Preprocessor
) -> Array:
    """Return `initialCenters` as preprocessed points."""
    _, encoded = read_centers(rows, schema, preprocessor, "initial_centers")
    return preprocessor.transform_centers(encoded)


def read_centers(
    rows: Sequence[Any], schema: FeatureSchema, preprocessor: Preprocessor, field: str
) -> tuple[Matrix, Matrix]:
    """Return the centers in the setting `field` as parsed, and one-hot encoded.

    Each row has a value per feature, or, like a k-means center, a share per category.
    """
    label = SETTINGS[field].label
    feature_count = preprocessor.feature_count
    lengths = sorted({len(row) for row in rows})
    is_encoded = lengths == [preprocessor.encoded_feature_count] != [feature_count]
    if preprocessor.category_counts is not None and is_encoded:
        names = schema.get_feature_names(one_hot=True)
        schema = FeatureSchema(tuple(FeatureColumn(name, "number") for name in names))
    elif lengths != [feature_count]:
        raise InputError(
            f"Each of {label} needs {feature_count} values, one for each"
            f" feature, and they have {' or '.join(map(str, lengths))}."
        )
    matrices, invalid_rows = FeatureSchema(schema.columns).read_arrays(schema.to_arrow_arrays(rows))
    if invalid_rows.skipped_row_count:
        raise InputError(f"{label} has invalid values: {invalid_rows}.")
    values = matrices[0][1]
    encoded = (
        preprocessor.encode_rows(values) if values.shape[1] == feature_count else to_dense(values)
    )
    distance = preprocessor.distance
    if (
        distance.get_valid_mask
        and preprocessor.scale is None
        and not distance.get_valid_mask(encoded).all()
    ):
        raise InputError(f"One of {label} is {distance.invalid_row_description}.")
    return values, encoded


def match_feature_indices(
    previous_schema: FeatureSchema, columns: Sequence[FeatureColumn]
) -> list[int]:
    """Return each column's index in `previous_schema`, which must have exactly these columns."""
    if previous_schema.is_vector and columns[0].logical_type == "vector":
        return [0]
    previous_names = [column.name for column in previous_schema.columns]
    names = [column.name for column in columns]
    matches = [find_matching_columns(name, previous_names) for name in names]
    indices = [previous_names.index(match[0]) for match in matches if match]
    if len(indices) < len(names) or sorted(indices) != list(range(len(previous_names))):
        raise InputError(
            f"The earlier model has the features {format_column_names(previous_names)}, and this"
            f" fit has {format_column_names(names)}. Use the same features, {_COLD_START_HINT}"
        )
    return indices


def transform_previous_centers(
    previous_model: FittedModel, schema: FeatureSchema, preprocessor: Preprocessor
) -> Array:
    """Return the previous centers under the current column order, categories and scaling."""
    indices = match_feature_indices(previous_model.feature_schema, schema.columns)
    if previous_model.preprocessor.feature_count != preprocessor.feature_count:
        raise InputError(
            f"The earlier model has {previous_model.preprocessor.feature_count} features,"
            " and these rows"
            f" have {preprocessor.feature_count}. Use the same features, {_COLD_START_HINT}"
        )
    column_pairs = [
        (previous_model.feature_schema.columns[index], column)
        for index, column in zip(indices, schema.columns, strict=True)
    ]
    for previous, current in column_pairs:
        if (previous.logical_type == "category") != (current.logical_type == "category"):
            raise InputError(
                f"{current.name!r} was a {previous.logical_type} column in the earlier"
                " model, and is a"
                f" {current.logical_type} column now. Fix the column, {_COLD_START_HINT}"
            )
    is_same_schema = indices == sorted(indices) and all(
        previous.categories == current.categories for previous, current in column_pairs
    )
    if is_same_schema and preprocessor.is_equivalent(previous_model.preprocessor):
        # Bit-identical centers give the same data the same labels.
        return to_dense(previous_model.centers)
    if schema.is_vector:
        return preprocessor.transform_centers(
            preprocessor.encode_rows(previous_model.center_values)
        )
    column_values = _split_centers_by_column(previous_model)
    encoded = np.hstack(
        [
            _recode_center_values(column_values[index], previous, current, preprocessor)
            for index, (previous, current) in zip(indices, column_pairs, strict=True)
        ]
    )
    return preprocessor.transform_centers(
        encoded if preprocessor.distance.is_range_normalized else np.nan_to_num(encoded)
    )


def convert_to_previous_schema(
    values: Matrix, schema: FeatureSchema, previous_schema: FeatureSchema
) -> Matrix:
    """Return raw rows with the column order and category codes of `previous_schema`."""
    if schema.is_vector:
        return values
    converted = np.empty(values.shape)
    for index, previous_index in enumerate(match_feature_indices(previous_schema, schema.columns)):
        column = schema.columns[index]
        column_values = values[:, index]
        if column.logical_type == "category":
            codes = _map_category_codes(column, previous_schema.columns[previous_index])
            code_indices = np.nan_to_num(column_values, nan=-1).astype(int)
            column_values = np.append(codes, np.nan)[code_indices]
        converted[:, previous_index] = column_values
    return converted


def _split_centers_by_column(model: FittedModel) -> list[Array]:
    """Return per column the centers' values, shape (k, 1), or shares, (k, category_count)."""
    category_counts = [
        len(column.categories) if column.logical_type == "category" else -1
        for column in model.feature_schema.columns
    ]
    encoded = to_dense(model.center_values)
    if model.medoids is not None:
        encoder = Preprocessor(
            model.preprocessor.distance,
            len(category_counts),
            category_counts=np.array(category_counts),
        )
        encoded = encoder.encode_rows(encoded)
    return np.split(encoded, np.cumsum(np.abs(category_counts))[:-1], axis=1)


def _recode_center_values(
    values: Array, previous: FeatureColumn, current: FeatureColumn, preprocessor: Preprocessor
) -> Array:
    """Convert one column of the previous centers to the categories of `current`."""
    if current.logical_type != "category":
        return values
    codes = _map_category_codes(current, previous)
    shares = np.where(codes >= 0, np.pad(values, ((0, 0), (0, 1)))[:, codes], 0.0)
    if preprocessor.category_counts is not None:
        return shares
    return np.where(shares.any(axis=1), shares.argmax(axis=1), UNSEEN_CATEGORY)[:, None]


def _map_category_codes(source: FeatureColumn, target: FeatureColumn) -> Array:
    """Return the code in `target` of each category of `source`."""
    codes = {name: code for code, name in enumerate(target.categories)}
    return np.array([codes.get(name, UNSEEN_CATEGORY) for name in source.categories], np.int64)
