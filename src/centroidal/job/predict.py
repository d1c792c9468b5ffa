"""`centroidal predict`: label an input with a saved model, and write the assignments."""

import logging
import math
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, Observation, SparkSession
from pyspark.sql import functions as F

from centroidal.cluster.groups.model import GroupedModel, Model, list_models
from centroidal.data.column_names import find_matching_columns, quote_identifier
from centroidal.data.schema import format_as_text
from centroidal.errors import InputError
from centroidal.io.filesystem import SparkPath
from centroidal.io.filter import parse_numeric_column
from centroidal.io.table import InputTable
from centroidal.io.writer import read_assignments, write_assignments
from centroidal.job.centers import describe_clusters, get_outlier_threshold
from centroidal.job.config import (
    COLUMN_DEFAULTS,
    VIEW_FORMATS,
    Destination,
    PredictRequest,
    add_neighbors_column,
)
from centroidal.job.gates import check_cost_ratio
from centroidal.job.inputs import open_input, open_model
from centroidal.job.planning import get_explicit_params, get_model_features
from centroidal.job.publishing import check_row_count, publish_run
from centroidal.job.redaction import SecretRedactor
from centroidal.job.run_store.attempts import Attempt
from centroidal.job.run_store.runs import Run, RunStore
from centroidal.job.summary import PredictSummary
from centroidal.ml.models import ClusterModel
from centroidal.ml.params import get_settings
from centroidal.ml.scoring import bind_group_column
from centroidal.settings import SETTINGS
from centroidal.spark.columns import build_feature_expressions
from centroidal.spark.session import describe_jobs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _ClusterTotals:
    sizes: list[int]  # in the order of `model.clusterIds`
    weights: list[float] | None  # None without a weight column
    outlier_counts: list[int] | None  # None without an outlier column
    skipped_row_count: int
    cost: float

    @property
    def row_count(self) -> int:
        return sum(self.sizes) + self.skipped_row_count


def run_job(spark: SparkSession, request: PredictRequest) -> Run:
    """Label the input and publish a run, or return the run if its id is already complete."""
    return publish_run(spark, request.destination, "predict", partial(_write_run, spark, request))


def _write_run(
    spark: SparkSession, request: PredictRequest, attempt: Attempt, store: RunStore
) -> PredictSummary:
    saved_model = open_model(spark, request.model_path)
    model = saved_model.model
    settings: dict[str, Any] = COLUMN_DEFAULTS | get_explicit_params(
        model, [*COLUMN_DEFAULTS, "outlier_col", "neighbors_col", "num_neighbors", "null_values"]
    )
    settings = add_neighbors_column(settings | request.settings, request.settings)
    model.setParams(**{SETTINGS[field].name: value for field, value in settings.items()})
    job_input = open_input(spark, request, settings, saved_model.run, attempt.staging_directory)
    job_input.log_description()

    start_time = time.perf_counter()
    directory = attempt.get_path("assignments")
    totals, written_count, input_count = _label_rows(
        job_input.table, model, directory, request.destination
    )
    check_row_count(written_count, input_count, store.directory)
    if totals.row_count == 0:
        raise InputError("The input has no rows to label. Check its path and any --where.")
    if totals.skipped_row_count:
        log.warning(
            "%s of %s rows have an invalid value%s; their cluster is null.",
            totals.skipped_row_count,
            totals.row_count,
            " or an unseen group" if model.getGroupCol() else "",
        )
    if model.getTrim():  # as in training, so that the two costs are comparable
        totals = replace(totals, cost=model.computeCost(job_input.table.frame))
    cost_ratio = _compute_cost_ratio(model, totals)
    center_names, clusters = describe_clusters(
        model, totals.sizes, totals.weights, totals.outlier_counts
    )
    return PredictSummary(
        algorithm=model.algorithm,
        distance=model.getDistanceMeasure(),
        k=model.summary.k,
        model_path=SecretRedactor().redact(str(saved_model.directory)),
        input_path=job_input.redacted_path,
        where=request.source.where,
        snapshot=job_input.table.snapshot,
        read_options=job_input.describe_read_options(),
        skipped_lines=dict(job_input.table.skipped_lines),
        features=get_model_features(model),
        row_count=totals.row_count,
        skipped_row_count=totals.skipped_row_count,
        cost=totals.cost,
        cost_ratio=cost_ratio,
        outlier_threshold=get_outlier_threshold(model),
        outlier_row_count=sum(totals.outlier_counts) if totals.outlier_counts else None,
        center_names=center_names,
        clusters=clusters,
        notes=job_input.get_notes(),
        failed_gates=check_cost_ratio(request.max_cost_ratio, cost_ratio),
        settings=settings,
        timings={"write": time.perf_counter() - start_time},
    )


def _label_rows(
    table: InputTable, model: ClusterModel, directory: SparkPath, destination: Destination
) -> tuple[_ClusterTotals, int, int]:
    """Write the assignments. Return their totals, and the written and the input row counts."""
    observation = Observation()
    observed_table = table
    if table.row_count is None:
        observed_table = replace(
            table, frame=table.frame.observe(observation, F.count("*").alias("rows"))
        )
    schema = write_assignments(
        observed_table, model, directory, destination.output_format, destination.escape_formulas
    )
    assignments = read_assignments(
        table.frame.sparkSession, directory, destination.output_format, schema
    )
    if model.getGroupCol() and destination.output_format not in VIEW_FORMATS:
        # Text does not preserve every group: CSV reads an empty string back as null, for example.
        totals = _compute_cluster_totals(model.transform(table.frame), model, table)
        return totals, assignments.count(), totals.row_count
    totals = _compute_cluster_totals(assignments, model, table)
    if table.row_count is not None:
        return totals, totals.row_count, table.row_count
    # Spark reports no metric for a plan that it has optimized to an empty relation.
    input_count = observation.get["rows"] if totals.row_count else table.frame.count()
    return totals, totals.row_count, input_count


def _compute_cluster_totals(
    assignments: DataFrame, model: ClusterModel, table: InputTable
) -> _ClusterTotals:
    weight_col = model.getWeightCol()
    weight_columns = find_matching_columns(weight_col, table.frame.columns) if weight_col else []
    weight = (
        parse_numeric_column(table.frame.schema[weight_columns[0]])
        if weight_columns
        else F.lit(1.0)
    )
    distance_col = model.getDistanceCol()
    assert distance_col is not None  # set from COLUMN_DEFAULTS
    distance = F.col(quote_identifier(distance_col))
    cost = weight * (distance * distance if model.prediction_model.is_cost_squared else distance)
    cluster = F.col(quote_identifier(model.getPredictionCol()))
    outlier_col = model.getOutlierCol()
    is_outlier = F.col(quote_identifier(outlier_col)) if outlier_col else F.lit(False)
    group = F.lit("")
    if group_column := bind_group_column(model.prediction_model, get_settings(model), assignments):
        # Rows without a cluster are counted together: there may be any number of unseen groups.
        [expression] = build_feature_expressions(assignments, [group_column])
        group = F.when(cluster.isNotNull(), F.expr(expression))
    aggregates = assignments.groupBy(group.alias("group"), cluster.alias("id")).agg(
        F.count("*").alias("size"),
        F.coalesce(F.sum(weight), F.lit(0.0)).alias("weight"),
        F.coalesce(F.sum(cost), F.lit(0.0)).alias("cost"),
        F.count_if(is_outlier).alias("outliers"),
    )
    with describe_jobs(assignments.sparkSession, "count the clusters"):
        rows = aggregates.collect()
    labeled_rows = [row for row in rows if row["id"] is not None]
    indices = _find_cluster_indices(model.prediction_model, labeled_rows)

    def sum_by_cluster(name: str, zero: Any) -> list[Any]:
        totals = [zero] * len(model.clusterIds)
        for index, row in zip(indices, labeled_rows, strict=True):
            totals[index] += row[name]
        return totals

    return _ClusterTotals(
        sizes=sum_by_cluster("size", 0),
        weights=sum_by_cluster("weight", 0.0) if weight_columns else None,
        outlier_counts=sum_by_cluster("outliers", 0) if outlier_col else None,
        skipped_row_count=sum(row["size"] for row in rows if row["id"] is None),
        cost=sum(row["cost"] for row in rows),
    )


def _find_cluster_indices(model: Model, rows: list[Any]) -> list[int]:
    """Return the index in `model.ids` of the `group` and `id` of each of `rows`."""
    keys = model.keys if isinstance(model, GroupedModel) else [""]
    clusters = [
        (key, cluster_id)
        for key, group_model in zip(keys, list_models(model), strict=True)
        for cluster_id in group_model.ids.tolist()
    ]
    indices = {cluster: index for index, cluster in enumerate(clusters)}
    written_keys = format_as_text(pa.array([row["group"] for row in rows])).to_pylist()
    return [indices[key, row["id"]] for key, row in zip(written_keys, rows, strict=True)]


def _compute_cost_ratio(model: ClusterModel, totals: _ClusterTotals) -> float | None:
    """Return the mean cost per unit of weight over that of training, or None if it is unknown."""
    training = model.summary
    training_weight = training.trainingWeight
    if training_weight is None and not model.getWeightCol():
        training_weight = sum(training.clusterSizes)
    weight = sum(totals.weights or totals.sizes)
    if not training_weight or not weight > 0:
        return None
    if training.trainingCost == 0:
        return 1.0 if totals.cost == 0 else math.inf
    return float(totals.cost / weight / (training.trainingCost / training_weight))
