"""Tokenizing splits of delimited text into Arrow batches of string columns.

The standard `csv` module defines the result. Arrow's parser, which is ten times faster, handles
each block that consists of regular rows only.
"""

import codecs
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from centroidal.errors import InputError
from centroidal.io.csv.dialect import WHITESPACE_DELIMITERS, CsvRow, Dialect, has_backslash_escapes
from centroidal.io.csv.sniffer import FIELD_COUNT_ADVICE, QUOTE_ADVICE, has_invalid_field_count
from centroidal.io.errors import ENCODING_ADVICE
from centroidal.io.listing import InputFile
from centroidal.io.splits import Split, check_line_length, iterate_line_blocks

type RowKey = tuple[str, ...]

_PADDING = " \t\x1a\xa0\u3000\ufeff"  # with Ctrl-Z, the end-of-file mark of old exports


@dataclass(frozen=True)
class CsvFormat:
    """How to read one file."""

    dialect: Dialect
    column_names: tuple[str, ...]  # in the file's order
    encoding: str = "utf-8"
    preamble: tuple[str, ...] = ()  # for each line above the rows, the reason to skip it
    skipped_rows: Mapping[RowKey, str] = field(default_factory=dict)  # anywhere in the file
    is_splittable: bool = True  # each LF ends a row
    is_escape_fixed: bool = False  # set by the user or by verification, so not detected again


class FormatMismatchError(InputError):
    """The data contradicts the format that was proposed from the file's first bytes."""

    def __init__(self, split: Split, **corrections: Any) -> None:
        super().__init__(f"{split.file} changed while it was being read. Run the job again.")
        self.corrections = corrections


def make_row_key(values: Sequence[str | None], column_count: int) -> RowKey:
    """Return the trimmed values, padded to `column_count`, to look up in `skipped_rows`."""
    trimmed = [(value or "").strip(_PADDING) for value in values[:column_count]]
    return (*trimmed, *[""] * (column_count - len(trimmed)))


def get_row_labels(batch: pa.RecordBatch) -> pa.Array:
    """Return the first non-blank value of each row in lower case, or "" for a blank row."""
    labels = None
    for column in batch.columns:
        values = pc.utf8_trim(column, _PADDING).fill_null("")
        labels = values if labels is None else pc.if_else(pc.equal(labels, ""), values, labels)
        if pc.min(pc.binary_length(labels)).as_py():
            break
    return pc.utf8_lower(labels)


def _create_well_quoted_pattern(separator: str, quote: str) -> str:
    """Return an RE2 pattern for a block in which every quoted value is closed at a field's end."""
    separator, quote = (f"\\x{{{ord(character):x}}}" for character in (separator, quote))
    quoted_value = rf"{quote}(?:[^{quote}]|{quote}{quote})*{quote}"
    unquoted_value = rf"[^{quote}{separator}\r\n][^{separator}\r\n]*"
    return rf"\A(?:(?:{quoted_value}|{unquoted_value})?[{separator}\r\n])*\z"


class Tokenizer:
    """Iterates over the batches of one split, and counts the skipped lines by reason."""

    def __init__(self, split: Split, csv_format: CsvFormat) -> None:
        self._split = split
        self._format = csv_format
        self._dialect = csv_format.dialect
        self._schema = pa.schema((name, pa.string()) for name in csv_format.column_names)
        labels = [next(filter(None, key), "") for key in csv_format.skipped_rows]
        self._skipped_labels = pc.utf8_lower(pa.array(["", *labels]))
        self.skipped_lines: Counter[str] = Counter()

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        incomplete_row = b""
        for block in self._iterate_blocks():
            if incomplete_row and self._dialect.quote.encode() not in block:
                incomplete_row += block  # the quoted value continues
                check_line_length(len(incomplete_row), self._split.file)
                continue
            batch = None if incomplete_row else self._parse_with_arrow(block)
            if batch is None:
                batch, incomplete_row = self._parse_with_python(incomplete_row + block)
                check_line_length(len(incomplete_row), self._split.file)
            if len(batch := self._drop_skipped_rows(batch)):
                yield batch
        if incomplete_row:
            raise self._create_quote_error(incomplete_row[:200].decode(errors="replace"))

    def _iterate_blocks(self) -> Iterator[bytes]:
        """Yield valid UTF-8 that ends at a line break, without the preamble."""
        file = self._split.file
        chunks = self._split.chunks
        encoding = self._format.encoding
        preamble = () if self._split.offset else self._format.preamble
        if encoding != "utf-8":
            decoder = codecs.getincrementaldecoder(encoding)()
            chunks = (decoder.decode(chunk).encode() for chunk in chunks)
        try:
            for block in iterate_line_blocks(chunks, file):
                if not block.isascii():
                    block.decode()
                    block = block.removeprefix(codecs.BOM_UTF8)
                    block = block.replace(b"\n" + codecs.BOM_UTF8, b"\n")  # concatenated files
                if preamble:
                    lines = block.splitlines(keepends=True)
                    self.skipped_lines.update(preamble[: len(lines)])
                    block = b"".join(lines[len(preamble) :])
                    preamble = preamble[len(lines) :]
                if block:
                    yield block
        except UnicodeError:
            raise InputError(f"{file} is not {encoding.upper()} text. {ENCODING_ADVICE}") from None

    def _parse_with_arrow(self, block: bytes) -> pa.RecordBatch | None:
        """Return None unless each row is complete, well quoted and fits the table's columns."""
        dialect = self._dialect
        separator = dialect.sep
        quote = dialect.quote
        has_quotes = bool(quote) and quote.encode() in block
        if (
            len(separator.encode()) > 1
            or separator in WHITESPACE_DELIMITERS
            or (has_quotes and dialect.is_padded)
        ):
            return None
        if dialect.comment and dialect.comment.encode() in block:
            return None
        if has_quotes:
            if dialect.has_escape_character:
                block = dialect.double_escaped_quotes(block.decode()).encode()
            pattern = _create_well_quoted_pattern(separator, quote)
            if not pc.match_substring_regex(pa.array([block]), pattern)[0].as_py():
                return None
        with suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(
                    column_names=self._schema.names, use_threads=False, block_size=len(block) + 1
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=separator,
                    quote_char=has_quotes and quote,
                    newlines_in_values=has_quotes,
                    ignore_empty_lines=False,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=self._schema,
                    null_values=[""],
                    strings_can_be_null=True,
                    check_utf8=False,
                ),
            )
            if has_quotes and block.count(b"\n") > len(table):
                self._require_unsplit_file()
            columns = [column.combine_chunks() for column in table.columns]
            if dialect.is_padded:
                return self._create_batch([pc.utf8_ltrim(column, " ") for column in columns])
            return pa.record_batch(columns, self._schema)
        return None if has_quotes or dialect.is_padded else self._parse_short_rows(block)

    def _parse_short_rows(self, block: bytes) -> pa.RecordBatch | None:
        """Split a block without quotes, and pad its short rows. Return None if a row is long."""
        lines = pa.array(block.splitlines(), pa.binary()).cast(pa.string())
        rows = pc.split_pattern(lines, self._dialect.sep)
        column_count = len(self._schema)
        if pc.max(pc.list_value_length(rows)).as_py() > column_count:
            return None
        padded = pc.list_slice(rows, 0, column_count, return_fixed_size_list=True)
        return self._create_batch([pc.list_element(padded, index) for index in range(column_count)])

    def _create_batch(self, columns: Sequence[pa.Array]) -> pa.RecordBatch:
        """Return a batch in which empty values are null."""
        with_nulls = [pc.if_else(pc.equal(column, ""), None, column) for column in columns]
        return pa.record_batch(with_nulls, self._schema)

    def _parse_with_python(self, block: bytes) -> tuple[pa.RecordBatch, bytes]:
        """Return the complete rows, and the text of a last row that ends inside quotes."""
        text = block.decode()
        dialect = self._dialect
        column_count = len(self._schema)
        if not self._format.is_escape_fixed and has_backslash_escapes(text, dialect):
            raise FormatMismatchError(self._split, escape="\\")
        # The extra line is a row of its own unless the last row ends inside quotes.
        *rows, last_row = dialect.parse_rows(f"{text}x")
        incomplete_row = "".join(
            io.StringIO(text, newline="").readlines()[last_row.line_number - 1 :]
        )
        if incomplete_row:
            self._require_unsplit_file()
        records = []
        for row in rows:
            if dialect.comment and row.text.startswith(dialect.comment):
                self.skipped_lines["comment"] += 1
                continue
            self._validate_row(row)
            records.append(row.fields[:column_count] + [""] * (column_count - len(row.fields)))
        columns = [pa.array(values, pa.string()) for values in zip(*records, strict=True)]
        batch = self._create_batch(columns or [pa.array([], pa.string())] * column_count)
        return batch, incomplete_row.encode()

    def _validate_row(self, row: CsvRow) -> None:
        dialect = self._dialect
        column_count = len(self._schema)
        if "\n" in row.text or "\r" in row.text:
            self._require_unsplit_file()
            if dialect.sep in WHITESPACE_DELIMITERS or not dialect.is_well_quoted(row.text):
                raise self._create_quote_error(row.text)
        if has_invalid_field_count(row, column_count, dialect) and row.non_blank_fields:
            if make_row_key(row.fields, column_count) in self._format.skipped_rows:
                return
            comparison = "more" if len(row.fields) > column_count else "fewer"
            raise InputError(
                f"In {self._split.file}, a row has {comparison} fields than the table's"
                f" {column_count} columns: {row.text[:80]!r}. {FIELD_COUNT_ADVICE}"
            )

    def _require_unsplit_file(self) -> None:
        """A quoted line break invalidates the assumption that a split starts at a row."""
        if self._format.is_splittable:
            raise FormatMismatchError(self._split, is_splittable=False)

    def _create_quote_error(self, text: str) -> InputError:
        first_line = re.split(r"[\r\n]", text)[0][:80]
        return InputError(
            f"In {self._split.file}, a quote is not closed properly: {first_line!r}. {QUOTE_ADVICE}"
        )

    def _drop_skipped_rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        labels = get_row_labels(batch)
        indices = np.flatnonzero(pc.is_in(labels, self._skipped_labels))
        if not len(indices):
            return batch
        is_kept = np.asarray(pc.not_equal(labels, "")).copy()
        self.skipped_lines["blank"] += len(batch) - int(is_kept.sum())
        indices = indices[is_kept[indices]]
        for index, values in zip(indices, batch.take(indices).to_pylist(), strict=True):
            key = make_row_key(list(values.values()), batch.num_columns)
            if reason := self._format.skipped_rows.get(key):
                is_kept[index] = False
                self.skipped_lines[reason] += 1
        return batch.filter(is_kept)


@dataclass(frozen=True)
class CsvParser:
    """Parses the splits of all files into batches with the table's columns."""

    formats: Mapping[str, CsvFormat]  # by file path
    column_names: tuple[str, ...]  # those of the files, then those of key=value directories
    # The options of Spark's CSV reader that change values.
    null_value: str | None = None
    trims_left: bool = False
    trims_right: bool = False

    def __call__(self, splits: Iterable[Split]) -> Iterator[pa.RecordBatch]:
        for split in splits:
            for batch in Tokenizer(split, self.formats[split.file.path]):
                yield self.align_columns(batch, split.file)

    def align_columns(self, batch: pa.RecordBatch, file: InputFile) -> pa.RecordBatch:
        """Return the table's columns from a batch in the column order of `file`."""
        columns = [
            pa.repeat(pa.scalar(file.partition[name], pa.string()), len(batch))
            if batch.schema.get_field_index(name) < 0
            else self._apply_value_options(batch[name])
            for name in self.column_names
        ]
        return pa.record_batch(columns, list(self.column_names))

    def _apply_value_options(self, values: pa.Array) -> pa.Array:
        if self.null_value is None and not (self.trims_left or self.trims_right):
            return values
        values = pc.utf8_ltrim_whitespace(values) if self.trims_left else values
        values = pc.utf8_rtrim_whitespace(values) if self.trims_right else values
        return pc.if_else(pc.is_in(values, pa.array(["", self.null_value or ""])), None, values)
