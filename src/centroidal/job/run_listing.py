"""`centroidal runs`: the complete runs of an output directory."""

from dataclasses import dataclass
from typing import TypedDict

from pyspark.sql import SparkSession

from centroidal.errors import InputError
from centroidal.io.storage import open_path
from centroidal.job.config import RunsRequest
from centroidal.job.run_store.runs import RunStore


class RunEntry(TypedDict):
    """An item of `centroidal runs --json`."""

    run_id: str
    finished: str
    status: str  # a RunStatus
    latest: bool
    k: int
    cost: float | None
    rows: int
    failed_gates: list[str]


@dataclass(frozen=True)
class RunListing:
    """The runs, newest first."""

    entries: list[RunEntry]


def run_job(spark: SparkSession, request: RunsRequest) -> RunListing:
    """List the runs of the request's directory, without changing it."""
    return list_runs(open_existing_store(spark, request.output_directory))


def open_existing_store(spark: SparkSession, output_directory: str) -> RunStore:
    """Open an output directory. Raise InputError if no job has written a run to it."""
    store = RunStore(open_path(spark, output_directory))
    if not (store.directory.is_dir() and store.runs_directory.is_dir()):
        raise InputError(f"{output_directory} has no runs. Pass the --output of a job.")
    return store


def list_runs(store: RunStore) -> RunListing:
    """Read the summary and the status of every complete run."""
    latest_id = store.find_latest_id()
    return RunListing(
        [
            RunEntry(
                run_id=run.id,
                finished=run.finish_time,
                status=run.read_state().status.value,
                latest=run.id == latest_id,
                k=run.summary.k,
                cost=run.summary.cost,
                rows=run.summary.row_count,
                failed_gates=run.summary.failed_gates,
            )
            for run in store.list_runs()
        ]
    )
