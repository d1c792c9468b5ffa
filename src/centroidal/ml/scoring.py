"""Reading a DataFrame with the feature schema of a fitted model, to transform or score it."""

from dataclasses import replace

from pyspark.sql import DataFrame

from centroidal.cluster.groups.model import GroupedModel, Model
from centroidal.data.blocks import BlockPacker
from centroidal.data.column_names import format_column_names
from centroidal.data.groups import GroupKey
from centroidal.data.schema import FeatureColumn
from centroidal.errors import InputError
from centroidal.metrics.groups import Scorer, score_groups
from centroidal.ml.params import get_feature_columns
from centroidal.settings import Settings
from centroidal.spark import columns
from centroidal.spark.execution import open_arrow_batches
from centroidal.spark.groups import MAX_LOCAL_ROWS, create_shuffler


def bind_features(
    fitted_model: Model, settings: Settings, dataset: DataFrame
) -> tuple[tuple[FeatureColumn, ...], Model]:
    """Resolve the feature columns of `dataset`, with the logical types of the training columns.

    Also return a copy of `fitted_model` that has the parse options of those columns.
    """
    training_columns = fitted_model.feature_schema.columns
    input_columns = columns.resolve_feature_columns(dataset, get_feature_columns(settings))
    expected_is_vector = [column.logical_type == "vector" for column in training_columns]
    if [column.logical_type == "vector" for column in input_columns] != expected_is_vector:
        description = "one Vector or array column" if expected_is_vector[0] else "scalar columns"
        expected_names = format_column_names([column.name for column in training_columns])
        actual_names = format_column_names([column.name for column in input_columns])
        raise InputError(
            f"The model was fitted on {description}, {expected_names}, and cannot read"
            f" {actual_names} instead."
        )
    features = tuple(
        replace(input_column, logical_type=training_column.logical_type)
        for input_column, training_column in zip(input_columns, training_columns, strict=True)
    )
    return features, fitted_model.replace_parse_options(input_columns, settings)


def bind_group_column(model: Model, settings: Settings, dataset: DataFrame) -> FeatureColumn | None:
    """Resolve the group column of `dataset`, if `model` has groups."""
    if isinstance(model, GroupedModel):
        name = settings.group_col or model.group_column.name
        return columns.resolve_group_column(dataset, name).to_feature_column()
    if settings.group_col:
        raise InputError("groupCol (--group-by) is set on a model that was fitted without it.")
    return None


def score_dataset[T](
    model: Model,
    settings: Settings,
    dataset: DataFrame,
    scorer: Scorer[T],
    id_col: str | None = None,
) -> tuple[dict[GroupKey, T], int]:
    """Return the result of `scorer` for each group, and the row count of unseen groups.

    A model without groups has one result, under the key None. The rows are weighted if `dataset`
    has the weight column.
    """
    features, model = bind_features(model, settings, dataset)
    weight_column = None
    if settings.weight_col and columns.has_field(dataset, settings.weight_col):
        weight_column = columns.resolve_weight_column(dataset, settings.weight_col)
    group_column = bind_group_column(model, settings, dataset)
    selection = columns.ColumnSelection(features, weight_column, id_col, group=group_column)
    with open_arrow_batches(
        dataset, selection, MAX_LOCAL_ROWS if group_column else None
    ) as batches:
        if isinstance(model, GroupedModel):
            return score_groups(batches, create_shuffler(batches), model, weight_column, scorer)
        blocks = batches.map_partitions(BlockPacker(model.feature_schema, weight_column))
        return {None: scorer(blocks, model)}, 0
