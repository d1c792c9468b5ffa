"""Every use of private Spark API, behind small typed functions.

Vendor forks of Spark remove or restrict private members. The accessors in the first section raise
in that case, and callers with a public alternative wrap them in `suppress_missing_api`. The
functions in the second section have a public fallback, or return None so that the caller uses one.

pyspark and py4j are imported lazily, because the command line imports this module for `--help`.
"""

import inspect
import json
import re
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark import RDD, SparkContext
    from pyspark.sql import Column, DataFrame, SparkSession
    from pyspark.sql.types import StructType

type JavaObject = Any
"""A py4j proxy. Its members are resolved at run time."""

# py4j reports a missing or blocked member only in the text of a plain Py4JError.
_MISSING_MEMBER_MARKERS = ("does not exist", "Py4JSecurityException")
# In the text of a plan. An unknown size is printed in EiB.
_SOURCE_SIZE_PATTERN = re.compile(r"Relation.*sizeInBytes=([\d.]+) ([KMGT])iB")


@contextmanager
def suppress_missing_api() -> Iterator[None]:
    """Exit the block if a Python or JVM member is missing or blocked. Other errors propagate."""
    from py4j.protocol import Py4JError

    try:
        yield
    except AttributeError:
        pass
    except Py4JError as error:
        is_missing_member = type(error) is Py4JError and any(
            marker in str(error) for marker in _MISSING_MEMBER_MARKERS
        )
        if not is_missing_member:
            raise


# Accessors for classic Spark


def get_jvm(spark: SparkSession) -> JavaObject:
    """Return the py4j view of the driver's JVM."""
    return spark._jvm


def get_java_class(spark: SparkSession, name: str) -> JavaObject:
    """Return the JVM class with the fully qualified `name`, in one py4j round trip."""
    return getattr(get_jvm(spark), name)


def get_gateway(spark: SparkSession) -> JavaObject:
    """Return the py4j gateway of `spark`."""
    return spark.sparkContext._gateway


def get_java_session(spark: SparkSession) -> JavaObject:
    """Return the JVM `SparkSession` behind `spark`."""
    return spark._jsparkSession


def get_hadoop_conf(spark: SparkSession) -> JavaObject:
    """Return a new Hadoop `Configuration` that includes the session's settings."""
    return get_java_session(spark).sessionState().newHadoopConf()


def get_sql_conf(spark: SparkSession) -> JavaObject:
    """Return the session's `SQLConf`."""
    return get_java_session(spark).sessionState().conf()


def get_sql_parser(spark: SparkSession) -> JavaObject:
    """Return the session's Catalyst `ParserInterface`."""
    return get_java_session(spark).sessionState().sqlParser()


def clone_session(spark: SparkSession) -> SparkSession:
    """Return a session with a copy of the settings and temporary views of `spark`."""
    from pyspark.sql import SparkSession

    return SparkSession(spark.sparkContext, get_java_session(spark).cloneSession())


def get_java_frame(frame: DataFrame) -> JavaObject:
    """Return the JVM `Dataset` behind `frame`."""
    return frame._jdf


def get_optimized_plan(frame: DataFrame) -> JavaObject:
    """Return the optimized Catalyst `LogicalPlan` of `frame`."""
    return get_java_frame(frame).queryExecution().optimizedPlan()


def get_physical_plan(frame: DataFrame) -> JavaObject:
    """Return the `SparkPlan` of `frame`, before adaptive execution and code generation."""
    return get_java_frame(frame).queryExecution().sparkPlan()


def wrap_logical_plan(spark: SparkSession, plan: JavaObject) -> DataFrame:
    """Return the DataFrame of a Catalyst `LogicalPlan`."""
    from pyspark.sql import DataFrame

    dataset_class = get_java_class(spark, "org.apache.spark.sql.classic.Dataset")
    return DataFrame(dataset_class.ofRows(get_java_session(spark), plan), spark)


def wrap_expression(spark: SparkSession, expression: JavaObject) -> Column:
    """Return the Column of a Catalyst `Expression`."""
    from pyspark.sql import Column

    utilities = get_java_class(spark, "org.apache.spark.sql.classic.ExpressionUtils")
    return Column(utilities.column(expression))


def to_seq(spark: SparkSession, items: list[Any]) -> JavaObject:
    """Return `items` as a Scala `Seq`."""
    return get_java_class(spark, "org.apache.spark.api.python.PythonUtils").toSeq(items)


def parse_json(data_type: JavaObject) -> Any:
    """Return the JSON form of a JVM `DataType`, in one py4j round trip."""
    return json.loads(data_type.json())


def convert_to_arrow_schema(schema: StructType) -> pa.Schema:
    """Return the schema of Spark's own conversion to Arrow, with timestamps in UTC."""
    from pyspark.sql.pandas.types import to_arrow_schema

    accepts_timezone = "timezone" in inspect.signature(to_arrow_schema).parameters
    options: dict[str, Any] = {"timezone": "UTC"} if accepts_timezone else {}
    return to_arrow_schema(schema, **options)


def get_active_context() -> SparkContext | None:
    """Return the running `SparkContext` of this process, without creating one."""
    from pyspark import SparkContext

    return SparkContext._active_spark_context


def ensure_gateway(gateway: JavaObject | None = None) -> JavaObject:
    """Connect PySpark to a JVM, through `gateway` if given, and return the JVM view.

    An existing connection is reused. No `SparkContext` is created.
    """
    from pyspark import SparkContext

    SparkContext._ensure_initialized(gateway=gateway)
    return SparkContext._jvm


def find_spark_home() -> str:
    """Return `SPARK_HOME`, or else the directory of the installed pyspark distribution."""
    from pyspark.find_spark_home import _find_spark_home

    return str(_find_spark_home())


# Optimizations that have a fallback


def estimate_size_bytes(frame: DataFrame) -> int:
    """Return the optimizer's size estimate, or `sys.maxsize` if it is larger or unavailable.

    Joins multiply the estimates of their inputs, so an estimate can be arbitrarily large.
    """
    with suppress_missing_api():
        statistics = get_optimized_plan(frame).stats()
        with suppress(ValueError):  # more digits than Python converts to an int
            return min(int(str(statistics.sizeInBytes())), sys.maxsize)
    return sys.maxsize


def estimate_source_bytes(frame: DataFrame) -> float:
    """Return the size of the largest source of `frame` whose size is known, or else 0."""
    sizes = [0.0]
    with suppress_missing_api():
        if hasattr(type(frame), "_explain_string"):  # Spark Connect
            plan_text = frame._explain_string(mode="cost")  # type: ignore[operator]
        else:
            plan_text = get_java_frame(frame).queryExecution().stringWithStats()
        sizes += [
            float(number) * 1024 ** " KMGT".index(prefix)
            for number, prefix in _SOURCE_SIZE_PATTERN.findall(plan_text)
        ]
    return max(sizes)


def collect_arrow_batches(frame: DataFrame) -> list[pa.RecordBatch]:
    """Collect `frame` to the driver, without the schema cast of `toArrow` where possible."""
    with suppress_missing_api():
        return list(frame._collect_as_arrow())  # type: ignore[operator]
    return list(frame.toArrow().to_batches())


def to_arrow_batch_rdd(frame: DataFrame, batch_row_count: int) -> JavaObject | None:
    """Return a `JavaRDD` of serialized Arrow batches, or None if Spark does not expose one.

    A cloned session does the conversion, so that the caller's batch size setting is unchanged.
    """
    spark = frame.sparkSession
    with suppress_missing_api():
        java_frame = get_java_frame(frame)
        session = get_java_session(spark).cloneSession()
        session.conf().set("spark.sql.execution.arrow.maxRecordsPerBatch", str(batch_row_count))
        session.conf().set("spark.sql.execution.arrow.useLargeVarTypes", "false")
        no_rows = get_java_class(spark, "java.util.ArrayList")()
        template = session.createDataFrame(no_rows, java_frame.schema())
        return template.toArrowBatchRdd(java_frame.queryExecution().executedPlan()).toJavaRDD()
    return None


def wrap_bytes_rdd(java_rdd: JavaObject, context: SparkContext) -> RDD[bytes]:
    """Return a Python RDD that receives the byte arrays of `java_rdd` without deserialization."""
    from pyspark import RDD
    from pyspark.serializers import NoOpSerializer

    return RDD(java_rdd, context, NoOpSerializer())


def disable_pickling(rdd: RDD[bytes]) -> RDD[bytes]:
    """Return an RDD whose elements the JVM stores as raw bytes, or else `rdd` itself."""
    with suppress_missing_api():
        from pyspark import serializers

        return wrap_bytes_rdd(rdd._reserialize(serializers.NoOpSerializer())._jrdd, rdd.context)
    return rdd


def clear_pending_broadcasts(context: SparkContext) -> None:
    """Clear the broadcasts that PySpark would attach to this thread's next job.

    An interrupt during pickling leaves them registered, and a destroyed one fails that job.
    """
    with suppress_missing_api():
        context._pickled_broadcast_vars.clear()


def get_temp_directory(context: SparkContext) -> str | None:
    """Return the driver's directory under `spark.local.dir`, which Spark deletes on exit."""
    return getattr(context, "_temp_dir", None)


def get_python_executable(context: SparkContext) -> str | None:
    """Return the interpreter that runs new Python functions, or None if Spark hides it."""
    return getattr(context, "pythonExec", None)


def set_python_executable(context: SparkContext, executable: str) -> None:
    """Set the interpreter for Python functions that are created from now on."""
    context.pythonExec = executable


def enable_tcp_quickack() -> None:
    """Acknowledge the task header immediately, on the Python worker's socket to the JVM.

    The JVM delays a short input until the header is acknowledged, and Linux delays that ACK by
    40 ms. TCP_QUICKACK is not persistent. The socket is a local of `pyspark.daemon.worker`.
    """
    sockets: list[Any] = [
        frame.f_locals.get("sock")
        for frame, _ in traceback.walk_stack(None)
        if frame.f_code.co_name == "worker"
    ]
    with suppress(AttributeError, IndexError, OSError):  # another OS, worker type or socket family
        sockets[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


def get_jvm_stack_trace(error: BaseException) -> str:
    """Return the JVM's stack trace of a PySpark exception, or "" for any other exception."""
    return str(getattr(error, "_stackTrace", None) or "")
