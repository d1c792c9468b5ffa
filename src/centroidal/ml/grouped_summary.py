"""The training summary of a model with `groupCol`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from centroidal.cluster.evaluation_sample import LabeledSample
from centroidal.cluster.groups.model import GroupedModel, list_models
from centroidal.cluster.groups.training import GroupedFitResult
from centroidal.metrics.groups import combine_scores
from centroidal.metrics.internal import score_separate_samples
from centroidal.ml.summary import Summary
from centroidal.report import notebook
from centroidal.spark.groups import select_group

if TYPE_CHECKING:
    from centroidal.ml.models import ClusterModel


@dataclass
class GroupedSummary(Summary):
    """A `Summary` of all groups. Lists by cluster are concatenated in the order of the groups."""

    group_summaries: list[Summary] = field(default_factory=list, repr=False)

    @cached_property
    def scores(self) -> dict[str, Any]:
        """The means of the groups' scores, weighted by their clustered rows."""
        pending = [summary for summary in self.group_summaries if "scores" not in vars(summary)]
        samples = [summary.labeled_sample for summary in pending if summary.labeled_sample]
        for summary, scores in zip(pending, score_separate_samples(samples), strict=True):
            summary.scores = scores
        return combine_scores(
            [summary.scores for summary in self.group_summaries],
            [sum(summary.clusterSizes) for summary in self.group_summaries],
        )

    @staticmethod
    def from_grouped_result(result: GroupedFitResult, k: int, is_weighted: bool) -> GroupedSummary:
        """Return the summary of `result`, given the requested `k`."""
        summaries = [Summary.from_fit_result(item, is_weighted) for item in result.results]
        return GroupedSummary(
            k=k,
            trainingCost=math.fsum(summary.trainingCost for summary in summaries),
            numIter=max(summary.numIter for summary in summaries),
            converged=all(summary.converged for summary in summaries),
            clusterSizes=[size for summary in summaries for size in summary.clusterSizes],
            numRows=result.row_count,
            skippedRows=result.invalid_rows.skipped_row_count,
            skippedByColumn=dict(sorted(result.invalid_rows.counts.items())),
            history=[],
            notes=result.warnings,
            timings=result.timings,
            drift=result.drift,
            clusterWeights=_concatenate([summary.clusterWeights for summary in summaries]),
            trainingWeight=math.fsum(summary.trainingWeight or 0 for summary in summaries),
            trimmedWeight=math.fsum(summary.trimmedWeight for summary in summaries),
            outlierCounts=_concatenate([summary.outlierCounts for summary in summaries]),
            group_summaries=summaries,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the values to save. The keys are part of the saved format."""
        return super().to_dict() | {"groups": [item.to_dict() for item in self.group_summaries]}

    @staticmethod
    def from_dict(saved: dict[str, Any]) -> GroupedSummary:
        """Return the summary that `to_dict` encoded."""
        totals = Summary.from_dict(saved)
        summary = GroupedSummary(
            **{item.name: getattr(totals, item.name) for item in fields(totals)},
            group_summaries=[Summary.from_dict(item) for item in saved["groups"]],
        )
        summary.scores = totals.scores
        return summary

    def copy_for_group(
        self, grouped_model: GroupedModel, index: int, model: ClusterModel
    ) -> Summary:
        """Return the summary of the group at `index`, which describes `model`."""
        group_summary = self.group_summaries[index].copy_for_model(model)
        group_summary.attach_model(model, self._training_dataset)
        group_summary.select_rows = partial(
            select_group, grouped_model.group_column, grouped_model.keys[index]
        )
        group_summary.route = self.route
        return group_summary

    def list_labeled_samples(self) -> list[LabeledSample]:
        """Return each group's sample, with the model's current ids. A loaded model has none."""
        models = list_models(self._model.prediction_model)
        return [
            replace(summary.labeled_sample, fitted_model=model)
            for summary, model in zip(self.group_summaries, models, strict=True)
            if summary.labeled_sample
        ]

    def _repr_html_(self) -> str:
        return notebook.render_groups_html(self._model.groups or [], self.to_dict())


def _concatenate[T](lists: Sequence[list[T] | None]) -> list[T] | None:
    return None if lists[0] is None else [value for values in lists for value in values or ()]
