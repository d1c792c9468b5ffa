"""The fitted models KMeansModel and KMedoidsModel."""

import math
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from pyspark.ml import Model
from pyspark.ml.linalg import SparseVector
from pyspark.ml.param import Param
from pyspark.sql import DataFrame, Row, SparkSession
from scipy import sparse

from centroidal.cluster.groups.model import (
    GroupedModel,
    get_auto_scaling,
    list_models,
    raise_next_id,
    shift_ids,
)
from centroidal.cluster.model import FittedModel
from centroidal.errors import InputError
from centroidal.kernels.matrix import to_dense
from centroidal.metrics.scorers import score_cost
from centroidal.ml.grouped_summary import GroupedSummary
from centroidal.ml.params import get_settings
from centroidal.ml.persistence import PersistableStage, read_stage
from centroidal.ml.scoring import bind_features, bind_group_column, score_dataset
from centroidal.ml.summary import Summary
from centroidal.serialization.model_format import decode_model, encode_model
from centroidal.serialization.stages import SerializedStage
from centroidal.serving.batch import BatchPredictor, create_batch_predictor
from centroidal.serving.rows import get_row_value
from centroidal.spark.transform import add_prediction_columns
lazy from centroidal.serving.sql.export import export_sql

_MAX_CLUSTER_ID = 2**31 - 1  # the prediction column has 32-bit integers
# The model and input of each DataFrame that `transform` returned. An evaluator gets only that.
_sources: WeakKeyDictionary[DataFrame, tuple[ClusterModel, DataFrame]] = WeakKeyDictionary()


class ClusterModel(Model, PersistableStage):
    """The base class of `KMeansModel` and `KMedoidsModel`.

    A model has the Params of its estimator, with `k`, `scaling` and the feature columns resolved.
    `transform(df)` returns every row and column of `df`, with `predictionCol` and, if it is set,
    `distanceCol` added. Both are null for an invalid row. `df` may be a stream.

    With `groupCol`, each list by cluster, such as `clusterIds` and `clusterCenters()`, has the
    clusters of all `groups` one after the other. `forGroup` returns the model of one group.

    Attributes
    ----------
    summary : Summary
        Statistics of the fit.
    hasSummary : bool
        Always True, also for a loaded model.
    """

    algorithm: ClassVar[str]
    hasSummary = True
    summary: Summary
    prediction_model: FittedModel | GroupedModel  # internal, and independent of Spark

    @property
    def fitted_model(self) -> FittedModel:
        """Internal: the centers and preprocessing of a model without groups."""
        if isinstance(self.prediction_model, GroupedModel):
            raise InputError(
                "The model was fitted with groupCol, and this differs between its groups. Use the"
                " model of one group, model.forGroup(value)."
            )
        return self.prediction_model

    @fitted_model.setter
    def fitted_model(self, model: FittedModel) -> None:
        self.prediction_model = model

    @property
    def groups(self) -> list[Any] | None:
        """The values of `groupCol`, ascending and with None last. None without `groupCol`."""
        model = self.prediction_model
        if not isinstance(model, GroupedModel):
            return None
        return [model.group_column.parse_key(key) for key in model.keys]

    @property
    def clusterIds(self) -> list[int]:
        """The cluster ids, in the order of `clusterCenters()`."""
        return list(self.prediction_model.ids.tolist())

    @property
    def nextId(self) -> int:
        """The id that a warm start from this model assigns to its first new cluster."""
        return self.prediction_model.next_id

    @property
    def clusterOffsets(self) -> list[float]:
        """What `transform` adds to each cluster's cost. All are 0 unless a size limit binds."""
        return [
            offset
            for model in list_models(self.prediction_model)
            for offset in (
                [0.0] * len(model.ids) if model.offsets is None else model.offsets.tolist()
            )
        ]

    @property
    def fixedClusterIds(self) -> list[int]:
        """The ids of the clusters whose centers are `fixedCenters`."""
        return [
            cluster_id
            for model in list_models(self.prediction_model)
            if model.is_fixed is not None
            for cluster_id in model.ids[model.is_fixed].tolist()
        ]

    @property
    def outlierThreshold(self) -> float | None:
        """The distance beyond which `outlierCol` is true, or None if the fit computed none."""
        return self.fitted_model.outlier_threshold

    @property
    def featureNames(self) -> list[str]:
        """The name of each element of a center. k-means has one element for each category."""
        return list_models(self.prediction_model)[0].get_feature_names()

    @property
    def numFeatures(self) -> int:
        """The number of values in an input row, before one-hot encoding."""
        return list_models(self.prediction_model)[0].preprocessor.feature_count

    def clusterCenters(self) -> list[Any]:
        """Return the centers in the input's units, in the order of `clusterIds`.

        Returns
        -------
        list of numpy.ndarray or list of SparseVector
            SparseVectors for sparse input. Medoids with categorical features are object arrays.
        """
        models = list_models(self.prediction_model)
        is_sparse = any(model.preprocessor.is_sparse_input for model in models)
        return [center for model in models for center in _list_centers(model, is_sparse)]

    def predict(self, value: Any) -> int | None:
        """Return the cluster id of one row, without running a Spark job.

        Parameters
        ----------
        value : sequence, Vector, dict or Row
            The feature values in order, or by column name. With `groupCol`, a dict or Row that
            also has the group.

        Returns
        -------
        int or None
            None for an unseen group or an invalid row. If `missing` is "error", an invalid row
            raises `InputError`.
        """
        arrays = self._convert_row_to_arrays(value) + self._convert_group_to_arrays(value)
        ids, _, invalid_rows = self.prediction_model.predict_arrays(arrays)
        if self.getMissing() == "error":
            invalid_rows.raise_if_invalid()
        return None if ids[0] < 0 else int(ids[0])

    def computeCost(self, dataset: DataFrame) -> float:
        """Return the objective on `dataset`, as `summary.trainingCost` is on the training rows.

        Parameters
        ----------
        dataset : DataFrame
            Rows with the feature columns, weighted if they have `weightCol`. Invalid rows do not
            contribute, and neither does the farthest `trim` of the rows.
        """
        settings = get_settings(self)
        scorer = partial(score_cost, settings)
        costs, _ = score_dataset(self.prediction_model, settings, dataset, scorer)
        return math.fsum(costs.values())

    def withNextId(self, next_id: int) -> Self:
        """Return a copy whose `nextId` is at least `next_id`.

        Parameters
        ----------
        next_id : int
            The lowest id that a warm start from the copy may assign to a new cluster.
        """
        next_id = _validate_cluster_id("next_id", next_id)
        return self._copy_with(raise_next_id(self.prediction_model, next_id))

    def withIdOffset(self, offset: int) -> Self:
        """Return a copy with shifted cluster ids. The model must not come from a warm start.

        Parameters
        ----------
        offset : int
            The non-negative value to add to every cluster id and to `nextId`.
        """
        if self.summary.drift is not None:
            raise InputError("Cannot offset cluster ids that were inherited from initialModel.")
        offset = _validate_cluster_id("offset", offset)
        _validate_cluster_id("nextId + offset", self.nextId + offset)
        return self._copy_with(shift_ids(self.prediction_model, offset))

    def forGroup(self, value: Any) -> Self:
        """Return the model of one group. It has no `groupCol`, and labels rows of any group.

        Parameters
        ----------
        value : object
            One of `groups`. `InputError` is raised for any other value.
        """
        grouped_model = self.prediction_model
        if not isinstance(grouped_model, GroupedModel):
            raise InputError("forGroup requires a model that was fitted with groupCol.")
        assert isinstance(self.summary, GroupedSummary)
        index = grouped_model.get_group_index(value)
        model = super().copy()
        model.fitted_model = grouped_model.models[index]
        model.setParams(groupCol=None, k=len(model.clusterIds))
        if model.getScaling() == "auto":
            model.setScaling(get_auto_scaling(model.fitted_model))
        model.summary = self.summary.copy_for_group(grouped_model, index, model)
        return model

    def toSql(self, dialect: str = "spark") -> str:
        """Return one SQL expression for the cluster id that `transform` gives a row.

        The expression reads the model's columns by name, and is null for an invalid row, whatever
        `missing` is. A model of more than 1,024 features or 10,000 constants raises `InputError`.

        Parameters
        ----------
        dialect : str, default "spark"
            "spark", "duckdb" or "postgres".
        """
        return export_sql(
            create_batch_predictor(self.prediction_model, get_settings(self)), dialect
        )

    def copy(self, extra: dict[Param[Any], Any] | None = None) -> Self:
        """Return a copy of the model and its summary.

        Parameters
        ----------
        extra : dict, optional
            Values to set on the copy, by Param.
        """
        return self._copy_with(self.prediction_model, extra)

    def create_batch_predictor(self, frame: DataFrame) -> BatchPredictor:
        """Internal: return the predictor that labels Arrow batches of `frame` on the executors."""
        settings = get_settings(self)
        input_columns, bound_model = bind_features(self.prediction_model, settings, frame)
        if group_column := bind_group_column(bound_model, settings, frame):
            input_columns += (group_column,)
        return BatchPredictor(bound_model, input_columns, settings)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        predictions = add_prediction_columns(dataset, self.create_batch_predictor(dataset))
        _sources[predictions] = (self, dataset)
        return predictions

    def _copy_with(
        self, fitted_model: FittedModel | GroupedModel, extra: dict[Param[Any], Any] | None = None
    ) -> Self:
        model = super().copy(extra)
        model.prediction_model = fitted_model
        model.summary = self.summary.copy_for_model(model)
        return model

    def _convert_row_to_arrays(self, row: Any) -> list[pa.Array]:
        """Return one Arrow array of length 1 for each feature column."""
        feature_schema = self.prediction_model.feature_schema
        if isinstance(row, Row) and hasattr(row, "__fields__"):
            row = row.asDict()
        if isinstance(row, Mapping):
            values = [get_row_value(row, column.name) for column in feature_schema.columns]
            row = values[0] if feature_schema.is_vector else values
        if row is None and feature_schema.is_vector:
            return [pa.nulls(1)]
        if len(row) != self.numFeatures:
            raise InputError(
                f"The model has {self.numFeatures} features, and this row has {len(row)}."
            )
        return feature_schema.to_arrow_arrays([row])

    def _convert_group_to_arrays(self, row: Any) -> list[pa.Array]:
        """Return the row's group as an Arrow array of length 1, if the model has groups."""
        if not isinstance(self.prediction_model, GroupedModel):
            return []
        column = self.prediction_model.group_column.to_feature_column()
        if not (isinstance(row, Mapping) or hasattr(row, "__fields__")):
            raise InputError(
                f"The model has groups, so predict takes a dict or Row with {column.name!r}. For a"
                " list of values, use forGroup(value).predict."
            )
        return [column.to_arrow([get_row_value(row, column.name)])]

    def _serialize(self) -> SerializedStage:
        description, table = encode_model(self.prediction_model)
        metadata = self._build_metadata(self._get_explicit_params())
        metadata |= {"clustering": description, "summary": self.summary.to_dict()}
        return SerializedStage(metadata, table)

    def _restore_state(self, serialized: SerializedStage) -> None:
        self.prediction_model = decode_model(serialized.metadata["clustering"], serialized.table)
        summary_class = GroupedSummary if "groups" in serialized.metadata["summary"] else Summary
        self.summary = summary_class.from_dict(serialized.metadata["summary"])
        self.summary.attach_model(self, None)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}: uid={self.uid}, k={self.getK()},"
            f" distanceMeasure={self.getDistanceMeasure()}, numFeatures={self.numFeatures}"
        )


class KMeansModel(ClusterModel):
    """A model fitted by `KMeans`. `ClusterModel` documents its attributes and methods.

    Examples
    --------
    >>> from centroidal import KMeans
    >>> df = spark.createDataFrame([(0,), (1,), (2,), (10,)], ["x"])
    >>> model = KMeans(k=2, inputCols=["x"]).fit(df)
    >>> model.predict([9])
    1
    >>> model.summary.clusterSizes, model.computeCost(df)
    ([3, 1], 2.0)
    """

    algorithm = "kmeans"


class KMedoidsModel(ClusterModel):
    """A model fitted by `KMedoids`. `ClusterModel` documents the inherited members.

    Examples
    --------
    >>> from centroidal import KMedoids
    >>> df = spark.createDataFrame([("a", 0), ("b", 1), ("c", 3), ("d", 20)], ["name", "x"])
    >>> model = KMedoids(k=2, inputCols=["x"], idCol="name").fit(df)
    >>> model.medoidIds, model.predict({"x": 18})
    (['b', 'd'], 1)
    """

    algorithm = "kmedoids"

    @property
    def medoidIds(self) -> list[Any] | None:
        """The `idCol` value of each medoid, or None without `idCol`. Ties take the smallest id."""
        id_arrays = [model.medoid_ids for model in list_models(self.prediction_model)]
        return None if id_arrays[0] is None else list(pa.concat_arrays(id_arrays).to_pylist())


def load_model(spark: SparkSession, path: str) -> ClusterModel:
    """Load the KMeansModel or KMedoidsModel that is saved at `path`."""
    return ClusterModel._deserialize(read_stage(spark, path), path)


def find_source_model(predictions: DataFrame) -> tuple[ClusterModel, DataFrame]:
    """Return the model whose `transform` returned `predictions`, and the input of that call."""
    if predictions not in _sources:
        raise InputError(
            "ClusterEvaluator takes the DataFrame that a centroidal model's transform returned, so"
            " the model must be the last stage of a Pipeline. Filter the rows before transform, or"
            " call centroidal.evaluate(model, df)."
        )
    return _sources[predictions]


def _list_centers(model: FittedModel, is_sparse: bool) -> list[Any]:
    if is_sparse:
        centers = sparse.csr_array(model.center_values)
        return [
            SparseVector(centers.shape[1], centers.indices[start:end], centers.data[start:end])
            for start, end in pairwise(centers.indptr)
        ]
    if model.medoids is not None and model.feature_schema.has_categories:
        return [np.array(row, object) for row in model.get_center_rows()]
    return list(to_dense(model.center_values).copy())


def _validate_cluster_id(name: str, value: int) -> int:
    if not isinstance(value, int | np.integer) or not 0 <= value <= _MAX_CLUSTER_ID:
        raise InputError(f"{name} must be an integer from 0 to {_MAX_CLUSTER_ID}, got {value!r}.")
    return int(value)
