"""The complete runs of an output directory. A run is complete once it has its summary.json.

The classes are generic in the path type. The store needs only `StoragePath`, while the jobs pass
its paths to Spark and need the default, `SparkPath`.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from centroidal.io.filesystem import SparkPath, StoragePath
from centroidal.job.run_store.cluster_ids import ClusterIdCounter
from centroidal.job.run_store.latest import LatestPointer
from centroidal.job.run_store.records import create_token, read_json
from centroidal.job.run_store.status import RunState, read_state
from centroidal.job.summary import FitSummary, RunSummary, parse_summary

SUMMARY_FILE = "summary.json"


def generate_run_id() -> str:
    """Return a unique run id that starts with the current time."""
    return create_token(random_digit_count=6)


@dataclass(frozen=True)
class Run[P: StoragePath = SparkPath]:
    """A complete run."""

    directory: P
    summary_json: dict[str, Any]  # as stored, including the keys of other releases

    @cached_property
    def summary(self) -> RunSummary:
        return parse_summary(self.summary_json)

    @property
    def id(self) -> str:
        return str(self.summary.run_id)

    @property
    def finish_time(self) -> str:
        """The timestamp by which runs are ordered."""
        return str(self.summary.finished)

    @property
    def is_publishable(self) -> bool:
        """Whether the run's own job may point LATEST at it."""
        return not (self.summary.failed_gates or self.summary.is_backfill)

    def read_state(self) -> RunState:
        """Return the run's status, which a promotion can change at any time."""
        return read_state(self.directory, self.summary)


def read_run[P: StoragePath](directory: P) -> Run[P] | None:
    """Return the run in `directory`, or None if it is missing or incomplete."""
    content = read_json(directory / SUMMARY_FILE)
    return Run(directory, content) if {"run_id", "finished"} <= content.keys() else None


def format_summary(summary_json: Mapping[str, Any]) -> str:
    """Return the text of summary.json."""
    return json.dumps(summary_json, indent=2, allow_nan=False) + "\n"


class RunStore[P: StoragePath = SparkPath]:
    """The directory given as `--output`."""

    def __init__(self, directory: P) -> None:
        self.directory = directory
        self.runs_directory = directory / "runs"
        self.latest_pointer = LatestPointer(directory)
        self.id_counter = ClusterIdCounter(directory)

    def find_latest_id(self) -> str | None:
        """Return the id in LATEST or, if LATEST is lost, the id of the last published run."""
        if (run_id := self.latest_pointer.read_run_id()) is not None:
            return run_id
        recorded_id = self.latest_pointer.read_recorded_id()
        if recorded_id == "":
            return None
        if recorded_id is not None and self.find_run(recorded_id) is not None:
            return recorded_id
        states = {run.id: run.read_state() for run in self.list_runs()}
        published_ids = [run_id for run_id, state in states.items() if state.is_published]
        return max(published_ids, key=lambda run_id: states[run_id].since, default=None)

    def find_latest_run(self) -> Run[P] | None:
        """Return the published run, or None if there is none or it is incomplete."""
        run_id = self.find_latest_id()
        return self.find_run(run_id) if run_id else None

    def read_publication_time(self) -> str:
        """Return the time of the last publication, or "". No earlier one can replace it."""
        latest_run = self.find_latest_run()
        finish_time = latest_run.finish_time if latest_run else ""
        return max(finish_time, self.latest_pointer.read_publication_time())

    def find_run(self, run_id: str) -> Run[P] | None:
        """Return the run if it is complete. A run that was copied to another name is ignored."""
        run = read_run(self.runs_directory / run_id)
        return run if run is not None and run.id == run_id else None

    def list_runs(self) -> list[Run[P]]:
        """Return all complete runs, newest first. Reads every summary."""
        runs = filter(None, map(self.find_run, self.runs_directory.list_names()))
        return sorted(runs, key=lambda run: run.finish_time, reverse=True)

    def get_next_cluster_id(self) -> int:
        """Return the lowest id above every cluster id that this store has used or reserved."""
        next_id = 0
        if not self.id_counter.is_initialized():  # earlier releases kept no counter
            for run in self.list_runs():
                ids = [cluster["id"] for cluster in run.summary.clusters]
                if isinstance(run.summary, FitSummary) and run.summary.drift:
                    ids += run.summary.drift.get("retired_ids", [])
                next_id = max(next_id, max(ids, default=-1) + 1)
        return max(next_id, self.id_counter.get_next_id())
