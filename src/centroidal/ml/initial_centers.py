"""Parsing and JSON encoding of the Params `initialCenters` and `fixedCenters`."""

from datetime import date
from decimal import Decimal
from typing import Any

import numpy as np
from pyspark.ml.linalg import SparseVector

from centroidal.errors import InputError


def parse_centers(centers: Any, name: str, allows_empty: bool = False) -> list[Any]:
    """Return the rows of a list, array or pandas DataFrame, as lists, arrays or SparseVectors."""
    try:
        rows = [_parse_center(row) for row in _to_list(centers)]
    except TypeError:
        rows = None
    if rows is None or not (rows or allows_empty) or isinstance(centers, str):
        raise InputError(f"{name} must be a list of rows, got {centers!r:.60}.")
    return rows


def encode_centers(centers: Any, name: str) -> list[Any]:
    """Return `centers`, the value of the Param `name`, as JSON that `parse_centers` accepts."""
    return [_encode_center(row) for row in parse_centers(centers, name, allows_empty=True)]


def _parse_center(row: Any) -> Any:
    """Return a list, an array or a SparseVector. A scalar is a one-dimensional center."""
    if isinstance(row, dict):  # an encoded SparseVector
        return SparseVector(row["size"], row["indices"], row["values"])
    if isinstance(row, SparseVector):
        return row
    if isinstance(row, np.ndarray) and row.ndim == 1 and row.dtype.kind == "f":
        return row.astype(float, copy=False)  # a list would take four times the memory
    values = _to_list(row) if hasattr(row, "__len__") else [row]
    return [value.item() if hasattr(value, "item") else value for value in values]


def _encode_center(row: Any) -> Any:
    if isinstance(row, SparseVector):
        return {"size": row.size, "indices": row.indices.tolist(), "values": row.values.tolist()}
    return [_encode_value(value) for value in row]


def _encode_value(value: Any) -> Any:
    if isinstance(value, date):
        return value.isoformat()
    return float(value) if isinstance(value, Decimal | float) else value


def _to_list(items: Any) -> list[Any]:
    return list(items.to_numpy() if hasattr(items, "to_numpy") else items)
