"""The pass that infers the logical type of text columns and collects their categories."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from centroidal.data.blocks import BlockPacker
from centroidal.data.parsing import count_logical_types, infer_logical_type
from centroidal.data.schema import FeatureColumn, FeatureSchema, normalize_categories
from centroidal.errors import InputError
from centroidal.kernels.distances import Distance

MAX_ONE_HOT_CATEGORIES = 1_000  # per one-hot encoded column; each adds a feature
MAX_COMPARED_CATEGORIES = 100_000  # per column whose codes are compared directly


@dataclass
class CategoryCounts:
    """Per column index: the number of values of each logical type, and each category's weight."""

    limit: int
    type_counts: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    weights: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def is_within_limit(self, column_index: int) -> bool:
        """Return whether the column has at most `limit` categories so far."""
        return len(self.weights[column_index]) <= self.limit

    def merge(self, other: CategoryCounts) -> None:
        """Accumulate the counts of `other` in place."""
        for column_index, type_counts in other.type_counts.items():
            self.type_counts[column_index].update(type_counts)
        for column_index, weights in other.weights.items():
            if self.is_within_limit(column_index):
                self.weights[column_index].update(weights)


@dataclass(frozen=True)
class CategoryAggregator:
    """An `Aggregator` of `CategoryCounts` over Arrow batches."""

    packer: BlockPacker
    distance: Distance
    nbytes = 1 << 20

    @property
    def columns(self) -> dict[int, FeatureColumn]:
        """The text and categorical columns, by column index."""
        indexed_columns = enumerate(self.packer.feature_schema.columns)
        return {
            column_index: column
            for column_index, column in indexed_columns
            if column.logical_type in ("text", "category")
        }

    def start(self) -> CategoryCounts:
        return CategoryCounts(
            MAX_COMPARED_CATEGORIES if self.distance.compares_categories else MAX_ONE_HOT_CATEGORIES
        )

    def add(self, category_counts: CategoryCounts, batch: pa.RecordBatch) -> None:
        null_values = self.packer.feature_schema.null_values
        weights, _ = self.packer.read_weights(batch)
        for column_index, column in self.columns.items():
            if column.logical_type == "text":
                category_counts.type_counts[column_index].update(
                    count_logical_types(batch[column_index], column.decimal, null_values)
                )
            if category_counts.is_within_limit(column_index):
                encoded = normalize_categories(batch[column_index], null_values).dictionary_encode()
                categories = encoded.dictionary[: category_counts.limit + 1].to_pylist()
                category_weights = np.bincount(
                    np.asarray(encoded.indices.fill_null(-1)) + 1, weights
                )
                category_counts.weights[column_index].update(
                    dict(zip(categories, category_weights[1:].tolist(), strict=False))
                )

    def resolve_schema(self, category_counts: CategoryCounts) -> FeatureSchema:
        """Return the schema with the logical type and categories of each text column resolved."""
        columns = list(self.packer.feature_schema.columns)
        for column_index, column in self.columns.items():
            logical_type = (
                infer_logical_type(category_counts.type_counts[column_index])
                if column.logical_type == "text"
                else column.logical_type
            )
            columns[column_index] = replace(column, logical_type=logical_type)
            if logical_type != "category":
                continue
            if not category_counts.is_within_limit(column_index):
                raise InputError(
                    f"The text column {column.name!r} has more than {category_counts.limit:,}"
                    " different values, the limit for a feature. Exclude it, or group its values."
                )
            categories = sorted(category_counts.weights[column_index])
            weights = np.array(
                [category_counts.weights[column_index][name] for name in categories] or [0]
            )
            mode_index = int(np.argmax(weights >= weights.max() * (1 - 1e-12)))
            columns[column_index] = replace(
                columns[column_index], categories=tuple(categories), mode_index=mode_index
            )
        return replace(self.packer.feature_schema, columns=tuple(columns))
