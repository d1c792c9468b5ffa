"""The `initialModel` Param, and the settings that a fit inherits from it."""

import os
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from centroidal.cluster.algorithms import get_algorithm
from centroidal.cluster.warm_start import match_feature_indices
from centroidal.data.schema import FeatureColumn
from centroidal.errors import InputError
from centroidal.kernels.distances import get_distance
from centroidal.ml.initial_centers import parse_centers
from centroidal.ml.mllib import convert_if_mllib_model
from centroidal.ml.models import ClusterModel, load_model
from centroidal.ml.params import ClusterParams, get_settings
from centroidal.settings import SETTINGS, SIZE_LIMIT_FIELDS, Settings
from centroidal.spark.columns import has_field

_INHERITED_FIELDS = (
    "distance_measure",
    "scaling",
    "categorical_cols",
    "missing",
    "max_skipped",
    "null_values",
    "weight_col",
    "trim",
    "outlier_col",
    "contamination",
    "group_col",
    *SIZE_LIMIT_FIELDS,
)


def resolve_initial_model(estimator: ClusterParams, spark: SparkSession) -> ClusterModel | None:
    """Return `initialModel`, loaded if it is a path and converted if it is an MLlib model."""
    initial_model = convert_if_mllib_model(estimator)
    if isinstance(initial_model, str | os.PathLike):
        return load_model(spark, os.fspath(initial_model))
    if initial_model is None or isinstance(initial_model, ClusterModel):
        return initial_model
    raise InputError(
        "initialModel must be a centroidal model, its path or an MLlib KMeansModel, got a"
        f" {type(initial_model).__name__}."
        " To start from another library's centers, pass them as initialCenters."
    )


def inherit_settings(
    settings: Settings,
    estimator: ClusterParams,
    model: ClusterModel,
    algorithm: str,
    dataset: DataFrame,
) -> Settings:
    """Return `settings` with k, features, preprocessing and constraints of `model` where unset.

    A value that is incompatible with `algorithm`, the distance or `dataset` is not inherited.
    """
    if not estimator.isSet("k"):
        settings = replace(settings, k=model.summary.k)
    if settings.input_cols is None and not estimator.isSet("featuresCol"):
        settings = replace(
            settings, features_col=model.getFeaturesCol(), input_cols=model.getInputCols()
        )
    previous = get_settings(model)
    needs_mean = not get_algorithm(algorithm).has_medoids
    if needs_mean and get_distance(previous.distance_measure).center_type is None:
        previous = replace(previous, distance_measure=settings.distance_measure)
    if previous.weight_col and not has_field(dataset, previous.weight_col):
        previous = replace(previous, weight_col=None)
    if any(estimator.isSet(SETTINGS[field].name) for field in SIZE_LIMIT_FIELDS):
        previous = replace(previous, size_min=None, size_max=None, balanced=False)
    if previous.fixed_centers and not estimator.isSet("fixedCenters"):
        settings = replace(settings, fixed_centers=_get_fixed_centers(model, settings))
    unset_fields = [
        field for field in _INHERITED_FIELDS if not estimator.isSet(SETTINGS[field].name)
    ]
    settings = replace(settings, **{field: getattr(previous, field) for field in unset_fields})
    if "scaling" in unset_fields and not get_distance(settings.distance_measure).is_scalable:
        return replace(settings, scaling="none")
    return settings


def _get_fixed_centers(model: ClusterModel, settings: Settings) -> list[Any]:
    """Return the `fixedCenters` of `model`, in the column order of `settings`."""
    rows = parse_centers(model.getFixedCenters(), "fixedCenters")
    schema = model.prediction_model.feature_schema
    if schema.is_vector or not settings.input_cols:
        return rows
    columns = [FeatureColumn(name, "number") for name in settings.input_cols]
    indices = match_feature_indices(schema, columns)
    if indices != sorted(indices) and len(rows[0]) != len(indices):
        raise InputError(
            "The earlier model's fixedCenters are one-hot encoded, so inputCols must keep its order"
            f" {model.getInputCols()}. Restore that order, or set fixedCenters."
        )
    return rows if indices == sorted(indices) else [[row[i] for i in indices] for row in rows]


def get_inherited_params(estimator: ClusterParams, settings: Settings) -> dict[str, Any]:
    """Return the inheritable values of `settings` that differ from `estimator`'s, by Param."""
    values = {SETTINGS[field].name: getattr(settings, field) for field in _INHERITED_FIELDS}
    return {name: value for name, value in values.items() if value != estimator.getOrDefault(name)}
