"""`load_predictor`: prediction from a saved model, without Spark or Java."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from centroidal.cluster.groups.model import Model, list_models
from centroidal.cluster.model import FittedModel
from centroidal.data.dataset import LocalDataset
from centroidal.data.schema import FeatureColumn, find_invalid_values
from centroidal.errors import InputError
from centroidal.kernels.matrix import Array
from centroidal.serialization.model_format import decode_model
from centroidal.serving.batch import BatchPredictor, create_batch_predictor
from centroidal.serving.loading import read_saved_model
from centroidal.serving.rows import convert_rows
from centroidal.serving.sql.export import export_sql
from centroidal.settings import PARAMS, Settings

_CHUNK_VALUES = 1 << 18  # a chunk stays in the per-core cache between validation and search
_MIN_CHUNK_ROWS = 1024
_CHUNK_ROWS_PER_GROUP = 256  # each group in a chunk has a fixed cost


class Predictor:
    """A fitted model that labels rows in memory. `load_predictor` returns one.

    Its labels equal those of the model's `transform`. It can be pickled, and used from several
    threads. The methods take `rows` in any of these forms:

    - a pandas DataFrame, an Arrow table, a dict of columns or a list of dicts, read by name;
    - a 2-D NumPy or SciPy array or a list of lists, read in the order of `inputColumns`.

    A pandas or Arrow timestamp without a time zone is UTC.
    """

    def __init__(self, model: Model, settings: Settings) -> None:
        self._batch_predictor = create_batch_predictor(model, settings)

    @property
    def inputColumns(self) -> list[str]:
        """The columns that the model reads: the features, then any `groupCol`."""
        return [column.name for column in self._batch_predictor.input_columns]

    def predict(self, rows: Any) -> NDArray[np.int32]:
        """Return the cluster id of each row.

        Parameters
        ----------
        rows : array, DataFrame, table or list
            The rows to label.

        Returns
        -------
        numpy.ndarray
            Shape (row_count,), with -1 for an invalid row or an unseen group. If the model's
            `missing` is "error", an invalid row raises `InputError`.
        """
        settings = Settings(missing=self._batch_predictor.settings.missing)
        predictor = replace(self._batch_predictor, settings=settings)
        model = predictor.fitted_model
        if not (isinstance(model, FittedModel) and _is_raw_matrix(model, rows)):
            return _predict_labels(predictor, rows)
        chunk_size = _compute_chunk_size(model)
        chunks = [rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size)]
        return np.concatenate(
            LocalDataset([]).map_items(partial(_predict_raw_chunk, predictor, model), chunks)
        )

    def transform(self, rows: Any) -> pa.Table:
        """Return the output columns of each row.

        Parameters
        ----------
        rows : array, DataFrame, table or list
            The rows to label.

        Returns
        -------
        pyarrow.Table
            The columns `cluster` and `distance`, then the model's other output columns under
            their names. All are null for an invalid row or an unseen group.
        """
        predictor = self._batch_predictor
        settings = replace(predictor.settings, prediction_col="cluster", distance_col="distance")
        return _predict_table(replace(predictor, settings=settings), rows)

    def toSql(self, dialect: str = "spark") -> str:
        """Return one SQL expression for the cluster id, as the model's `toSql` does.

        Parameters
        ----------
        dialect : str, default "spark"
            "spark", "duckdb" or "postgres".
        """
        return export_sql(self._batch_predictor, dialect)

    def __repr__(self) -> str:
        cluster_count = len(self._batch_predictor.fitted_model.ids)
        return f"Predictor: clusters={cluster_count}, inputColumns={self.inputColumns}"


def load_predictor(path: str | os.PathLike[str], filesystem: Any = None) -> Predictor:
    """Load a model for prediction without Spark. This needs no Java and does not import pyspark.

    Parameters
    ----------
    path : str or path
        A saved model, a run directory, or the `--output` of a fit, whose published run is loaded.
        A local path, or a URI that `pyarrow.fs` supports, such as `s3://bucket/segments`.
    filesystem : pyarrow.fs.FileSystem, optional
        The file system that holds `path`, for example with explicit credentials.

    Returns
    -------
    Predictor
        The model. `InputError` is raised if it is missing or corrupt.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from centroidal import KMeans, load_predictor
    >>> df = spark.createDataFrame([(0,), (1,), (2,), (10,)], ["x"])
    >>> with TemporaryDirectory() as directory:
    ...     KMeans(k=2, inputCols=["x"]).fit(df).save(f"file:{directory}/model")
    ...     predictor = load_predictor(f"{directory}/model")
    >>> predictor.predict([{"x": 9}, {"x": 3}, {"x": None}]).tolist()
    [1, 0, -1]
    """
    stage = read_saved_model(path, filesystem)
    params = stage.metadata["defaultParamMap"] | stage.metadata["paramMap"]
    values = {PARAMS[name].field: value for name, value in params.items() if name in PARAMS}
    return Predictor(decode_model(stage.metadata["clustering"], stage.table), Settings(**values))


def _predict_labels(predictor: BatchPredictor, rows: Any) -> NDArray[np.int32]:
    return np.array(_predict_table(predictor, rows).column(0).fill_null(-1), np.int32)


def _is_raw_matrix(model: FittedModel, rows: Any) -> bool:
    """Return whether `rows` is a non-empty float matrix in which no column needs parsing."""
    schema = model.feature_schema
    return (
        type(rows) is np.ndarray
        and rows.dtype in (np.float32, np.float64)
        and rows.shape[1:] == (model.preprocessor.feature_count,)
        and len(rows) > 0
        and not (schema.has_categories or schema.null_values)
    )


def _predict_raw_chunk(predictor: BatchPredictor, model: FittedModel, values: Array) -> Array:
    """Label a chunk in place, without the copies that a conversion to Arrow makes."""
    if find_invalid_values(values) is None:
        cluster_ids, _ = model.predict_matrix(values)
        if cluster_ids.min() >= 0:
            return cluster_ids
    return _predict_labels(predictor, values)


def _compute_chunk_size(model: Model) -> int:
    models = list_models(model)
    return max(
        _CHUNK_VALUES // models[0].preprocessor.feature_count,
        _MIN_CHUNK_ROWS,
        _CHUNK_ROWS_PER_GROUP * len(models),
    )


def _predict_table(predictor: BatchPredictor, rows: Any) -> pa.Table:
    """Predict chunks of `rows` on all cores. A single chunk runs on the calling thread."""
    model = predictor.fitted_model
    is_matrix = getattr(rows, "ndim", 0) == 2 and hasattr(rows, "dtype")
    if is_matrix and isinstance(model, FittedModel):
        feature_count = model.preprocessor.feature_count
        if rows.shape[1] != feature_count:
            raise InputError(
                f"The model has {feature_count} features, and the array has shape {rows.shape}."
            )
    arrays = convert_rows(rows, predictor.input_columns)
    for column, array in zip(predictor.input_columns, arrays, strict=True):
        _validate_type(column, array.type)
    table = pa.table(arrays, names=[str(index) for index in range(len(arrays))])
    chunk_size = _compute_chunk_size(model)
    chunks = [table.slice(start, chunk_size) for start in range(0, len(table), chunk_size)]
    batches = LocalDataset([]).map_items(partial(_predict_chunk, predictor), chunks)
    return pa.Table.from_batches(batches, predictor.output_schema)


def _predict_chunk(predictor: BatchPredictor, chunk: pa.Table) -> pa.RecordBatch:
    arrays = [
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for column in chunk.columns
    ]
    return pa.record_batch(predictor.predict_columns(arrays), schema=predictor.output_schema)


def _validate_type(column: FeatureColumn, arrow_type: pa.DataType) -> None:
    is_vector = pa.types.is_nested(arrow_type)
    if pa.types.is_struct(arrow_type) and "values" not in arrow_type.names:
        expected = "a vector" if column.logical_type == "vector" else "scalar"
    elif is_vector != (column.logical_type == "vector") and not pa.types.is_null(arrow_type):
        expected = "scalar" if is_vector else "a vector"
    else:
        return
    raise InputError(f"The column {column.name!r} must be {expected}, and has type {arrow_type}.")
