"""The group column, and the keys that identify its values.

A key is a value as text, or None for null and NaN. So a model that was fitted on a CSV file finds
the same groups in a typed table.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from centroidal.data.schema import FeatureColumn, format_as_text
from centroidal.kernels.matrix import Array

type GroupKey = str | None

# The names are part of the saved format.
_KEY_PARSERS: dict[str, Callable[[str], Any]] = {
    "string": str,
    "integer": int,
    "float": float,
    "decimal": Decimal,
    "boolean": "true".__eq__,
    "date": date.fromisoformat,
    "timestamp": lambda key: datetime.fromisoformat(key).replace(tzinfo=UTC),
    "timestamp_ntz": datetime.fromisoformat,
}


@dataclass(frozen=True)
class GroupColumn:
    """The column whose values divide the rows into groups. `value_type` is its type in training."""

    name: str
    value_type: str = "string"

    def to_feature_column(self) -> FeatureColumn:
        """Return the description by which readers select the column."""
        return FeatureColumn(self.name, "category", naive_is_utc=self.value_type != "timestamp")

    def parse_key(self, key: GroupKey) -> Any:
        """Return the Python value of `key`."""
        return None if key is None else _KEY_PARSERS[self.value_type](key)

    def to_json_value(self, key: GroupKey) -> Any:
        """Return an integer or boolean as such, and any other value as its key."""
        return self.parse_key(key) if self.value_type in ("integer", "boolean") else key

    def format_value(self, value: Any) -> GroupKey:
        """Return the key of a Python value."""
        key: GroupKey = format_as_text(self.to_feature_column().to_arrow([value]))[0].as_py()
        return key

    def sort_keys(self, keys: Iterable[GroupKey]) -> list[GroupKey]:
        """Return `keys` in the order of their values, with null last."""
        return sorted(keys, key=lambda key: (key is None, self.parse_key(key), key))

    def describe_group(self, key: GroupKey) -> str:
        """Return a group's name for messages."""
        return f"{self.name}={'null' if key is None else repr(key[:60])}"


def find_group_indices(values: pa.Array, keys: pa.Array) -> Array:
    """Return the index in `keys` of each of `values`, or -1 if it is absent."""
    encoded = values if pa.types.is_null(values.type) else values.dictionary_encode("encode")
    if not pa.types.is_dictionary(encoded.type) or encoded.indices.null_count:
        return _find_keys(values, keys)
    indices: Array = _find_keys(encoded.dictionary, keys)[np.asarray(encoded.indices)]
    return indices


def _find_keys(values: pa.Array, keys: pa.Array) -> Array:
    return np.asarray(pc.index_in(format_as_text(values), keys).fill_null(-1))
