"""Evaluating a fitted model on any dataset: its cost, and internal and external scores."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from centroidal.cluster.assignment import AssignmentAggregator, ClusterStatistics
from centroidal.cluster.evaluation_sample import (
    EvaluationSample,
    LabeledSample,
    compute_evaluation_sample_size,
)
from centroidal.cluster.model import FittedModel
from centroidal.cluster.policy.constraints import WeightTotalsAggregator
from centroidal.data.blocks import PackedBlock
from centroidal.data.dataset import Aggregator, BlockDataset, VerifiedDataset
from centroidal.data.invalid_rows import InvalidRowCounts
from centroidal.data.sampling import draw_sample, transform_sample
from centroidal.data.statistics import StatisticsAggregator
from centroidal.metrics.external import ContingencyAggregator, compute_external_scores
from centroidal.metrics.internal import Scores, compute_internal_scores, create_undefined_scores
lazy from centroidal.cluster.policy.inliers import find_nearest_share
lazy from centroidal.cluster.policy.outcome import trim_rows


@dataclass
class CostStatistics:
    """The cluster statistics of one pass, and the counts of the rows that it rejected."""

    cluster_statistics: ClusterStatistics
    invalid_rows: InvalidRowCounts = field(default_factory=InvalidRowCounts)
    invalid_weights: InvalidRowCounts = field(default_factory=InvalidRowCounts)

    def merge(self, other: CostStatistics) -> None:
        """Add the statistics of another partition."""
        self.cluster_statistics.merge(other.cluster_statistics)
        self.invalid_rows.merge(other.invalid_rows)
        self.invalid_weights.merge(other.invalid_weights)


@dataclass(frozen=True)
class CostAggregator:
    """Preprocesses packed blocks, assigns them to a model's centers, and sums the cost."""

    model: FittedModel
    compute_sums: bool = False

    @property
    def _assignment(self) -> AssignmentAggregator:
        return AssignmentAggregator(self.model.center_index, self.compute_sums)

    @property
    def nbytes(self) -> int:
        """The estimated size of one partial result."""
        return self._assignment.nbytes

    def start(self) -> CostStatistics:
        """Return empty statistics."""
        return CostStatistics(self._assignment.start())

    def add(self, statistics: CostStatistics, packed: PackedBlock) -> None:
        """Add `packed` to `statistics`."""
        statistics.invalid_rows.merge(packed.invalid_rows)
        statistics.invalid_weights.merge(packed.invalid_weights)
        unassigned_count, feature_count = packed.values.shape
        for block in self.model.preprocessor.transform_blocks([packed]):
            self._assignment.add(statistics.cluster_statistics, block)
            unassigned_count -= len(block)
        self.model.record_unassigned_rows(statistics.invalid_rows, unassigned_count, feature_count)


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate_dataset` collects, from which the scores are computed on the driver."""

    cost_statistics: CostStatistics
    labeled_sample: LabeledSample | None  # None if no row is valid
    external_scores: Scores  # empty without a label column

    def compute_scores(self) -> Scores:
        """Return the internal and external scores."""
        if self.labeled_sample:
            [internal_scores] = compute_internal_scores([self.labeled_sample])
        else:
            internal_scores = create_undefined_scores(
                len(self.cost_statistics.cluster_statistics.sizes)
            )
        return internal_scores | self.external_scores


def compute_cost_statistics(
    blocks: BlockDataset, model: FittedModel, trim: float
) -> CostStatistics:
    """Return the statistics of packed `blocks`, whose farthest `trim` has no weight in them."""
    if not trim:
        return blocks.aggregate_blocks([CostAggregator(model)], "score")[0]
    with blocks.persist_blocks() as persisted:
        packed = VerifiedDataset(persisted, "evaluation")
        return _trim_statistics(packed, model, trim, compute_cost_statistics(packed, model, 0))


def _trim_statistics(
    packed: BlockDataset, model: FittedModel, trim: float, statistics: CostStatistics
) -> CostStatistics:
    if not (trim and statistics.cluster_statistics.weights.any()):
        return statistics
    blocks = packed.map_partitions(model.preprocessor.transform_blocks)
    [totals] = blocks.aggregate_blocks([WeightTotalsAggregator()], "sum the weights")
    resolution = trim_rows(blocks, model, trim, totals, is_weighted=not totals.is_uniform)
    return replace(statistics, cluster_statistics=resolution.get_final_statistics())


def evaluate_dataset(
    blocks: BlockDataset, model: FittedModel, seed: int, label_column: str | None, trim: float = 0.0
) -> Evaluation:
    """Evaluate `model` in two passes over packed `blocks`, whose ids hold `label_column`.

    The cost and the internal scores leave out the farthest `trim`, which takes more passes.
    """
    preprocessor = model.preprocessor
    k = len(model.ids)
    aggregators: list[Aggregator[Any]] = [
        CostAggregator(model, compute_sums=True),
        StatisticsAggregator(seed, False),
    ]
    if label_column:
        aggregators.append(ContingencyAggregator(model, label_column))
    with blocks.persist_blocks() as persisted:
        packed = VerifiedDataset(persisted, "evaluation")
        cost_statistics, dataset_statistics, *tables = packed.aggregate_blocks(aggregators, "score")
        external_scores = compute_external_scores(tables[0], model.ids) if label_column else {}
        cost_statistics = _trim_statistics(packed, model, trim, cost_statistics)
        cluster_statistics = cost_statistics.cluster_statistics
        if not cluster_statistics.weights.any():
            return Evaluation(cost_statistics, None, external_scores)
        feature_statistics = dataset_statistics.by_feature_count[preprocessor.feature_count]
        sample_size = compute_evaluation_sample_size(k, feature_statistics, preprocessor)
        sample = draw_sample(packed, dataset_statistics, feature_statistics, sample_size, seed)
    sample = transform_sample(sample, preprocessor)
    if trim and len(sample.rows):
        sample = sample[find_nearest_share(sample.rows, preprocessor.distance, model.centers, trim)]
    evaluation_sample = EvaluationSample.from_sample(
        sample, feature_statistics, preprocessor, k, seed
    )
    if len(evaluation_sample) == 0:
        return Evaluation(cost_statistics, None, external_scores)
    labeled_sample = LabeledSample(evaluation_sample, model, cluster_statistics, np.arange(k))
    return Evaluation(cost_statistics, labeled_sample, external_scores)
