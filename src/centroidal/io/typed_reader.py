"""Reading the formats that store column types: Parquet, ORC, JSON and catalog tables."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from centroidal.data.column_names import quote_identifier
from centroidal.data.schema import FeatureColumn
from centroidal.errors import InputError
from centroidal.io.csv.sniffer import check_unique_names
from centroidal.io.encoding import decode_prefix, get_java_charset
from centroidal.io.listing import FileListing
from centroidal.io.splits import Split, create_split_source, iterate_line_blocks
from centroidal.io.table import InputTable, ReadOptions, repartition_if_unsplittable
from centroidal.io.type_inference import (
    ColumnProfile,
    add_column_metadata,
    get_common_date_order,
    infer_column_metadata,
)
from centroidal.spark.columns import ColumnSelection
from centroidal.spark.execution import open_arrow_batches
from centroidal.spark.session import use_driver_interpreter

_MIN_SAMPLE_ROWS = 20
_MAX_SAMPLE_ROWS = 1000
_MAX_SAMPLE_VALUES = 100_000
_JSON_PREFIX_BYTES = 2**16


def read_typed(listing: FileListing, file_format: str, options: ReadOptions) -> InputTable:
    """Open the listed files, whose `file_format` is "parquet", "orc" or "json"."""
    spark_options = {"mergeschema": str(len(listing.files) > 1)}
    keys: list[str] = []
    if file_format == "json":
        spark_options, keys = _detect_json_options(listing, options)
    elif file_format == "parquet":
        spark_options["parquet.page.verify-checksum.enabled"] = "true"
    spark_options |= options.options
    is_splittable = spark_options.get("multiline", "").lower() != "true"
    if file_format == "json" and is_splittable:
        with (
            use_driver_interpreter(listing.spark),
            create_split_source(listing, listing.files).open() as splits,
        ):
            splits.map_partitions(_check_json_lines).aggregate_blocks([], "verify the input")
    reader = listing.spark.read.format(file_format).options(**spark_options)
    frame = listing.load_files(reader, listing.files)
    if (schema := _preserve_leading_zeros(frame.schema, listing)) != frame.schema:
        frame = listing.load_files(reader.schema(schema), listing.files)
    if file_format != "json":
        return create_input_table(frame, "Parquet" if file_format == "parquet" else "ORC", options)
    key_indices = {key: index for index, key in enumerate(keys)}  # Spark sorts the keys by name
    names = sorted(frame.columns, key=lambda name: key_indices.get(name, len(key_indices)))
    table = create_input_table(frame.select(*map(quote_identifier, names)), "JSON", options)
    frame = repartition_if_unsplittable(table.frame, listing, listing.files, options, is_splittable)
    return replace(table, frame=frame)


def create_input_table(frame: DataFrame, description: str, options: ReadOptions) -> InputTable:
    """Sample the first rows of `frame`, and infer the logical types of its string columns."""
    try:
        check_unique_names([name.lower() for name in frame.columns])
    except InputError as error:
        raise InputError(f"In the input, {error}") from None
    fields = [field for field in frame.schema.fields if isinstance(field.dataType, T.AtomicType)]
    types = {field.name: _get_sample_type(field.dataType) for field in fields}
    types = {name: dtype for name, dtype in types.items() if dtype is not None}
    max_row_count = max(
        _MIN_SAMPLE_ROWS, min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // max(1, len(types)))
    )
    columns = [
        frame[quote_identifier(name)].cast("string")
        if dtype == pa.string()
        else quote_identifier(name)
        for name, dtype in types.items()
    ]
    rows = frame.select(*columns).take(max_row_count) if columns else []
    sample = pa.table(
        {
            name: pa.array([row[index] for row in rows], dtype)
            for index, (name, dtype) in enumerate(types.items())
        }
    )
    string_names = [field.name for field in fields if isinstance(field.dataType, T.StringType)]
    is_complete = len(rows) < max_row_count
    profiles = {name: ColumnProfile() for name in string_names}
    for name, profile in profiles.items():
        profile.add(sample[name].combine_chunks(), "the input", options.null_values)
    # Free text needs no verification: whatever follows, it is not read as numbers or dates.
    names = [
        name
        for name in string_names
        if profiles[name].count_logical_types(".,").keys() != {"category"}
    ]
    if names and not is_complete:
        with open_arrow_batches(
            frame, ColumnSelection(tuple(FeatureColumn(name, "text") for name in names))
        ) as batches:
            aggregator = _ProfileAggregator(names, options.null_values)
            profiles |= batches.aggregate_blocks([aggregator], "verify the text columns")[0].columns
    metadata = infer_column_metadata(profiles, options)
    frame = frame.to(add_column_metadata(frame.schema, metadata)) if string_names else frame
    date_order = get_common_date_order(metadata)
    return InputTable(
        frame, sample, description, is_complete, options.null_values, date_order=date_order
    )


@dataclass
class _ColumnProfiles:
    columns: dict[str, ColumnProfile] = field(default_factory=lambda: defaultdict(ColumnProfile))

    def merge(self, other: _ColumnProfiles) -> None:
        for name, profile in other.columns.items():
            self.columns[name].merge(profile)


@dataclass(frozen=True)
class _ProfileAggregator:
    column_names: Sequence[str]
    null_values: Sequence[str]
    nbytes = 1 << 16

    def start(self) -> _ColumnProfiles:
        return _ColumnProfiles()

    def add(self, profiles: _ColumnProfiles, batch: pa.RecordBatch) -> None:
        for name, values in zip(self.column_names, batch.columns, strict=True):
            profiles.columns[name].add(values.cast(pa.string()), "the input", self.null_values)


def _get_sample_type(dtype: T.DataType) -> pa.DataType | None:
    """Return the Arrow type of a column in the sample, or None to omit the column."""
    if isinstance(dtype, T.IntegralType):
        return pa.int64()
    if isinstance(dtype, T.FloatType | T.DoubleType):
        return pa.float64()
    if isinstance(dtype, T.BooleanType):
        return pa.bool_()
    return None if isinstance(dtype, T.BinaryType) else pa.string()


def _detect_json_options(
    listing: FileListing, options: ReadOptions
) -> tuple[dict[str, str], list[str]]:
    """Return the options for Spark's JSON reader, and the first object's keys in order."""
    file = listing.files[0]
    text = decode_prefix(
        file,
        listing.read_first_bytes(file, _JSON_PREFIX_BYTES),
        options.encoding,
        is_complete=False,
    ).lstrip()
    first_object: object = None
    start = max(0, text.find("{"))
    end = 0
    with suppress(ValueError):  # truncated by the prefix, or malformed, which Spark reports
        first_object, end = json.JSONDecoder().raw_decode(text, start)
    is_array = text.startswith("[")
    if not is_array and "\n" in text[start:end]:  # Spark would read only the first object
        raise InputError(f"In {file}, an object spans several lines. Save one object per line.")
    spark_options = {"mode": "FAILFAST", "multiline": str(is_array)}
    if options.encoding:
        spark_options["encoding"] = get_java_charset(listing.spark, options.encoding)
    return spark_options, list(first_object) if isinstance(first_object, dict) else []


def _check_json_lines(splits: Iterable[Split]) -> Iterator[None]:
    """Reject a line with several objects, of which Spark would silently read only the first.

    Concatenating files that have no final line break produces such lines.
    """
    boundary = rb"\}[ \t]*\{"
    for split in splits:
        for block in iterate_line_blocks(split.chunks, split.file):
            for line in block.splitlines() if re.search(boundary, block) else ():
                if re.search(boundary, re.sub(rb'"(?:[^"\\]++|\\.)*+"', b"0", line)):
                    raise InputError(
                        f"A line of {split.file} contains several JSON objects:"
                        f" {line[:80].decode(errors='replace')!r}. Save one object per line."
                    )
    return iter(())


def _preserve_leading_zeros(schema: T.StructType, listing: FileListing) -> T.StructType:
    """Make zero-padded partition columns strings: Spark would read `store=007` as 7."""
    padded_keys = {
        key
        for file in listing.files
        for key, value in file.partition.items()
        if re.match(r"0\d", value or "")
    }
    return T.StructType(
        [
            T.StructField(field.name, T.StringType())
            if field.name in padded_keys and isinstance(field.dataType, T.NumericType)
            else field
            for field in schema.fields
        ]
    )
