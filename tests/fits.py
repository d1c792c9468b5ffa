"""Helpers that run the training code on Arrow batches in memory, without Spark."""

import numpy as np
import pyarrow as pa

from centroidal.cluster.groups.partitioning import LocalShuffler
from centroidal.cluster.groups.training import fit_groups
from centroidal.cluster.limits import validate_settings
from centroidal.cluster.preparation import TrainingRequest
from centroidal.cluster.training import FitResult, fit_models
from centroidal.data.dataset import LocalDataset
from centroidal.data.groups import GroupColumn
from centroidal.data.schema import FeatureColumn
from centroidal.kernels.matrix import is_sparse
from centroidal.settings import Settings


class _PartitionedDataset(LocalDataset):
    """Treats each batch as a partition, so that partition boundaries become block boundaries."""

    def __init__(self, table, partition_count):
        super().__init__(table.to_batches(max(1, -(-len(table) // partition_count))))

    def map_partitions(self, transform):
        return LocalDataset(
            self.blocks, lambda batches: (item for batch in batches for item in transform([batch]))
        )


def to_arrow_columns(rows):
    """Return Arrow arrays by column name, given a dict of columns, a matrix or a list."""
    if isinstance(rows, dict):
        return {name: pa.array(values) for name, values in rows.items()}
    if hasattr(rows, "indptr") and is_sparse(rows):
        row_count, feature_count = rows.shape
        offsets = rows.indptr.astype(np.int32)
        fields = {
            "type": np.zeros(row_count, np.int8),
            "size": np.full(row_count, feature_count, np.int32),
            "indices": pa.ListArray.from_arrays(offsets, rows.indices.astype(np.int32)),
            "values": pa.ListArray.from_arrays(offsets, rows.data),
        }
        return {"features": pa.StructArray.from_arrays(fields.values(), list(fields))}
    rows = np.asarray(rows, getattr(rows, "dtype", float))
    rows = rows[:, None] if rows.ndim == 1 else rows
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1]
    return {"features": pa.ListArray.from_arrays(offsets, rows.ravel())}


def _describe_column(name, values):
    if pa.types.is_nested(values.type):
        return FeatureColumn(name, "vector")
    return FeatureColumn(name, "text" if pa.types.is_string(values.type) else "number")


def create_training_input(
    rows,
    k_values,
    algorithm="kmeans",
    weights=None,
    ids=None,
    partition_count=1,
    groups=None,
    **options,
):
    """Return the batches and the `TrainingRequest`. `options` are fields of `Settings`."""
    features = to_arrow_columns(rows)
    row_count = len(next(iter(features.values())))
    extras = {"weight": weights, "id": ids, "group": groups, "position": np.arange(row_count)}
    extras = {name: values for name, values in extras.items() if values is not None}
    settings = Settings(k=k_values[-1], **options)
    columns = tuple(_describe_column(name, values) for name, values in features.items())
    weight_column = None if weights is None else FeatureColumn("weight", "number")
    distance = validate_settings(algorithm, settings)
    request = TrainingRequest(
        algorithm, settings, distance, tuple(k_values), columns, weight_column
    )
    return _PartitionedDataset(pa.table(features | extras), partition_count), request


def fit_k_values(
    rows, k_values, *args, previous: FitResult | None = None, **options
) -> list[FitResult]:
    """Fit each of `k_values`, warm-starting from the `previous` result if there is one."""
    batches, request = create_training_input(rows, k_values, *args, **options)
    return fit_models(batches, request, previous.fitted_model if previous else None)


def fit_model(rows, k, *args, **options) -> FitResult:
    """Fit one value of `k`."""
    return fit_k_values(rows, [k], *args, **options)[0]


def fit_grouped_model(rows, groups, k, *args, previous=None, **options):
    """Fit each value of `groups`, a column named "g". `previous` is a `GroupedModel`."""
    batches, request = create_training_input(rows, [k], *args, groups=groups, **options)
    value_type = "integer" if isinstance(groups, np.ndarray) else "string"
    return fit_groups(batches, LocalShuffler(), request, GroupColumn("g", value_type), previous)


def predict_labels(result: FitResult, rows):
    """Return the cluster id of each row."""
    return result.fitted_model.predict_arrays(list(to_arrow_columns(rows).values()))[0]


def get_centers(result: FitResult):
    """Return the centers in input units."""
    return result.fitted_model.center_values


def make_blobs(rng, k, row_count, feature_count=2, spread=10.0):
    """Return unit-variance rows around `k` random centers, and their true labels."""
    true_labels = rng.integers(k, size=row_count)
    true_centers = rng.normal(0, spread, (k, feature_count))
    return true_centers[true_labels] + rng.normal(size=(row_count, feature_count)), true_labels
