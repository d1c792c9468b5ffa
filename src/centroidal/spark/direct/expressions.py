"""Spark SQL expressions on Arrow batches, with Spark's semantics for null and NaN."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from centroidal.data.vectors import assemble_vectors

type Expression = StoredColumn | Constant | Call


@dataclass(frozen=True)
class StoredColumn:
    """A column of the files."""

    name: str


@dataclass(frozen=True)
class Constant:
    """A literal."""

    value: pa.Scalar


@dataclass(frozen=True)
class Call:
    """An entry of `FUNCTIONS`, applied to the values of `arguments` and then to `options`."""

    function_name: str
    arguments: tuple[Expression, ...]
    options: tuple[Any, ...] = ()


def evaluate_expression(expression: Expression, batch: pa.RecordBatch) -> Any:
    """Return an array with a value per row of `batch`, or a scalar for a constant expression."""
    match expression:
        case StoredColumn(name):
            return batch[name]
        case Constant(value):
            return value
        case Call(function_name, arguments, options):
            values = [evaluate_expression(argument, batch) for argument in arguments]
            return FUNCTIONS[function_name](*values, *options)


def list_stored_names(expressions: Sequence[Expression]) -> set[str]:
    """Return the names of the stored columns that `expressions` read."""
    return {item.name for item in expressions if isinstance(item, StoredColumn)}.union(
        *(list_stored_names(item.arguments) for item in expressions if isinstance(item, Call))
    )


def _is_nan(values: Any) -> Any:
    return pc.is_nan(values).fill_null(False)


def _is_equal(left: Any, right: Any) -> Any:
    """In Spark, NaN equals NaN."""
    result = pc.equal(left, right)
    if pa.types.is_floating(left.type):
        return pc.or_(result, pc.and_(pc.is_nan(left), pc.is_nan(right)))
    return result


def _is_less(left: Any, right: Any) -> Any:
    """In Spark, NaN is greater than every other value."""
    result = pc.less(left, right)
    if pa.types.is_floating(left.type):
        return pc.or_(result, pc.and_not(pc.is_nan(right), pc.is_nan(left)))
    return result


def _is_null_safe_equal(left: Any, right: Any) -> Any:
    return pc.coalesce(_is_equal(left, right), pc.and_(pc.is_null(left), pc.is_null(right)))


def _is_in(values: Any, members: pa.Array) -> Any:
    return pc.if_else(pc.is_valid(values), pc.is_in(values, members), None)


def _has_non_null_count(*arguments: Any) -> Any:
    """`DataFrame.dropna`: whether enough columns are neither null nor NaN."""
    *columns, min_count = arguments
    null_masks = (np.asarray(pc.is_null(column, nan_is_null=True)) for column in columns)
    return pa.array(len(columns) - sum(null_masks) >= min_count)


def _assemble_columns(*arguments: Any) -> pa.Array:
    *columns, keeps_invalid, max_sparse_count = arguments
    return assemble_vectors(columns, keeps_invalid, max_sparse_count)


# The keys are the names of Catalyst's classes.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "And": pc.and_kleene,
    "Or": pc.or_kleene,
    "Not": pc.invert,
    "IsNull": pc.is_null,
    "IsNotNull": pc.is_valid,
    "IsNaN": _is_nan,
    "EqualTo": _is_equal,
    "EqualNullSafe": _is_null_safe_equal,
    "LessThan": _is_less,
    "GreaterThan": lambda left, right: _is_less(right, left),
    "LessThanOrEqual": lambda left, right: pc.invert(_is_less(right, left)),
    "GreaterThanOrEqual": lambda left, right: pc.invert(_is_less(left, right)),
    "In": _is_in,
    "AtLeastNNonNulls": _has_non_null_count,
    "Coalesce": pc.coalesce,
    "NaNvl": lambda values, replacement: pc.if_else(_is_nan(values), replacement, values),
    "Add": pc.add,
    "Subtract": pc.subtract,
    "Multiply": pc.multiply,
    "Cast": partial(pc.cast, safe=False),
    "VectorAssembler": _assemble_columns,
}
