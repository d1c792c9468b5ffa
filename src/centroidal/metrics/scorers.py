"""The results of `computeCost` and `evaluate` for one model and its packed blocks.

For a grouped model these functions run once per group, on the executors.
"""

from typing import Any

from centroidal.cluster.model import FittedModel
from centroidal.data.dataset import BlockDataset
from centroidal.metrics.evaluation import CostStatistics, compute_cost_statistics, evaluate_dataset
from centroidal.metrics.external import ContingencyAggregator, compute_external_scores
from centroidal.settings import Settings


def score_cost(settings: Settings, blocks: BlockDataset, model: FittedModel) -> float:
    """Return the cost."""
    statistics = compute_cost_statistics(blocks, model, settings.trim)
    _check_invalid_rows(statistics, settings)
    return statistics.cluster_statistics.compute_cost(model.is_cost_squared)


def score_clusters(
    settings: Settings, label_col: str | None, blocks: BlockDataset, model: FittedModel
) -> dict[str, Any]:
    """Return the cost, the row counts and all scores. The blocks' ids hold `label_col`."""
    evaluation = evaluate_dataset(blocks, model, settings.seed, label_col, settings.trim)
    statistics = evaluation.cost_statistics
    _check_invalid_rows(statistics, settings)
    skipped_row_count = statistics.invalid_rows.skipped_row_count
    return {
        "cost": statistics.cluster_statistics.compute_cost(model.is_cost_squared),
        "rows": round(statistics.cluster_statistics.sizes.sum()) + skipped_row_count,
        "skipped_rows": skipped_row_count,
    } | evaluation.compute_scores()


def score_labels(label_col: str, blocks: BlockDataset, model: FittedModel) -> dict[str, Any]:
    """Return only the scores against `label_col`, in one pass and without caching."""
    aggregator = ContingencyAggregator(model, label_col)
    contingency_table = blocks.aggregate_blocks([aggregator], "compare with the labels")[0]
    return compute_external_scores(contingency_table, model.ids)


def _check_invalid_rows(statistics: CostStatistics, settings: Settings) -> None:
    """Raise InputError for an invalid weight, or for an invalid row if `missing` is "error"."""
    statistics.invalid_weights.raise_if_invalid_weights()
    if settings.missing == "error":
        statistics.invalid_rows.raise_if_invalid()
