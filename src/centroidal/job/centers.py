"""A model's centers as entries of the run summary, and as centers.csv."""

import codecs
import csv
import io
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.ml.linalg import SparseVector

from centroidal.cluster.algorithms import get_algorithm
from centroidal.cluster.groups.model import GroupedModel, list_models
from centroidal.errors import InputError
from centroidal.io.formulas import escape_formula
from centroidal.job.summary import ClusterEntry, RunSummary, to_json_value
from centroidal.kernels.matrix import to_dense
from centroidal.ml.grouped_summary import GroupedSummary
from centroidal.ml.models import ClusterModel, KMedoidsModel

SPARSE_CENTER_COLUMN = "center"
MAX_SUMMARY_CENTER_VALUES = 1 << 24  # larger centers are only in centers.csv and the model
_CSV_BATCH_VALUES = 1 << 22


def describe_clusters(
    model: ClusterModel,
    sizes: Sequence[int],
    weights: Sequence[float] | None = None,
    outlier_counts: Sequence[int] | None = None,
) -> tuple[list[str] | None, list[ClusterEntry]]:
    """Return the summary's `center_names` and `clusters`.

    `sizes`, `weights` and `outlier_counts` are in the order of `model.clusterIds`.
    """
    centers = model.clusterCenters()
    center_names = None if isinstance(centers[0], SparseVector) else list(model.featureNames)
    is_numeric = (
        center_names
        and centers[0].dtype == float
        and not isinstance(model.prediction_model, GroupedModel)
    )
    if is_numeric and len(centers) * len(centers[0]) > MAX_SUMMARY_CENTER_VALUES:
        centers = [None] * len(centers)
    has_medoids = get_algorithm(model.algorithm).has_medoids
    medoid_ids = cast(KMedoidsModel, model).medoidIds if has_medoids else None
    offsets = model.clusterOffsets
    models = list_models(model.prediction_model)
    fixed_flags = [item.is_fixed for item in models if item.is_fixed is not None]
    optional_columns = {
        "weight": weights,
        "outliers": outlier_counts,
        "offset": offsets if any(offsets) else None,
        "fixed": np.concatenate(fixed_flags).tolist() if fixed_flags else None,
    }
    clusters = [
        {"id": cluster_id, "size": size}
        | {key: values[index] for key, values in optional_columns.items() if values is not None}
        | {"center": center}
        | ({} if medoid_ids is None else {"medoid_id": medoid_ids[index]})
        for index, (cluster_id, size, center) in enumerate(
            zip(model.clusterIds, sizes, centers, strict=True)
        )
    ]
    if not isinstance(model.prediction_model, GroupedModel):
        return center_names, to_json_value(sorted(clusters, key=lambda cluster: cluster["id"]))
    groups = zip(_list_json_groups(model.prediction_model), models, strict=True)
    cluster_groups = [{"group": group} for group, item in groups for _ in item.ids]
    return center_names, to_json_value(
        list(map(operator.or_, cluster_groups, clusters, strict=True))
    )


def describe_groups(model: ClusterModel) -> list[dict[str, Any]] | None:
    """Return the summary's `groups`, or None if `model` has none."""
    grouped_model = model.prediction_model
    if not isinstance(grouped_model, GroupedModel):
        return None
    assert isinstance(model.summary, GroupedSummary)
    return [
        {
            "group": group,
            "k": summary.k,
            "rows": summary.numRows,
            "skipped_rows": summary.skippedRows,
            "cost": summary.trainingCost,
            "converged": summary.converged,
            "silhouette": summary.scores["silhouette"],
            "outlier_threshold": group_model.outlier_threshold,
            "reassigned": summary.drift and summary.drift["reassigned"],
        }
        for group, group_model, summary in zip(
            _list_json_groups(grouped_model),
            grouped_model.models,
            model.summary.group_summaries,
            strict=True,
        )
    ]


def get_outlier_threshold(model: ClusterModel) -> float | None:
    """Return the summary's `outlier_threshold`. With groups it is None, since each has its own."""
    return None if isinstance(model.prediction_model, GroupedModel) else model.outlierThreshold


def _list_json_groups(model: GroupedModel) -> list[Any]:
    return [model.group_column.to_json_value(key) for key in model.keys]


def format_centers_csv(
    summary: RunSummary, model: ClusterModel, escape_formulas: bool = True
) -> bytes:
    """Return centers.csv: one row per cluster, with a sparse center as index:value pairs."""
    keys = [key for key in ("group", "id", "size", "medoid_id") if key in summary.clusters[0]]
    center_header = summary.center_names or [SPARSE_CENTER_COLUMN]
    buffer = io.BytesIO()
    writer = csv.writer(codecs.getwriter("utf-8")(buffer))

    def write_row(values: list[Any]) -> None:
        writer.writerow(map(escape_formula, values) if escape_formulas else values)

    write_row([*("cluster" if key == "id" else key for key in keys), *center_header])
    omitted_centers = _format_numeric_centers(model)
    for cluster in summary.clusters:
        fields = [value for key, value in cluster.items() if key in keys]
        center = cluster["center"]
        if summary.center_names is None:
            pairs = zip(center["indices"], center["values"], strict=True)
            center = [" ".join(f"{index}:{value!r}" for index, value in pairs)]
        write_row([*fields, *(center or ())])
        if center is None:
            buffer.seek(-len(writer.dialect.lineterminator), io.SEEK_END)
            buffer.write(b",%b\r\n" % next(omitted_centers))
    return buffer.getvalue()


def _format_numeric_centers(model: ClusterModel) -> Iterator[bytes]:
    """Yield each center as CSV fields, by Arrow, which is much faster than Python."""
    centers = model.fitted_model.center_values
    batch_size = max(1, _CSV_BATCH_VALUES // centers.shape[1])
    for start in range(0, centers.shape[0], batch_size):
        batch = to_dense(centers[start : start + batch_size])
        texts = pa.array(batch.ravel(), from_pandas=True).cast(pa.string()).fill_null("")
        rows = pa.ListArray.from_arrays(np.arange(len(batch) + 1) * batch.shape[1], texts)
        yield from pc.binary_join(rows, ",").cast(pa.binary()).to_pylist()


def parse_sparse_center(text: str | None, size: int) -> SparseVector:
    """Parse the `center` field of centers.csv, which is empty for the zero vector."""
    values = {}
    for pair in (text or "").split():
        match = re.fullmatch(r"(\d+):(-?\d+(?:\.\d+)?(?:e[+-]?\d+)?)", pair)
        if not match or int(match[1]) >= size:
            raise InputError(
                f"{pair[:60]!r} is not a valid index:value pair for a vector of size {size:,}."
            )
        values[int(match[1])] = float(match[2])
    return SparseVector(size, values)
