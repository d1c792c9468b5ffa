"""Inferring the type, decimal mark and date order of text columns from all their values."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql.types import StringType, StructField, StructType

from centroidal.data.dates import (
    AMBIGUOUS_ORDER,
    DATE_ORDERS,
    format_ambiguous_date_error,
    parse_date,
    parse_date_format,
    split_timestamps,
)
from centroidal.data.parsing import (
    METADATA_KEY,
    FloatArray,
    drop_null_tokens,
    infer_logical_type,
    normalize_width,
    parse_numbers,
    try_cast,
)
from centroidal.errors import InputError
from centroidal.io.table import ReadOptions

type ColumnMetadata = dict[str, Any]

_OTHER_MARK = {".": ",", ",": "."}
_MARK_NAMES = {".": "decimal points", ",": "decimal commas"}
_MIN_INEXACT_INTEGER = 2.0**53
# A fast test that rules out most free text before the parsers see it.
_MAY_BE_TYPED = (
    r"(?i)^(?:true|false|[+-]?inf(?:inity)?|(?:[^a-z]|[etz]|utc|gmt|[ap]m|st|nd|rd|th"
    r"|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)[a-z]*)+)$"
)


class _Number(NamedTuple):
    """A class of numbers: those with no mark, those such as 1,5, or those such as 1,234."""

    mark: str = ""
    is_ambiguous: bool = False  # `mark` is either the decimal mark or a thousands separator


class _Date(NamedTuple):
    """A class of dates."""

    orders: frozenset[str]  # under which it is valid; empty if its format fixes the order
    depends_on_order: bool


@dataclass
class ColumnProfile:
    """Mergeable counts of the classes of values in one text column."""

    counts: Counter[Hashable] = field(default_factory=Counter)
    examples: dict[Hashable, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    """For each class that can cause an error, one value from each file that has it."""

    def merge(self, other: ColumnProfile) -> None:
        """Add the counts and examples of `other`."""
        self.counts += other.counts
        for value_class, by_file in other.examples.items():
            self.examples[value_class] = by_file | self.examples[value_class]

    def add(self, values: pa.Array, file_name: str, null_values: Sequence[str]) -> None:
        """Classify and count the string `values` from one file."""
        values = values.drop_null()
        if not len(values) or (not null_values and self._add_plain_numbers(values, file_name)):
            return
        values = drop_null_tokens(values, null_values)
        if not len(values) or self._add_plain_numbers(values, file_name):
            return
        values = normalize_width(values)
        candidates = values.filter(pc.match_substring_regex(values, _MAY_BE_TYPED))
        self.counts["category"] += len(values) - len(candidates)
        for add_class in (self._add_iso_dates, self._add_numbers, self._add_dates):
            if len(candidates):
                candidates = add_class(candidates, file_name)
        boolean_count = _count_true(
            pc.is_in(pc.ascii_lower(candidates), pa.array(["true", "false"]))
        )
        self.counts["boolean"] += boolean_count
        self.counts["category"] += len(candidates) - boolean_count

    def count_logical_types(self, decimal_marks: Collection[str]) -> Counter[str]:
        """Count the values by logical type, given the decimal marks that numbers may have."""
        type_counts = Counter(
            {
                logical_type: self.counts[logical_type]
                for logical_type in ("boolean", "date", "time", "category")
            }
        )
        for value_class, count in self.counts.items():
            if isinstance(value_class, _Number):
                is_valid = value_class.is_ambiguous or value_class.mark in ("", *decimal_marks)
                type_counts["number" if is_valid else "category"] += count
        return +type_counts

    def _record_values(self, value_class: Hashable, values: pa.Array, file_name: str) -> None:
        if len(values):
            self.counts[value_class] += len(values)
            self.examples[value_class].setdefault(file_name, values[0].as_py())

    def _add_plain_numbers(self, values: pa.Array, file_name: str) -> bool:
        """Classify values that Arrow can cast, with one decimal mark; return whether it can."""
        offsets = np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, 4 * values.offset)
        content = np.frombuffer(values.buffers()[2] or b"", np.uint8)
        value_bytes = content[offsets[0] : offsets[-1]]
        point_count, comma_count = (_count_true(value_bytes == ord(mark)) for mark in ".,")
        if point_count and comma_count:
            return False
        mark, marked_count = (",", comma_count) if comma_count else (".", point_count)
        with_points = pc.replace_substring(values, ",", ".") if comma_count else values
        if (numbers := try_cast(with_points, pa.float64())) is None:
            return False
        three_decimals = values.filter(content.take(offsets[1:] - 4, mode="clip") == ord(mark))
        pattern = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
        ambiguous = three_decimals.filter(pc.match_substring_regex(three_decimals, pattern))
        self._record_values(_Number(mark, is_ambiguous=True), ambiguous, file_name)
        if marked_count > len(ambiguous):
            self.counts[_Number(mark)] += marked_count - len(ambiguous)
            self.examples[_Number(mark)].setdefault(file_name, "")
        self.counts[_Number()] += len(values) - marked_count - _count_true(np.isnan(numbers))
        self.counts["long integer"] += _has_long_integers(np.asarray(numbers))
        return True

    def _add_numbers(self, values: pa.Array, file_name: str) -> pa.Array:
        """Classify formatted numbers, and return the other values."""
        by_mark = {mark: parse_numbers(values, "number", mark) for mark in _OTHER_MARK}
        is_valid = {mark: ~np.isnan(numbers) for mark, numbers in by_mark.items()}
        fits_both = is_valid["."] & is_valid[","]
        is_unmarked = by_mark["."] == by_mark[","]
        self.counts[_Number()] += _count_true(is_unmarked)
        self.counts["long integer"] += _has_long_integers(by_mark["."])
        ambiguous = values.filter(fits_both & ~is_unmarked)
        for mark in _OTHER_MARK:
            with_mark = ambiguous.filter(pc.match_substring(ambiguous, mark))
            self._record_values(_Number(mark, is_ambiguous=True), with_mark, file_name)
            unambiguous = values.filter(is_valid[mark] & ~fits_both)
            self._record_values(_Number(mark), unambiguous, file_name)
            self.counts["grouped"] += _count_true(
                pc.match_substring(unambiguous, _OTHER_MARK[mark])
            )
        return values.filter(~is_valid["."] & ~is_valid[","])

    def _add_iso_dates(self, values: pa.Array, file_name: str) -> pa.Array:
        """Count the values if all are ISO dates or timestamps, and return the remaining ones."""
        if try_cast(values, pa.timestamp("us")) is None:
            return values
        date_count = _count_true(np.asarray(pc.binary_length(values)) == len("2024-01-31"))
        self.counts.update(date=date_count, time=len(values) - date_count)
        return values[:0]

    def _add_dates(self, values: pa.Array, file_name: str) -> pa.Array:
        """Classify dates and timestamps in any format, and return the other values."""
        dates, microseconds = split_timestamps(values)
        is_date = np.zeros(len(dates.dictionary), bool)
        for index, text in enumerate(dates.dictionary.to_pylist()):
            by_order = parse_date(text)
            is_date[index] = bool(by_order)
            self.counts["non-ISO"] += bool(by_order) and not re.fullmatch(r"\d{4}-\d\d-\d\d", text)
            if by_order and "" not in by_order:
                value_class = _Date(frozenset(by_order), len(set(by_order.values())) > 1)
                self.examples[value_class].setdefault(file_name, text)
        is_date = is_date[np.asarray(dates.indices)]
        self.counts["non-ISO"] += _count_true(pc.match_substring_regex(values, r"(?i)\d ?[ap]m"))
        time_count = _count_true(is_date & ~np.isnan(microseconds))
        self.counts.update(date=_count_true(is_date) - time_count, time=time_count)
        return values.filter(~is_date)


def _count_true(mask: Any) -> int:
    return int(np.count_nonzero(mask))


def _has_long_integers(numbers: FloatArray) -> bool:
    return bool(np.any(np.abs(numbers) >= _MIN_INEXACT_INTEGER))


def infer_column_metadata(
    profiles: Mapping[str, ColumnProfile], options: ReadOptions, separator: str = ","
) -> dict[str, ColumnMetadata]:
    """Return each column's metadata. A column without values gets no logical type ("kind")."""
    numeric_profiles = {
        name: profile
        for name, profile in profiles.items()
        if infer_logical_type(profile.count_logical_types(_OTHER_MARK)) == "number"
    }
    marks = {} if options.decimal else _resolve_decimal_marks(numeric_profiles, separator)
    metadata: dict[str, ColumnMetadata] = {}
    for name, profile in profiles.items():
        mark = options.decimal or marks.get(name, ".")
        column: ColumnMetadata = {"decimal": mark}
        metadata[name] = column
        if type_counts := profile.count_logical_types(mark):
            column["kind"] = infer_logical_type(type_counts)
        if column.get("kind") in ("date", "time"):
            column |= _resolve_date_order(profile, options)
            column["is_non_iso"] = bool(profile.counts["non-ISO"])
        elif profile.counts["long integer"] and not any(profile.examples.values()):
            column["long_integers"] = True
    return metadata


def check_date_order(field: StructField) -> None:
    """Raise InputError if the column holds dates whose order of day and month is unknown."""
    metadata = field.metadata.get(METADATA_KEY, {})
    if metadata.get("date_order") == AMBIGUOUS_ORDER:
        raise InputError(
            f"In column {field.name!r}, {format_ambiguous_date_error(metadata['example'])}"
        )


def get_common_date_order(metadata: Mapping[str, ColumnMetadata]) -> str | None:
    """Return the date order that the columns determine, if they agree."""
    determined = (column for column in metadata.values() if "is_date_order_arbitrary" not in column)
    orders = {column.get("date_order") for column in determined} & set(DATE_ORDERS)
    return orders.pop() if len(orders) == 1 else None


def add_column_metadata(schema: StructType, metadata: Mapping[str, ColumnMetadata]) -> StructType:
    """Return `schema` with `metadata`, by column name, stored under METADATA_KEY."""
    return StructType(
        [
            StructField(
                field.name,
                StringType(),
                True,
                field.metadata | {METADATA_KEY: metadata[field.name]},
            )
            if field.name in metadata
            else field
            for field in schema.fields
        ]
    )


def _resolve_date_order(profile: ColumnProfile, options: ReadOptions) -> ColumnMetadata:
    classes = [value_class for value_class in profile.examples if isinstance(value_class, _Date)]
    if not classes:
        return {}
    if options.date_format:
        return {"date_order": parse_date_format(options.date_format)}
    orders = frozenset.intersection(*(value_class.orders for value_class in classes))
    if len(orders) == 1:
        return {"date_order": min(orders)}
    if options.default_date_order in orders:
        return {"date_order": options.default_date_order}
    if orders and not any(value_class.depends_on_order for value_class in classes):
        return {"date_order": min(orders), "is_date_order_arbitrary": True}
    example = min(min(profile.examples[value_class].values()) for value_class in classes)
    return {"date_order": AMBIGUOUS_ORDER, "example": example}


def _resolve_decimal_marks(profiles: Mapping[str, ColumnProfile], separator: str) -> dict[str, str]:
    """Return each column's decimal mark: from its own values, else from the other columns."""
    own_marks = {name: _find_own_mark(name, profile) for name, profile in profiles.items()}
    distinct_marks = set(filter(None, own_marks.values()))
    shared_mark = distinct_marks.pop() if len(distinct_marks) == 1 else None
    files_by_mark: dict[str, set[str]] = defaultdict(set)
    for profile in profiles.values():
        for value_class, by_file in profile.examples.items():
            if isinstance(value_class, _Number):
                files_by_mark[value_class.mark].update(by_file)
    marks = {name: mark or shared_mark for name, mark in own_marks.items()}
    for name, profile in profiles.items():
        ambiguous = _find_ambiguous_numbers(profile, marks[name], separator, files_by_mark)
        if ambiguous:
            file_name, value = min(ambiguous.items())
            raise InputError(
                f"In {file_name}, column {name!r}, {value!r} could be a decimal or have a"
                " thousands separator. Fix the value, or set --decimal . or --decimal ,"
            )
    return {name: mark or "." for name, mark in marks.items()}


def _find_own_mark(name: str, profile: ColumnProfile) -> str | None:
    """Return the mark of most of the unambiguous values. The others are then invalid values."""
    majority, minority = sorted(_OTHER_MARK, key=lambda mark: -profile.counts[_Number(mark)])
    files = {mark: profile.examples[_Number(mark)].keys() for mark in _OTHER_MARK}
    if conflicting := files[minority] - files[majority]:
        examples = {majority: min(files[majority]), minority: min(conflicting)}
        raise InputError(
            f"Column {name!r} has {_MARK_NAMES['.']} in {examples['.']} and {_MARK_NAMES[',']} in"
            f" {examples[',']}. Save the files with one mark, or select a subset with a glob."
        )
    return majority if files[majority] else None


def _find_ambiguous_numbers(
    profile: ColumnProfile, mark: str | None, separator: str, files_by_mark: Mapping[str, set[str]]
) -> dict[str, str]:
    """Return, by file, a value such as 1,234 for which the decimal mark `mark` is not certain."""
    ambiguous = {
        candidate_mark: profile.examples[_Number(candidate_mark, is_ambiguous=True)]
        for candidate_mark in _OTHER_MARK
    }
    if mark is None:
        # Only between semicolons is 1.234 likely to mean a thousand.
        return ambiguous[","] | (ambiguous["."] if separator == ";" else {})
    thousands = ambiguous[_OTHER_MARK[mark]]
    if profile.counts[_Number(_OTHER_MARK[mark])]:  # the column uses both decimal marks
        return thousands
    fraction_files = profile.examples[_Number(mark)].keys() | ambiguous[mark].keys()
    is_unusual = fraction_files - thousands.keys() and not profile.counts["grouped"]
    if is_unusual and (mark, separator) != (".", ","):
        return thousands
    return {name: value for name, value in thousands.items() if name not in files_by_mark[mark]}
