"""Replacing a `VectorAssembler` in a plan by an equal expression that Spark compiles.

The assembler is a Scala UDF that boxes every value, and takes longer than finding the nearest
center. The replacement builds dense vectors itself, and calls the UDF for sparse and invalid rows.
"""

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from centroidal.spark import compat
from centroidal.spark.catalyst import AssemblerCall, iterate_seq, match_assembler
from centroidal.spark.compat import JavaObject

_MAX_PLAN_DEPTH = 16
# The replacement gains nothing at 32 inputs. At 90, its method is too large for the JIT compiler.
_MAX_INPUT_COUNT = 16
_EXPRESSIONS_PACKAGE = "org.apache.spark.sql.catalyst.expressions"


def replace_assembler(frame: DataFrame) -> DataFrame:
    """Return the same rows and columns, or `frame` itself if it has no uncached assembler."""
    spark = frame.sparkSession
    with compat.suppress_missing_api():
        # A new plan, since the lookup in Spark's cache is done only once for each.
        query = compat.get_java_frame(frame.select("*")).queryExecution()
        if _find_assembler(spark, query.withCachedData()) is None:
            return frame
        match = _find_assembler(spark, compat.get_java_frame(frame).queryExecution().analyzed())
        if match is None:
            return frame
        (*ancestors, project), assembler = match
        *expressions, alias = iterate_seq(project.projectList())
        vector = _build_vector(spark, project.child(), alias.child(), assembler)
        alias = alias.withNewChildren(compat.to_seq(spark, [vector]))  # the same id and metadata
        plan = project.copy(compat.to_seq(spark, [*expressions, alias]), project.child())
        for ancestor in reversed(ancestors):
            plan = ancestor.withNewChildren(compat.to_seq(spark, [plan]))
        return compat.wrap_logical_plan(spark, plan)
    return frame


def _find_assembler(
    spark: SparkSession, plan: JavaObject
) -> tuple[list[JavaObject], AssemblerCall] | None:
    """Return the chain of single-child operators down to an assembler's projection."""
    path = []
    for _ in range(_MAX_PLAN_DEPTH):
        path.append(plan)
        if plan.nodeName() == "Project":
            output = plan.projectList().lastOption()
            if output.isDefined() and output.get().nodeName() == "Alias":
                assembler = match_assembler(spark, output.get().child())
                if assembler and len(assembler.inputs) <= _MAX_INPUT_COUNT:
                    return path, assembler
        if plan.children().size() != 1 or plan.nodeName() == "View":
            break
        plan = plan.children().head()
    return None


def _build_vector(
    spark: SparkSession, child_plan: JavaObject, udf: JavaObject, assembler: AssemblerCall
) -> JavaObject:
    # Adding 0 turns -0 into 0, as the assembler does.
    values = F.array(*(compat.wrap_expression(spark, item) + 0.0 for item in assembler.inputs))
    # array_contains is null for an array that has a null and no match.
    is_dense = ~F.array_contains(values, float("nan")) & (
        ~F.array_contains(values, 0.0)
        | (F.size(F.array_remove(values, 0.0)) > assembler.max_sparse_count)
    )
    fields = [F.expr(sql) for sql in ("1Y", "CAST(NULL AS INT)", "CAST(NULL AS ARRAY<INT>)")]
    resolved = compat.wrap_logical_plan(spark, child_plan).select(
        is_dense, F.struct(*fields, values)
    )
    project_list = compat.get_java_frame(resolved).queryExecution().analyzed().projectList()
    condition, struct = (alias.child() for alias in iterate_seq(project_list))
    # No cast gives a struct a user-defined type, but the call of an identity method does.
    vector = compat.get_java_class(spark, f"{_EXPRESSIONS_PACKAGE}.objects.StaticInvoke")(
        compat.get_java_class(spark, "java.lang.Class").forName("java.util.Objects"),
        udf.dataType(),
        "requireNonNull",
        compat.to_seq(spark, [struct]),
        compat.to_seq(spark, []),  # inputTypes
        False,  # propagateNull
        True,  # returnNullable
        True,  # isDeterministic
        compat.get_java_class(spark, "scala.Option").empty(),  # scalarFunction
    )
    return compat.get_java_class(spark, f"{_EXPRESSIONS_PACKAGE}.If")(condition, vector, udf)
