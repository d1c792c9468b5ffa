"""Scoring a grouped model: each group is scored by its own model, and the scores are combined."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from centroidal.cluster.groups.model import GroupedModel
from centroidal.cluster.groups.partitioning import GroupCounter, GroupedDataset, Shuffler
from centroidal.cluster.model import FittedModel
from centroidal.data.blocks import BlockPacker
from centroidal.data.dataset import BlockDataset
from centroidal.data.groups import GroupKey
from centroidal.data.schema import FeatureColumn
from centroidal.metrics.internal import Scores, create_undefined_scores

_MEAN_SCORES = (
    *("silhouette", "calinski_harabasz", "davies_bouldin"),
    *("adjusted_rand", "normalized_mutual_info"),
)

type Scorer[T] = Callable[[BlockDataset, FittedModel], T]
"""A picklable function of packed blocks and the model that scores them."""


def score_groups[T](
    batches: BlockDataset,
    shuffler: Shuffler,
    model: GroupedModel,
    weight_column: FeatureColumn | None,
    scorer: Scorer[T],
) -> tuple[dict[GroupKey, T], int]:
    """Return the result of each known group in `batches`, and the row count of unseen groups."""
    counter = GroupCounter(model.group_column, frozenset(model.keys))
    counts = batches.aggregate_blocks([counter], "count the groups")[0]
    keys = [key for key in model.keys if key in counts.row_counts]
    function = _GroupScorer(model, keys, weight_column, scorer)
    results = GroupedDataset(batches, shuffler, keys, counts).map_groups(function, "score")
    return dict(zip(keys, results, strict=True)), counts.unknown_row_count


@dataclass(frozen=True)
class _GroupScorer[T]:
    model: GroupedModel
    keys: Sequence[GroupKey]
    weight_column: FeatureColumn | None
    scorer: Scorer[T]

    def __call__(self, index: int, batches: BlockDataset) -> T:
        schema = self.model.feature_schema
        group_model = self.model.models[self.model.indices_by_key[self.keys[index]]]
        blocks = batches.map_partitions(BlockPacker(schema, self.weight_column))
        return self.scorer(blocks, replace(group_model, feature_schema=schema))


def combine_evaluations(
    model: GroupedModel,
    evaluations: dict[GroupKey, Scores],
    unseen_row_count: int,
    has_labels: bool,
) -> Scores:
    """Return the result of `evaluate`, given `score_clusters` of the groups that have rows."""
    absent_scores: Scores = {"cost": 0.0, "rows": 0, "skipped_rows": 0}
    if has_labels:
        absent_scores |= dict.fromkeys(("adjusted_rand", "normalized_mutual_info"))
    groups = [
        {"group": model.group_column.parse_key(key)}
        | evaluations.get(key, absent_scores | create_undefined_scores(len(group_model.ids)))
        for key, group_model in zip(model.keys, model.models, strict=True)
    ]
    return {
        "cost": math.fsum(group["cost"] for group in groups),
        "rows": sum(group["rows"] for group in groups) + unseen_row_count,
        "skipped_rows": sum(group["skipped_rows"] for group in groups) + unseen_row_count,
        **combine_scores(groups, [group["rows"] - group["skipped_rows"] for group in groups]),
        "groups": groups,
    }


def combine_scores(group_scores: Sequence[Scores], row_counts: Sequence[float]) -> Scores:
    """Return the mean of each score, weighted by `row_counts`, over the groups that have it."""

    def list_values(name: str) -> list[tuple[float, float]]:
        """Return (value, share of the rows) for each group in which the score is defined."""
        pairs = [
            (scores[name], row_count)
            for scores, row_count in zip(group_scores, row_counts, strict=True)
            if scores[name] is not None and row_count
        ]
        total = sum(row_count for _, row_count in pairs)
        return [(value, row_count / total) for value, row_count in pairs]

    combined: Scores = {}
    for name in _MEAN_SCORES:
        if all(name in scores for scores in group_scores):
            values = list_values(name)
            combined[name] = math.fsum(value * share for value, share in values) if values else None
    if "silhouette" not in combined:
        return combined
    errors = [error * share for error, share in list_values("silhouette_error")]
    scored = [scores for scores in group_scores if scores["silhouette"] is not None]
    return combined | {
        "silhouette_error": math.hypot(*errors) if scored else None,
        "silhouette_rows": sum(scores["silhouette_rows"] for scores in scored) if scored else None,
        "silhouette_exact": all(scores["silhouette_exact"] for scores in scored)
        if scored
        else None,
        "silhouette_by_cluster": [
            value for scores in group_scores for value in scores["silhouette_by_cluster"]
        ],
    }
