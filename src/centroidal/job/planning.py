"""The plan of a fit: its input, columns and settings, and what it inherits from a previous run."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyspark.sql import SparkSession

from centroidal.data.column_names import (
    find_matching_columns,
    format_column_names,
    match_column,
    quote_identifier,
)
from centroidal.errors import InputError
from centroidal.io.centers import read_centers
from centroidal.io.filesystem import SparkPath
from centroidal.io.table import InputTable
from centroidal.job.centers import SPARSE_CENTER_COLUMN, parse_sparse_center
from centroidal.job.config import (
    COLUMN_DEFAULTS,
    NO_FIXED_CENTERS,
    OUTLIER_COLUMN,
    FitRequest,
    add_neighbors_column,
    has_explicit_initialization,
)
from centroidal.job.feature_selection import FeatureSelection, select_column, select_features
from centroidal.job.inputs import JobInput, SavedModel, open_input, open_model
from centroidal.job.run_store.runs import Run, RunStore
from centroidal.kernels.distances import get_distance
from centroidal.ml.models import ClusterModel
from centroidal.settings import SETTINGS

log = logging.getLogger(__name__)

# The settings that define the data and the clusters. Those that control the search effort, such as
# max_iter, are not inherited. The estimator itself inherits the constraints from `initialModel`.
_INHERITED_SETTINGS = (
    *("k", "distance_measure", "categorical_cols", "weight_col", "id_col"),
    *("missing", "max_skipped", "null_values", "prediction_col", "distance_col", "outlier_col"),
    *("group_col", "neighbors_col", "num_neighbors"),
)
_ROLE_SETTINGS = ("id_col", "weight_col", "group_col")

# Opens the input, given the settings and the run whose read options it inherits.
type _InputOpener = Callable[[Mapping[str, Any], Run | None], JobInput]


@dataclass(frozen=True)
class FitPlan:
    """Everything that is decided before training starts."""

    input: JobInput
    selection: FeatureSelection
    algorithm: str
    settings: dict[str, Any]  # for the estimator, by field name in Settings
    warm_start: SavedModel | None = None
    reset_reason: str | None = None  # why the published run's ids are not kept, unless --fresh


def plan_fit(
    spark: SparkSession,
    request: FitRequest,
    store: RunStore,
    staging_directory: SparkPath | None = None,
) -> FitPlan:
    """Open the input, select the features, and decide between a warm and a cold start."""
    open_job_input = partial(open_input, spark, request, staging_directory=staging_directory)
    plan = _choose_plan(spark, request, store, open_job_input)
    if "k" not in plan.settings and request.k_range is None:
        raise InputError("--k is required. Set the number of clusters, or --k auto to select it.")
    if request.settings.get("trim") or "contamination" in request.settings:
        plan = replace(plan, settings={"outlier_col": OUTLIER_COLUMN} | plan.settings)
    plan = replace(plan, settings=add_neighbors_column(plan.settings, request.settings))
    plan.input.log_description()
    log.info("Features: %s.", format_column_names(get_selected_features(plan.selection)))
    for reason in dict.fromkeys(plan.selection.left_out.values()):
        names = [
            name
            for name, column_reason in plan.selection.left_out.items()
            if column_reason == reason
        ]
        log.info("Excluded (%s): %s.", reason, format_column_names(names))
    return plan


def get_selected_features(selection: FeatureSelection) -> list[str]:
    """Return the names of the selected feature columns."""
    return selection.input_cols or [str(selection.features_col)]


def get_model_features(model: ClusterModel) -> list[str]:
    """Return the names of the model's feature columns."""
    return list(model.getInputCols() or [model.getFeaturesCol()])


def get_explicit_params(model: ClusterModel, fields: Iterable[str]) -> dict[str, Any]:
    """Return those settings among `fields` that are explicitly set on `model`."""
    names = {field: SETTINGS[field].name for field in fields}
    return {field: model.getOrDefault(name) for field, name in names.items() if model.isSet(name)}


def _choose_plan(
    spark: SparkSession, request: FitRequest, store: RunStore, open_job_input: _InputOpener
) -> FitPlan:
    if "initial_model" in request.settings:
        return _plan_warm_start(
            request, open_model(spark, request.settings["initial_model"]), open_job_input
        )
    latest_id = store.find_latest_id()
    latest_run = store.find_run(latest_id) if latest_id else None
    if latest_id is None or (latest_id == request.destination.run_id and latest_run is None):
        return _plan_cold_start(request, None, open_job_input)
    if request.fresh:
        log.warning("Cluster ids are reset, since --fresh was given.")
        return _plan_cold_start(request, None, open_job_input)
    if has_explicit_initialization(request.settings):
        reason = "--init or --init-centers was given"
    elif latest_run is None:
        raise InputError(
            f"{store.directory}/LATEST names {latest_id[:80]!r}, which is not a complete run. Write"
            " the id of a run into it, or set --fresh to number the clusters from 0."
        )
    else:
        previous_model = open_model(spark, str(latest_run.directory))
        changed_setting = _describe_changed_setting(request, previous_model.model)
        if changed_setting is None:
            plan = _plan_warm_start(request, previous_model, open_job_input)
            if _has_same_columns(plan, previous_model.model):
                log.info("Reusing the columns and cluster ids of the run %s.", latest_id)
                return plan
        reason = f"the run {latest_id} had {changed_setting or 'other features'}"
    log.warning("Cluster ids are reset, since %s.", reason)
    return replace(_plan_cold_start(request, latest_run, open_job_input), reset_reason=reason)


def _describe_changed_setting(request: FitRequest, previous_model: ClusterModel) -> str | None:
    if request.algorithm not in (None, previous_model.algorithm):
        return "another algorithm"
    distance = previous_model.getDistanceMeasure()
    if get_distance(request.settings.get("distance_measure", distance)) != get_distance(distance):
        return "another distance"
    if request.settings.get("scaling") not in (None, "auto", previous_model.getScaling()):
        return "another scaling"
    group_col = previous_model.getGroupCol()
    if bool(request.settings.get("group_col", group_col)) != bool(group_col):
        return "groups" if group_col else "no groups"
    return None


def _has_same_columns(plan: FitPlan, previous_model: ClusterModel) -> bool:
    previous_features = get_model_features(previous_model)

    def match_names(names: list[str] | None) -> list[str]:
        return [
            (find_matching_columns(name, previous_features) or [name])[0] for name in names or []
        ]

    group_col = plan.selection.group_col
    if group_col and not find_matching_columns(group_col, [previous_model.getGroupCol() or ""]):
        return False
    categorical = match_names(plan.settings.get("categorical_cols"))
    if set(categorical) != set(match_names(previous_model.getCategoricalCols())):
        return False
    current_features = match_names(get_selected_features(plan.selection))
    if get_distance(previous_model.getDistanceMeasure()).has_ordered_features:
        return current_features == previous_features
    return set(current_features) == set(previous_features)


def _plan_warm_start(
    request: FitRequest, saved_model: SavedModel, open_job_input: _InputOpener
) -> FitPlan:
    previous_model = saved_model.model
    inherited = get_explicit_params(previous_model, _INHERITED_SETTINGS)
    settings: dict[str, Any] = COLUMN_DEFAULTS | inherited | request.settings
    settings |= {"initial_model": previous_model}
    if settings.get("scaling", "auto") == "auto":
        settings["scaling"] = previous_model.getScaling()
    job_input = open_job_input(settings, saved_model.run)
    table = job_input.table
    columns = table.frame.columns
    if "id_col" not in request.settings and not find_matching_columns(
        settings.get("id_col", ""), columns
    ):
        settings.pop("id_col", None)  # the id column does not affect the clusters
    if "categorical_cols" in inherited and "categorical_cols" not in request.settings:
        names = inherited["categorical_cols"] or []
        settings["categorical_cols"] = [
            name for name in names if find_matching_columns(name, columns)
        ]
    settings |= _resolve_categorical(table, settings)
    required_columns = [] if request.features else get_model_features(previous_model)
    for field in ("weight_col", "group_col"):
        if inherited.get(field) and field not in request.settings:
            required_columns.append(inherited[field])
    if missing_columns := [
        name for name in required_columns if not find_matching_columns(name, columns)
    ]:
        raise InputError(
            f"The previous model uses {format_column_names(missing_columns)}, but the input has"
            f" only {format_column_names(columns)}. Fix the input, or set --fresh to reset the"
            " cluster ids."
        )
    features = request.features or ",".join(get_model_features(previous_model))
    selection = _select_features(table, request, features, settings)
    role_columns = [
        getattr(selection, field) for field in _ROLE_SETTINGS if field in request.settings
    ]
    if request.features is None and selection.input_cols:  # exclude the id and weight columns
        selection = replace(
            selection,
            input_cols=[name for name in selection.input_cols if name not in role_columns],
        )
    settings |= _read_center_files(settings, job_input, selection)
    algorithm = request.algorithm or previous_model.algorithm
    return FitPlan(
        job_input, selection, algorithm, settings | _get_column_settings(selection), saved_model
    )


def _plan_cold_start(
    request: FitRequest, latest_run: Run | None, open_job_input: _InputOpener
) -> FitPlan:
    settings = COLUMN_DEFAULTS | request.settings
    job_input = open_job_input(settings, latest_run)
    table = job_input.table
    settings |= _resolve_categorical(table, settings)
    selection = _select_features(table, request, request.features, settings)
    settings |= _read_center_files(settings, job_input, selection)
    if "initial_centers" in settings:
        k = len(settings["initial_centers"]) + len(settings.get("fixed_centers", ()))
        settings = {"k": k} | settings
    return FitPlan(
        job_input,
        selection,
        request.algorithm or "kmeans",
        settings | _get_column_settings(selection),
    )


def _read_center_files(
    settings: Mapping[str, Any], job_input: JobInput, selection: FeatureSelection
) -> dict[str, list[Any]]:
    """Return the rows of the files that --init-centers and --fixed-centers name."""
    table = job_input.table
    centers: dict[str, list[Any]] = {}
    for field in ("initial_centers", "fixed_centers"):
        path = settings.get(field)
        if field == "fixed_centers" and path == NO_FIXED_CENTERS:
            centers[field] = []
        elif path is not None:
            names, rows = read_centers(table.frame.sparkSession, path, job_input.options)
            try:
                centers[field] = _parse_centers(names, rows, table, selection)
            except InputError as error:
                raise InputError(f"{SETTINGS[field].flag} {path}: {error}") from None
    return centers


def _resolve_categorical(table: InputTable, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replace positions and original names in --categorical with the frame's column names."""
    if not (names := settings.get("categorical_cols")):
        return {}
    original_names = {name: table.original_names.get(name, name) for name in table.frame.columns}
    return {
        "categorical_cols": [select_column(name, original_names, "--categorical") for name in names]
    }


def _select_features(
    table: InputTable, request: FitRequest, features: str | None, settings: dict[str, Any]
) -> FeatureSelection:
    return select_features(
        table,
        features=features,
        exclude=request.exclude,
        id_col=settings.get("id_col"),
        weight_col=settings.get("weight_col"),
        label_col=request.label_col,
        group_col=settings.get("group_col"),
        categorical=settings.get("categorical_cols"),
        distance=settings.get("distance_measure", "euclidean"),
    )


def _get_column_settings(selection: FeatureSelection) -> dict[str, Any]:
    fields = ("features_col", "input_cols", *_ROLE_SETTINGS)
    return {field: getattr(selection, field) for field in fields if getattr(selection, field)}


def _parse_centers(
    names: list[str] | None, rows: list[list[Any]], table: InputTable, selection: FeatureSelection
) -> list[Any]:
    """Match values to features by name if the file has a header, otherwise by position."""
    if names is not None and selection.input_cols is not None:
        indices = [names.index(match_column(name, names)) for name in selection.input_cols]
        return [[row[index] for index in indices] for row in rows]
    if names == [SPARSE_CENTER_COLUMN] and isinstance(rows[0][0], str | None):
        column = table.frame[quote_identifier(str(selection.features_col))]
        first_row = table.frame.select(column).where(column.isNotNull()).first()
        if first_row is None:
            raise InputError("cannot infer the size of the centers: the input has no vector.")
        return [parse_sparse_center(text, len(first_row[0])) for [text] in rows]
    return rows
