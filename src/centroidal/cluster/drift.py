"""The drift from a previous model: center shifts, size changes and reassigned rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from centroidal.cluster.model import FittedModel
from centroidal.cluster.warm_start import convert_to_previous_schema
from centroidal.data.blocks import Block
from centroidal.data.dataset import BlockDataset
from centroidal.kernels.matrix import Array, to_dense


@dataclass
class _ReassignmentCounts:
    row_counts: Array  # one per new model

    def merge(self, other: _ReassignmentCounts) -> None:
        self.row_counts += other.row_counts


@dataclass(frozen=True)
class _ReassignmentAggregator:
    """Counts, for each new model, the rows whose id differs from that under the previous model."""

    models: Sequence[FittedModel]
    previous_model: FittedModel
    nbytes = 0

    def start(self) -> _ReassignmentCounts:
        return _ReassignmentCounts(np.zeros(len(self.models)))

    def add(self, counts: _ReassignmentCounts, block: Block) -> None:
        values = convert_to_previous_schema(
            block.values, self.models[0].feature_schema, self.previous_model.feature_schema
        )
        previous_ids, _ = self.previous_model.predict_matrix(values)
        for index, model in enumerate(self.models):
            ids = model.ids.take(model.center_index.find_nearest(block.points)[0])
            counts.row_counts[index] += block.counts[ids != previous_ids].sum()


def compute_drift(
    models: Sequence[FittedModel],
    previous_model: FittedModel,
    previous_centers: Array,
    blocks: BlockDataset,
) -> list[dict[str, Any]]:
    """Return the drift of each of `models`, all fitted on `blocks`, in at most one pass.

    `reassigned` compares two models on the same rows: it is the fraction of the rows of `blocks`
    to which `previous_model` and the new model give different ids.
    """
    is_unchanged = all(
        np.array_equal(model.ids, previous_model.ids)
        and np.array_equal(to_dense(model.centers), previous_centers, equal_nan=True)
        and np.array_equal(np.array(model.offsets), np.array(previous_model.offsets))
        and model.preprocessor.is_equivalent(previous_model.preprocessor)
        for model in models
    )
    aggregator = _ReassignmentAggregator(models, previous_model)
    counts = (
        aggregator.start() if is_unchanged else blocks.aggregate_blocks([aggregator], "drift")[0]
    )
    return [
        _compare_clusters(model, previous_model, previous_centers)
        | {"reassigned": row_count / float(model.sizes.sum())}
        for model, row_count in zip(models, counts.row_counts.tolist(), strict=True)
    ]


def _compare_clusters(
    model: FittedModel, previous_model: FittedModel, previous_centers: Array
) -> dict[str, Any]:
    """Return the changes per cluster. `move` is in the model's distance, after scaling."""
    distance = model.preprocessor.distance
    shared_ids, indices, previous_indices = np.intersect1d(
        model.ids, previous_model.ids, return_indices=True
    )
    reduced_shifts = distance.compute_paired_reduced_distances(
        to_dense(model.centers)[indices], previous_centers[previous_indices]
    )
    shifts = dict(
        zip(shared_ids.tolist(), distance.from_reduced(reduced_shifts).tolist(), strict=True)
    )
    previous_sizes = dict(
        zip(previous_model.ids.tolist(), previous_model.sizes.tolist(), strict=True)
    )
    clusters = []
    for cluster_id, size in zip(model.ids.tolist(), model.sizes.tolist(), strict=True):
        # A size of 0 means unknown, as in a model imported from MLlib.
        previous_size = previous_sizes.get(cluster_id) or None
        clusters.append(
            {
                "id": cluster_id,
                "move": shifts.get(cluster_id),
                "size": size,
                "previous_size": previous_size,
                "size_change": None if previous_size is None else size - previous_size,
            }
        )
    return {
        "clusters": clusters,
        "new_ids": np.setdiff1d(model.ids, previous_model.ids).tolist(),
        "retired_ids": np.setdiff1d(previous_model.ids, model.ids).tolist(),
    }
