"""Conversion of an MLlib KMeansModel, for use as `initialModel`."""

import os

import numpy as np
from pyspark.ml.clustering import KMeansModel as MLlibKMeansModel

from centroidal.cluster.model import FittedModel
from centroidal.data.preprocessing import Preprocessor
from centroidal.data.schema import FeatureColumn, FeatureSchema
from centroidal.errors import InputError
from centroidal.kernels.distances import get_distance
from centroidal.ml.models import ClusterModel, KMeansModel
from centroidal.ml.params import ClusterParams, get_settings
from centroidal.ml.summary import Summary


def convert_if_mllib_model(
    estimator: ClusterParams,
) -> ClusterModel | str | os.PathLike[str] | None:
    """Return the `initialModel` of `estimator`, converted if it is an MLlib model."""
    initial_model = estimator.getInitialModel()
    if isinstance(initial_model, MLlibKMeansModel):
        return convert_mllib_model(initial_model, get_settings(estimator).input_cols)
    return initial_model


def convert_mllib_model(source: MLlibKMeansModel, input_cols: list[str] | None) -> KMeansModel:
    """Return an unscaled model with the centers, ids and distance of `source`.

    With `input_cols`, the model reads those columns in place of the vector's elements.
    """
    centers = np.array(source.clusterCenters(), np.float64)
    k, feature_count = centers.shape
    columns: tuple[FeatureColumn, ...] = (FeatureColumn(source.getFeaturesCol(), "vector"),)
    if input_cols and len(input_cols) == feature_count:
        columns = tuple(FeatureColumn(name, "number") for name in input_cols)
    elif input_cols and len(input_cols) > 1:  # a single column may hold the vectors
        raise InputError(
            f"The MLlib initialModel has {feature_count} features, and inputCols has"
            f" {len(input_cols)}."
        )
    sizes = np.array(source.summary.clusterSizes if source.hasSummary else [0] * k, np.int64)
    preprocessor = Preprocessor(get_distance(source.getDistanceMeasure()), feature_count)
    model = KMeansModel().setParams(
        k=k,
        featuresCol=source.getFeaturesCol(),
        inputCols=input_cols,
        weightCol=source.getWeightCol() if source.isSet("weightCol") else None,
        distanceMeasure=source.getDistanceMeasure(),
        scaling="none",
    )
    ids = np.arange(k, dtype=np.int32)
    feature_schema = FeatureSchema(columns)
    model.fitted_model = FittedModel(
        model.algorithm,
        feature_schema,
        preprocessor,
        preprocessor.transform_centers(centers),
        ids,
        k,
        sizes,
    )
    model.summary = Summary(
        k=k,
        trainingCost=0.0,
        numIter=0,
        converged=True,
        clusterSizes=sizes.tolist(),
        numRows=int(sizes.sum()),
        skippedRows=0,
        skippedByColumn={},
        history=[],
        notes=[],
        timings={},
    )
    model.summary.scores = {}
    model.summary.attach_model(model, None)
    return model
