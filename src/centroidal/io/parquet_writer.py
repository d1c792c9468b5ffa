"""Writing Parquet from the Python workers that parse and label delimited text.

Spark converts each Arrow batch to rows and back to columns, which takes three times as long. The
files have the same rows, order and schema.
"""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import TaskContext
from pyspark.sql import SparkSession

from centroidal.spark.compat import get_hadoop_conf

_BATCHES_PER_ROW_GROUP = 64  # of about 1 MB each
_SPARK_SCHEMA_KEY = "org.apache.spark.sql.parquet.row.metadata"


def has_default_parquet_settings(spark: SparkSession) -> bool:
    """Return whether no codec, file size limit or Parquet property (such as encryption) is set."""
    return bool(
        str(spark.conf.get("spark.sql.parquet.compression.codec")).lower() == "snappy"
        and spark.conf.get("spark.sql.files.maxRecordsPerFile") == "0"
        and get_hadoop_conf(spark).getPropsWithPrefix("parquet.").isEmpty()
    )


@dataclass(frozen=True)
class ParquetPartWriter:
    """Writes one part file per task. Each attempt at a task renames to the same name."""

    directory: Path
    spark_schema: str  # as JSON

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[None]:
        batches = iter(batches)
        if (first_batch := next(batches, None)) is None:
            return iter(())
        schema = first_batch.schema.with_metadata({_SPARK_SCHEMA_KEY: self.spark_schema})
        dictionary_columns = [
            name
            for name in schema.names
            if not pa.types.is_nested(first_batch[name].type)
            and 2 * len(first_batch[name].unique()) < len(first_batch)
        ]
        temporary_path = self.directory / "_temporary" / uuid.uuid4().hex
        temporary_path.parent.mkdir(parents=True, exist_ok=True)
        with pq.ParquetWriter(
            temporary_path, schema, use_dictionary=dictionary_columns, write_page_checksum=True
        ) as writer:
            for group in batched(
                chain([first_batch], batches), _BATCHES_PER_ROW_GROUP, strict=False
            ):
                writer.write_table(pa.Table.from_batches(group))
        task = TaskContext.get()  # None on the driver
        temporary_path.replace(
            self.directory / f"part-{task.partitionId() if task else 0:05}.parquet"
        )
        return iter(())
