"""Checking Parquet footers against Spark's schema, and selecting the row groups to read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from centroidal.spark.direct import UnsupportedScanError
from centroidal.spark.direct.expressions import Call, Constant, Expression, StoredColumn

BATCH_BYTES = 1 << 20
_SPARK_VERSION_KEY = b"org.apache.spark.version"
_LEGACY_CALENDAR_KEYS = (b"org.apache.spark.legacyDateTime", b"org.apache.spark.legacyINT96")
# Of `column <comparison> constant`: whether the constant is a lower bound, and an upper bound.
_COMPARISON_BOUNDS = {
    "EqualTo": (True, True),
    "GreaterThan": (True, False),
    "GreaterThanOrEqual": (True, False),
    "LessThan": (False, True),
    "LessThanOrEqual": (False, True),
}


class RowGroup(NamedTuple):
    """One row group of a Parquet file, and the batch size for reading it."""

    path: str
    index_in_file: int
    row_count: int
    batch_row_count: int


@dataclass(frozen=True)
class FooterReader:
    """Lists the row groups of files whose columns have exactly the types of `schema`.

    Attributes:
        conditions: A row group is omitted if its statistics show that no row satisfies them all.
        rebases_by_default: Whether Spark converts the calendar of files from other writers.
    """

    filesystem: fs.FileSystem
    schema: pa.Schema
    conditions: Sequence[Expression]
    rebases_by_default: bool

    def list_row_groups(self, path: str) -> list[RowGroup]:
        """Return the row groups of one file that may have selected rows."""
        footer, stored_schema = self._read_unencrypted_footer(path)
        for field in self.schema:
            index = stored_schema.get_field_index(field.name)
            if index < 0 or not _is_equivalent_type(stored_schema.field(index).type, field.type):
                raise UnsupportedScanError(f"a file does not store {field.name} as {field.type}")
        if any(map(pa.types.is_temporal, self.schema.types)) and self._needs_rebase(footer):
            raise UnsupportedScanError("a file may have dates in the Julian calendar")
        leaf_indices = {
            leaf_path: index
            for index in range(footer.num_columns)
            if (leaf_path := footer.schema.column(index).path).split(".")[0] in self.schema.names
        }
        row_groups = []
        for group_index in range(footer.num_row_groups):
            metadata = footer.row_group(group_index)
            chunks = {name: metadata.column(index) for name, index in leaf_indices.items()}
            if metadata.num_rows and not any(self._iterate_exclusions(chunks, stored_schema)):
                value_count = sum(chunk.num_values for chunk in chunks.values())
                batch_row_count = max(1, BATCH_BYTES * metadata.num_rows // (8 * value_count))
                row_groups.append(RowGroup(path, group_index, metadata.num_rows, batch_row_count))
        return row_groups

    def _read_unencrypted_footer(self, path: str) -> tuple[pq.FileMetaData, pa.Schema]:
        """Read the footer and the schema of a file that has no encrypted columns.

        Arrow aborts the process on access to the metadata of an encrypted column. Such a file has a
        signature after the footer, which is included in the stored footer length.
        """
        with self.filesystem.open_input_file(path) as stream:
            file = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
            stored_length = int.from_bytes(stream.read_at(4, stream.size() - 8), "little")
            if stored_length != file.metadata.serialized_size:
                raise UnsupportedScanError("a file is encrypted")
            return file.metadata, file.schema_arrow

    def _needs_rebase(self, footer: pq.FileMetaData) -> bool:
        metadata = footer.metadata or {}
        if _SPARK_VERSION_KEY not in metadata:
            return self.rebases_by_default
        is_legacy = any(key in metadata for key in _LEGACY_CALENDAR_KEYS)
        return is_legacy or metadata[_SPARK_VERSION_KEY] < b"3.1.0"

    def _iterate_exclusions(
        self, chunks: dict[str, pq.ColumnChunkMetaData], stored_schema: pa.Schema
    ) -> Iterator[bool]:
        """Yield, for each comparison of an integer-valued column, whether no row can satisfy it."""
        for condition in self.conditions:
            match condition:
                case Call(comparison, (StoredColumn(name), Constant(value))) if (
                    comparison in _COMPARISON_BOUNDS
                    and value.is_valid
                    and value.type == stored_schema.field(name).type
                    and chunks[name].physical_type in ("INT32", "INT64")
                    and (statistics := chunks[name].statistics) is not None
                    and statistics.has_min_max
                ):
                    is_lower_bound, is_upper_bound = _COMPARISON_BOUNDS[comparison]
                    bound = value.value if pa.types.is_temporal(value.type) else value.as_py()
                    yield is_lower_bound and statistics.max_raw < bound
                    yield is_upper_bound and statistics.min_raw > bound


def _is_equivalent_type(stored_type: pa.DataType, expected_type: pa.DataType) -> bool:
    """Compare types, ignoring nullability, offset widths, time zones and list item names."""
    if pa.types.is_list(expected_type):
        is_list = (
            pa.types.is_list(stored_type)
            or pa.types.is_large_list(stored_type)
            or pa.types.is_fixed_size_list(stored_type)
        )
        return is_list and _is_equivalent_type(stored_type.value_type, expected_type.value_type)
    if pa.types.is_struct(expected_type):
        is_struct = pa.types.is_struct(stored_type)
        field_pairs = zip(stored_type, expected_type, strict=False) if is_struct else ()
        matching_field_count = sum(
            stored.name == expected.name and _is_equivalent_type(stored.type, expected.type)
            for stored, expected in field_pairs
        )
        return matching_field_count == len(expected_type)
    if pa.types.is_timestamp(expected_type):
        return bool(pa.types.is_timestamp(stored_type) and stored_type.unit in ("ms", "us"))
    if pa.types.is_string(expected_type) and pa.types.is_dictionary(stored_type):  # from pandas
        return _is_equivalent_type(stored_type.value_type, expected_type)
    return bool(
        stored_type == expected_type
        or (stored_type, expected_type) == (pa.large_string(), pa.string())
    )
