"""Counts of invalid rows, and the errors that report them."""

from collections import Counter
from dataclasses import dataclass, field

from centroidal.errors import InputError


@dataclass
class InvalidRowCounts:
    """The number of skipped rows and, per column, the number of invalid values and an example."""

    skipped_row_count: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def record_invalid_values(self, column: str, count: int, example: str) -> None:
        """Record `count` invalid values in `column`. The first example is kept."""
        if count:
            self.counts[column] += count
            self.examples.setdefault(column, example)

    def merge(self, other: InvalidRowCounts) -> None:
        """Accumulate the counts of `other` in place."""
        self.skipped_row_count += other.skipped_row_count
        self.counts += other.counts
        self.examples = other.examples | self.examples

    def __str__(self) -> str:
        columns = sorted(self.counts, key=lambda column: (-self.counts[column], column))
        descriptions = [
            f"{self.counts[column]:,} in {column!r} (such as {self.examples[column]})"
            for column in columns[:10]
        ]
        suffix = f" and some in {len(columns) - 10} more columns" if len(columns) > 10 else ""
        return ", ".join(descriptions) + suffix

    def raise_if_invalid(self) -> None:
        """Raise InputError if any row was skipped."""
        if self.skipped_row_count:
            raise InputError(
                f"Invalid values: {self}. Fix them, or set missing (--missing) to skip or impute."
            )

    def raise_if_invalid_weights(self) -> None:
        """Raise InputError if any invalid weight was recorded."""
        if self.counts:
            raise InputError(f"Negative or missing weights: {self}. Fix or filter out those rows.")
