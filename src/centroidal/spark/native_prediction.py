"""Labeling rows in Spark's generated code, for small Euclidean models.

Sending a row to Python costs about as much as 400 squared differences in the JVM. The operations
are those of the float64 recheck in `kernels.screening`, in its order, so the labels are the same.

The JVM does not compile a method above 8,000 bytes, and then runs it about 30 times slower. Spark
puts a whole stage into one method, except for common subexpressions. So the form of the
expressions matters, and `tests/spark/test_transform.py` checks the method sizes.
"""

import uuid

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from centroidal.cluster.model import FittedModel
from centroidal.data.schema import MAX_ABSOLUTE_VALUE
from centroidal.serving.batch import BatchPredictor
from centroidal.spark.columns import (
    build_feature_expressions,
    find_field,
    get_logical_type,
    is_vector_udt_column,
    to_dense_array,
)
from centroidal.spark.session import read_setting

_MAX_TERM_COUNT = 400  # k x feature_count
_SUBEXPRESSION_SETTING = "spark.sql.subexpressionElimination.enabled"
# One 0 for each row. The operators after a generator are compiled as a separate method.
_ZERO_GENERATOR = "explode_outer(array(0))"
_MAX_K = 32
_MAX_FEATURE_COUNT = 32


def supports_native_prediction(frame: DataFrame, predictor: BatchPredictor) -> bool:
    """Return whether the only output is the nearest center of at most scaled, numeric values."""
    model = predictor.fitted_model
    # A subclass, such as the model of `summary.predictions` under size limits, has other labels.
    if type(model) is not FittedModel or len(predictor.output_schema) > 1:
        return False
    preprocessor = model.preprocessor
    k, feature_count = model.centers.shape
    other_steps = (
        *(model.offsets, preprocessor.used_columns, preprocessor.fill_values),
        *(preprocessor.category_counts, preprocessor.log_mask),
    )
    return (
        preprocessor.distance.name == "euclidean"
        and 1 < k <= _MAX_K
        and feature_count <= min(_MAX_FEATURE_COUNT, _MAX_TERM_COUNT // k)
        and all(step is None for step in other_steps)
        and predictor.settings.missing == "skip"
        and not model.feature_schema.null_values
        and all(
            column.logical_type in ("number", "vector")
            and get_logical_type(find_field(frame, source.name)[1].dataType) == column.logical_type
            for column, source in zip(
                model.feature_schema.columns, predictor.input_columns, strict=True
            )
        )
        and read_setting(frame.sparkSession, _SUBEXPRESSION_SETTING, "true") == "true"
    )


def add_native_prediction(
    frame: DataFrame, predictor: BatchPredictor, follows_assembler: bool
) -> tuple[DataFrame, Column, list[str]]:
    """Return `frame` with temporary columns, the cluster id in it, and the temporary names."""
    model = predictor.fitted_model
    assert isinstance(model, FittedModel)
    prefix = f"centroidal_{uuid.uuid4().hex[:8]}_"
    feature_count = model.preprocessor.feature_count
    temporary_names: list[str] = []

    def bind_values(expressions: list[str]) -> list[str]:
        nonlocal frame
        names = [f"{prefix}{len(temporary_names) + index}" for index in range(len(expressions))]
        temporary_names.extend(names)
        frame = frame.selectExpr("*", *map("{} AS {}".format, expressions, names, strict=True))
        return names

    inputs = build_feature_expressions(frame, predictor.input_columns)
    conditions = []
    if model.feature_schema.is_vector:
        array = inputs[0]
        if is_vector_udt_column(frame, predictor.input_columns[0]):
            if follows_assembler:  # the JIT compiler stops inlining in one method for both
                bind_values([_ZERO_GENERATOR])
            temporary_names.append(array := f"{prefix}array")
            frame = frame.select("*", to_dense_array(F.expr(inputs[0]), feature_count).alias(array))
        inputs = [f"get({array}, {index})" for index in range(feature_count)]
        conditions = [f"size({array}) <=> {feature_count}"]
    # Without nulls, the code has no null checks. NaN is greater than any limit.
    values = bind_values([f"coalesce(double({sql}), double('NaN'))" for sql in inputs])
    conditions += [f"abs({value}) <= {MAX_ABSOLUTE_VALUE!r}D" for value in values]
    points = values
    if (scale := model.preprocessor.scale) is not None:
        shift = model.preprocessor.shift
        shifts = [0.0] * feature_count if shift is None else shift.tolist()
        template = "coalesce(({} - {!r}D) / {!r}D, 0D)"  # a division is nullable
        points = bind_values(
            list(map(template.format, values, shifts, scale.tolist(), strict=True))
        )
    order = model.center_index.order  # the first center wins a tie
    # The two factors are equal. If they were spelled alike, each would become a method.
    distances = ", ".join(
        " + ".join(f"({x} - {c!r}D) * ({x} + {-c!r}D)" for x, c in zip(points, center, strict=True))
        for center in model.centers[order].tolist()
    )
    # Each distance occurs twice, outside any conditional, and so becomes a method.
    position = f"int(array_position(array({distances}), least({distances})))"
    [valid_position] = bind_values([f"{position} * int({' AND '.join(conditions)})"])
    # The id depends on the generator's output, so the optimizer cannot copy the distances into a
    # later filter.
    [zero] = bind_values([_ZERO_GENERATOR])
    ids = ", ".join(map(str, model.ids[order].tolist()))
    return frame, F.expr(f"get(array(NULL, {ids}), {valid_position} + {zero})"), temporary_names
