"""Evaluation of a fitted model on a DataFrame."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from pyspark.sql import DataFrame

from centroidal.cluster.groups.model import GroupedModel
from centroidal.data.column_names import find_matching_columns
from centroidal.errors import InputError
from centroidal.metrics.groups import combine_evaluations, combine_scores
from centroidal.metrics.scorers import score_clusters, score_labels
from centroidal.ml.models import ClusterModel
from centroidal.ml.params import get_feature_columns, get_settings
from centroidal.ml.scoring import score_dataset
from centroidal.spark.columns import resolve_id_column


def evaluate(model: ClusterModel, df: DataFrame, labelCol: str | None = None) -> dict[str, Any]:
    """Compute the cost and the clustering scores of `model` on `df`.

    Parameters
    ----------
    model : KMeansModel or KMedoidsModel
        The fitted model.
    df : DataFrame
        Rows with the model's feature columns. They need not be the training rows.
    labelCol : str, optional
        Column of ground-truth labels. It must not be a feature.

    Returns
    -------
    dict
        `cost`, `rows`, `skipped_rows` and the keys of `Summary.scores`. With `labelCol`, also
        `adjusted_rand`, `normalized_mutual_info` and `contingency`. With `groupCol`, each score is
        the mean over the groups, weighted by their rows, and `groups` has these keys and `group`
        for each group. The rows of unseen groups count as skipped.

    Examples
    --------
    >>> from centroidal import KMeans, evaluate
    >>> df = spark.createDataFrame([(0, "a"), (1, "a"), (9, "b"), (10, "b")], ["x", "species"])
    >>> scores = evaluate(KMeans(k=2, inputCols=["x"]).fit(df), df, labelCol="species")
    >>> scores["cost"], scores["adjusted_rand"]
    (1.0, 1.0)
    """
    if not isinstance(model, ClusterModel):
        raise InputError(
            f"evaluate takes a fitted KMeansModel or KMedoidsModel, got a {type(model).__name__}."
        )
    settings = get_settings(model)
    label_col = None
    if labelCol is not None:
        label_col = resolve_label_column(df, labelCol, get_feature_columns(settings))
    fitted_model = model.prediction_model
    scorer = partial(score_clusters, settings, label_col)
    evaluations, unseen_row_count = score_dataset(fitted_model, settings, df, scorer, label_col)
    if isinstance(fitted_model, GroupedModel):
        return combine_evaluations(fitted_model, evaluations, unseen_row_count, bool(label_col))
    return evaluations[None]


def compare_with_labels(model: ClusterModel, df: DataFrame, label_col: str) -> dict[str, Any]:
    """Compute only the scores against `label_col`. Those of groups are averaged."""
    scorer = partial(score_labels, label_col)
    scores, _ = score_dataset(model.prediction_model, get_settings(model), df, scorer, label_col)
    if not isinstance(model.prediction_model, GroupedModel):
        return scores[None]
    row_counts = [sum(map(sum, item["contingency"]["counts"])) for item in scores.values()]
    return combine_scores(list(scores.values()), row_counts)


def resolve_label_column(df: DataFrame, name: str, features: Sequence[str]) -> str:
    """Return the name of the label column as `df` spells it. Reject one of `features`."""
    name = resolve_id_column(df, name, "label")
    if any(name in find_matching_columns(feature, df.columns) for feature in features):
        raise InputError(
            f"The label column {name!r} is also a feature, which would inflate the scores."
            " Fit without it (--exclude)."
        )
    return name
