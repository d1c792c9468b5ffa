"""What the assignment policy adds to a fitted model and to the record of its training."""

from dataclasses import dataclass, replace

import numpy as np

from centroidal.cluster.assignment import AssignmentAggregator
from centroidal.cluster.iteration import IterativeOptimizer
from centroidal.cluster.model import FittedModel
from centroidal.cluster.policy.algorithms import read_fixed_centers
from centroidal.cluster.policy.constraints import Constraints, WeightTotals
from centroidal.cluster.policy.inliers import find_nearest_share
from centroidal.cluster.policy.labeling import PERTURBATION
from centroidal.cluster.policy.resolution import Resolution
from centroidal.cluster.policy.run import AssignmentPolicy, PolicyRun
from centroidal.cluster.policy.training_labels import TrainingLabels
from centroidal.cluster.preparation import PreparedDataset
from centroidal.data.blocks import Block
from centroidal.data.dataset import BlockDataset
from centroidal.data.sampling import Sample
from centroidal.kernels.matrix import Array, to_dense


@dataclass(frozen=True)
class PolicyOutcome:
    """The record of a policy. Arrays have an entry per cluster, in the model's order."""

    training_labels: TrainingLabels | None = None  # None without size limits
    trimmed_weights: Array | None = None  # None without `trim`
    outlier_counts: Array | None = None  # None without `outlierCol` and `contamination`


def apply_policy(
    dataset: PreparedDataset, run: IterativeOptimizer, model: FittedModel, center_order: Array
) -> tuple[FittedModel, PolicyOutcome]:
    """Return `model` with its offsets, fixed centers and outlier threshold, and their record."""
    settings = dataset.request.settings
    outcome = PolicyOutcome()
    resolution = run.resolution if isinstance(run, PolicyRun) else None
    if settings.fixed_count:
        model = _mark_fixed_centers(dataset, model, center_order)
    if resolution and resolution.flow:
        offsets = resolution.compute_model_offsets()
        model = replace(model, offsets=None if offsets is None else offsets[center_order])
        outcome = PolicyOutcome(TrainingLabels.from_resolution(resolution, center_order))
    if resolution and settings.trim:
        outcome = replace(outcome, trimmed_weights=resolution.trimmed_weights[center_order])
    if (share := settings.outlier_share) is None:
        return model, outcome
    if resolution is None or resolution.flow or share != settings.trim:
        assert dataset.weight_totals is not None
        is_weighted = dataset.request.weight_column is not None
        resolution = trim_rows(dataset.blocks, model, share, dataset.weight_totals, is_weighted)
    # The margin keeps rows that tie with the threshold, up to rounding, from being outliers.
    model = replace(model, outlier_threshold=resolution.max_distance * (1 + 4 * PERTURBATION))
    if settings.outlier_col or settings.contamination is not None:
        [counts] = dataset.blocks.aggregate_blocks([_OutlierAggregator(model)], "count outliers")
        outcome = replace(outcome, outlier_counts=np.rint(counts.row_counts).astype(np.int64))
    return model, outcome


def trim_rows(
    blocks: BlockDataset, model: FittedModel, share: float, totals: WeightTotals, is_weighted: bool
) -> Resolution:
    """Trim the `share` of preprocessed `blocks` that is farthest from its centers under `model`."""
    constraints = Constraints(
        totals.total,
        totals.row_count,
        trim_weight=totals.compute_share(share),
        fixed_count=len(model.ids),
        is_weighted=is_weighted,
    )
    policy = AssignmentPolicy(constraints, model.is_cost_squared, seed=0)
    return policy.solve_assignment(blocks, AssignmentAggregator(model.center_index))


def select_untrimmed_rows(dataset: PreparedDataset, run: IterativeOptimizer) -> Sample:
    """Return the dataset's sample without the share that is farthest from the centers of `run`."""
    sample = dataset.sample
    trim = dataset.request.settings.trim
    distance = dataset.preprocessor.distance
    return sample[find_nearest_share(sample.rows, distance, run.solution.centers, trim)]


def _mark_fixed_centers(
    dataset: PreparedDataset, model: FittedModel, center_order: Array
) -> FittedModel:
    is_fixed = center_order < dataset.request.settings.fixed_count
    if model.medoids is not None or model.preprocessor.keeps_sparsity:
        return replace(model, is_fixed=is_fixed)
    values = to_dense(read_fixed_centers(dataset)[1])
    return replace(model, is_fixed=is_fixed, fixed_values=values[center_order[is_fixed]])


@dataclass
class _OutlierCounts:
    row_counts: Array

    def merge(self, other: _OutlierCounts) -> None:
        self.row_counts += other.row_counts


@dataclass(frozen=True)
class _OutlierAggregator:
    model: FittedModel
    nbytes = 0

    def start(self) -> _OutlierCounts:
        return _OutlierCounts(np.zeros(len(self.model.ids)))

    def add(self, counts: _OutlierCounts, block: Block) -> None:
        labels, reduced_distances = self.model.center_index.find_nearest(block.points)
        distances = self.model.preprocessor.distance.from_reduced(reduced_distances)
        row_counts = block.counts * self.model.flag_outliers(distances)
        counts.row_counts += np.bincount(labels, row_counts, len(counts.row_counts))
