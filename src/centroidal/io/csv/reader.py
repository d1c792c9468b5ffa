"""Reading delimited text: detect each file's format, then verify all rows in one pass."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Self

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.classic.dataframe import DataFrame as ClassicDataFrame
from pyspark.sql.types import StringType, StructField, StructType

from centroidal.data.column_names import normalize_column_name
from centroidal.data.dataset import Aggregator, BlockDataset
from centroidal.errors import InputError
from centroidal.io.csv.proposal import propose_formats
from centroidal.io.csv.sniffer import FileLayout
from centroidal.io.csv.tokenizer import CsvParser
from centroidal.io.csv.totals import MAX_CANDIDATES, TotalsAggregator
from centroidal.io.csv.verification import TableProfile, VerificationAggregator
from centroidal.io.listing import FileListing, InputFile
from centroidal.io.splits import DriverSource, SplitSource, create_split_source
from centroidal.io.table import InputTable, ReadOptions, repartition_if_unsplittable
from centroidal.io.type_inference import (
    ColumnMetadata,
    add_column_metadata,
    get_common_date_order,
    infer_column_metadata,
)
from centroidal.spark.compat import get_java_frame
from centroidal.spark.execution import ArrowSource
from centroidal.spark.session import is_connect, use_driver_interpreter

type PartitionFilter = Callable[[DataFrame], DataFrame]
"""Takes rows of partition values, and keeps at least those whose files are needed."""

_UNSUPPORTED_OPTIONS = {"mode", "inferschema", "enforceschema"}
# Implemented or detected here. Any other option goes to Spark's text source.
_PARSER_OPTIONS = {
    *("quote", "escape", "comment", "multiline", "linesep", "nullvalue"),
    *("ignoreleadingwhitespace", "ignoretrailingwhitespace"),
}


class CsvFrame(ClassicDataFrame, ArrowSource):
    """A DataFrame of delimited text whose batches Python can also read without the JVM.

    Any transformation returns an ordinary DataFrame, which is read through the JVM.
    """

    split_source: SplitSource
    csv_parser: CsvParser

    @classmethod
    def create(cls, source: SplitSource, parser: CsvParser, schema: StructType) -> Self:
        """Create a frame of the rows that `parser` produces from `source`."""
        spark_frame = source.to_frame(parser, schema)
        frame = object.__new__(cls)
        ClassicDataFrame.__init__(frame, get_java_frame(spark_frame), spark_frame.sparkSession)
        frame.split_source = source
        frame.csv_parser = parser
        return frame

    @contextmanager
    def open_batches(self, columns: Mapping[str, str]) -> Iterator[BlockDataset]:
        with self.split_source.open() as splits:
            yield splits.map_partitions(self.csv_parser).map_partitions(
                partial(_select_columns, columns)
            )

    def map_batches(
        self, function: Callable[[pa.RecordBatch], pa.RecordBatch], schema: StructType
    ) -> DataFrame:
        """Apply `function` in the Python process that parses the text."""
        parser = self.csv_parser
        return self.split_source.to_frame(lambda splits: map(function, parser(splits)), schema)


def _select_columns(
    columns: Mapping[str, str], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield pa.record_batch([batch[name] for name in columns.values()], list(columns))


def read_delimited(
    listing: FileListing, options: ReadOptions, partition_filter: PartitionFilter | None = None
) -> InputTable:
    """Verify the listed files, and return them as a table of string columns with type metadata."""
    if unsupported := sorted(_UNSUPPORTED_OPTIONS & options.options.keys()):
        raise InputError(
            f"--read-option {unsupported[0]} is not supported: every row is read as text."
        )
    layout, formats = propose_formats(listing, options)
    file_column_names = set(map(normalize_column_name, layout.names))
    partition_names = [
        key
        for key in listing.files[0].partition
        if normalize_column_name(key) not in file_column_names
    ]
    # With a streaming log, Spark loads every committed file, so the files cannot be filtered.
    if partition_filter and partition_names and not listing.has_streaming_log:
        files = _filter_files(listing, partition_names, partition_filter)
        formats = {
            file.path: formats[file.path] for file in files if file.path in formats
        } or formats
    parser = CsvParser(
        formats,
        (*layout.names, *partition_names),
        null_value=options.options.get("nullvalue"),
        trims_left=options.options.get("ignoreleadingwhitespace", "").lower() == "true",
        trims_right=options.options.get("ignoretrailingwhitespace", "").lower() == "true",
    )
    source, parser, profile = _verify_files(listing, parser, layout, options)
    # An empty report may still have its totals row. Several such rows in a file are data.
    if profile.row_count == len(+profile.totals_candidates) == profile.totals_candidates.total():
        raise InputError(f"{listing.files[0]} has no data rows.")
    metadata = infer_column_metadata(profile.columns, options, layout.dialect.sep)
    parser, totals_count, notes = _exclude_totals(
        listing, source, parser, profile, metadata, options
    )
    skipped_lines = profile.skipped_lines + Counter(totals=totals_count)

    schema = StructType([StructField(name, StringType()) for name in parser.column_names])
    schema = add_column_metadata(schema, metadata)
    frame = (
        source.to_frame(parser, schema)
        if is_connect(listing.spark)
        else CsvFrame.create(source, parser, schema)
    )
    batches = [batch for _, batch in profile.first_rows]
    if isinstance(source, DriverSource):
        batches = list(parser(source.splits))
    sample = pa.Table.from_batches(batches).combine_chunks()
    is_splittable = all(csv_format.is_splittable for csv_format in parser.formats.values())
    return InputTable(
        repartition_if_unsplittable(frame, listing, listing.files, options, is_splittable),
        sample,
        _describe_layout(layout, metadata, totals_count),
        is_fully_sampled=len(sample) == profile.row_count - totals_count,
        null_values=options.null_values,
        original_names=layout.original_names,
        skipped_lines=dict(sorted(skipped_lines.items())),
        row_count=profile.row_count - totals_count,
        notes=notes,
        date_order=get_common_date_order(metadata),
    )


def _filter_files(
    listing: FileListing, names: list[str], partition_filter: PartitionFilter
) -> list[InputFile]:
    keys = [tuple(file.partition[name] for name in names) for file in listing.files]
    columns = [pa.array(values, pa.string()) for values in zip(*set(keys), strict=True)]
    partitions = listing.spark.createDataFrame(pa.table(columns, names))
    selected = set(map(tuple, partition_filter(partitions).collect()))
    return [file for file, key in zip(listing.files, keys, strict=True) if key in selected]


def _aggregate_splits[P](
    listing: FileListing, source: SplitSource, aggregator: Aggregator[P], label: str
) -> P:
    with use_driver_interpreter(listing.spark), source.open() as splits:
        return splits.aggregate_blocks([aggregator], label)[0]


def _verify_files(
    listing: FileListing, parser: CsvParser, layout: FileLayout, options: ReadOptions
) -> tuple[SplitSource, CsvParser, TableProfile]:
    """Read all rows, and read them again while that corrects a file's format."""
    files = [file for file in listing.files if file.path in parser.formats]
    reader_options = {
        key: value for key, value in options.options.items() if key not in _PARSER_OPTIONS
    }
    while True:
        formats = dict(parser.formats)
        unsplittable = {
            path for path, csv_format in formats.items() if not csv_format.is_splittable
        }
        line_separator = "\r" if layout.has_cr_line_breaks else "\n"
        source = create_split_source(listing, files, unsplittable, reader_options, line_separator)
        aggregator = VerificationAggregator(parser, tuple(options.null_values))
        profile = _aggregate_splits(listing, source, aggregator, "verify the input")
        if not profile.corrections:
            break
        for path, corrections in profile.corrections.items():
            if escape := corrections.pop("escape", None):
                dialect = replace(formats[path].dialect, escape=escape)
                corrections |= {"dialect": dialect, "is_escape_fixed": True}
            formats[path] = replace(formats[path], **corrections)
        parser = replace(parser, formats=formats)
    if profile.errors:
        raise InputError(profile.errors[min(profile.errors)])
    return source, parser, profile


def _exclude_totals(
    listing: FileListing,
    source: SplitSource,
    parser: CsvParser,
    profile: TableProfile,
    metadata: Mapping[str, ColumnMetadata],
    options: ReadOptions,
) -> tuple[CsvParser, int, list[str]]:
    """Return a parser that skips the totals rows, their count, and a warning on retained ones."""
    candidates = {
        path: parser.formats[path]
        for path, count in profile.totals_candidates.items()
        if 0 < count <= MAX_CANDIDATES
    }
    if not candidates:
        return parser, 0, []
    marks = {
        name: metadata[name]["decimal"]
        for name in next(iter(candidates.values())).column_names
        if metadata[name].get("kind") == "number"
    }
    aggregator = TotalsAggregator(candidates, marks, options.null_values)
    sections = _aggregate_splits(listing, source, aggregator, "verify the totals rows")
    skipped_rows = {path: dict(csv_format.skipped_rows) for path, csv_format in candidates.items()}
    totals_count = 0
    retained_keys = []
    for path, key, is_totals in aggregator.classify_candidates(sections):
        if is_totals:
            skipped_rows[path][key] = "totals"
            totals_count += 1
        else:
            retained_keys.append(key)
    formats = {
        path: replace(candidates[path], skipped_rows=skipped_rows[path]) for path in candidates
    }
    notes = [
        "Rows that start with a totals word but do not equal the column sums are clustered:"
        f" {len(retained_keys):,}, such as {', '.join(key)[:80]!r}."
        " Exclude them with --where if they are totals."
        for key in retained_keys[:1]
    ]
    return replace(parser, formats={**parser.formats, **formats}), totals_count, notes


def _describe_layout(
    layout: FileLayout, metadata: Mapping[str, ColumnMetadata], totals_count: int
) -> str:
    has_columns = len(layout.names) > 1
    parts = [f"text separated by {layout.dialect.name}" if has_columns else "text in one column"]
    parts.append(f"header on line {layout.header.line_number}" if layout.header else "no header")
    if any(column["decimal"] == "," for column in metadata.values()):
        parts.append("decimal commas")
    if date_order := get_common_date_order(metadata):
        parts.append(f"dates in {date_order} order")
    if layout.titles:
        parts.append(f"title skipped ({layout.titles[0].non_blank_fields[0][:40]!r})")
    if totals_count:
        parts.append(f"{totals_count:,} totals row{'s' * (totals_count > 1)} skipped")
    parts += [f"{old!r} renamed {new!r}" for new, old in list(layout.original_names.items())[:3]]
    return ", ".join(parts)
