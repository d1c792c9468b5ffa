"""`centroidal promote`: publish a run that its job did not, or roll back to an earlier one."""

import logging
from collections.abc import Sequence

from pyspark.sql import SparkSession

from centroidal.errors import InputError
from centroidal.job.config import PromoteRequest
from centroidal.job.publishing import (
    get_publication_time,
    open_output_table,
    switch_readers,
    write_table_rows,
)
from centroidal.job.run_listing import RunListing, list_runs, open_existing_store
from centroidal.job.run_store.attempts import protect_run
from centroidal.job.run_store.runs import Run
from centroidal.job.run_store.status import RunState, RunStatus, write_state
from centroidal.job.views import check_view_columns, open_view, read_run_assignments

log = logging.getLogger(__name__)


def run_job(spark: SparkSession, request: PromoteRequest) -> RunListing:
    """Point LATEST, the view and the table at the run. Repeating it completes a failed attempt."""
    store = open_existing_store(spark, request.output_directory)
    with protect_run(store, request.run_id) as run:
        if run is None:
            raise InputError(
                f"{request.output_directory} has no complete run {request.run_id!r}. List its runs"
                " with `centroidal runs`."
            )
        latest_run = store.find_latest_run() or run
        if run.summary.command != latest_run.summary.command:
            raise InputError(
                f"{run.id} is a run of `centroidal {run.summary.command}`, and LATEST one of"
                f" `centroidal {latest_run.summary.command}`. Promote a run of the same command."
            )
        view_name = request.view or latest_run.summary.view or run.summary.view
        table_name = (
            request.output_table or run.summary.output_table or latest_run.summary.output_table
        )
        table = open_output_table(spark, table_name, store)
        view = None if view_name is None else open_view(spark, view_name, table)
        if view is not None or table is not None:
            schema = read_run_assignments(spark, run).schema
            check_view_columns(schema.names)
            if table is not None:
                table.check_columns(schema)

        promotion_time = get_publication_time(store)
        removed_ids = _update_states(run, store.list_runs(), promotion_time)
        if table is not None:
            write_table_rows(table, run)
        is_switched = switch_readers(spark, view, store, run, promotion_time)
        if table is not None and removed_ids:  # last, since the view may select from the table
            table.delete_runs(removed_ids)
        if not is_switched:
            raise OSError(
                f"Another job has published {store.find_latest_id()} during the promotion, so"
                f" LATEST does not name {run.id}. Repeat the command to promote it anyway."
            )
    log.info("LATEST now names %s.", run.id)
    return list_runs(store)


def _update_states(target: Run, runs: Sequence[Run], promotion_time: str) -> list[str]:
    """Record the promotion, and return the ids of all runs that are now rolled back.

    Returning to a published run rolls back those that both finished and were published after it.
    Publishing any other run, such as last month's rejected one, rolls back nothing.
    """
    target_state = target.read_state()
    if not target_state.is_published:
        write_state(target.directory, target.summary, RunState(RunStatus.PROMOTED, promotion_time))
    rolled_back_ids = []
    for run in runs:
        state = run.read_state()
        is_later = run.finish_time > target.finish_time and state.since > target_state.since
        if is_later and state.is_published and target_state.is_published:
            state = RunState(RunStatus.ROLLED_BACK, promotion_time)
            write_state(run.directory, run.summary, state)
            log.info("Rolling back the run %s. Promoting it restores it.", run.id)
        if state.status == RunStatus.ROLLED_BACK:
            rolled_back_ids.append(run.id)
    return rolled_back_ids
