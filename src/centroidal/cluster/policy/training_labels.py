"""The labels of the training rows under size limits, which meet the limits exactly."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from centroidal.cluster.model import FittedModel
from centroidal.cluster.policy.labeling import RowLabeler, compute_row_keys
from centroidal.cluster.policy.resolution import Resolution
from centroidal.data.blocks import Block, BlockPacker
from centroidal.data.invalid_rows import InvalidRowCounts
from centroidal.data.schema import FeatureColumn
from centroidal.kernels.matrix import Array


@dataclass(frozen=True)
class TrainingLabels:
    """Repeats the last pass of a fit, and then the moves of the flow that corrected it.

    Attributes:
        labeler: The labeler of the last pass.
        seed: The seed of the keys.
        is_weighted: Whether the keys include the weights.
        keys: The sorted keys of the moved rows. A row whose duplicates are split between clusters
            has one entry per cluster.
        labels: The cluster of each entry, in the labeler's order of centers.
        ends: The cumulative number of duplicates, over all entries.
        center_indices: For each center of the labeler, its index in the model.
    """

    labeler: RowLabeler
    seed: int
    is_weighted: bool
    keys: Array
    labels: Array
    ends: Array
    center_indices: Array

    @staticmethod
    def from_resolution(resolution: Resolution, center_order: Array) -> TrainingLabels:
        """Return the labels of an exact `resolution`. `center_order` is that of `FitResult`."""
        aggregator = resolution.aggregator
        sample = resolution.sample
        portions = resolution.portions
        moved = portions.select(portions.find_moved_rows(resolution.labels)[portions.rows])
        center_ranks = aggregator.labeler.center_ranks[moved.labels]
        moved = moved.select(np.lexsort((center_ranks, sample.keys[moved.rows])))
        counts = moved.amounts / sample.rows.weights[moved.rows] * sample.rows.counts[moved.rows]
        return TrainingLabels(
            aggregator.labeler,
            aggregator.seed,
            aggregator.constraints.is_weighted,
            sample.keys[moved.rows],
            moved.labels,
            np.rint(counts).astype(np.int64).cumsum(),
            np.argsort(center_order),
        )

    @property
    def splits_duplicates(self) -> bool:
        """Whether some equal rows have different clusters."""
        return bool((self.keys[1:] == self.keys[:-1]).any())

    def find_split_groups(self, block: Block) -> Array:
        """Return a number that each split row shares with its duplicates, and -1 for other rows."""
        _, first, entry_counts = self._find_entries(block)
        return np.where(entry_counts > 1, first, -1)

    def assign_rows(self, block: Block, ranks: Array) -> tuple[Array, Array]:
        """Return each row's center index in the model, and its reduced distance.

        `ranks` must number the rows of each split group from 0, and be 0 for other rows.
        """
        keys, first, entry_counts = self._find_entries(block)
        labels, reduced_distances, _ = self.labeler.assign_rows(block.points, keys)
        moved = np.flatnonzero(entry_counts)
        if len(moved):
            starts = np.append(0, self.ends)[first[moved]]
            entries = self.ends.searchsorted(starts + ranks[moved], "right")
            labels[moved] = self.labels[np.minimum(entries, (first + entry_counts - 1)[moved])]
            distances, _ = self.labeler.compute_cost_matrix(block.points[moved], keys[moved])
            reduced_distances[moved] = distances[np.arange(len(moved)), labels[moved]]
        return self.center_indices[labels], reduced_distances

    def _find_entries(self, block: Block) -> tuple[Array, Array, Array]:
        """Return each row's key, the index of its first entry, and its number of entries."""
        keys = compute_row_keys(block, self.seed, self.is_weighted)
        first = self.keys.searchsorted(keys)
        return keys, first, self.keys.searchsorted(keys, "right") - first


@dataclass(frozen=True, kw_only=True)
class TrainingModel(FittedModel):
    """A model that gives its training rows their `TrainingLabels`.

    `predict_arrays` takes the features, then the weights if there is a `weight_column`, and then
    the ranks if the labels split duplicates. With `returns_split_groups` it takes no ranks, and
    returns the result of `find_split_groups` in place of the cluster ids.
    """

    training_labels: TrainingLabels
    weight_column: FeatureColumn | None
    returns_split_groups: bool = False

    def predict_arrays(self, arrays: Sequence[pa.Array]) -> tuple[Array, Array, InvalidRowCounts]:
        """Return each row's cluster id and distance (-1 and NaN if invalid), and error counts."""
        row_count = len(arrays[0])
        names = [f"f{index}" for index in range(len(self.feature_schema.columns))]
        names += ["weight"] if self.weight_column else []
        ranks = np.asarray(arrays[-1]) if len(arrays) > len(names) else np.zeros(row_count, int)
        batch = pa.record_batch([*arrays[: len(names)], np.arange(row_count)], [*names, "position"])
        packed_blocks = BlockPacker(self.feature_schema, self.weight_column)([batch])
        ids = np.full(row_count, -1, np.int32)
        distances = np.full(row_count, np.nan)
        for block in self.preprocessor.transform_blocks(packed_blocks):
            rows = block.positions
            if self.returns_split_groups:
                ids[rows] = self.training_labels.find_split_groups(block)
            else:
                labels, reduced_distances = self.training_labels.assign_rows(block, ranks[rows])
                ids[rows] = self.ids[labels]
                distances[rows] = self.preprocessor.distance.from_reduced(reduced_distances)
        # The fit has already reported the causes of invalid rows.
        return ids, distances, InvalidRowCounts(skipped_row_count=int(np.sum(ids < 0)))
