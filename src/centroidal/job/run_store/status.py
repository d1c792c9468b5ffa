"""The status of a complete run: that of its summary, unless `centroidal promote` has changed it.

    DIR/runs/ID/_status.json   the status that a promotion gave the run, and when

summary.json never changes, so `failed_gates` of a promoted run still says why it was rejected.
"""

import json
from dataclasses import dataclass
from enum import StrEnum

from centroidal.io.filesystem import StoragePath
from centroidal.job.run_store.records import read_json
from centroidal.job.summary import RunSummary

_STATUS_FILE = "_status.json"


class RunStatus(StrEnum):
    """The values of `status` in `centroidal runs`."""

    PUBLISHED = "published"  # passed its gates
    REJECTED = "rejected"  # failed a gate
    BACKFILL = "backfill"  # passed its gates, with --no-latest
    PROMOTED = "promoted"  # had another status, and was then published by `promote`
    ROLLED_BACK = "rolled_back"  # was published, until an earlier run was promoted


@dataclass(frozen=True)
class RunState:
    """A run's status, and the time at which it got that status."""

    status: RunStatus
    since: str

    @property
    def is_published(self) -> bool:
        return self.status in (RunStatus.PUBLISHED, RunStatus.PROMOTED)


def read_state(run_directory: StoragePath, summary: RunSummary) -> RunState:
    """Return the current state of the run with this `summary`."""
    record = read_json(run_directory / _STATUS_FILE)
    # The record of a deleted run does not apply to a later run with the same id.
    if record.get("finished") == summary.finished and record.get("status") in RunStatus:
        return RunState(RunStatus(record["status"]), record["since"])
    if summary.failed_gates:
        return RunState(RunStatus.REJECTED, summary.finished)
    status = RunStatus.BACKFILL if summary.is_backfill else RunStatus.PUBLISHED
    return RunState(status, summary.finished)


def write_state(run_directory: StoragePath, summary: RunSummary, state: RunState) -> None:
    """Replace the state of the run with this `summary`."""
    record = {"status": state.status, "since": state.since, "finished": summary.finished}
    (run_directory / _STATUS_FILE).write_bytes(json.dumps(record).encode())
