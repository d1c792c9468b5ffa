"""Session type checks, settings scoped to a job, and translation of executor errors."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import Lock
from typing import TYPE_CHECKING, Any

from centroidal.errors import InputError
from centroidal.spark import compat

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_CONNECT_CORE_COUNT = 8
_MISSING_MODULE_PATTERN = re.compile(
    r"No module named '(centroidal|numba|numpy|pandas|pyarrow|scipy)"
)

# A stack of the interpreters that `use_driver_interpreter` replaced. Threads may exit in any
# order: each pops the newest entry, so the last one restores the caller's interpreter.
_replaced_executables: list[str] = []
_executable_lock = Lock()


def is_connect(spark: SparkSession) -> bool:
    """Return whether `spark` is a Spark Connect session."""
    return type(spark).__module__.startswith("pyspark.sql.connect")


def is_local_master(master: object) -> bool:
    """Return whether the master URL is `local` or `local[...]`, but not `local-cluster[...]`."""
    return str(master).partition("[")[0] == "local"


def is_local(spark: SparkSession) -> bool:
    """Return whether `spark` is a classic session whose only executor is the driver."""
    return not is_connect(spark) and is_local_master(spark.sparkContext.master)


def get_core_count(spark: SparkSession) -> int:
    """Return Spark's default parallelism."""
    if not is_connect(spark):
        return spark.sparkContext.defaultParallelism
    return count_partitions(spark.range(1 << 16))  # a range has that many


def count_partitions(frame: DataFrame) -> int:
    """Return the index of the last partition that has a row, plus 1. It runs a query."""
    partition_ids = frame.selectExpr("spark_partition_id() AS partition_id")
    return int(partition_ids.selectExpr("max(partition_id)").collect()[0][0] or 0) + 1


def describe_jobs(spark: SparkSession, label: str) -> AbstractContextManager[None]:
    """Apply `set_job_description` on classic Spark. Spark Connect has no job descriptions."""
    return nullcontext() if is_connect(spark) else set_job_description(spark.sparkContext, label)


def estimate_core_count(spark: SparkSession) -> int:
    """Return the number of tasks that run at once. A Connect client cannot see the executors."""
    return _CONNECT_CORE_COUNT if is_connect(spark) else spark.sparkContext.defaultParallelism


def read_setting(spark: SparkSession, key: str, default: str = "") -> str | None:
    """Return a setting in lowercase, or None if the platform hides it, as serverless ones do."""
    from pyspark.errors import PySparkException

    try:
        return str(spark.conf.get(key, default)).strip().lower()
    except PySparkException:
        return None


def set_job_description(context: Any, label: str) -> AbstractContextManager[None]:
    """Set the description that the Spark UI shows for jobs started inside the context."""
    return set_job_properties(context, {"spark.job.description": f"centroidal: {label}"})


@contextmanager
def set_job_properties(context: Any, properties: Mapping[str, str]) -> Iterator[None]:
    """Set local properties for this thread's jobs, and restore the previous values on exit."""
    previous_properties = {key: context.getLocalProperty(key) for key in properties}
    for key, value in properties.items():
        context.setLocalProperty(key, value)
    try:
        yield
    finally:
        for key, value in previous_properties.items():
            context.setLocalProperty(key, value)


@contextmanager
def use_driver_interpreter(spark: SparkSession) -> Iterator[None]:
    """In local mode, run functions created inside the context with `sys.executable`.

    `PYSPARK_PYTHON` takes precedence. Spark's default is the first python3 on the PATH, which
    lacks this package if a virtual environment is used without being activated.
    """
    if "PYSPARK_PYTHON" in os.environ or not is_local(spark):
        yield
        return
    context = spark.sparkContext
    with _executable_lock:
        previous_executable = compat.get_python_executable(context)
        if previous_executable is not None:
            _replaced_executables.append(previous_executable)
            compat.set_python_executable(context, sys.executable)
    try:
        yield
    finally:
        if previous_executable is not None:
            with _executable_lock:
                compat.set_python_executable(context, _replaced_executables.pop())


@contextmanager
def unwrap_executor_errors() -> Iterator[None]:
    """Raise an executor's `InputError` on the driver, without Spark's wrapper exception.

    A dependency that the executors cannot import is also reported as an `InputError`.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        error_text = str(error)
        if input_error := _parse_input_error(error_text):
            raise input_error from None
        if match := _MISSING_MODULE_PATTERN.search(error_text):
            raise InputError(
                f"The executors' Python cannot import {match[1]}. Install centroidal there, or ship"
                " an environment with --archives and point PYSPARK_PYTHON at it."
            ) from error
        raise


def _parse_input_error(error_text: str) -> InputError | None:
    """Rebuild the first `InputError`, or subclass of it, in a formatted traceback.

    Spark transfers only the text of a worker's exception. A subclass with its own constructor
    cannot be rebuilt from the message, so its nearest base class without one is used.
    """
    error_types = {
        f"{error_type.__module__}.{error_type.__qualname__}": error_type
        for error_type in _list_subclasses(InputError)
    }
    match = re.search(f"({'|'.join(map(re.escape, error_types))}): (.+)", error_text)
    if match is None:
        return None
    type_name, message = match.groups()
    for base in error_types[type_name].__mro__:
        if issubclass(base, InputError) and base.__init__ is ValueError.__init__:
            return base(message)
    return InputError(message)


def _list_subclasses(error_type: type[InputError]) -> Iterator[type[InputError]]:
    """Yield `error_type` and all of its direct and indirect subclasses."""
    yield error_type
    for subclass in error_type.__subclasses__():
        yield from _list_subclasses(subclass)
