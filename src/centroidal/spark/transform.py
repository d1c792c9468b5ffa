"""Adding the output columns of a model to a DataFrame.

Only the features are sent to Python, through a scalar UDF. The other columns stay in the JVM, so
they are unchanged whatever their names and types, and streaming DataFrames are supported. On large
inputs, a small Euclidean model needs no Python at all.
"""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas import functions as pandas_functions
from pyspark.sql.pandas.types import from_arrow_type

from centroidal.cluster.groups.model import list_models
from centroidal.data.vectors import VECTOR_TYPE
from centroidal.serving.batch import BatchPredictor, validate_output_columns
from centroidal.spark import compat, worker
from centroidal.spark.columns import (
    build_feature_expressions,
    fill_vector_indices,
    is_vector_udt_column,
    to_dense_array,
)
from centroidal.spark.execution import allows_shortcuts
from centroidal.spark.native_assembler import replace_assembler
from centroidal.spark.native_prediction import add_native_prediction, supports_native_prediction
from centroidal.spark.session import estimate_core_count, use_driver_interpreter
from centroidal.spark.shared_values import SharedValue, share_payload

MIN_NATIVE_BYTES = 64 << 20  # per core. Below it, planning and compiling cost more than they save
# Directly after a columnar scan, Spark 4.3 converts a UDF's rows back to columns, which is slow and
# fails on Vectors. This always-true filter separates the two, since the optimizer does not fold it.
# It references no column: after pushdown, that column's expression would be evaluated twice.
_BARRIER_PREDICATE = "elt(1, 'a', 'b') IS NOT NULL"


@dataclass(frozen=True)
class _PredictionFunction:
    """The UDF: returns the only output column, or a struct of all of them."""

    shared_predictor: SharedValue[BatchPredictor]

    def predict_arrow(self, *input_arrays: pa.Array) -> pa.Array:
        predictor = self.shared_predictor.value
        outputs = predictor.predict_columns(input_arrays)
        if next(self._batch_counter) == 0:
            worker.freeze_gc_objects()
        if len(outputs) == 1:
            return outputs[0]
        return pa.StructArray.from_arrays(outputs, fields=list(_get_result_type(predictor)))

    def predict_pandas(self, *input_series: Any) -> Any:
        """Return the pandas UDF's result. Spark before 4.1 has no Arrow UDFs."""
        result = self.predict_arrow(*map(_convert_from_pandas, input_series))
        if pa.types.is_struct(result.type):
            return pa.Table.from_struct_array(result).to_pandas()
        return result.to_pandas()

    @cached_property
    def _batch_counter(self) -> Iterator[int]:
        return count()


def add_prediction_columns(frame: DataFrame, predictor: BatchPredictor) -> DataFrame:
    """Return `frame` with the output columns of `predictor` appended."""
    validate_output_columns(frame.columns, predictor.settings)
    is_large = (
        not frame.isStreaming
        and allows_shortcuts(frame.sparkSession)
        and compat.estimate_source_bytes(frame.select("*"))
        >= MIN_NATIVE_BYTES * estimate_core_count(frame.sparkSession)
    )
    source = frame
    if is_large and is_vector_udt_column(frame, predictor.input_columns[0]):
        frame = replace_assembler(frame)
    has_assembler = frame is not source
    frame = _reject_input_file_name(frame)
    temporary_names: list[str] = []
    if is_large and supports_native_prediction(frame, predictor):
        frame, prediction, temporary_names = add_native_prediction(frame, predictor, has_assembler)
        other_outputs = []
    else:
        prediction, *other_outputs = _call_udf(frame, predictor, is_large)
        frame = frame.where(_BARRIER_PREDICATE)
    prediction_col, *other_names = predictor.output_schema.names
    attribute = {"type": "nominal", "num_vals": predictor.cluster_id_count}
    outputs = [prediction.alias(prediction_col, metadata={"ml_attr": attribute})]
    outputs += [output.alias(name) for output, name in zip(other_outputs, other_names, strict=True)]
    frame = frame.select("*", *outputs)  # on Connect, withColumns drops the metadata
    return frame.drop(*temporary_names) if temporary_names else frame


def _call_udf(frame: DataFrame, predictor: BatchPredictor, is_large: bool) -> list[Column]:
    inputs = [F.expr(sql) for sql in build_feature_expressions(frame, predictor.input_columns)]
    if is_vector_udt_column(frame, predictor.input_columns[0]):
        inputs[0] = _convert_vector(inputs[0], predictor, is_large)
    with use_driver_interpreter(frame.sparkSession):
        result: Column = _create_udf(frame.sparkSession, predictor)(*inputs)
    output_count = len(predictor.output_schema)
    return [result] if output_count == 1 else [result[f"output{i}"] for i in range(output_count)]


def _convert_vector(vector: Column, predictor: BatchPredictor, is_large: bool) -> Column:
    """Return a Vector's fields, or for a large input of a dense model, its values.

    Spark sends one array faster than the fields, but the conversion takes seconds to initialize.
    """
    preprocessors = [model.preprocessor for model in list_models(predictor.fitted_model)]
    is_dense = not any(preprocessor.is_sparse_input for preprocessor in preprocessors)
    # Under another setting, the error message has the size of a mismatched sparse Vector.
    if is_large and is_dense and predictor.settings.missing == "skip":
        return to_dense_array(vector, preprocessors[0].feature_count)
    return fill_vector_indices(F.unwrap_udt(vector))


def _get_result_type(predictor: BatchPredictor) -> pa.DataType:
    types = predictor.output_schema.types
    fields = [(f"output{index}", arrow_type) for index, arrow_type in enumerate(types)]
    return types[0] if len(types) == 1 else pa.struct(fields)


def _create_udf(spark: SparkSession, predictor: BatchPredictor) -> Any:
    return_type = from_arrow_type(_get_result_type(predictor))
    function = _PredictionFunction(share_payload(spark, pickle.dumps(predictor, protocol=5)))
    functions: Any = pandas_functions
    # Spark infers the UDF type from annotations, which the lambdas hide.
    if hasattr(functions, "arrow_udf"):
        return functions.arrow_udf(lambda *arrays: function.predict_arrow(*arrays), return_type)
    return functions.pandas_udf(lambda *series: function.predict_pandas(*series), return_type)


def _convert_from_pandas(values: Any) -> pa.Array:
    if values.ndim == 2:  # a DataFrame of a Vector's fields
        batch = pa.RecordBatch.from_pandas(values, pa.schema(VECTOR_TYPE), preserve_index=False)
        return batch.to_struct_array()
    return pa.array(values, from_pandas=True)


def _reject_input_file_name(frame: DataFrame) -> DataFrame:
    """Return the same rows in a plan on which a later `input_file_name()` fails analysis.

    A Python UDF reads one batch ahead, so that function would return a later row's file. Spark
    rejects it in a plan with two file sources. The optimizer removes the join with the empty one.
    """
    return frame.join(_create_empty_file_source(frame.sparkSession), F.lit(False), "left_anti")


@lru_cache(maxsize=1)  # Spark logs a warning for each read of an empty path list
def _create_empty_file_source(spark: SparkSession) -> DataFrame:
    return spark.read.schema("unused int").parquet().limit(0).select()
