"""The execution plan: how the rows of a DataFrame are read, and how their blocks are cached.

`plan_execution` is the only function that selects a route. Every route yields the same values, so
the model does not depend on it. The Spark setting `centroidal.execution.route` restricts the
choice: `auto` allows every shortcut, and `spark` reads and caches through Spark only.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from enum import StrEnum
from functools import partial

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from centroidal.data.dataset import BlockDataset
from centroidal.errors import InputError
from centroidal.spark import compat, readers
from centroidal.spark.columns import (
    ColumnSelection,
    compute_batch_rows,
    fill_vector_indices,
    has_vectors,
    project_columns,
)
from centroidal.spark.connect_dataset import ConnectDataset
from centroidal.spark.file_cache import FileCachingDataset
from centroidal.spark.native_assembler import replace_assembler
from centroidal.spark.rdd_dataset import RddDataset
from centroidal.spark.session import (
    estimate_core_count,
    is_connect,
    is_local,
    read_setting,
    unwrap_executor_errors,
    use_driver_interpreter,
)

logger = logging.getLogger("centroidal")

ROUTE_SETTING = "centroidal.execution.route"
# spark-submit drops a --conf whose key does not start with "spark.".
_ROUTE_KEYS = (ROUTE_SETTING, f"spark.{ROUTE_SETTING}")


class ReadStrategy(StrEnum):
    """How rows become Arrow batches, in order of preference."""

    ARROW_SOURCE = "arrow_source"  # the DataFrame supplies its own batches
    DRIVER = "driver"  # a small input is collected to the driver
    DIRECT_PARQUET = "direct_parquet"  # Python workers read the Parquet files
    SPARK_ARROW = "spark_arrow"  # the JVM converts rows to an RDD of Arrow batches
    MAP_IN_ARROW = "map_in_arrow"  # classic Spark that does not expose that RDD
    CONNECT = "connect"  # mapInArrow on Spark Connect


class CacheStrategy(StrEnum):
    """Where blocks are stored between passes."""

    DRIVER_MEMORY = "driver_memory"
    SPILL_FILES = "spill_files"  # files on the executors, which the Python workers read directly
    RDD = "rdd"  # RDD.persist(DISK_ONLY)
    DATAFRAME = "dataframe"  # DataFrame.persist()
    NONE = "none"  # persist failed, so each pass reads the source


type Reader = Callable[[], AbstractContextManager[BlockDataset | None]]
"""Opens a dataset of Arrow batches. It yields None if its strategy does not apply to the input."""


class ArrowSource(ABC):
    """A DataFrame whose string columns Python can read without the JVM's conversion to Arrow."""

    @abstractmethod
    def open_batches(self, columns: Mapping[str, str]) -> AbstractContextManager[BlockDataset]:
        """Return batches that have each column in `columns.values()` under its key."""


class ExecutionPlan:
    """The candidate readers of one DataFrame and, once it is opened, the route that was taken.

    Some strategies depend on the data, such as the row count or the Parquet footers, so the first
    applicable candidate is determined when the plan is opened.
    """

    def __init__(self, spark: SparkSession, candidates: Mapping[ReadStrategy, Reader]) -> None:
        self._spark = spark
        self._candidates = candidates
        self.read_strategy: ReadStrategy | None = None
        self.cache_strategy: CacheStrategy | None = None

    @contextmanager
    def open_batches(self, log_level: int = logging.INFO) -> Iterator[BlockDataset]:
        """Log the route and yield the Arrow batches.

        Inside the context, an `InputError` on an executor is raised as an `InputError`.
        """
        with unwrap_executor_errors(), use_driver_interpreter(self._spark):
            for strategy, open_reader in self._candidates.items():
                with open_reader() as dataset:
                    if dataset is None:
                        continue
                    self.read_strategy = strategy
                    dataset = self._configure_cache(dataset)
                    logger.log(
                        log_level,
                        "Execution route: read=%(read)s, cache=%(cache)s",
                        self.describe(),
                    )
                    yield dataset
                    return

    def describe(self) -> dict[str, str]:
        """Return the route as `{"read": ..., "cache": ...}`. The plan must have been opened."""
        if self.read_strategy is None or self.cache_strategy is None:
            raise RuntimeError("The route is unknown until open_batches() has been entered.")
        return {"read": self.read_strategy.value, "cache": self.cache_strategy.value}

    def _configure_cache(self, dataset: BlockDataset) -> BlockDataset:
        """Return `dataset` with the fastest permitted cache, and record that strategy."""
        if isinstance(dataset, FileCachingDataset):  # an `ArrowSource` that has a plan of its own
            dataset = dataset.dataset
        uses_files = _allows_spill_files(self._spark)
        if isinstance(dataset, ConnectDataset):
            spark_strategy = CacheStrategy.DATAFRAME
            dataset = replace(
                dataset, on_persist_failure=self._create_cache_recorder(CacheStrategy.NONE)
            )
        elif isinstance(dataset, RddDataset):
            spark_strategy = CacheStrategy.RDD
            if uses_files and is_local(self._spark):
                directory = compat.get_temp_directory(self._spark.sparkContext)
                dataset = replace(dataset, spill_directory=directory)
        else:
            self.cache_strategy = CacheStrategy.DRIVER_MEMORY
            return dataset
        if not uses_files:
            self.cache_strategy = spark_strategy
            return dataset
        self.cache_strategy = CacheStrategy.SPILL_FILES
        core_count = estimate_core_count(self._spark)
        return FileCachingDataset(dataset, core_count, self._create_cache_recorder(spark_strategy))

    def _create_cache_recorder(self, strategy: CacheStrategy) -> Callable[[], None]:
        return partial(setattr, self, "cache_strategy", strategy)


def allows_shortcuts(spark: SparkSession) -> bool:
    """Return whether `centroidal.execution.route` allows reading or caching outside Spark."""
    for key in _ROUTE_KEYS:
        if not (route := read_setting(spark, key)):
            continue
        if route not in ("auto", "spark"):
            raise InputError(f"The Spark setting {key} must be 'auto' or 'spark', not {route!r}.")
        return route == "auto"
    return True


def plan_execution(
    frame: DataFrame,
    selection: ColumnSelection,
    max_local_rows: int | None = None,
    in_order: bool = False,
) -> ExecutionPlan:
    """Plan how to read the selected columns of `frame`. No Spark job is started.

    Args:
        frame: A batch DataFrame.
        selection: The columns to read. See `project_columns` for their names in the batches.
        max_local_rows: The maximum row count that may be collected to the driver.
        in_order: Whether to preserve row order. Each task then reads exactly one partition of
            `frame`, or a single driver thread reads all of them.
    """
    if frame.isStreaming:
        raise InputError(
            "A streaming DataFrame can be transformed, but not fitted or scored as a whole."
        )
    spark = frame.sparkSession
    if (
        isinstance(frame, ArrowSource)
        and not selection.include_positions
        and allows_shortcuts(spark)
    ):
        reader = partial(frame.open_batches, selection.get_source_names())
        return ExecutionPlan(spark, {ReadStrategy.ARROW_SOURCE: reader})
    projection = project_columns(frame, selection)
    return plan_frame_execution(projection, len(projection.columns), max_local_rows, in_order)


def plan_frame_execution(
    frame: DataFrame, values_per_row: int, max_local_rows: int | None, in_order: bool
) -> ExecutionPlan:
    """Plan how to read all columns of `frame`. `values_per_row` determines the batch size."""
    spark = frame.sparkSession
    use_shortcuts = allows_shortcuts(spark)
    batch_row_count = compute_batch_rows(frame, values_per_row)

    def open_map_in_arrow() -> AbstractContextManager[BlockDataset]:
        if isinstance(frame.schema[0].dataType, StructType):
            filled_frame = frame.withColumn("f0", fill_vector_indices(frame["f0"]))
            return nullcontext(ConnectDataset(filled_frame, batch_row_count))
        return nullcontext(ConnectDataset(frame, batch_row_count))

    if is_connect(spark):
        return ExecutionPlan(spark, {ReadStrategy.CONNECT: open_map_in_arrow})

    size_bytes = compat.estimate_size_bytes(frame)
    candidates: dict[ReadStrategy, Reader] = {}
    if use_shortcuts and size_bytes <= readers.MAX_COLLECTED_BYTES:
        candidates[ReadStrategy.DRIVER] = lambda: nullcontext(
            readers.collect_to_driver(frame, values_per_row, max_local_rows, in_order)
        )
    if use_shortcuts and not in_order:
        candidates[ReadStrategy.DIRECT_PARQUET] = lambda: nullcontext(
            readers.read_parquet_directly(frame, size_bytes)
        )
    candidates[ReadStrategy.SPARK_ARROW] = lambda: readers.open_spark_arrow_batches(
        replace_assembler(frame) if use_shortcuts and has_vectors(frame) else frame,
        batch_row_count,
        size_bytes,
        in_order=in_order,
    )
    candidates[ReadStrategy.MAP_IN_ARROW] = open_map_in_arrow
    return ExecutionPlan(spark, candidates)


def open_arrow_batches(
    frame: DataFrame,
    selection: ColumnSelection,
    max_local_rows: int | None = None,
    in_order: bool = False,
) -> AbstractContextManager[BlockDataset]:
    """Open the plan of `plan_execution` for a caller that does not report the route."""
    return plan_execution(frame, selection, max_local_rows, in_order).open_batches(logging.DEBUG)


def _allows_spill_files(spark: SparkSession) -> bool:
    """Spill files are not encrypted, so Spark's I/O encryption disables them."""
    encryption_setting = read_setting(spark, "spark.io.encryption.enabled", "false")
    return allows_shortcuts(spark) and encryption_setting == "false"
