"""Detecting the title lines, the header and the first data row of delimited text."""

from collections.abc import Sequence
from itertools import takewhile, zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from centroidal.data.column_names import normalize_column_name
from centroidal.data.dates import parse_date, split_timestamps
from centroidal.data.parsing import FloatArray, count_logical_types, drop_null_tokens, parse_numbers
from centroidal.errors import InputError
from centroidal.io.csv.dialect import CsvRow, are_numbers, find_modal_field_count
from centroidal.io.table import ReadOptions

_MAX_PREAMBLE_ROWS = 100
_MAX_BODY_ROWS = 100
_MAX_TYPED_COLUMNS = 40  # enough to distinguish names from values, whatever the column count
_YEARS = np.arange(1800, 2101)


class Preamble(NamedTuple):
    """The rows above the data."""

    titles: list[CsvRow]
    header: CsvRow | None


class _TypeCounts(NamedTuple):
    """Counts of non-null fields."""

    typed: int  # numbers, dates and booleans
    text: int


class _BodyProfile:
    """The column types of the later rows, against which the first rows are classified."""

    def __init__(self, rows: Sequence[CsvRow], null_values: Sequence[str]) -> None:
        self.column_count = find_modal_field_count(rows)
        self._null_values = null_values
        body_rows = [row for row in rows[len(rows) // 2 :] if len(row.fields) == self.column_count]
        body_rows = body_rows[:_MAX_BODY_ROWS]
        self.min_non_blank_count = min(len(row.non_blank_fields) for row in body_rows)
        self.typed_columns: list[int] = []
        for index in range(self.column_count):
            counts = self._count_field_types([row.fields[index] for row in body_rows])
            if counts.typed > counts.text:
                self.typed_columns.append(index)
            if len(self.typed_columns) == _MAX_TYPED_COLUMNS:
                break

    def count_types(self, row: CsvRow) -> _TypeCounts:
        """Count the typed and the text fields that `row` has in the typed columns."""
        return self._count_field_types(
            [row.fields[index] for index in self.typed_columns if index < len(row.fields)]
        )

    def is_full_width(self, row: CsvRow) -> bool:
        """Return whether `row` spans the table, with at least half of the columns non-blank."""
        is_single_field = len(row.fields) == 1 < self.column_count and '"' not in row.text
        return (
            len(row.fields) >= self.column_count - 1
            and 2 * len(row.non_blank_fields) >= self.column_count
            and not is_single_field
        )

    def is_header_candidate(self, row: CsvRow) -> bool:
        counts = self.count_types(row)
        is_metadata_comment = row.is_comment_like and ": " in row.text
        return self.is_full_width(row) and counts.text > counts.typed and not is_metadata_comment

    def is_data_row(self, row: CsvRow) -> bool:
        counts = self.count_types(row)
        return counts.typed > 0 and (
            counts.text == 0 or (counts.typed >= counts.text and self.is_full_width(row))
        )

    def has_null_token(self, row: CsvRow) -> bool:
        fields = row.non_blank_fields
        return len(drop_null_tokens(pa.array(fields), self._null_values)) < len(fields)

    def _count_field_types(self, fields: Sequence[str]) -> _TypeCounts:
        values = drop_null_tokens(pa.array(fields, pa.string()), self._null_values)
        non_numbers = values.filter(~are_numbers(values))
        is_date = [bool(parse_date(text)) for text in split_timestamps(non_numbers)[0].to_pylist()]
        text_count = count_logical_types(non_numbers.filter(~np.array(is_date, bool)))["category"]
        return _TypeCounts(len(values) - text_count, text_count)


def detect_preamble(
    rows: Sequence[CsvRow], options: ReadOptions, expected_names: Sequence[str] = ()
) -> Preamble:
    """Find the title lines and the header among the non-blank `rows`.

    A row that matches `expected_names`, the header of another file of the table, is the header.
    Raises InputError if the first row could be either a header or data.
    """
    for index, row in enumerate(rows[: _MAX_PREAMBLE_ROWS if expected_names else 0]):
        if sorted(map(normalize_column_name, row.fields)) == sorted(
            map(normalize_column_name, expected_names)
        ):
            return Preamble(list(rows[:index]), row)
    body = _BodyProfile(rows, options.null_values)
    if not body.typed_columns:
        return _detect_text_table_preamble(rows, body, options.header)
    start = _find_data_start(rows, body)
    rows_above = list(rows[:start])
    candidates = [row for row in rows_above if body.is_header_candidate(row)]
    titles = list(takewhile(lambda row: not body.has_null_token(row), rows_above))
    if options.header is False:
        return Preamble(
            list(takewhile(lambda row: not body.is_full_width(row) or row.is_comment_like, titles)),
            None,
        )
    first_row = rows[start]
    later_rows = rows[start + 1 :]
    # Below a complete row of names, two years are more likely data than a second header.
    has_all_names = any(len(row.non_blank_fields) >= body.column_count for row in candidates)
    min_count = 3 if has_all_names else 2
    if candidates and not _is_period_header(first_row, later_rows, body, min_count):
        header = max(candidates, key=lambda row: _score_header(row, rows, body))
        return Preamble(rows_above[: rows_above.index(header)], header)
    if _is_period_header(first_row, later_rows, body, min_count=2):
        return Preamble(rows_above, first_row)
    adjacent_title = _find_adjacent_title(titles, first_row)
    if options.header and adjacent_title and len(adjacent_title.non_blank_fields) > 1:
        return Preamble(rows_above[:-1], adjacent_title)
    if options.header or _is_numeric_header(first_row, later_rows, body):
        return Preamble(rows_above, first_row)
    if adjacent_title and (len(adjacent_title.non_blank_fields) > 1 or body.column_count == 2):
        raise InputError(
            f"line {adjacent_title.line_number} ({adjacent_title.text[:60]!r}) does not name the"
            f" {body.column_count} fields of the rows below. If it is a title, add --no-header;"
            " if not, check --sep and --decimal."
        )
    return Preamble(titles, None)


def _find_adjacent_title(titles: Sequence[CsvRow], first_row: CsvRow) -> CsvRow | None:
    """Return the title on the line directly above `first_row`, unless it is a comment."""
    for row in titles:
        if row.line_number + 1 == first_row.line_number and not row.is_comment_like:
            return row
    return None


def _find_data_start(rows: Sequence[CsvRow], body: _BodyProfile) -> int:
    """Return the index of the first data row."""
    first_rows = rows[:_MAX_PREAMBLE_ROWS]
    for index, (row, next_row) in enumerate(zip_longest(first_rows, first_rows[1:])):
        if not body.is_data_row(row):
            continue
        # An export's metadata line, such as "Rows,200", is not data if a header follows it.
        has_blank_line_below = next_row is not None and next_row.line_number > row.line_number + 1
        is_atypical = len(row.non_blank_fields) < body.min_non_blank_count or row.is_comment_like
        lookahead_count = 10 if is_atypical else int(has_blank_line_below)
        lookahead_rows = first_rows[index + 1 : index + 1 + lookahead_count]
        if body.count_types(row).typed > 1 or not any(
            map(body.is_header_candidate, lookahead_rows)
        ):
            return index
    return len(first_rows) - 1


def _score_header(row: CsvRow, rows: Sequence[CsvRow], body: _BodyProfile) -> tuple[int, ...]:
    """Return a sort key that prefers a distinct name for each column.

    A row of group names has duplicates. A row of units ties, and loses because it comes later.
    """
    blank_line_count = row.line_number - 1 - rows.index(row)  # above the row
    distinct_count = min(len(set(row.non_blank_fields)), body.column_count)
    fits_table = len(row.fields) <= body.column_count
    return (not row.is_comment_like, fits_table, distinct_count, blank_line_count)


def _is_period_header(
    row: CsvRow, later_rows: Sequence[CsvRow], body: _BodyProfile, min_count: int
) -> bool:
    """Return whether `row` names numeric columns by years or dates, as in `country,2019,2020`."""
    if not later_rows or not body.is_full_width(row):
        return False
    row_values = _parse_typed_columns([row], body)[0]
    body_values = _parse_typed_columns(later_rows[:_MAX_BODY_ROWS], body)
    is_numeric = np.isfinite(body_values).mean(axis=0) > 0.5
    if np.isfinite(row_values).any():
        are_years = _are_years(row_values[np.isfinite(row_values)], min_count)
        return are_years and not _has_years_in_body(body_values, row_values)
    numeric_columns = np.array(body.typed_columns)[is_numeric]
    names = [row.fields[index] for index in numeric_columns if index < len(row.fields)]
    return len(names) >= min_count - 1 and all(map(parse_date, names))


def _are_years(values: FloatArray, min_count: int) -> bool:
    steps = np.diff(values)
    is_monotonic = (steps > 0).all() or (steps < 0).all()
    return bool(len(values) >= min_count and is_monotonic and np.isin(values, _YEARS).all())


def _has_years_in_body(body_values: FloatArray, row_values: FloatArray) -> bool:
    """Return whether later rows also have years in the columns where `row_values` has numbers."""
    body_values = body_values[:, np.isfinite(row_values)]
    return bool(np.mean([_are_years(row[np.isfinite(row)], 1) for row in body_values]) > 0.25)


def _parse_typed_columns(rows: Sequence[CsvRow], body: _BodyProfile) -> FloatArray:
    """Return the numbers in the typed columns, shape (len(rows), len(body.typed_columns))."""
    fields = [
        row.fields[index].replace(",", ".") if index < len(row.fields) else ""
        for row in rows
        for index in body.typed_columns
    ]
    numbers = parse_numbers(pa.array(fields, pa.string()), "number")
    return numbers.reshape(-1, len(body.typed_columns))


def _is_numeric_header(row: CsvRow, later_rows: Sequence[CsvRow], body: _BodyProfile) -> bool:
    """Return whether a first row with numbers is a header. Raise InputError if it is ambiguous."""
    row_values = _parse_typed_columns([row], body)[0]
    body_values = _parse_typed_columns(later_rows[:_MAX_BODY_ROWS], body)
    is_finite = np.isfinite(row_values)
    is_ambiguous = body.count_types(row).text > 0 and not any(
        body.count_types(later_row).text for later_row in later_rows[:10]
    )
    if len(body_values) and _are_years(row_values[is_finite], 1) and body.column_count > 1:
        is_ambiguous |= not _has_years_in_body(body_values, row_values)
    row_values = row_values[is_finite]
    body_values = body_values[:, is_finite]
    if (
        len(body_values)
        and _is_arithmetic_sequence(row_values)
        and sum(map(_is_arithmetic_sequence, body_values)) <= 0.1 * len(body_values)
    ):
        is_index = row_values[0] in (0, 1) and row_values[1] == row_values[0] + 1
        # pandas writes unnamed columns as 0, 1, 2 after an unnamed index.
        if is_ambiguous or (is_index and not row.fields[0].strip()):
            return True
        has_fractions = (body_values % 1 > 0).any(axis=0).all()
        is_ambiguous = bool(
            len(row_values) >= 5 or (is_index and row_values[0] == 0 and has_fractions)
        )
    if is_ambiguous:
        raise InputError(
            f"line {row.line_number} ({row.text[:60]!r}) could be column names or data."
            " Set --header or --no-header."
        )
    return False


def _is_arithmetic_sequence(values: FloatArray) -> bool:
    """Return whether `values` increase from an integer in equal steps, like years or indices."""
    steps = np.diff(values)
    has_equal_steps = len(steps) > 0 and steps[0] > 0 and (steps == steps[0]).all()
    return bool(has_equal_steps and values[0] % 1 == 0 and (len(steps) > 1 or steps[0] == 1))


def _detect_text_table_preamble(
    rows: Sequence[CsvRow], body: _BodyProfile, has_header: bool | None
) -> Preamble:
    """Without typed columns, a row is a header if its fields do not recur in their columns."""
    full_width_indices = (
        index
        for index, row in enumerate(rows[:_MAX_PREAMBLE_ROWS])
        if len(row.non_blank_fields) > 1 and body.is_full_width(row)
    )
    start = next(full_width_indices, 0)
    first_row = rows[start]
    if has_header is None:
        columns = zip_longest(*(row.fields for row in rows[start + 1 :]), fillvalue="")
        recurs = [
            name in values
            for name, values in zip(first_row.fields, columns, strict=False)
            if name and (name in values or 2 * len(set(values)) <= len(values))  # categories only
        ]
        has_header = not recurs or 2 * sum(recurs) < len(recurs)
    return Preamble(list(rows[:start]), first_row if has_header else None)
