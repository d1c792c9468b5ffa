"""Opens a job's input table and saved models.

A run records its read options, and reruns and `predict` inherit them.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyspark.sql import SparkSession

from centroidal.errors import InputError
from centroidal.io.filesystem import SparkPath
from centroidal.io.filter import filter_partitions, filter_rows
from centroidal.io.formats import FORMAT_ALIASES
from centroidal.io.reader import read_table
from centroidal.io.storage import open_path
from centroidal.io.table import InputTable, ReadOptions
from centroidal.job.config import READ_FLAGS, FitRequest, PredictRequest, Source
from centroidal.job.redaction import SecretRedactor
from centroidal.job.run_store.records import create_token
from centroidal.job.run_store.runs import Run, RunStore, read_run
from centroidal.job.views import check_view_columns
from centroidal.ml.models import ClusterModel, load_model
from centroidal.spark.session import describe_jobs

log = logging.getLogger(__name__)

# The --read-option keys that a run records. The value of any other key may be a credential.
_DIALECT_KEYS = (
    *("quote", "escape", "comment", "multiLine", "lineSep", "nullValue"),
    *("ignoreLeadingWhiteSpace", "ignoreTrailingWhiteSpace"),
)
_DETECTABLE_FORMATS = (*FORMAT_ALIASES, "csv", "json", "parquet", "orc", "xlsx", "zip")


@dataclass(frozen=True)
class JobInput:
    """A job's input table, and the options with which it was opened."""

    source: Source
    table: InputTable
    options: ReadOptions

    @property
    def redacted_path(self) -> str:
        return SecretRedactor().redact(self.source.path)

    def log_description(self) -> None:
        """Log how the input is read, and the reader's warnings."""
        log.info("Reading %s: %s.", self.source.path, self.table.description)
        for note in self.table.notes:
            log.warning("%s", note)

    def get_notes(self) -> list[str]:
        """Return the reader's warnings, with credentials redacted."""
        return [SecretRedactor().redact(note) for note in self.table.notes]

    def describe_read_options(self) -> dict[str, Any]:
        """Return `read_options` of summary.json."""
        values = self.options.options
        return {name: getattr(self.options, name) for name in READ_FLAGS} | {
            "options": {key: values[key.lower()] for key in _DIALECT_KEYS if key.lower() in values},
            "date_order": self.table.date_order or self.options.default_date_order,
        }


@dataclass(frozen=True)
class SavedModel:
    """A loaded model and its location."""

    model: ClusterModel
    directory: SparkPath
    run: Run | None  # None for a model that was saved outside a run


def open_input(
    spark: SparkSession,
    request: FitRequest | PredictRequest,
    settings: Mapping[str, Any],
    previous_run: Run | None,
    staging_directory: SparkPath | None,
) -> JobInput:
    """Open the request's input and apply --where. Read options default to `previous_run`'s."""
    source = request.source
    options = _resolve_read_options(source, settings, previous_run)
    errors = []
    for file_format in _list_formats(options, previous_run):
        options = replace(options, format=file_format)
        partition_filter = (
            partial(filter_partitions, source.where, options) if source.where else None
        )
        # One job can open its input several times.
        directory = staging_directory and staging_directory / create_token()
        try:
            with describe_jobs(spark, "open the input"):
                table = read_table(
                    spark,
                    source.path,
                    options,
                    output_directory=request.destination.output_directory,
                    staging_directory=directory,
                    partition_filter=partition_filter,
                )
            break
        except InputError as error:
            errors.append(error)
    else:
        raise errors[0]
    destination = request.destination
    if destination.view is not None or destination.output_table is not None:
        check_view_columns(table.frame.columns)
    if source.where is not None:
        table = replace(
            table, frame=filter_rows(table, source.where), is_fully_sampled=False, row_count=None
        )
    return JobInput(source, table, options)


def open_model(spark: SparkSession, path: str) -> SavedModel:
    """Load the model in a model directory, a run, or a fit's output."""
    directory = open_path(spark, path)
    if not directory.is_dir():
        problem = "it is a file" if directory.exists() else "the path does not exist"
        raise InputError(f"There is no model at {path}: {problem}.")
    if (directory / "runs").is_dir():
        latest_run = RunStore(directory).find_latest_run()
        if latest_run is None:
            raise InputError(f"{path} has no published run. Pass one of its run directories.")
        directory = latest_run.directory
    if (directory / "model").is_dir():
        directory /= "model"
    elif (directory / "assignments").is_dir():
        raise InputError(
            f"{directory} contains predictions and no model. Pass the output of a fit."
        )
    run = read_run(directory.parent) if directory.name == "model" else None
    with describe_jobs(spark, "load the model"):
        return SavedModel(load_model(spark, str(directory)), directory, run)


def _resolve_read_options(
    source: Source, settings: Mapping[str, Any], previous_run: Run | None = None
) -> ReadOptions:
    """Return the explicit options, with defaults from `previous_run` except for the format."""
    explicit = ReadOptions(
        **source.read_options,
        null_values=settings.get("null_values") or (),
        keep_order=settings.get("init_mode") == "first",
    ).normalize()
    recorded = _get_recorded_options(previous_run)
    unset_names = [
        name for name in READ_FLAGS if name != "format" and getattr(explicit, name) is None
    ]
    dialect = {key.lower(): value for key, value in recorded.get("options", {}).items()}
    inherited: dict[str, Any] = {name: recorded.get(name) for name in unset_names}
    return replace(
        explicit,
        **inherited,
        options=dialect | dict(explicit.options),
        default_date_order=recorded.get("date_order"),
    )


def _list_formats(options: ReadOptions, previous_run: Run | None) -> list[str | None]:
    """Return the formats to try, in order; None detects the format from the content.

    The input of a later job may have another format than the fit's, so detection comes first
    wherever it can recognize the inherited format.
    """
    inherited = _get_recorded_options(previous_run).get("format")
    if options.format is not None or inherited is None:
        return [options.format]
    return [None, inherited] if inherited in _DETECTABLE_FORMATS else [inherited, None]


def _get_recorded_options(run: Run | None) -> dict[str, Any]:
    return {} if run is None else run.summary.read_options
