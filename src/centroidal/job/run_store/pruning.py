"""`--keep`: deletes old runs and abandoned attempts.

    DIR/_finished/TIME.KEY   the run whose id hashes to KEY finished at TIME

That index is a cache, so that a job reads only the summaries of new runs and of those it deletes.
"""

import logging
import re
from typing import Any

from centroidal.io.filesystem import StoragePath
from centroidal.job.run_store.attempts import (
    MARKER_FILE,
    delete_abandoned_attempts,
    delete_run,
    get_run_key,
    is_protected,
    list_attempts,
)
from centroidal.job.run_store.records import ABANDONED_AFTER, format_timestamp, read_json
from centroidal.job.run_store.runs import SUMMARY_FILE, Run, RunStore

log = logging.getLogger(__name__)

_INDEX_DIRECTORY = "_finished"


def prune_runs(store: RunStore[Any], keep_count: int, start_time: str) -> None:
    """Delete all but the `keep_count` newest runs, if they finished before `start_time`."""
    delete_abandoned_attempts(store)
    finish_times = _update_index(store, start_time)
    newest_first = sorted(finish_times, key=finish_times.__getitem__, reverse=True)
    publication_time = store.read_publication_time()
    for run_id in newest_first[keep_count:]:
        run = store.find_run(run_id)
        if run is not None and _format_index_time(run) == finish_times[run_id]:
            # The job of such a run may be about to publish it.
            is_pending = run.is_publishable and run.finish_time >= publication_time
            if run.finish_time >= start_time or is_pending or not _delete_complete_run(store, run):
                continue
        _get_index_entry(store, run_id, finish_times[run_id]).delete()


def _update_index(store: RunStore[Any], start_time: str) -> dict[str, str]:
    """Return the finish time of each complete run that a job wrote. Delete abandoned runs."""
    entries = (store.directory / _INDEX_DIRECTORY).list_names()
    run_ids = {get_run_key(run_id): run_id for run_id in store.runs_directory.list_names()}
    finish_times = {}
    for name in entries:
        time, _, key = name.partition(".")
        if key in run_ids:
            finish_times[run_ids[key]] = time
        elif time.isdecimal():
            (store.directory / _INDEX_DIRECTORY / name).delete()
    for run_id in sorted(set(run_ids.values()) - finish_times.keys()):
        marker = read_json(store.runs_directory / run_id / MARKER_FILE)
        if not marker:  # not written by a job
            continue
        if (run := store.find_run(run_id)) is not None:
            finish_times[run_id] = _format_index_time(run)
            _get_index_entry(store, run_id, finish_times[run_id]).write_bytes(b"")
        elif marker.get("started", start_time) < format_timestamp(ABANDONED_AFTER):
            _delete_incomplete_run(store, run_id)
    return finish_times


def _get_index_entry(store: RunStore[Any], run_id: str, time: str) -> StoragePath:
    entry: StoragePath = store.directory / _INDEX_DIRECTORY / f"{time}.{get_run_key(run_id)}"
    return entry


def _format_index_time(run: Run[Any]) -> str:
    return re.sub(r"\D", "", run.finish_time)


def _delete_complete_run(store: RunStore[Any], run: Run[Any]) -> bool:
    def can_delete() -> bool:
        # A promotion ends its protection after it has moved LATEST, so the order matters.
        if is_protected(store, run.id) or run.id in _read_referenced_ids(store):
            return False
        current = store.find_run(run.id)
        return current is not None and current.finish_time == run.finish_time

    if run.summary.command == "fit":
        # Its job may have been killed before it marked its cluster ids as used.
        store.id_counter.mark_used(store.get_next_cluster_id())
    if is_deleted := delete_run(store, run.id, can_delete):
        log.info("Deleted the old run %s.", run.id)
    return is_deleted


def _read_referenced_ids(store: RunStore[Any]) -> set[str | None]:
    return {store.latest_pointer.read_recorded_id(), *store.latest_pointer.read_referenced_ids()}


def _delete_incomplete_run(store: RunStore[Any], run_id: str) -> None:
    def is_incomplete() -> bool:
        summary = store.runs_directory / run_id / SUMMARY_FILE
        return not list_attempts(store, run_id) and not summary.exists()

    if delete_run(store, run_id, is_incomplete):
        log.info("Deleted the incomplete run %s.", run_id)
