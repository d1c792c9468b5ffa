"""Labeling the training rows so that they meet the size limits exactly."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from centroidal.cluster.groups.model import list_models
from centroidal.cluster.groups.training_labels import create_training_model
from centroidal.cluster.policy.training_labels import TrainingLabels
from centroidal.data.column_names import quote_identifier
from centroidal.data.schema import FeatureColumn
from centroidal.serving.batch import BatchPredictor
from centroidal.settings import Settings
from centroidal.spark import columns
from centroidal.spark.transform import add_prediction_columns

_MAX_SORTED_ROWS = 1_000_000  # up to this row count, split duplicates keep the input's order
_GROUP, _POSITION, _RANK = "__centroidal_group", "__centroidal_position", "__centroidal_rank"


def add_training_columns(
    labels: Sequence[TrainingLabels | None],
    fit_settings: Settings,
    frame: DataFrame,
    predictor: BatchPredictor,
) -> DataFrame:
    """Return the training `frame` with the output columns of `predictor`, under `labels`.

    `labels` has an item for each group of the model, or one item if it has no groups.
    Equal rows that a limit splits between clusters are told apart by their rank in a window, so
    only those rows are shuffled.
    """
    weight_column = None
    input_columns = predictor.input_columns
    if fit_settings.weight_col:
        weight_column = columns.resolve_weight_column(frame, fit_settings.weight_col)
        input_columns += (weight_column,)
    create_model = partial(create_training_model, predictor.fitted_model, labels, weight_column)
    settings = replace(predictor.settings, missing="skip")
    predictor = BatchPredictor(create_model(), input_columns, settings)
    if not any(item and item.splits_duplicates for item in labels):
        return add_prediction_columns(frame, predictor)

    group_model = create_model(returns_split_groups=True)
    grouped = add_prediction_columns(
        frame.withColumn(_POSITION, F.monotonically_increasing_id()),
        BatchPredictor(group_model, input_columns, Settings(prediction_col=_GROUP)),
    )
    order = [quote_identifier(fit_settings.id_col)] if fit_settings.id_col else []
    rank = F.row_number().over(Window.partitionBy(_GROUP).orderBy(*order, _POSITION)) - 1
    ranked = grouped.where(F.col(_GROUP).isNull()).withColumn(_RANK, F.lit(0))
    ranked = ranked.union(grouped.where(F.col(_GROUP).isNotNull()).withColumn(_RANK, rank))
    if sum(model.sizes.sum() for model in list_models(predictor.fitted_model)) <= _MAX_SORTED_ROWS:
        ranked = ranked.repartition(1).sortWithinPartitions(_POSITION)
    predictor = replace(predictor, input_columns=(*input_columns, FeatureColumn(_RANK, "number")))
    return add_prediction_columns(ranked, predictor).drop(_GROUP, _POSITION, _RANK)
