"""Resolving feature, weight and id columns, and projecting them for `BlockPacker`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pyspark.ml.functions import vector_to_array
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from centroidal.data.column_names import (
    find_matching_columns,
    format_column_names,
    make_missing_column_error,
    match_column,
    quote_identifier,
    resolve_path,
)
from centroidal.data.groups import GroupColumn
from centroidal.data.parsing import METADATA_KEY
from centroidal.data.schema import FeatureColumn
from centroidal.errors import InputError

_LOGICAL_TYPES: dict[type, str] = {
    T.NumericType: "number",
    T.NullType: "number",
    T.BooleanType: "boolean",
    T.DateType: "date",
    T.TimestampType: "time",
    T.TimestampNTZType: "time",
    T.StringType: "text",
    T.CharType: "text",
    T.VarcharType: "text",
}
_GROUP_VALUE_TYPES: dict[type, str] = {
    T.StringType: "string",
    T.CharType: "string",
    T.VarcharType: "string",
    T.NullType: "string",
    T.IntegralType: "integer",
    T.DecimalType: "decimal",
    T.FractionalType: "float",
    T.BooleanType: "boolean",
    T.DateType: "date",
    T.TimestampType: "timestamp",
    T.TimestampNTZType: "timestamp_ntz",
}
_VALUES_PER_BATCH = 1 << 17  # 1 MB of doubles
_MIN_BATCH_ROWS = 256
_VECTOR_BATCH_ROWS = 2048  # the schema does not give a vector's length


class ColumnSelection(NamedTuple):
    """The columns to read. `include_positions` adds each row's position in the input."""

    features: tuple[FeatureColumn, ...]
    weight: FeatureColumn | None = None
    id_col: str | None = None
    include_positions: bool = False
    group: FeatureColumn | None = None

    def get_source_names(self) -> dict[str, str]:
        """Map the column names of `project_columns` to the names in the source DataFrame."""
        names = {f"f{index}": column.name for index, column in enumerate(self.features)}
        if self.weight:
            names["weight"] = self.weight.name
        if self.id_col:
            names["id"] = self.id_col
        if self.group:
            names["group"] = self.group.name
        return names


def get_logical_type(dtype: T.DataType) -> str | None:
    """Return the logical type of a Spark type, or None if it cannot be a feature."""
    is_numeric_array = isinstance(dtype, T.ArrayType) and isinstance(
        dtype.elementType, T.NumericType | T.BooleanType
    )
    if is_numeric_array or _is_vector_udt(dtype):
        return "vector"
    for spark_type, logical_type in _LOGICAL_TYPES.items():
        if isinstance(dtype, spark_type):
            return logical_type
    return None


def find_field(frame: DataFrame, name: str) -> tuple[tuple[str, ...], T.StructField]:
    """Return the path and the schema of the column or struct field that `name` refers to."""
    resolved = _resolve_field(frame, name)
    if resolved is None:
        raise make_missing_column_error(name, frame.columns)
    return resolved


def has_field(frame: DataFrame, name: str) -> bool:
    """Return whether `name` refers to a column or struct field of `frame`."""
    return _resolve_field(frame, name) is not None


def describe_column(frame: DataFrame, name: str) -> FeatureColumn:
    """Return the column that `name` refers to, typed from its schema and metadata."""
    path, field = find_field(frame, name)
    resolved_name = ".".join(path)
    logical_type = get_logical_type(field.dataType)
    if logical_type is None:
        raise InputError(
            f"The column {resolved_name!r} has the type {field.dataType.simpleString()}. Features"
            " must be numbers, booleans, dates, timestamps or strings, or a single Vector or"
            " numeric array column."
        )
    metadata = field.metadata.get(METADATA_KEY, {}) if logical_type == "text" else {}
    return FeatureColumn(
        resolved_name,
        metadata.get("kind", logical_type),
        metadata.get("decimal", "."),
        date_order=metadata.get("date_order", ""),
        naive_is_utc=logical_type == "text" or isinstance(field.dataType, T.TimestampNTZType),
        path=path if len(path) > 1 else (),
    )


def resolve_feature_columns(frame: DataFrame, names: Sequence[str]) -> tuple[FeatureColumn, ...]:
    """Resolve `names` to distinct scalar columns, or to a single vector column."""
    features = tuple(describe_column(frame, name) for name in names)
    if not features:
        raise InputError("inputCols (--features) is empty. Name at least one column.")
    resolved_names = [column.name for column in features]
    if len(set(resolved_names)) < len(resolved_names):
        duplicate = next(name for name in resolved_names if resolved_names.count(name) > 1)
        raise InputError(
            f"inputCols (--features) names {duplicate!r} twice. Name each column once."
        )
    vector_names = [column.name for column in features if column.logical_type == "vector"]
    if vector_names and len(features) > 1:
        raise InputError(
            f"The column {vector_names[0]!r} contains vectors, so it must be the only feature"
            " column. Combine it with the others first, using VectorAssembler or concat."
        )
    return features


def assign_categories(
    features: Sequence[FeatureColumn],
    categorical_cols: Sequence[str],
    previous_features: Sequence[FeatureColumn],
    strings_are_categories: bool,
) -> tuple[FeatureColumn, ...]:
    """Return `features` with the logical type "category" wherever it is required.

    Args:
        features: The resolved feature columns.
        categorical_cols: The columns that are always categories.
        previous_features: The columns of `initialModel`, whose categories are inherited.
        strings_are_categories: Whether a string column is a category, unless a reader's metadata
            or `previous_features` gives it another type.
    """
    names = [column.name for column in features]
    unknown_names = [name for name in categorical_cols if not find_matching_columns(name, names)]
    if unknown_names:
        raise InputError(
            f"categoricalCols (--categorical) names {unknown_names[0]!r}, which is not a feature."
            f" The features are {format_column_names(names)}."
        )
    forced_names = {match_column(name, names) for name in categorical_cols}
    if features[0].logical_type == "vector":
        if forced_names:
            raise InputError(
                f"categoricalCols (--categorical) names {names[0]!r}, which contains vectors. Pass"
                " scalar columns as inputCols (--features)."
            )
        return tuple(features)
    previous_types = {
        name: previous_column.logical_type
        for previous_column in previous_features
        for name in find_matching_columns(previous_column.name, names)
    }

    def is_category(column: FeatureColumn) -> bool:
        if column.name in forced_names:
            return True
        if column.name in previous_types:
            return previous_types[column.name] == "category"
        return strings_are_categories and column.logical_type == "text"

    return tuple(
        replace(column, logical_type="category") if is_category(column) else column
        for column in features
    )


def resolve_weight_column(frame: DataFrame, name: str) -> FeatureColumn:
    """Resolve `name` to a numeric or boolean column. Strings are parsed as numbers."""
    column = describe_column(frame, name)
    if column.logical_type in ("vector", "date", "time"):
        raise InputError(
            f"The weight column {column.name!r} must contain numbers, not {column.logical_type}s."
        )
    return FeatureColumn(
        column.name, "boolean" if column.logical_type == "boolean" else "number", column.decimal
    )


def resolve_id_column(frame: DataFrame, name: str, role: str = "id") -> str:
    """Return the exact name of a scalar column. `role` names it in the error message."""
    resolved_name = match_column(name, frame.columns)
    dtype = frame.schema[resolved_name].dataType
    if not isinstance(dtype, T.AtomicType):
        raise InputError(
            f"The {role} column {resolved_name!r} has the type {dtype.simpleString()}."
            f" {role.title()}s must be scalar values, such as numbers or strings."
        )
    return resolved_name


def resolve_group_column(frame: DataFrame, name: str) -> GroupColumn:
    """Resolve `name` to a top-level scalar column."""
    resolved_name = match_column(name, frame.columns)
    dtype = frame.schema[resolved_name].dataType
    for spark_type, value_type in _GROUP_VALUE_TYPES.items():
        if isinstance(dtype, spark_type):
            return GroupColumn(resolved_name, value_type)
    raise InputError(
        f"groupCol (--group-by) {resolved_name!r} has the type {dtype.simpleString()}. Groups must"
        " be strings, numbers, booleans, dates or timestamps."
    )


def build_feature_expressions(frame: DataFrame, columns: Sequence[FeatureColumn]) -> list[str]:
    """Return a SQL expression for each column. A `Column` object costs several py4j calls."""
    return [_build_expression(*find_field(frame, column.name), column) for column in columns]


def is_vector_udt_column(frame: DataFrame, column: FeatureColumn) -> bool:
    """Return whether `column` needs `unwrap_udt`, which has no SQL syntax."""
    _, field = find_field(frame, column.name)
    return _is_vector_udt(field.dataType)


def project_columns(frame: DataFrame, selection: ColumnSelection) -> DataFrame:
    """Select the features as `f0`, `f1`, ..., then any of `weight`, `id`, `group`, `position`."""
    expressions = [
        f"{sql} AS f{index}"
        for index, sql in enumerate(build_feature_expressions(frame, selection.features))
    ]
    if selection.weight:
        expressions.append(f"{build_feature_expressions(frame, [selection.weight])[0]} AS weight")
    if selection.id_col:
        expressions.append(f"{quote_identifier(selection.id_col)} AS id")
    if selection.group:
        expressions.append(f"{_build_group_expression(frame, selection.group)} AS `group`")
    if selection.include_positions:
        expressions.append("monotonically_increasing_id() AS position")
    projection = frame.selectExpr(*expressions)
    if is_vector_udt_column(frame, selection.features[0]):
        return projection.withColumn("f0", F.unwrap_udt(F.col("f0")))
    return projection


def fill_vector_indices(fields: Column) -> Column:
    """Return an unwrapped Vector whose `indices` are empty instead of null if it is dense.

    Spark measures an Arrow batch for Python after every row. In a run of null lists, that takes
    quadratic time.
    """
    no_indices = F.array().cast("array<int>")
    return fields.withField("indices", F.coalesce(fields["indices"], no_indices))


def to_dense_array(vector: Column, feature_count: int) -> Column:
    """Return the values of a Vector, or null for a sparse one of another size."""
    fields = F.unwrap_udt(vector)
    return F.when(fields["type"] == 1, fields["values"]).when(
        fields["size"] == feature_count, vector_to_array(vector)
    )


def has_vectors(projection: DataFrame) -> bool:
    """Return whether a result of `project_columns` has a vector or array feature."""
    return isinstance(projection.schema[0].dataType, T.ArrayType | T.StructType)


def compute_batch_rows(projection: DataFrame, values_per_row: int) -> int:
    """Return the row count of an Arrow batch: about 1 MB if the row size is known."""
    if has_vectors(projection):
        return _VECTOR_BATCH_ROWS
    return max(_MIN_BATCH_ROWS, _VALUES_PER_BATCH // values_per_row)


def _resolve_field(frame: DataFrame, name: str) -> tuple[tuple[str, ...], T.StructField] | None:
    fields = _list_fields(frame.schema)
    return resolve_path(name, fields, lambda field: _list_fields(field.dataType))


def _list_fields(dtype: T.DataType) -> list[tuple[str, T.StructField]]:
    return [(field.name, field) for field in dtype] if isinstance(dtype, T.StructType) else []


def _build_group_expression(frame: DataFrame, column: FeatureColumn) -> str:
    """Select integers and strings unchanged, so that the scan may qualify for a direct read."""
    if isinstance(find_field(frame, column.name)[1].dataType, T.IntegralType | T.StringType):
        return quote_identifier(column.name)
    return build_feature_expressions(frame, [column])[0]


def _build_expression(path: Sequence[str], field: T.StructField, column: FeatureColumn) -> str:
    """Return SQL for the column in a type that is cheap to transfer and has no time zone."""
    name = ".".join(map(quote_identifier, path))
    dtype = field.dataType
    if column.logical_type == "category":
        # Spark and Arrow format floats and timestamps differently, and `predict` has only Arrow.
        if isinstance(dtype, T.TimestampType):
            return f"TIMESTAMP_NTZ'1970-01-01' + unix_micros({name}) * INTERVAL '0.000001' SECOND"
        is_formatted_by_arrow = isinstance(dtype, T.FloatType | T.DoubleType | T.TimestampNTZType)
        return name if is_formatted_by_arrow else f"CAST({name} AS STRING)"
    if isinstance(dtype, T.TimestampType):
        micros_per_unit = 86_400_000_000 if column.logical_type == "date" else 1_000_000
        return f"unix_micros({name}) / {micros_per_unit}D"
    if isinstance(dtype, T.DecimalType | T.NullType):
        return f"CAST({name} AS DOUBLE)"
    if isinstance(dtype, T.ArrayType) and isinstance(dtype.elementType, T.DecimalType):
        return f"CAST({name} AS ARRAY<DOUBLE>)"
    return name


def _is_vector_udt(dtype: T.DataType) -> bool:
    return type(dtype).__name__ == "VectorUDT"
