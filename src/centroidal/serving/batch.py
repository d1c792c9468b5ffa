"""The output columns of a model, computed from Arrow arrays.

Spark's `transform`, the writers of the command line and `load_predictor` all wrap `BatchPredictor`.
To add an output column, add its setting and one entry to `OUTPUT_COLUMNS`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from centroidal.cluster.groups.model import GroupedModel, Model, list_models
from centroidal.cluster.model import FittedModel
from centroidal.cluster.neighbors import find_neighbors
from centroidal.data.column_names import format_column_names
from centroidal.data.schema import FeatureColumn
from centroidal.errors import InputError
from centroidal.kernels.matrix import Array, Matrix
from centroidal.settings import SETTINGS, Settings

_NEIGHBOR_TYPE = pa.struct([("cluster", pa.int32()), ("distance", pa.float64())])


@dataclass(frozen=True)
class Predictions:
    """The result of a predictor for one batch. NumPy arrays have shape (row_count,)."""

    predictor: BatchPredictor
    input_arrays: Sequence[pa.Array]
    cluster_ids: Array
    distances: Array
    null_mask: Array | None  # the rows without a cluster, or None if all rows have one

    def to_arrow(self, values: Array) -> pa.Array:
        """Return one value per row as an Arrow array, with null for rows without a cluster."""
        return pa.array(values, mask=self.null_mask)

    def flag_outliers(self) -> pa.Array:
        """Return whether each row is beyond the outlier threshold of its model."""
        model = self.predictor.fitted_model
        if not isinstance(model, GroupedModel):
            return self.to_arrow(model.flag_outliers(self.distances))
        group_indices = model.find_group_indices(self.input_arrays[self._feature_column_count])
        return self.to_arrow(self.distances > model.outlier_thresholds[group_indices])

    def list_neighbors(self) -> pa.Array:
        """Return each row's nearest centers, as a list of (cluster, distance)."""
        model = self.predictor.fitted_model
        max_k = max(len(item.ids) for item in list_models(model))
        shape = (len(self.cluster_ids), min(self.predictor.settings.num_neighbors, max_k))
        ids = np.full(shape, -1, np.int32)
        distances = np.full(shape, np.inf)
        for group_model, row_indices, values in self._split_assigned_rows():
            count = min(shape[1], len(group_model.ids))
            neighbors = find_neighbors(group_model, values, count)
            ids[row_indices, :count], distances[row_indices, :count] = neighbors
        # The assignment kernel may round a distance differently in the last bit.
        distances = np.where(ids == self.cluster_ids[:, None], self.distances[:, None], distances)
        distances = np.maximum.accumulate(distances, axis=1)
        is_listed = ids >= 0
        return pa.ListArray.from_arrays(
            np.append(0, is_listed.sum(axis=1).cumsum()).astype(np.int32),
            pa.StructArray.from_arrays([ids[is_listed], distances[is_listed]], type=_NEIGHBOR_TYPE),
            mask=None if self.null_mask is None else pa.array(self.null_mask),
        )

    @property
    def _feature_column_count(self) -> int:
        return len(self.predictor.fitted_model.feature_schema.columns)

    def _split_assigned_rows(self) -> Iterator[tuple[FittedModel, Array, Matrix]]:
        """Yield each model with the indices and raw values of the rows that it has assigned."""
        model = self.predictor.fitted_model
        matrices = []
        for row_indices, values in model.feature_schema.read_arrays(
            self.input_arrays[: self._feature_column_count]
        )[0]:
            assigned = np.flatnonzero(self.cluster_ids[row_indices] >= 0)
            if len(assigned):
                matrices.append((row_indices[assigned], values[assigned]))
        if isinstance(model, GroupedModel):
            return model.split_matrices(matrices, self.input_arrays[self._feature_column_count])
        return ((model, row_indices, values) for row_indices, values in matrices)


@dataclass(frozen=True)
class OutputColumn:
    """A column that a model adds if the `Settings` field `setting` gives it a name."""

    setting: str
    arrow_type: pa.DataType
    compute: Callable[[Predictions], pa.Array]


OUTPUT_COLUMNS = (
    OutputColumn("prediction_col", pa.int32(), lambda batch: batch.to_arrow(batch.cluster_ids)),
    OutputColumn("distance_col", pa.float64(), lambda batch: batch.to_arrow(batch.distances)),
    OutputColumn("outlier_col", pa.bool_(), Predictions.flag_outliers),
    OutputColumn("neighbors_col", pa.list_(_NEIGHBOR_TYPE), Predictions.list_neighbors),
)


def get_output_columns(settings: Settings) -> list[tuple[str, OutputColumn]]:
    """Return the name and definition of each enabled output column. The cluster id is first."""
    named_columns = [(getattr(settings, column.setting), column) for column in OUTPUT_COLUMNS]
    return named_columns[:1] + [(name, column) for name, column in named_columns[1:] if name]


def validate_output_columns(input_names: Iterable[str], settings: Settings) -> None:
    """Raise `InputError` if an output name is already in use, ignoring case."""
    used_names = {name.lower() for name in input_names}
    for name, column in get_output_columns(settings):
        if name.lower() in used_names:
            raise InputError(
                f"The column {name!r} already exists. Choose another name with"
                f" {SETTINGS[column.setting].label}, or drop or rename the column."
            )
        used_names.add(name.lower())


@dataclass(frozen=True)
class BatchPredictor:
    """Computes the output columns of `fitted_model` for batches of `input_columns`.

    Attributes:
        fitted_model: The model, with the parse options of the input.
        input_columns: The columns to read, by their input names: the features, then any group.
        settings: The model's settings, which name the output columns.
    """

    fitted_model: Model
    input_columns: tuple[FeatureColumn, ...]
    settings: Settings

    def __post_init__(self) -> None:
        if self.settings.outlier_col:  # fail on the driver if the model has no threshold
            list_models(self.fitted_model)[0].flag_outliers(np.empty(0))

    @property
    def output_schema(self) -> pa.Schema:
        """The names and types of the arrays that `predict_columns` returns."""
        columns = get_output_columns(self.settings)
        return pa.schema([(name, column.arrow_type) for name, column in columns])

    @property
    def cluster_id_count(self) -> int:
        """One more than the highest cluster id."""
        return int(self.fitted_model.ids.max()) + 1

    def predict_columns(self, input_arrays: Sequence[pa.Array]) -> list[pa.Array]:
        """Return one array per field of `output_schema`, null for rows without a cluster."""
        cluster_ids, distances, invalid_rows = self.fitted_model.predict_arrays(input_arrays)
        if self.settings.missing == "error":
            invalid_rows.raise_if_invalid()
        has_nulls = invalid_rows.skipped_row_count or isinstance(self.fitted_model, GroupedModel)
        null_mask = cluster_ids < 0 if has_nulls else None
        predictions = Predictions(self, input_arrays, cluster_ids, distances, null_mask)
        return [column.compute(predictions) for _, column in get_output_columns(self.settings)]


def create_batch_predictor(model: Model, settings: Settings) -> BatchPredictor:
    """Return the predictor for input that has the types and text formats of the training rows."""
    training_columns = model.feature_schema.columns
    names = settings.input_cols or [settings.features_col]
    if len(names) != len(training_columns):
        training_names = format_column_names([column.name for column in training_columns])
        raise InputError(
            f"The model was fitted on {training_names}, and cannot read"
            f" {format_column_names(names)} instead."
        )
    columns = [
        column if name == column.name else replace(column, name=name, path=())
        for column, name in zip(training_columns, names, strict=True)
    ]
    model = model.replace_parse_options(columns, settings)
    if isinstance(model, GroupedModel):
        group_column = model.group_column.to_feature_column()
        columns.append(replace(group_column, name=settings.group_col or group_column.name))
    return BatchPredictor(model, tuple(columns), settings)
