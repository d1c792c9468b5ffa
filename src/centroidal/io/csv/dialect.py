"""The dialect of delimited text: its separator, quoting and escaping, and their detection.

The standard `csv` module splits the fields. `csv.Sniffer` is not used, because it fails on title
lines, decimal commas and space-aligned columns.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from centroidal.data.parsing import drop_null_tokens, parse_numbers
from centroidal.io.table import ReadOptions

UNIT_SEPARATOR = "\x1f"  # replaces a multi-character separator for the csv module
# Patterns for aligned text. With two spaces as the separator, a field may contain single spaces.
WHITESPACE_DELIMITERS = {" ": r"[ \t]+", "  ": r"[ \t]{2,}|\t"}
_SEPARATOR_NAMES = {
    ",": "commas",
    ";": "semicolons",
    "\t": "tabs",
    " ": "spaces",
    "  ": "aligned spaces",
}
# In a tie the earlier separator wins, because it is rarer inside values.
_CANDIDATE_SEPARATORS = ("\t", "\x01", ";", "|", ",", " ", "  ")
_SAMPLE_LINE_COUNT = 120
_SAMPLE_FIELD_COUNT = 5000


class CsvRow(NamedTuple):
    """One record: its source text and its fields."""

    line_number: int  # 1-based number of the first line
    text: str
    fields: list[str]

    @property
    def non_blank_fields(self) -> list[str]:
        """The fields that are not blank, stripped of whitespace."""
        return [field.strip() for field in self.fields if field.strip()]

    @property
    def is_comment_like(self) -> bool:
        """Whether the row starts with a comment marker. A lone # or % is a column name."""
        return bool(re.match(r'"?([#%](?!"?[,;\t|])|@|//|sep=|```)', self.text))


@dataclass(frozen=True)
class Dialect:
    """How a file's text is split into fields."""

    sep: str = ","
    quote: str = '"'  # empty if quotes are literal characters
    escape: str = '"'
    is_padded: bool = False  # a space follows each separator
    comment: str = ""

    @property
    def name(self) -> str:
        """The separator's name, for messages."""
        return _SEPARATOR_NAMES.get(self.sep, repr(self.sep))

    @property
    def aligned_field_pattern(self) -> str:
        """A regular expression for one field of aligned text and the whitespace after it."""
        quoted = r'(?:"[^"]*")+|' if self.quote == '"' else ""
        return rf"({quoted}.+?)(?:{WHITESPACE_DELIMITERS[self.sep]}|$)"

    @property
    def has_escape_character(self) -> bool:
        """Whether a quote inside quotes is escaped by another character, not by doubling it."""
        return bool(self.quote) and self.escape not in ("", self.quote, '"')

    def double_escaped_quotes(self, text: str) -> str:
        """Rewrite escapes as doubled quotes. As in Spark, they count only inside quoted values."""
        quote, escape = re.escape(self.quote), re.escape(self.escape)
        field_boundary = (
            r"\s"
            if self.sep in WHITESPACE_DELIMITERS or self.is_padded
            else re.escape(self.sep[-1])
        )
        content = rf"(?:[^{quote}{escape}]|{escape}.|{quote}{quote})*+"
        replacements = {self.quote: self.quote * 2, self.escape: self.escape}

        def rewrite_value(value: re.Match[str]) -> str:
            return re.sub(
                rf"{escape}([{quote}{escape}])", lambda escaped: replacements[escaped[1]], value[0]
            )

        pattern = rf"(?s)(?<![^{field_boundary}\r\n]){quote}{content}{quote}?"
        return re.sub(pattern, rewrite_value, text) if self.escape in text else text

    def parse_rows(self, text: str, strict: bool = False) -> Iterator[CsvRow]:
        """Yield every row, including blank ones. With `strict`, a stray quote raises csv.Error."""
        csv.field_size_limit(2**31 - 1)
        lines = io.StringIO(text, newline="").readlines()
        unescaped = self.double_escaped_quotes(text) if self.has_escape_character else text
        consumed_line_count = 0

        def iterate_lines() -> Iterator[str]:
            for index, line in enumerate(io.StringIO(unescaped, newline="")):
                starts_row = index == consumed_line_count  # else it continues a quoted value
                is_comment = starts_row and self.comment and line.startswith(self.comment)
                yield "\n" if is_comment else self._normalize_line(line)

        reader = csv.reader(
            iterate_lines(),
            delimiter=UNIT_SEPARATOR
            if self.sep in WHITESPACE_DELIMITERS or len(self.sep) > 1
            else self.sep,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=self.is_padded,
            strict=strict,
        )
        is_separator_replaced = len(self.sep) > 1 and self.sep not in WHITESPACE_DELIMITERS
        for fields in reader:
            if is_separator_replaced:  # restore the separators inside quoted values
                fields = [field.replace(UNIT_SEPARATOR, self.sep) for field in fields]
            yield CsvRow(
                consumed_line_count + 1,
                "".join(lines[consumed_line_count : reader.line_num]).rstrip("\r\n"),
                fields,
            )
            consumed_line_count = reader.line_num

    def is_well_quoted(self, text: str) -> bool:
        """Return whether `text` parses in strict mode."""
        try:
            list(self.parse_rows(text, strict=True))
        except csv.Error:
            return False
        return True

    def _normalize_line(self, line: str) -> str:
        if self.sep in WHITESPACE_DELIMITERS:
            return (
                UNIT_SEPARATOR.join(re.findall(self.aligned_field_pattern, line.strip(" \t\r\n")))
                + "\n"
            )
        return line.replace(self.sep, UNIT_SEPARATOR) if len(self.sep) > 1 else line


def detect_dialect(text: str, options: ReadOptions) -> Dialect:
    """Detect the dialect of a file that starts with `text`. Explicit `options` take precedence."""
    spark_options = options.options
    quote = spark_options.get("quote", '"')[:1]
    base = Dialect(
        quote=quote,
        escape=spark_options.get("escape", quote),
        comment=spark_options.get("comment", ""),
    )
    declared = re.match(r'"?sep=(.)"?[\r\n]', text)  # Excel's separator declaration
    sep = options.sep or (declared and declared[1])
    sample = "".join(islice(io.StringIO(text, newline=""), _SAMPLE_LINE_COUNT))
    if sep:
        dialect = _set_separator(base, sep, sample)
    else:
        candidates = [_set_separator(base, sep, sample) for sep in _CANDIDATE_SEPARATORS]
        scores = [_score_dialect(dialect, sample, options.decimal) for dialect in candidates]
        dialect = candidates[scores.index(max(scores))]  # one column if all scores are empty
    if "escape" not in spark_options and has_backslash_escapes(text, dialect):
        return replace(dialect, escape="\\")
    return dialect


def has_backslash_escapes(text: str, dialect: Dialect) -> bool:
    """Return whether more lines are well quoted with backslash escapes, as Spark writes them."""
    escaped_quote = f"\\{dialect.quote}"
    if not dialect.quote or escaped_quote not in text:
        return False
    complete_lines = re.split(r"[\r\n]", text)[:-1] or [text]
    lines = [line for line in complete_lines if escaped_quote in line]
    backslashed = replace(dialect, escape="\\")
    return sum(map(backslashed.is_well_quoted, lines)) > sum(map(dialect.is_well_quoted, lines))


def find_modal_field_count(rows: Sequence[CsvRow]) -> int:
    """Return the most common field count in the second half of `rows`, below any title."""
    return Counter(len(row.fields) for row in rows[len(rows) // 2 :]).most_common(1)[0][0]


def are_numbers(values: pa.Array) -> np.typing.NDArray[np.bool_]:
    """Return a mask of the values that parse as numbers with either decimal mark."""
    is_number = ~np.isnan(parse_numbers(values, "number"))
    if not is_number.all():
        is_number |= ~np.isnan(parse_numbers(values, "number", ","))
    return is_number


def _set_separator(base: Dialect, sep: str, sample: str) -> Dialect:
    is_padded = sep not in WHITESPACE_DELIMITERS and sample.count(f"{sep} ") > 0.8 * sample.count(
        sep
    )
    return replace(base, sep=sep, is_padded=is_padded)


def _score_dialect(dialect: Dialect, sample: str, decimal: str | None) -> tuple[float, ...]:
    """Return a sort key that prefers numeric fields and a constant field count.

    The key is empty if the dialect does not split `sample` into a table.
    """
    if dialect.sep not in sample and dialect.sep not in WHITESPACE_DELIMITERS:
        return ()
    rows = [row for row in dialect.parse_rows(sample) if row.non_blank_fields]
    rows = [row for row in rows if not row.is_comment_like] or rows
    later_rows = rows[len(rows) // 2 :]
    split_rows = [row for row in later_rows if len(row.fields) > 1]
    if not split_rows or len(split_rows) < 0.5 * len(later_rows):
        return ()
    field_count = find_modal_field_count(split_rows)
    regular_fraction = sum(len(row.fields) == field_count for row in rows) / len(rows)
    fields = drop_null_tokens(
        pa.array([field for row in split_rows for field in row.fields][:_SAMPLE_FIELD_COUNT])
    )
    if dialect.sep in WHITESPACE_DELIMITERS:
        other_separator_count = sum(row.fields[0].endswith((",", ";", "|")) for row in split_rows)
        if other_separator_count > 0.5 * len(split_rows) or regular_fraction < 0.5:
            return ()
    if dialect.sep == ",":
        lines = pa.array([row.text for row in later_rows])
        is_single_number_column = are_numbers(lines).all()
        # In a header, a comma separates names, unless a space follows it as in "Weight, kg".
        has_names = any(
            len(row.fields) == field_count and not row.fields[1].startswith(" ")
            for row in rows[: len(rows) // 2]
            if not are_numbers(pa.array([row.text]))[0]
        )
        if is_single_number_column and (
            decimal == "," or (len(split_rows) < len(later_rows) and not has_names)
        ):
            return ()
    is_number = are_numbers(fields)
    return (bool(is_number.all()), bool(is_number.any()), regular_fraction)
