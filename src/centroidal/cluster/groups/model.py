"""The model of a fit with `groupCol`: one `FittedModel` for each group."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from centroidal.cluster.groups.stacked import StackedModels
from centroidal.cluster.model import FittedModel
from centroidal.data.groups import GroupColumn, GroupKey, find_group_indices
from centroidal.data.invalid_rows import InvalidRowCounts
from centroidal.data.schema import FeatureColumn, FeatureSchema
from centroidal.errors import InputError
from centroidal.kernels.matrix import Array, Matrix, split_by_label
from centroidal.settings import Settings


@dataclass(frozen=True)
class GroupedModel:
    """Has the prediction methods of `FittedModel`. The group column follows the features.

    Attributes:
        group_column: The column that selects a row's model.
        feature_schema: The columns and categories, which all groups share.
        keys: The groups, in the order of their values.
        models: The model of each group.
        retired_next_ids: The `next_id` of each group that only earlier models had.
    """

    group_column: GroupColumn
    feature_schema: FeatureSchema
    keys: tuple[GroupKey, ...]
    models: tuple[FittedModel, ...]
    retired_next_ids: Mapping[GroupKey, int] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, object]:
        # Cached properties are rebuilt after unpickling.
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @cached_property
    def ids(self) -> Array:
        """The cluster ids of all groups, concatenated."""
        return np.concatenate([model.ids for model in self.models])

    @property
    def next_id(self) -> int:
        """An id above every id that any group has used."""
        return max(self.get_next_ids().values())

    @property
    def is_cost_squared(self) -> bool:
        """Whether the cost sums squared distances."""
        return self.models[0].is_cost_squared

    @cached_property
    def indices_by_key(self) -> dict[GroupKey, int]:
        """The index of each group in `keys` and `models`."""
        return {key: index for index, key in enumerate(self.keys)}

    def get_next_ids(self) -> dict[GroupKey, int]:
        """Return the `next_id` of each current and retired group."""
        pairs = zip(self.keys, self.models, strict=True)
        return {**self.retired_next_ids, **{key: model.next_id for key, model in pairs}}

    def get_model(self, key: GroupKey) -> FittedModel | None:
        """Return the model of a group, or None if there is no such group."""
        index = self.indices_by_key.get(key)
        return None if index is None else self.models[index]

    def get_group_index(self, value: Any) -> int:
        """Return the index of the group with a Python `value`, or raise InputError."""
        with suppress(pa.ArrowException, TypeError, OverflowError):
            if (
                index := self.indices_by_key.get(self.group_column.format_value(value))
            ) is not None:
                return index
            # Equal values can differ as text, such as the decimals 1.5 and 1.50.
            with suppress(ValueError):
                return [self.group_column.parse_key(key) for key in self.keys].index(value)
        raise InputError(
            f"The model has no group {value!r} among the {len(self.keys):,} values of"
            f" {self.group_column.name!r}. model.groups lists them."
        )

    def replace_parse_options(
        self, sources: Sequence[FeatureColumn], settings: Settings
    ) -> GroupedModel:
        """Return a copy with the text formats of `sources` and the null handling of `settings`."""
        model = self.models[0].replace_parse_options(sources, settings)
        return replace(self, feature_schema=model.feature_schema)

    def find_group_indices(self, group_values: pa.Array) -> Array:
        """Return each row's index in `models`, or -1 for a group that the fit did not see."""
        return find_group_indices(group_values, self._key_array)

    def predict_arrays(self, arrays: Sequence[pa.Array]) -> tuple[Array, Array, InvalidRowCounts]:
        """Return each row's cluster id and distance, and the counts of invalid rows.

        An invalid row gets -1 and NaN. So does a row of an unseen group, which is not invalid.
        """
        column_count = len(self.feature_schema.columns)
        matrices, invalid_rows = self.feature_schema.read_arrays(arrays[:column_count])
        ids = np.full(len(arrays[0]), -1, np.int32)
        distances = np.full(len(arrays[0]), np.nan)
        group_indices = self.find_group_indices(arrays[column_count])
        first_model = self.models[0]  # all models have the same feature count
        for row_indices, values in matrices:
            if len(known := np.flatnonzero(group_indices[row_indices] >= 0)) < len(row_indices):
                row_indices, values = row_indices[known], values[known]
            if values.shape[1] == first_model.preprocessor.feature_count:
                ids[row_indices], distances[row_indices] = self._predict_matrix(
                    values, group_indices[row_indices]
                )
            unassigned_count = int(np.count_nonzero(ids[row_indices] < 0))
            first_model.record_unassigned_rows(invalid_rows, unassigned_count, values.shape[1])
        return ids, distances, invalid_rows

    @cached_property
    def outlier_thresholds(self) -> Array:
        """The outlier threshold of each group."""
        return np.array([model.outlier_threshold for model in self.models])

    def split_matrices(
        self, matrices: Sequence[tuple[Array, Matrix]], group_values: pa.Array
    ) -> Iterator[tuple[FittedModel, Array, Matrix]]:
        """Split the result of `read_arrays` into each known group's model, row indices and rows."""
        group_indices = self.find_group_indices(group_values)
        for row_indices, values in matrices:
            for group_index, members in split_by_label(group_indices[row_indices]):
                yield self.models[group_index], row_indices[members], values[members]

    def _predict_matrix(self, values: Matrix, group_indices: Array) -> tuple[Array, Array]:
        if self._stacked_models:
            return self._stacked_models.predict_matrix(values, group_indices)
        ids = np.empty(len(group_indices), np.int32)
        distances = np.empty(len(group_indices))
        for index, members in split_by_label(group_indices):
            ids[members], distances[members] = self.models[index].predict_matrix(values[members])
        return ids, distances

    @cached_property
    def _stacked_models(self) -> StackedModels | None:
        return StackedModels(self.models) if StackedModels.supports_models(self.models) else None

    @cached_property
    def _key_array(self) -> pa.Array:
        return pa.array(self.keys, pa.string())


type Model = FittedModel | GroupedModel


def get_auto_scaling(model: FittedModel) -> str:
    """Return the method that "auto" chose from a group's rows."""
    return "none" if model.preprocessor.scale is None else "standard"


def raise_next_id(model: Model, next_id: int) -> Model:
    """Return a copy in which every `next_id` is at least `next_id`."""
    if isinstance(model, FittedModel):
        return replace(model, next_id=max(model.next_id, next_id))
    return replace(
        model,
        models=tuple(replace(item, next_id=max(item.next_id, next_id)) for item in model.models),
        retired_next_ids={key: max(old, next_id) for key, old in model.retired_next_ids.items()},
    )


def shift_ids[M: Model](model: M, offset: int) -> M:
    """Return a copy with `offset` added to every cluster id and `next_id`."""
    if isinstance(model, FittedModel):
        return replace(model, ids=model.ids + offset, next_id=model.next_id + offset)
    return replace(model, models=tuple(shift_ids(item, offset) for item in model.models))


def list_models(model: Model) -> Sequence[FittedModel]:
    """Return the model of each group, or the only one."""
    return model.models if isinstance(model, GroupedModel) else [model]
