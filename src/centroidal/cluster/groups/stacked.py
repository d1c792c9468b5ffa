"""Prediction for many small groups in one call, where a call per group would dominate the time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from centroidal.cluster.model import FittedModel
from centroidal.kernels.matrix import Array, Matrix, to_dense

_MIN_GROUP_COUNT = 32
_MAX_CENTER_VALUES = 4096  # per group; beyond that, screening beats the float64 search
_MAX_STACKED_VALUES = 1 << 24
_CHUNK_VALUES = 1 << 17


class StackedModels:
    """The centers and scalers of all groups as arrays that a row's group indexes."""

    def __init__(self, models: Sequence[FittedModel]) -> None:
        preprocessors = [model.preprocessor for model in models]
        self._preprocessor = preprocessors[0]
        self._k = max(len(model.ids) for model in models)
        # In the order that breaks ties. The padding repeats earlier centers, so it never wins.
        orders = [np.resize(np.asarray(model.center_index.order), self._k) for model in models]
        pairs = list(zip(models, orders, strict=True))
        self._ids = np.stack([model.ids[order] for model, order in pairs])
        self._compute_distances = self._preprocessor.distance.create_grouped_distance_function(
            np.concatenate([model.centers[order] for model, order in pairs]), len(models)
        )
        self._parameters: dict[str, Any] = {}
        neutral_values = {"fill_values": 0.0, "log_mask": False, "shift": 0.0, "scale": 1.0}
        for name, neutral_value in neutral_values.items():
            arrays = [getattr(preprocessor, name) for preprocessor in preprocessors]
            if present := [array for array in arrays if array is not None]:
                neutral = np.full_like(present[0], neutral_value)
                self._parameters[name] = np.stack(
                    [neutral if array is None else array for array in arrays]
                )

    @staticmethod
    def supports_models(models: Sequence[FittedModel]) -> bool:
        """Return whether `models` are many, small, dense, and without whiteners and offsets."""
        max_value_count = min(_MAX_CENTER_VALUES, _MAX_STACKED_VALUES // len(models))
        return len(models) >= _MIN_GROUP_COUNT and all(
            model.offsets is None
            and model.preprocessor.whitener is None
            and not model.preprocessor.keeps_sparsity
            and model.centers.size <= max_value_count
            for model in models
        )

    def predict_matrix(self, values: Matrix, group_indices: Array) -> tuple[Array, Array]:
        """Return what `predict_matrix` of each row's model would. Every group must be known."""
        ids = np.full(len(group_indices), -1, np.int32)
        distances = np.full(len(group_indices), np.nan)
        chunk_size = max(
            16, _CHUNK_VALUES // max(self._k, self._preprocessor.encoded_feature_count)
        )
        for start in range(0, len(group_indices), chunk_size):
            chunk = slice(start, start + chunk_size)
            groups = group_indices[chunk]
            # For dense rows, a preprocessor broadcasts parameters that have a row for each of them.
            parameters = {name: array[groups] for name, array in self._parameters.items()}
            preprocessor = replace(self._preprocessor, **parameters)
            points, valid_indices = preprocessor.transform_rows(to_dense(values[chunk]))
            valid = np.arange(len(groups)) if valid_indices is None else valid_indices
            reduced_distances = self._compute_distances(points[valid], groups[valid])
            ids[start + valid] = self._ids[groups[valid], reduced_distances.argmin(axis=1)]
            distances[start + valid] = preprocessor.distance.from_reduced(
                reduced_distances.min(axis=1)
            )
        return ids, distances
