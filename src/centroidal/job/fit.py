"""`centroidal fit`: train a model, then write it with its assignments, centers and report."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyspark.sql import SparkSession

from centroidal import KMeans, KMedoids
from centroidal.io.writer import read_assignments, write_assignments, write_frame
from centroidal.job.centers import (
    describe_clusters,
    describe_groups,
    format_centers_csv,
    get_outlier_threshold,
)
from centroidal.job.config import FitRequest
from centroidal.job.gates import check_fit_gates
from centroidal.job.id_allocation import IdAllocator
from centroidal.job.migration import Assignments, count_migration, open_assignments
from centroidal.job.planning import FitPlan, get_selected_features, plan_fit
from centroidal.job.publishing import check_row_count, count_written_rows, publish_run
from centroidal.job.redaction import SecretRedactor
from centroidal.job.run_store.attempts import Attempt
from centroidal.job.run_store.runs import Run, RunStore
from centroidal.job.summary import FitSummary, to_json_value
from centroidal.ml.estimators import ClusterEstimator
from centroidal.ml.evaluation import compare_with_labels, resolve_label_column
from centroidal.ml.grouped_summary import GroupedSummary
from centroidal.ml.models import ClusterModel
from centroidal.ml.tuning import KChoice, choose_k
from centroidal.report.groups import render_grouped_report
from centroidal.report.html import render_report
from centroidal.settings import SETTINGS, SIZE_LIMIT_FIELDS
from centroidal.spark.session import describe_jobs

log = logging.getLogger(__name__)

_ESTIMATOR_CLASSES: dict[str, type[ClusterEstimator[Any]]] = {
    "kmeans": KMeans,
    "kmedoids": KMedoids,
}


@dataclass(frozen=True)
class _ScoredModel:
    """A fitted model with its final cluster ids, and its scores."""

    model: ClusterModel
    k_selection: KChoice[ClusterModel] | None
    scores: dict[str, Any]
    scoring_seconds: float


@dataclass(frozen=True)
class _MigrationBaseline:
    """The previous run's assignments, which `drift.migration` compares the new ones with."""

    run_id: str
    id_col: str
    assignments: Assignments | None  # None if they are deleted or lack `id_col`


def run_job(spark: SparkSession, request: FitRequest) -> Run:
    """Fit and publish a run, or return the run if its id is already complete."""
    return publish_run(spark, request.destination, "fit", partial(_write_run, spark, request))


def _write_run(
    spark: SparkSession, request: FitRequest, attempt: Attempt, store: RunStore
) -> FitSummary:
    plan = plan_fit(spark, request, store, attempt.staging_directory)
    scored = _fit_with_unused_ids(plan, request, IdAllocator(spark, attempt, store))
    model = scored.model

    start_time = time.perf_counter()
    with describe_jobs(spark, "save the model"):
        model.write().save(str(attempt.get_path("model")))
    baseline = _open_migration_baseline(spark, plan, model)
    summary = _create_summary(attempt.run_id, scored, plan, request, baseline)

    file_format = request.destination.output_format
    escape_formulas = request.destination.escape_formulas
    # The report is rendered during the write, unless it shows the migration of the written rows.
    with ThreadPoolExecutor(1, "centroidal-report") as executor:
        report = None
        if request.write_report and (baseline is None or baseline.assignments is None):
            report = executor.submit(_render_timed_report, summary, model)
        directory = attempt.get_path("assignments")
        if model.summary.label_rows is None:
            schema = write_assignments(
                plan.input.table, model, directory, file_format, escape_formulas
            )
        else:  # `transform` can miss a size limit by the rows that tie
            log.info("Writing the assignments.")
            schema = write_frame(model.summary.predictions, directory, file_format, escape_formulas)
        row_count = count_written_rows(spark, directory, file_format, schema)
        check_row_count(row_count, summary.row_count, store.directory)
    if baseline is not None and baseline.assignments is not None and summary.drift is not None:
        frame = read_assignments(spark, directory, file_format, schema)
        current = Assignments(
            frame, baseline.id_col, model.getPredictionCol(), file_format, model.getGroupCol()
        )
        migration = {"run_id": baseline.run_id, "id_col": baseline.id_col}
        counts = count_migration(baseline.assignments, current)
        summary = replace(summary, drift=summary.drift | {"migration": migration | counts})

    timings = dict(summary.timings)
    if request.write_report:
        html, timings["report"] = (
            report.result() if report else _render_timed_report(summary, model)
        )
        attempt.get_path("report.html").write_bytes(html.encode(errors="replace"))
    attempt.get_path("centers.csv").write_bytes(format_centers_csv(summary, model, escape_formulas))
    timings["write"] = time.perf_counter() - start_time
    return replace(summary, timings=timings)


def _fit_with_unused_ids(
    plan: FitPlan, request: FitRequest, allocator: IdAllocator
) -> _ScoredModel:
    """Fit, and give each new cluster an id that the output directory has never used."""
    params = {SETTINGS[field].name: value for field, value in plan.settings.items()}
    estimator = _ESTIMATOR_CLASSES[plan.algorithm](**params)
    while True:
        assign_ids: Callable[[ClusterModel], ClusterModel | None]
        if plan.warm_start is not None:
            initial_model = plan.warm_start.model.withNextId(allocator.get_next_id())
            estimator.setInitialModel(initial_model)
            assign_ids = partial(allocator.reserve_new_ids, initial_model.nextId)
        elif request.fresh or "initial_centers" in request.settings:
            assign_ids = allocator.number_from_zero
        else:
            assign_ids = allocator.number_from_next_id
        if (scored := _fit_and_score(plan, request, estimator, assign_ids)) is not None:
            return scored
        log.info("A concurrent job has reserved the new cluster ids. Fitting again.")


def _fit_and_score(
    plan: FitPlan,
    request: FitRequest,
    estimator: ClusterEstimator[Any],
    assign_ids: Callable[[ClusterModel], ClusterModel | None],
) -> _ScoredModel | None:
    """`assign_ids` returns the model with its final cluster ids, or None to discard the fit."""
    frame = plan.input.table.frame
    label_col = plan.selection.label_col
    if label_col is not None:
        label_col = resolve_label_column(frame, label_col, get_selected_features(plan.selection))
    k_selection = None
    if request.k_range is not None:
        k_selection = choose_k(estimator, frame, request.k_range.candidates)
    model = assign_ids(estimator.fit(frame) if k_selection is None else k_selection.model)
    if model is None:
        return None
    start_time = time.perf_counter()
    scores = model.summary.scores
    if label_col is not None:
        scores = scores | compare_with_labels(model, frame, label_col)
    return _ScoredModel(model, k_selection, scores, time.perf_counter() - start_time)


def _open_migration_baseline(
    spark: SparkSession, plan: FitPlan, model: ClusterModel
) -> _MigrationBaseline | None:
    """Return None unless the fit was warm-started from a run and has an id column."""
    run = plan.warm_start.run if plan.warm_start else None
    id_col = plan.selection.id_col
    if model.summary.drift is None or run is None or id_col is None:
        return None
    return _MigrationBaseline(run.id, id_col, open_assignments(spark, run, id_col))


def _create_summary(
    run_id: str,
    scored: _ScoredModel,
    plan: FitPlan,
    request: FitRequest,
    baseline: _MigrationBaseline | None,
) -> FitSummary:
    """Return the summary, without the migration counts and the timings of the write."""
    model = scored.model
    training = model.summary
    k_selection = scored.k_selection
    notes = [*plan.input.get_notes(), *(k_selection.notes if k_selection else ()), *training.notes]
    if baseline is not None and baseline.assignments is None:
        notes.append(
            f"Migration is not counted: the run {baseline.run_id} has no assignments with"
            f" {baseline.id_col!r}."
        )
        log.warning("%s", notes[-1])
    center_names, clusters = describe_clusters(
        model, training.clusterSizes, training.clusterWeights, training.outlierCounts
    )
    summary = FitSummary(
        run_id=run_id,
        algorithm=plan.algorithm,
        distance=model.getDistanceMeasure(),
        k=training.k,
        input_path=plan.input.redacted_path,
        where=request.source.where,
        snapshot=plan.input.table.snapshot,
        read_options=plan.input.describe_read_options(),
        skipped_lines=dict(plan.input.table.skipped_lines),
        features=get_selected_features(plan.selection),
        excluded_columns=plan.selection.left_out,
        row_count=training.numRows,
        skipped_row_count=training.skippedRows,
        skipped_by_column=training.skippedByColumn,
        cost=training.trainingCost,
        trimmed_weight=training.trimmedWeight,
        outlier_threshold=get_outlier_threshold(model),
        outlier_row_count=sum(training.outlierCounts) if training.outlierCounts else None,
        iteration_count=training.numIter,
        converged=training.converged,
        center_names=center_names,
        clusters=clusters,
        groups=describe_groups(model),
        history=training.history,
        drift=to_json_value(training.drift and training.drift | {"migration": None}),
        settings=_describe_settings(model, plan, request),
        scores=scored.scores,
        k_selection=k_selection.asDict() if k_selection else None,
        route=training.route,
        notes=notes,
        timings=training.timings | {"scores": scored.scoring_seconds},
    )
    return replace(summary, failed_gates=check_fit_gates(request.gates, summary, plan.reset_reason))


def _describe_settings(model: ClusterModel, plan: FitPlan, request: FitRequest) -> dict[str, Any]:
    """Return the effective value of every setting, with redacted paths for the initial state."""
    paths = {
        "initial_centers": request.settings.get("initial_centers"),
        "fixed_centers": request.settings.get("fixed_centers"),
        "initial_model": plan.warm_start and str(plan.warm_start.directory),
    }
    settings = {
        field: plan.settings.get(field, setting.default) for field, setting in SETTINGS.items()
    }
    for field in (*SIZE_LIMIT_FIELDS, "trim", "contamination"):  # they may be inherited
        settings[field] = model.getOrDefault(SETTINGS[field].name)
    settings |= {field: path and SecretRedactor().redact(path) for field, path in paths.items()}
    return settings | {
        "k": model.summary.k,
        "scaling": model.getScaling(),
        "label_col": plan.selection.label_col,
    }


def _render_timed_report(summary: FitSummary, model: ClusterModel) -> tuple[str, float]:
    """Return report.html and the seconds that rendering it took."""
    start_time = time.perf_counter()
    if isinstance(model.summary, GroupedSummary):
        html = render_grouped_report(summary.to_json(), model.summary.list_labeled_samples())
    else:
        assert model.summary.labeled_sample is not None  # only a loaded model lacks it
        html = render_report(summary.to_json(), model.summary.labeled_sample)
    return html, time.perf_counter() - start_time
