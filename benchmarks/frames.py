"""The DataFrames that Spark libraries are given: one class per kind of source."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.workloads import FILE_COUNT, ParquetDataset, get_warmup_rows

_FILTER = "month >= 9 AND status = 'active'"
_STORE_COUNT = 1000


@dataclass(frozen=True)
class PipelineDataset:
    """Partitioned Parquet of plain columns, read through a filter and a `VectorAssembler`.

    The filter excludes one partition, and every 20th row of the others. It keeps the given rows.
    """

    directory: Path
    k: int

    @staticmethod
    def from_rows(directory: Path, rows: np.ndarray, k: int) -> PipelineDataset:
        """Write both splits."""
        for split, split_rows in (("full", rows), ("warmup", get_warmup_rows(rows))):
            files = np.array_split(split_rows, FILE_COUNT)
            for file_index, file_rows in enumerate([files[0], *files], start=-1):
                partition = directory / split / f"month={9 + file_index // 2}"
                partition.mkdir(parents=True, exist_ok=True)
                pq.write_table(_add_closed_rows(file_rows), partition / f"{file_index}.parquet")
        return PipelineDataset(directory, k)

    def read_columns(self, spark, split: str = "full"):
        """Return the filtered plain columns, and the names of the features among them."""
        frame = spark.read.parquet(str(self.directory / split)).where(_FILTER)
        return frame, [name for name in frame.columns if name.startswith("x")]

    def read_frame(self, spark, split: str = "full", as_vector: bool = True):
        """Return a split with the assembled column `features`."""
        from pyspark.ml.feature import VectorAssembler

        frame, feature_names = self.read_columns(spark, split)
        return VectorAssembler(inputCols=feature_names, outputCol="features").transform(frame)


@dataclass(frozen=True)
class JoinedDataset(ParquetDataset):
    """The output of a join that keeps every row. Only Spark can compute it."""

    def read_frame(self, spark, split: str = "full", as_vector: bool = False):
        """Return a split, joined with a small table on a key derived from the first feature."""
        from pyspark.sql import functions as F

        frame = super().read_frame(spark, split)
        keyed = frame.withColumn("store", F.pmod(F.hash(F.col("features")[0]), _STORE_COUNT))
        stores = spark.range(_STORE_COUNT).selectExpr("int(id) AS store", "id % 7 AS region")
        return self.convert_features(keyed.join(stores, "store"), as_vector)


@dataclass(frozen=True)
class RemoteDataset:
    """A Delta table per split under `uri`, read as a table or as its Parquet files."""

    uri: str
    k: int
    file_format: str

    def read_frame(self, spark, split: str = "full"):
        """Return a split."""
        pattern = "/*.parquet" if self.file_format == "parquet" else ""
        return spark.read.format(self.file_format).load(f"{self.uri}/{split}{pattern}")


def _add_closed_rows(rows: np.ndarray) -> pa.Table:
    positions = np.arange(0, len(rows), 19)
    all_rows = np.insert(rows, positions, rows[positions], axis=0)
    is_closed = np.insert(np.zeros(len(rows), np.int8), positions, 1)
    columns = {f"x{index}": values for index, values in enumerate(all_rows.T)}
    return pa.table(columns | {"status": pa.array(["active", "closed"]).take(is_closed)})
