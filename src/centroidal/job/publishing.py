"""The life cycle of a run: skip it if it is complete, write and verify it, then publish it."""

import logging
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession
from pyspark.sql.types import StructType

from centroidal import __version__
from centroidal.errors import InputError
from centroidal.io.filesystem import SparkPath
from centroidal.io.output_table import OutputTable
from centroidal.io.storage import open_input_file_system, open_path
from centroidal.io.writer import read_assignments
from centroidal.job.config import VIEW_FORMATS, Destination
from centroidal.job.redaction import SecretRedactor
from centroidal.job.run_store.attempts import Attempt, check_output_directory, open_attempt
from centroidal.job.run_store.pruning import prune_runs
from centroidal.job.run_store.records import format_timestamp
from centroidal.job.run_store.runs import Run, RunStore, generate_run_id
from centroidal.job.run_store.status import RunStatus
from centroidal.job.summary import RunSummary
from centroidal.job.views import View, open_view, read_run_assignments, switch_view
from centroidal.spark.session import describe_jobs, is_connect, unwrap_executor_errors

log = logging.getLogger(__name__)


def publish_run(
    spark: SparkSession,
    destination: Destination,
    command: str,
    write_files: Callable[[Attempt, RunStore], RunSummary],
) -> Run:
    """Write the run unless it is complete, publish it if it qualifies, and prune old runs.

    `write_files` writes to the attempt's directory and returns the run's summary.
    """
    start_timestamp = format_timestamp()
    start_time = time.perf_counter()
    store = RunStore(open_path(spark, destination.output_directory))
    check_output_directory(store)
    previous_run = store.find_latest_run()
    _check_same_command(store, previous_run, command)
    table = open_output_table(spark, destination.output_table, store)
    view = None if destination.view is None else open_view(spark, destination.view, table)
    _restore_pointer(store, previous_run)

    def write_run(attempt: Attempt) -> Run:
        with attempt.translate_fencing_errors():
            if is_connect(spark):
                _check_shared_directory(spark, attempt, store)
            summary = write_files(attempt, store)
            if table is not None:
                assignments = attempt.get_path("assignments").to_glob_literal()
                table.check_columns(spark.read.load(assignments, destination.output_format).schema)
        summary = replace(
            summary,
            run_id=attempt.run_id,
            timings=summary.timings | {"total": time.perf_counter() - start_time},
            versions={
                "centroidal": __version__,
                "spark": spark.version,
                "python": platform.python_version(),
            },
            output_format=destination.output_format,
            view=destination.view,
            output_table=SecretRedactor().redact(table.name) if table else None,
            is_backfill=not destination.update_latest,
            started=start_timestamp,
            finished=get_publication_time(store),
        )
        return attempt.commit(summary)

    run, is_new = _find_or_write_run(store, destination, write_run)
    _publish_complete_run(spark, destination, store, table, view, run)
    if previous_run is None and not run.is_publishable and store.find_latest_id() is None:
        store.latest_pointer.initialize()
    if is_new and destination.keep_count is not None and not run.summary.failed_gates:
        prune_runs(store, destination.keep_count, start_timestamp)
    return run


def _publish_complete_run(
    spark: SparkSession,
    destination: Destination,
    store: RunStore,
    table: OutputTable | None,
    view: View | None,
    run: Run,
) -> None:
    """Write the table, then switch the view and LATEST, as far as the run's status permits."""
    state = run.read_state()
    if state.status == RunStatus.REJECTED:
        for failure in run.summary.failed_gates:
            log.warning("A quality gate failed: %s", failure)
    elif state.status == RunStatus.ROLLED_BACK:
        log.warning("The run %s was rolled back. `centroidal promote` restores it.", run.id)
    elif table is not None:
        write_table_rows(table, run)
    if not state.is_published:
        log.info("The run is stored in %s. LATEST is unchanged.", run.directory)
    elif destination.update_latest and not switch_readers(spark, view, store, run, state.since):
        log.info("LATEST is unchanged: another run was published after %s.", run.id)


def _find_or_write_run(
    store: RunStore, destination: Destination, write_run: Callable[[Attempt], Run]
) -> tuple[Run, bool]:
    """Return the run, and whether this job wrote it."""
    run_id = destination.run_id or generate_run_id()
    while True:
        if (run := store.find_run(run_id)) is None:
            with open_attempt(store, run_id) as attempt, unwrap_executor_errors():
                if attempt.claim():
                    return write_run(attempt), True
            run = store.find_run(run_id)
        if run is None:
            log.warning("Another job is deleting the run %s; using %s-retry.", run_id, run_id)
            run_id = f"{run_id}-retry"
        elif destination.force:
            run_id = f"{run_id}-{generate_run_id()}"
        else:
            log.info("The run %s is already complete. --force writes a new one.", run_id)
            return run, False


def _check_same_command(store: RunStore, latest_run: Run | None, command: str) -> None:
    """If LATEST pointed at a prediction, the next fit would lose its cluster ids."""
    if latest_run is not None and latest_run.summary.command != command:
        raise InputError(
            f"{store.directory} contains the runs of `centroidal {latest_run.summary.command}`."
            f" Use a separate --output for `{command}`."
        )


def _restore_pointer(store: RunStore, latest_run: Run | None) -> None:
    if latest_run is not None and store.latest_pointer.read_run_id() is None:
        log.warning("LATEST was lost. Restoring it to the last published run, %s.", latest_run.id)
        store.latest_pointer.restore(latest_run.id, latest_run.read_state().since)


def _check_shared_directory(spark: SparkSession, attempt: Attempt, store: RunStore) -> None:
    """Raise InputError unless a Spark Connect server reads the file that this client writes."""
    probe = attempt.staging_directory / "probe"
    probe.write_bytes(b"probe")
    if not open_input_file_system(spark, str(probe)).has_match(probe.to_glob_literal()):
        raise InputError(
            f"The Spark Connect server does not see this client's files in {store.directory}. Set"
            " --output to a directory that both reach under the same name."
        )


def open_output_table(spark: SparkSession, name: str | None, store: RunStore) -> OutputTable | None:
    """Return the validated table for the runs of `store`, or None without a `name`."""
    if name is None:
        return None
    return OutputTable.open(spark, name, SecretRedactor().redact(str(store.directory.absolute())))


def write_table_rows(table: OutputTable, run: Run) -> None:
    """Commit the run's assignments to `table`."""
    log.info("Writing the run %s to %s.", run.id, table.name)
    with describe_jobs(table.spark, "write the table"):
        table.replace_run(run.id, read_run_assignments(table.spark, run))
        if run.read_state().status == RunStatus.ROLLED_BACK:  # during the write
            table.delete_runs([run.id])


def get_publication_time(store: RunStore) -> str:
    """Publications are ordered by this time, so it follows the last one despite clock skew."""
    if not (last_time := store.read_publication_time()):
        return format_timestamp()
    earliest = datetime.fromisoformat(last_time) + timedelta(microseconds=1)
    return max(format_timestamp(), earliest.isoformat(timespec="microseconds"))


def switch_readers(
    spark: SparkSession, view: View | None, store: RunStore, run: Run, publication_time: str
) -> bool:
    """Switch the view and then LATEST. Return False if there is a later publication."""
    if publication_time < store.read_publication_time():
        return False
    if view is not None:
        switch_view(spark, view, run)
    is_published = store.latest_pointer.advance(run.id, publication_time)
    if view is not None:
        _repair_view(spark, view, store, run)
    return is_published


def _repair_view(spark: SparkSession, view: View, store: RunStore, view_run: Run) -> None:
    """A catalog has no conditional update, so a late switch may have replaced a newer one."""
    while (latest_run := store.find_latest_run()) is not None and latest_run.id != view_run.id:
        if latest_run.summary.output_format not in VIEW_FORMATS:
            return
        switch_view(spark, view, latest_run)
        view_run = latest_run


def count_written_rows(
    spark: SparkSession, directory: SparkPath, file_format: str, schema: StructType
) -> int:
    """Count the rows in the files visible to the driver. Parquet and ORC read only footers."""
    if file_format == "parquet" and (local_directory := directory.to_local_path()) is not None:
        with suppress(OSError, pa.ArrowException):  # encrypted footers are left to Spark
            return sum(pq.read_metadata(file).num_rows for file in local_directory.glob("part-*"))
    with describe_jobs(spark, "count the written rows"):
        return read_assignments(spark, directory, file_format, schema).count()


def check_row_count(written_count: int, expected_count: int, output_directory: SparkPath) -> None:
    """Raise OSError unless the written assignments have the expected number of rows."""
    if written_count != expected_count:
        raise OSError(
            f"The assignments have {written_count:,} rows, expected {expected_count:,}; nothing is"
            " published. Check that the driver and all executors share --output"
            f" {output_directory}, and that the input does not change during the job."
        )
