"""Planning a direct scan on the driver, and running it in the Python workers."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs
from pyspark.sql import DataFrame

from centroidal.errors import InputError
from centroidal.spark import compat
from centroidal.spark.direct import UnsupportedScanError
from centroidal.spark.direct.expressions import (
    Constant,
    Expression,
    evaluate_expression,
    list_stored_names,
)
from centroidal.spark.direct.footers import BATCH_BYTES, FooterReader, RowGroup
from centroidal.spark.direct.storage import Storage, resolve_storage
from centroidal.spark.direct.translation import ScanQuery, translate_plan

_FOOTER_THREAD_COUNT = 16
# Attempts per S3 request. After a failure in planning, Spark reads the rows with its own retries.
_PLANNING_ATTEMPTS = 1
_READING_ATTEMPTS = 10
_REBASE_SETTINGS = [f"spark.sql.parquet.{name}RebaseModeInRead" for name in ("datetime", "int96")]


@dataclass(frozen=True)
class ParquetScan:
    """A `PartitionTransform` from row groups to the Arrow batches of a DataFrame."""

    storage: Storage
    stored_schema: pa.Schema
    conditions: list[Expression]
    outputs: dict[str, Expression]

    def __call__(self, row_groups: Iterable[RowGroup]) -> Iterator[pa.RecordBatch]:
        filesystem = self.storage.create_filesystem(_READING_ATTEMPTS)
        output_names = sorted(list_stored_names(list(self.outputs.values())))
        for row_group in row_groups:
            for batch in self._read_row_group(filesystem, row_group):
                rows = batch.select(output_names)
                if self.conditions:
                    masks = (evaluate_expression(term, batch) for term in self.conditions)
                    mask = reduce(pc.and_, masks)
                    rows = rows if mask.true_count == len(rows) else rows.filter(mask)
                if len(rows):
                    arrays = [evaluate_expression(term, rows) for term in self.outputs.values()]
                    yield pa.record_batch(arrays, list(self.outputs))

    def _read_row_group(
        self, filesystem: fs.FileSystem, row_group: RowGroup
    ) -> Iterator[pa.RecordBatch]:
        row_count = 0
        try:
            with pq.ParquetFile(
                row_group.path,
                filesystem=filesystem,
                buffer_size=BATCH_BYTES,
                pre_buffer=self.storage.s3_options is not None,  # few, large requests
                coerce_int96_timestamp_unit="us",
                page_checksum_verification=True,
            ) as file:
                for batch in file.iter_batches(
                    batch_size=row_group.batch_row_count,
                    row_groups=[row_group.index_in_file],
                    columns=self.stored_schema.names,
                    use_threads=False,
                ):
                    row_count += len(batch)
                    yield self._convert_scalar_types(batch)
            if row_count != row_group.row_count:
                raise pa.ArrowInvalid(
                    f"a row group has {row_count} rows, expected {row_group.row_count}"
                )
        except (OSError, pa.ArrowInvalid) as error:
            if getattr(error, "errno", None) or "AWS Error" in str(error):
                raise  # a storage failure, not corrupt data
            reason = str(error).partition("\n")[0]
            raise InputError(f"{row_group.path} is damaged ({reason}). Copy it again.") from None

    def _convert_scalar_types(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Give strings and timestamps the types that Spark reads them as."""
        for index, field in enumerate(batch.schema):
            dtype = self.stored_schema.field(field.name).type
            if not pa.types.is_nested(dtype) and field.type != dtype:
                batch = batch.set_column(index, field.name, batch[index].cast(dtype))
        return batch


def plan_parquet_scan(frame: DataFrame) -> tuple[ParquetScan, list[RowGroup]]:
    """Return the scan and the row groups of `frame`, or raise `UnsupportedScanError`."""
    with compat.suppress_missing_api():  # Catalyst's classes are not public API either
        return _plan_query(frame, translate_plan(frame))
    raise UnsupportedScanError("this Spark distribution does not expose its plans")


def _plan_query(frame: DataFrame, query: ScanQuery) -> tuple[ParquetScan, list[RowGroup]]:
    spark = frame.sparkSession
    if any(isinstance(term, Constant) for term in [*query.outputs.values(), *query.conditions]):
        raise UnsupportedScanError("a column is a constant")
    schema = compat.convert_to_arrow_schema(query.stored_schema)
    if any("." in name for name in schema.names):  # Arrow reads such a name as a path
        raise UnsupportedScanError("a column name has a dot")
    storage, paths = resolve_storage(spark, query.file_uris)
    rebases = any(str(spark.conf.get(key)).upper() != "CORRECTED" for key in _REBASE_SETTINGS)
    try:
        filesystem = storage.create_filesystem(_PLANNING_ATTEMPTS)
        footers = FooterReader(filesystem, schema, query.conditions, rebases)
        with ThreadPoolExecutor(_FOOTER_THREAD_COUNT) as pool:
            row_groups = list(chain.from_iterable(pool.map(footers.list_row_groups, paths)))
    except (OSError, pa.ArrowException) as error:
        raise UnsupportedScanError(f"reading a footer raised {type(error).__name__}") from None
    return ParquetScan(storage, schema, query.conditions, query.outputs), row_groups
