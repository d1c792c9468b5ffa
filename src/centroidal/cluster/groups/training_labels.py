"""The labels of a grouped model's training rows under size limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from centroidal.cluster.groups.model import GroupedModel, Model, list_models
from centroidal.cluster.policy.training_labels import TrainingLabels, TrainingModel
from centroidal.data.invalid_rows import InvalidRowCounts
from centroidal.data.schema import FeatureColumn
from centroidal.kernels.matrix import Array, split_by_label


@dataclass(frozen=True, kw_only=True)
class GroupedTrainingModel(GroupedModel):
    """Applies each group's `TrainingModel`, whose other input arrays follow the group column.

    A group on which no size limit binds may have an ordinary model. With `returns_split_groups`,
    the numbers of split rows are distinct across groups.
    """

    returns_split_groups: bool = False

    def predict_arrays(self, arrays: Sequence[pa.Array]) -> tuple[Array, Array, InvalidRowCounts]:
        """Return each row's cluster id and distance (-1 and NaN if invalid), and error counts."""
        column_count = len(self.feature_schema.columns)
        ids = np.full(len(arrays[0]), -1, np.int32)
        distances = np.full(len(arrays[0]), np.nan)
        for index, row_indices in split_by_label(self.find_group_indices(arrays[column_count])):
            model = self.models[index]
            inputs = list(arrays[:column_count])
            if isinstance(model, TrainingModel):
                inputs += arrays[column_count + 1 :]
            elif self.returns_split_groups:
                continue
            group_ids, distances[row_indices], _ = model.predict_arrays(
                [array.take(row_indices) for array in inputs]
            )
            if self.returns_split_groups:
                group_ids[group_ids >= 0] += self._first_entries[index]
            ids[row_indices] = group_ids
        return ids, distances, InvalidRowCounts(skipped_row_count=int(np.sum(ids < 0)))

    @cached_property
    def _first_entries(self) -> Array:
        entry_counts = [
            len(model.training_labels.keys) if isinstance(model, TrainingModel) else 0
            for model in self.models
        ]
        return np.cumsum([0, *entry_counts])


def create_training_model(
    model: Model,
    labels: Sequence[TrainingLabels | None],
    weight_column: FeatureColumn | None,
    returns_split_groups: bool = False,
) -> Model:
    """Return `model` with the training `labels` of each of `list_models(model)`."""
    models = [
        group_model
        if group_labels is None
        else TrainingModel(
            **group_model.__getstate__(),  # type: ignore[arg-type]
            training_labels=group_labels,
            weight_column=weight_column,
            returns_split_groups=returns_split_groups,
        )
        for group_model, group_labels in zip(list_models(model), labels, strict=True)
    ]
    if not isinstance(model, GroupedModel):
        return models[0]
    return GroupedTrainingModel(
        model.group_column,
        model.feature_schema,
        model.keys,
        tuple(replace(item, feature_schema=model.feature_schema) for item in models),
        returns_split_groups=returns_split_groups,
    )
