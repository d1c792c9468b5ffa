"""Groups on Spark. Whole Arrow batches are shuffled, which is much faster than single rows."""

from dataclasses import dataclass

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from centroidal.cluster.groups.partitioning import LocalShuffler, Shuffler
from centroidal.data.column_names import quote_identifier
from centroidal.data.dataset import BlockDataset
from centroidal.data.groups import GroupColumn, GroupKey
from centroidal.spark.connect_dataset import ConnectDataset
from centroidal.spark.file_cache import FileCachingDataset
from centroidal.spark.rdd_dataset import RddDataset

MAX_LOCAL_ROWS = 20_000  # that the driver may read, since it handles one group at a time
_MIN_CONNECT_TASK_COUNT = 4  # Connect does not tell its number of cores


def create_shuffler(batches: BlockDataset) -> Shuffler:
    """Return the shuffler for a dataset of `ExecutionPlan.open_batches`."""
    dataset = _unwrap_dataset(batches)
    if isinstance(dataset, RddDataset):
        return _SparkShuffler(dataset.rdd.context.defaultParallelism)
    if isinstance(dataset, ConnectDataset):
        return _SparkShuffler(_MIN_CONNECT_TASK_COUNT)
    return LocalShuffler()


def select_group(group_column: GroupColumn, key: GroupKey, frame: DataFrame) -> DataFrame:
    """Return the rows of the training `frame` that are in the group `key`."""
    column = F.col(quote_identifier(group_column.name))
    if key is None:
        is_float = group_column.value_type == "float"
        return frame.where(column.isNull() | F.isnan(column) if is_float else column.isNull())
    if group_column.value_type == "string":
        return frame.where(column.cast("binary") == F.lit(key.encode()))  # under any collation
    text = f"{key}Z" if group_column.value_type == "timestamp" else key
    return frame.where(column == F.lit(text).cast(frame.schema[group_column.name].dataType))


def _unwrap_dataset(dataset: BlockDataset) -> BlockDataset:
    return dataset.dataset if isinstance(dataset, FileCachingDataset) else dataset


@dataclass(frozen=True)
class _SparkShuffler:
    min_task_count: int

    def get_task_count(self, partition_count: int) -> int:
        return max(self.min_task_count, partition_count)  # dynamic allocation may add cores

    def shuffle_batches(self, pairs: BlockDataset, partition_count: int) -> BlockDataset:
        dataset = _unwrap_dataset(pairs)
        assert isinstance(dataset, RddDataset | ConnectDataset)
        return dataset.shuffle_items(partition_count)
