"""Detecting the layout of one file of delimited text: dialect, column names and lines to skip."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from centroidal.data.column_names import normalize_column_name
from centroidal.data.parsing import parse_numbers
from centroidal.errors import InputError
from centroidal.io.csv.dialect import (
    WHITESPACE_DELIMITERS,
    CsvRow,
    Dialect,
    detect_dialect,
    find_modal_field_count,
)
from centroidal.io.csv.header import detect_preamble
from centroidal.io.table import ReadOptions

FIELD_COUNT_ADVICE = "Fix the row, or quote the values that contain the separator."
QUOTE_ADVICE = (
    "Fix the row, or, if quotes are literal characters, add --read-option quote= (with no value)."
)


@dataclass(frozen=True)
class FileLayout:
    """The layout of one file, as detected from a prefix of it."""

    dialect: Dialect
    names: tuple[str, ...]
    original_names: Mapping[str, str]  # the header's spelling of each renamed column
    header: CsvRow | None
    titles: Sequence[CsvRow]
    rows: Sequence[CsvRow]  # the data rows in the sniffed prefix
    is_splittable: bool  # in the sniffed prefix, each row is one line that ends in LF
    has_cr_line_breaks: bool

    @property
    def preamble(self) -> tuple[str, ...]:
        """For each line down to the header or the last title, the reason to skip it."""
        reasons: list[str] = []
        for row in [*self.titles, *([self.header] if self.header else [])]:
            reasons += ["blank"] * (row.line_number - 1 - len(reasons))
            line_count = 1 + len(re.findall(r"\r\n?|\n", row.text))
            reasons += ["header" if row is self.header else "title"] * line_count
        return tuple(reasons)


def sniff_layout(
    text: str, options: ReadOptions, *, is_complete: bool = True, expected_names: Sequence[str] = ()
) -> FileLayout | None:
    """Return the layout of a file that starts with `text`, or None if the file is blank.

    Unless `is_complete`, the last row of `text` may be truncated. Error messages start in lower
    case, because the caller prefixes the file name.
    """
    dialect = detect_dialect(text, options)
    rows = list(dialect.parse_rows(text))
    has_line_breaks = any("\n" in row.text for row in rows)  # also in a truncated last row
    rows = [row for row in (rows if is_complete else rows[:-1]) if row.non_blank_fields]
    if not rows:
        if not is_complete:
            raise InputError(f"the first row does not end. {QUOTE_ADVICE}")
        return None
    multiline_rows = [row for row in rows if "\n" in row.text or "\r" in row.text]
    for row in [
        *multiline_rows,
        *(row for row in rows[-1:] if is_complete and _has_unclosed_quote(row, dialect)),
    ]:
        if not dialect.is_well_quoted(row.text):
            raise InputError(
                f"line {row.line_number} opens a quote that is not closed properly. {QUOTE_ADVICE}"
            )
    titles, header = detect_preamble(rows, options, expected_names)
    skipped_texts = {row.text for row in [*titles, *([header] if header else [])]}
    data_rows = [row for row in rows if row.text.removeprefix("\ufeff") not in skipped_texts]
    header_names = _get_header_names(header, data_rows, dialect)
    names = _make_unique_names(header_names)
    original_names = {
        new: old for new, old in zip(names, header_names, strict=True) if old and new != old
    }
    _check_field_counts(data_rows, len(names), dialect)
    has_cr_line_breaks = "\n" not in text and "\r" in text
    is_splittable = not (has_line_breaks or multiline_rows or has_cr_line_breaks)
    return FileLayout(
        dialect, names, original_names, header, titles, data_rows, is_splittable, has_cr_line_breaks
    )


def check_unique_names(names: Sequence[str]) -> None:
    """Raise InputError if a non-empty column name occurs twice."""
    positions: dict[str, int] = {}
    for position, name in enumerate(names, 1):
        if name and (first_position := positions.setdefault(name, position)) != position:
            raise InputError(
                f"columns {first_position} and {position} are both named {name!r}. Rename one."
            )


def _has_unclosed_quote(row: CsvRow, dialect: Dialect) -> bool:
    return len(list(dialect.parse_rows(f"{row.text}\nx"))) == 1


def _get_header_names(
    header: CsvRow | None, data_rows: Sequence[CsvRow], dialect: Dialect
) -> list[str]:
    column_count = find_modal_field_count(data_rows) if data_rows else 0
    names = [" ".join(field.splitlines()).strip() for field in header.fields] if header else []
    if names[:1] == ["#"] and len(names) == column_count + 1:  # as NumPy writes a header
        names = names[1:]
    if header and len(names) == column_count - 1:
        if not any(field.strip() for row in data_rows for field in row.fields[column_count - 1 :]):
            names = [*names, ""]  # each row ends in a separator
        elif _has_row_names(data_rows, dialect):
            names = ["", *names]
    return names if header else [""] * column_count


def _make_unique_names(header_names: Sequence[str]) -> tuple[str, ...]:
    """Generate missing names, and rename those that differ only in case, as Spark requires."""
    check_unique_names(header_names)
    reserved = {normalize_column_name(name) for name in header_names}
    names: dict[str, str] = {}
    for position, name in enumerate(header_names, 1):
        if not name or normalize_column_name(name) in names:
            name = f"{name}_2" if name else f"c{position}"
            while normalize_column_name(name) in reserved or normalize_column_name(name) in names:
                name += "_"
        names[normalize_column_name(name)] = name
    return tuple(names.values())


def _has_row_names(data_rows: Sequence[CsvRow], dialect: Dialect) -> bool:
    """Return whether the first field is a row name, for which R writes no column name."""
    first_fields = [row.fields[0] for row in data_rows]
    are_quoted = all(row.text.lstrip().startswith(dialect.quote or '"') for row in data_rows)
    are_text = bool(np.isnan(parse_numbers(pa.array(first_fields), "number")).all())
    are_row_numbers = first_fields == [str(index + 1) for index in range(len(data_rows))]
    return len(set(first_fields)) == len(first_fields) and (
        are_quoted or (dialect.sep != "," and (are_text or are_row_numbers))
    )


def has_invalid_field_count(row: CsvRow, column_count: int, dialect: Dialect) -> bool:
    """Return whether `row` has an invalid field count.

    A short row is valid and lacks its last values. In aligned text it is ambiguous, so invalid.
    """
    is_short_aligned = dialect.sep in WHITESPACE_DELIMITERS and 1 < len(row.fields) < column_count
    return len(row.fields) > column_count or is_short_aligned


def _check_field_counts(data_rows: Sequence[CsvRow], column_count: int, dialect: Dialect) -> None:
    for row in data_rows:
        if has_invalid_field_count(row, column_count, dialect):
            raise InputError(
                f"line {row.line_number} has {len(row.fields)} fields, but the table has"
                f" {column_count} columns separated by {dialect.name}: {row.text[:80]!r}."
                f" {FIELD_COUNT_ADVICE}"
            )
