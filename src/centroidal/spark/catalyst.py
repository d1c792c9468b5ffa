"""Inspecting Catalyst plans and expressions through py4j. Callers use `suppress_missing_api`."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from centroidal.spark import compat
from centroidal.spark.compat import JavaObject

_ASSEMBLER_CLASS = "org.apache.spark.ml.feature.VectorAssembler$"
# The class that defines array_to_vector, its only function that takes an array.
_ML_FUNCTIONS_CLASS = "org.apache.spark.sql.ml.InternalFunctionRegistration$"


class AssemblerCall(NamedTuple):
    """A `VectorAssembler` of scalar columns."""

    inputs: list[JavaObject]  # expressions of type double
    keeps_invalid: bool  # whether null and NaN become NaN, instead of an error
    max_sparse_count: int  # a row with up to this many nonzero values is a SparseVector


def iterate_seq(scala_seq: JavaObject) -> Iterator[JavaObject]:
    """Yield the items of a Scala collection."""
    iterator = scala_seq.iterator()
    for _ in range(scala_seq.size()):
        yield iterator.next()


def get_class_name(java_object: JavaObject) -> str:
    """Return the unqualified class name."""
    return str(java_object.getClass().getSimpleName())


def get_expression_id(named_expression: JavaObject) -> int:
    """Return the id that identifies a column throughout a plan."""
    return int(named_expression.exprId().id())


def match_assembler(spark: SparkSession, expression: JavaObject) -> AssemblerCall | None:
    """Return the call if `expression` is the UDF of a `VectorAssembler` of scalar columns."""
    if not _is_udf_of_class(expression, _ASSEMBLER_CLASS):
        return None
    struct = expression.children().head()
    fields = compat.parse_json(struct.dataType())["fields"]
    if struct.nodeName() != "CreateNamedStruct" or any(f["type"] != "double" for f in fields):
        return None
    function = expression.function()
    collections = compat.get_java_class(spark, "java.util.Collections")

    def assemble_row(value: float, value_count: int) -> JavaObject:
        row = compat.get_java_class(spark, "java.util.ArrayList")()
        row.addAll(collections.nCopies(value_count, value))
        row.addAll(collections.nCopies(len(fields) - value_count, 0.0))
        row_class = compat.get_java_class(spark, "org.apache.spark.sql.Row")
        return function.apply(row_class.fromSeq(compat.to_seq(spark, row)))

    # The function is probed: handleInvalid is private to its closure, and the threshold for a
    # sparse vector differs between Spark versions.
    try:
        keeps_invalid = assemble_row(math.nan, 1) is not None
    except Py4JJavaError, PySparkException:
        keeps_invalid = False
    min_dense_count = bisect_left(
        range(len(fields)),
        True,
        key=lambda count: get_class_name(assemble_row(1.0, count)) == "DenseVector",
    )
    return AssemblerCall(list(iterate_seq(struct.valExprs())), keeps_invalid, min_dense_count - 1)


def match_array_to_vector(expression: JavaObject) -> JavaObject | None:
    """Return the argument if `expression` is `array_to_vector` of floats or doubles."""
    if not _is_udf_of_class(expression, _ML_FUNCTIONS_CLASS):
        return None
    argument = expression.children().head()
    is_supported = argument.dataType().simpleString() in ("array<float>", "array<double>")
    return argument if is_supported else None


def _is_udf_of_class(expression: JavaObject, class_name: str) -> bool:
    return bool(
        expression.nodeName() == "ScalaUDF"
        and expression.function().getClass().getName().startswith(class_name)
    )
