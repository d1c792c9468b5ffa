"""The feature columns, and the conversion of their Arrow values to raw numeric rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from centroidal.data.invalid_rows import InvalidRowCounts
from centroidal.data.parsing import parse_numbers
from centroidal.data.vectors import extract_matrices, to_vector_array
from centroidal.errors import InputError
from centroidal.kernels.distances import Distance
from centroidal.kernels.matrix import (
    Array,
    Matrix,
    get_stored_values,
    reduce_rows,
    replace_stored_values,
    to_dense,
)
from centroidal.settings import Settings

# Larger values count as infinite, because their squares and sums could overflow.
MAX_ABSOLUTE_VALUE = 1e100
UNSEEN_CATEGORY = -1.0  # the code of a category that was absent in training


@dataclass(frozen=True)
class FeatureColumn:
    """One input column.

    Attributes:
        name: The column name.
        logical_type: "vector", one of `parsing.LOGICAL_TYPES`, or "text" until it is inferred.
        decimal: The decimal separator of numbers in text.
        categories: The sorted categories. The raw value of a category is its index here.
        mode_index: The index of the category with the largest total weight.
        date_order: The order of day, month and year in text, as `parse_numbers` accepts it.
        naive_is_utc: Whether a Python datetime with no time zone is UTC, as in `timestamp_ntz` and
            text columns. Otherwise it is local time, which is how Spark collects a `timestamp`.
        path: The names of a struct field and its parents. Empty for a top-level column.
    """

    name: str
    logical_type: str
    decimal: str = "."
    categories: tuple[str, ...] = ()
    mode_index: int = 0
    date_order: str = ""
    naive_is_utc: bool = False
    path: tuple[str, ...] = ()

    def parse_values(self, array: pa.Array, null_values: Sequence[str] = ()) -> Array:
        """Return the raw numeric values of `array`, with NaN where missing or unparsable."""
        if self.logical_type != "category":
            return parse_numbers(
                array, self.logical_type, self.decimal, null_values, self.date_order
            )
        categories = normalize_categories(array, null_values)
        codes = pc.index_in(categories, pa.array(self.categories, pa.string())).fill_null(
            int(UNSEEN_CATEGORY)
        )
        return np.where(np.asarray(categories.is_null()), np.nan, np.asarray(codes))

    def to_arrow(self, values: Sequence[Any]) -> pa.Array:
        """Convert Python values of this column, with datetimes as instants in UTC."""
        return pa.array([self._to_utc(value) for value in values], from_pandas=True)

    def _to_utc(self, value: Any) -> Any:
        if not isinstance(value, datetime) or value != value:  # pandas' NaT is a datetime
            return value
        value = datetime.combine(value.date(), value.timetz())  # from any subclass
        if value.tzinfo is None and self.naive_is_utc:
            return value.replace(tzinfo=UTC)
        return value.astimezone(UTC)


def format_as_text(array: pa.Array) -> pa.Array:
    """Return `array` as strings, with null for NaN and with timestamps in UTC."""
    if pa.types.is_floating(array.type):
        array = pc.if_else(pc.is_nan(array), None, pc.add(array.cast(pa.float64()), 0.0))  # -0 is 0
    elif pa.types.is_timestamp(array.type):
        array = array.cast(pa.timestamp("us"), safe=False)
    return array.cast(pa.string())


def normalize_categories(array: pa.Array, null_values: Sequence[str]) -> pa.Array:
    """Return `array` as trimmed strings, with null for empty strings, NaN and `null_values`."""
    categories = pc.utf8_trim_whitespace(format_as_text(array))
    return pc.if_else(pc.is_in(categories, pa.array(["", *null_values])), None, categories)


@dataclass(frozen=True)
class FeatureSchema:
    """The feature columns of a model, and the rules for invalid values.

    Attributes:
        columns: Scalar columns, or one vector column.
        null_values: Additional values that mean missing.
        allow_missing: Whether an invalid value becomes NaN. Otherwise its row is skipped.
        domain: If raw rows reach the distance unchanged, that distance. Rows on which it is
            undefined are then skipped while reading.
    """

    columns: tuple[FeatureColumn, ...]
    null_values: tuple[str, ...] = ()
    allow_missing: bool = False
    domain: Distance | None = None

    @staticmethod
    def from_settings(
        columns: tuple[FeatureColumn, ...], settings: Settings, distance: Distance
    ) -> FeatureSchema:
        """Return the schema of `columns` under the missing-value settings."""
        allow_missing = settings.missing == "impute" or (
            settings.missing == "skip" and distance.is_range_normalized
        )
        return FeatureSchema(columns, tuple(settings.null_values or ()), allow_missing)

    @property
    def is_vector(self) -> bool:
        """Whether the features are one vector or array column."""
        return self.columns[0].logical_type == "vector"

    @property
    def categorical_mask(self) -> Array:
        """A mask of the categorical columns."""
        return np.array([column.logical_type == "category" for column in self.columns])

    @property
    def has_categories(self) -> bool:
        """Whether any column is categorical."""
        return bool(self.categorical_mask.any())

    @property
    def label(self) -> str:
        """The column name under which an error of a whole row is reported."""
        names = [column.name for column in self.columns]
        return ", ".join(names) if len(names) <= 3 else f"{names[0]} to {names[-1]}"

    def get_feature_names(self, one_hot: bool) -> list[str]:
        """Return the column names. With `one_hot`, a categorical column gives one per category."""
        return [
            name
            for column in self.columns
            for name in (
                [f"{column.name}={category}" for category in column.categories]
                if one_hot and column.logical_type == "category"
                else [column.name]
            )
        ]

    def to_arrow_arrays(self, rows: Sequence[Any]) -> list[pa.Array]:
        """Convert Python rows to the Arrow arrays that `read_arrays` accepts."""
        try:
            if self.is_vector:
                return [to_vector_array(rows)]
            column_values = zip(
                *(row.toArray() if hasattr(row, "toArray") else row for row in rows), strict=True
            )
            pairs = zip(self.columns, column_values, strict=True)
            return [column.to_arrow(values) for column, values in pairs]
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"These values cannot be read as features: {error}") from None

    def read_arrays(
        self, arrays: Sequence[pa.Array]
    ) -> tuple[list[tuple[Array, Matrix]], InvalidRowCounts]:
        """Parse one Arrow array per column.

        Return the (row indices, raw values) of the valid rows for each feature count, and the
        counts of invalid rows.
        """
        invalid_rows = InvalidRowCounts()
        row_groups = (
            self._read_vector_column(arrays[0], invalid_rows)
            if self.is_vector
            else self._read_scalar_columns(arrays, invalid_rows)
        )
        valid_groups = [
            self._filter_by_domain(row_indices, values, invalid_rows)
            for row_indices, values in row_groups
            if len(row_indices)
        ]
        valid_groups = [
            (row_indices, values) for row_indices, values in valid_groups if len(row_indices)
        ]
        invalid_rows.skipped_row_count = len(arrays[0]) - sum(
            len(row_indices) for row_indices, _ in valid_groups
        )
        return valid_groups, invalid_rows

    def _read_scalar_columns(
        self, arrays: Sequence[pa.Array], invalid_rows: InvalidRowCounts
    ) -> Iterator[tuple[Array, Matrix]]:
        pairs = list(zip(self.columns, arrays, strict=True))
        values = np.stack([column.parse_values(array, self.null_values) for column, array in pairs])
        is_invalid = find_invalid_values(values)
        if is_invalid is None:
            yield np.arange(values.shape[1]), values.T.copy()
            return
        for (column, array), column_mask in zip(pairs, is_invalid, strict=True):
            if not self.allow_missing and column_mask.any():
                invalid_rows.record_invalid_values(
                    column.name,
                    int(column_mask.sum()),
                    _format_example(array[column_mask.argmax()].as_py()),
                )
        yield self._handle_invalid_values(np.arange(values.shape[1]), values.T.copy(), is_invalid.T)

    def _read_vector_column(
        self, array: pa.Array, invalid_rows: InvalidRowCounts
    ) -> Iterator[tuple[Array, Matrix]]:
        null_count = len(array)
        for row_indices, values in extract_matrices(array):
            null_count -= len(row_indices)
            is_invalid = find_invalid_values(get_stored_values(values))
            if is_invalid is None:
                yield row_indices, values
                continue
            valid_indices, valid_values = self._handle_invalid_values(
                row_indices, values, is_invalid
            )
            invalid_value = float(get_stored_values(values)[is_invalid][0])
            example = "null or NaN" if np.isnan(invalid_value) else _format_example(invalid_value)
            invalid_rows.record_invalid_values(
                self.label, len(row_indices) - len(valid_indices), example
            )
            yield valid_indices, valid_values
        invalid_rows.record_invalid_values(
            self.label, null_count, "null" if array.null_count else "an empty array"
        )

    def _handle_invalid_values(
        self, row_indices: Array, values: Matrix, is_invalid: Array
    ) -> tuple[Array, Matrix]:
        if self.allow_missing:
            return row_indices, replace_stored_values(
                values, np.where(is_invalid, np.nan, get_stored_values(values))
            )
        valid_indices = np.flatnonzero(~reduce_rows(np.logical_or, values, is_invalid))
        return row_indices[valid_indices], values[valid_indices]

    def _filter_by_domain(
        self, row_indices: Array, values: Matrix, invalid_rows: InvalidRowCounts
    ) -> tuple[Array, Matrix]:
        domain = self.domain
        if not (domain and domain.get_valid_mask and domain.supports_rows(values)):
            return row_indices, values
        is_valid = domain.get_valid_mask(values)
        if is_valid.all():
            return row_indices, values
        example = domain.invalid_row_description
        if values.shape[1] <= 8:
            example += f": {to_dense(values[[is_valid.argmin()]])[0].tolist()}"
        invalid_rows.record_invalid_values(self.label, int((~is_valid).sum()), example)
        return row_indices[is_valid], values[np.flatnonzero(is_valid)]


def find_invalid_values(values: Array) -> Array | None:
    """Return a mask of NaN and out-of-range values, or None if min and max show there are none."""
    limit = min(MAX_ABSOLUTE_VALUE, float(np.finfo(values.dtype).max))
    if values.size == 0 or (-limit <= values.min() and values.max() <= limit):
        return None
    is_invalid: Array = ~(np.abs(values) <= limit)
    return is_invalid


def _format_example(value: object) -> str:
    return "null" if value is None else repr(value)[:60]
