"""The read strategies of classic Spark. Each returns None if it does not apply to the input."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from pyspark.sql import DataFrame

from centroidal.data.dataset import LocalDataset
from centroidal.spark import compat, worker
from centroidal.spark.columns import has_vectors
from centroidal.spark.direct import UnsupportedScanError
from centroidal.spark.direct.footers import RowGroup
from centroidal.spark.direct.parquet import plan_parquet_scan
from centroidal.spark.rdd_dataset import RddDataset
from centroidal.spark.session import is_local_master, set_job_description, set_job_properties

if TYPE_CHECKING:
    from pyspark import SparkContext

logger = logging.getLogger("centroidal")

MAX_COLLECTED_BYTES = 2 << 20  # by Spark's size estimate
_MAX_COLLECTED_VALUES = 1 << 22
_MIN_REPARTITIONED_BYTES = 256 << 10
_MAX_TASK_BYTES = 512 << 20


def collect_to_driver(
    frame: DataFrame, values_per_row: int, max_row_count: int | None, in_order: bool
) -> LocalDataset | None:
    """Collect a small `frame`, which avoids the startup time of Python workers."""
    if has_vectors(frame):  # the schema does not give their length
        return None
    row_limit = min(_MAX_COLLECTED_VALUES // values_per_row, max_row_count or _MAX_COLLECTED_VALUES)
    with set_job_description(frame.sparkSession.sparkContext, "read"):
        batches = compat.collect_arrow_batches(frame.limit(row_limit + 1))
    if sum(map(len, batches)) > row_limit:
        return None
    return LocalDataset([batches], chain.from_iterable) if in_order else LocalDataset(batches)


def read_parquet_directly(frame: DataFrame, size_bytes: int) -> RddDataset | None:
    """Let the Python workers read Parquet files that have a row group for every core."""
    context = frame.sparkSession.sparkContext
    try:
        scan, row_groups = plan_parquet_scan(frame)
        if len(row_groups) < context.defaultParallelism:
            raise UnsupportedScanError("there are fewer row groups than cores")
    except UnsupportedScanError as reason:
        logger.debug("Spark reads the rows, because %s", reason)
        return None
    task_count = _compute_task_count(context, size_bytes, len(row_groups))
    tasks = context.parallelize(_distribute_row_groups(row_groups, task_count), task_count)
    return RddDataset(tasks.flatMap(iter), (scan,))


@contextmanager
def open_spark_arrow_batches(
    frame: DataFrame,
    batch_row_count: int,
    size_bytes: int,
    *,
    in_order: bool,
) -> Iterator[RddDataset | None]:
    """Yield the batches of Spark's own row-to-Arrow conversion.

    This is twice as fast as mapInArrow, which also converts the function's output back to rows.
    """
    spark = frame.sparkSession
    context = spark.sparkContext
    # SQL jobs propagate the session's settings to the executors. RDD jobs need them as properties.
    sql_settings = {
        key: value for key, value in spark.conf.getAll.items() if key.startswith("spark.sql.")
    }
    with set_job_properties(context, sql_settings):
        java_rdd = compat.to_arrow_batch_rdd(frame, batch_row_count)
        if java_rdd is None:
            yield None
            return
        if not in_order or java_rdd.getNumPartitions() == 0:
            java_rdd = _rebalance_partitions(java_rdd, context, size_bytes)
        yield RddDataset(
            compat.wrap_bytes_rdd(java_rdd, context),
            (
                partial(
                    worker.deserialize_arrow_batches, compat.convert_to_arrow_schema(frame.schema)
                ),
            ),
        )


def _distribute_row_groups(row_groups: list[RowGroup], task_count: int) -> list[list[RowGroup]]:
    """Assign row groups to tasks in snake order, largest first, to balance the row counts."""
    ranked = sorted(row_groups, key=lambda row_group: -row_group.row_count)
    period = 2 * task_count
    return [
        ranked[task_index::period] + ranked[period - 1 - task_index :: period]
        for task_index in range(task_count)
    ]


def _rebalance_partitions(
    java_rdd: compat.JavaObject, context: SparkContext, size_bytes: int
) -> compat.JavaObject:
    partition_count = java_rdd.getNumPartitions()
    core_count = context.defaultParallelism
    if partition_count < core_count and size_bytes > _MIN_REPARTITIONED_BYTES:  # one gzip file
        return java_rdd.repartition(core_count)
    if partition_count == 0:
        return java_rdd.repartition(1)
    task_count = _compute_task_count(context, size_bytes, partition_count)
    return java_rdd.coalesce(task_count) if task_count < partition_count else java_rdd


def _compute_task_count(context: SparkContext, size_bytes: int, split_count: int) -> int:
    """Return the smallest task count that uses every core.

    In every pass, each task adds scheduling overhead and one partial result.
    """
    if context.getConf().get("spark.dynamicAllocation.enabled", "false").lower() == "true":
        return split_count
    core_count = int(context.defaultParallelism)
    min_tasks_per_core = 1 if is_local_master(context.master) else 2
    tasks_per_core = max(min_tasks_per_core, -(-size_bytes // (core_count * _MAX_TASK_BYTES)))
    return min(split_count, core_count * tasks_per_core)
