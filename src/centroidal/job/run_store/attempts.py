"""Attempts at a run: each writes to its own directory, and at most one commits to DIR/runs/ID.

    DIR/_attempts/KEY.NUMBER.TOKEN/     an attempt at the run id that hashes to KEY
    DIR/_attempts/KEY.deleting.TOKEN    a job is deleting that run's directory
    DIR/_attempts/KEY.promoting.TOKEN   a job is promoting that run, which must not be deleted

A commit moves the attempt's files one by one: the marker first, summary.json last. No directory
is renamed, because that is not atomic on an object store and nests if the target exists.

A new attempt fences the earlier ones by deleting their directories, so a stalled attempt has
nothing left to move. A stalled delete cannot be fenced. It is announced instead, and no attempt
commits to a run directory while its deletion is pending.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from py4j.protocol import Py4JError

from centroidal.errors import InputError
from centroidal.io.filesystem import SparkPath, StoragePath
from centroidal.job.run_store.records import create_token, format_timestamp, is_abandoned
from centroidal.job.run_store.runs import SUMMARY_FILE, Run, RunStore, format_summary
from centroidal.job.summary import RunSummary

log = logging.getLogger(__name__)

MARKER_FILE = "_attempt.json"
_ATTEMPTS_DIRECTORY = "_attempts"
_DELETING = "deleting"
_PROMOTING = "promoting"
_RUN_ENTRIES = ("assignments", "model", "centers.csv", "report.html")


class AttemptFencedError(OSError):
    """A later attempt at the same run id has fenced this one."""


class Attempt[P: StoragePath = SparkPath]:
    """One job's attempt to write a run."""

    def __init__(self, store: RunStore[P], run_id: str) -> None:
        self.run_id = run_id
        self._store = store
        self._run_directory = store.runs_directory / run_id
        previous_attempts = list_attempts(store, run_id)
        number = int(previous_attempts[-1].split(".")[1]) + 1 if previous_attempts else 1
        self._name = f"{get_run_key(run_id)}.{number:06}.{create_token()}"
        self._directory = store.directory / _ATTEMPTS_DIRECTORY / self._name
        self._next_cluster_id = 0
        self._may_be_committed = False

    @property
    def staging_directory(self) -> P:
        """A directory for temporary files, which is deleted with the attempt."""
        return self._directory / "staging"

    def claim(self) -> bool:
        """Fence earlier attempts. Return False if the run is complete or is being deleted."""
        (self._directory / MARKER_FILE).write_bytes(
            json.dumps({"started": format_timestamp()}).encode()
        )
        other_attempts = [
            name for name in list_attempts(self._store, self.run_id) if name != self._name
        ]
        if other_attempts and other_attempts[-1] > self._name:
            raise self._create_fenced_error()
        for name in other_attempts:
            _delete_attempt(self._store, name)
        if self._store.find_run(self.run_id) is not None:
            return False
        self._store.id_counter.release(other_attempts)
        if _is_announced(self._store, self.run_id, _DELETING):
            return False
        self._delete_incomplete_run()
        return True

    def get_path(self, name: str) -> P:
        """Return the path at which to write the run's entry `name`."""
        self.check_not_fenced()
        return self._directory / name

    def check_not_fenced(self) -> None:
        """Raise AttemptFencedError if a later attempt has fenced this one."""
        if not (self._directory / MARKER_FILE).exists():
            raise self._create_fenced_error()

    @contextmanager
    def translate_fencing_errors(self) -> Iterator[None]:
        """Replace an error that fencing has caused, such as a missing file, by its cause."""
        try:
            yield
        except Exception:
            with suppress(Py4JError):  # the file system or the JVM may be what failed
                self.check_not_fenced()
            raise

    def reserve_cluster_ids(self, start: int | None, end: int) -> bool:
        """See `ClusterIdCounter.reserve`."""
        self._next_cluster_id = end
        return self._store.id_counter.reserve(self._name, start, end)

    def commit(self, summary: RunSummary) -> Run[P]:
        """Move the attempt's files and `summary` into the run directory."""
        summary_json = summary.to_json()
        self.get_path(SUMMARY_FILE).write_bytes(format_summary(summary_json).encode())
        names = [name for name in self._directory.list_files() if _is_run_file(name)]
        with self.translate_fencing_errors():
            # The marker still exists only if the listing preceded any fencing.
            self._directory.move_files([MARKER_FILE], self._run_directory)
        try:
            self._directory.move_files(names, self._run_directory)
            self._may_be_committed = True
            self._directory.move_files([SUMMARY_FILE], self._run_directory)
        except Exception as error:
            if not (self._directory / SUMMARY_FILE).exists() and not self._is_committed(summary):
                raise self._create_fenced_error() from error
            raise
        if self._next_cluster_id:
            self._store.id_counter.mark_used(self._next_cluster_id)
        return Run(self._run_directory, summary_json)

    def close(self) -> None:
        """Delete the attempt's directory and, unless it may have committed, its reservations."""
        _delete_attempt(self._store, self._name)
        if self._next_cluster_id and not self._may_be_committed:
            self._store.id_counter.release([self._name])

    def _is_committed(self, summary: RunSummary) -> bool:
        run = self._store.find_run(self.run_id)
        return run is not None and run.finish_time == summary.finished

    def _delete_incomplete_run(self) -> None:
        _check_is_directory(self._run_directory)
        names = self._run_directory.list_names()
        for name in names:
            if name not in _RUN_ENTRIES and not name.startswith((".", "_")):
                self.check_not_fenced()
                raise InputError(
                    f"Cannot reuse run directory {self._run_directory}: unexpected entry"
                    f" {name!r}. Set a different --run-id."
                )
        if names:
            delete_run(self._store, self.run_id, (self._directory / MARKER_FILE).exists)

    def _create_fenced_error(self) -> AttemptFencedError:
        return AttemptFencedError(
            f"Another job has taken over {self._run_directory}, so this one stops."
        )


@contextmanager
def open_attempt[P: StoragePath](store: RunStore[P], run_id: str) -> Iterator[Attempt[P]]:
    """Yield an unclaimed attempt. On exit, delete everything that it has not committed."""
    parents: list[StoragePath] = [
        store.id_counter.directory,
        store.directory / _ATTEMPTS_DIRECTORY,
        store.runs_directory,
    ]
    parents.append(store.directory)
    created_directories = [path for path in parents if not path.exists()]
    attempt = Attempt(store, run_id)
    try:
        yield attempt
    except BaseException:
        with suppress(Exception):  # do not mask the original error
            attempt.close()
            for directory in created_directories:
                directory.delete_if_empty()
        raise
    try:
        attempt.close()
    except Exception as error:
        log.warning("Could not delete this job's files in %s: %s", parents[1], error)


def check_output_directory(store: RunStore[Any]) -> None:
    """Raise InputError if the output directory or its `runs` directory is a file."""
    _check_is_directory(store.directory)
    _check_is_directory(store.runs_directory)


def list_attempts(store: RunStore[Any], run_id: str) -> list[str]:
    """Return the names of the attempts at `run_id`, oldest first."""
    return [name for name in _list_entries(store, run_id) if _is_attempt_name(name)]


def delete_run(store: RunStore[Any], run_id: str, precondition: Callable[[], bool]) -> bool:
    """Delete the run's directory if `precondition` holds after the deletion is announced."""
    with _announce(store, run_id, _DELETING):
        if not precondition():
            return False
        directory = store.runs_directory / run_id
        # A partly deleted run never looks complete, and keeps the marker that lets it be pruned.
        for path in [*(directory / name for name in (SUMMARY_FILE, *_RUN_ENTRIES)), directory]:
            path.delete()
        return True


@contextmanager
def protect_run[P: StoragePath](store: RunStore[P], run_id: str) -> Iterator[Run[P] | None]:
    """Yield the run and keep it from being pruned, or None if it is incomplete or being deleted.

    This and `delete_run` each announce themselves before they check, so at least one yields.
    """
    with _announce(store, run_id, _PROMOTING):
        yield None if _is_announced(store, run_id, _DELETING) else store.find_run(run_id)


def is_protected(store: RunStore[Any], run_id: str) -> bool:
    """Return whether a job is inside `protect_run` for this run, or was killed there."""
    return _is_announced(store, run_id, _PROMOTING)


@contextmanager
def _announce(store: RunStore[Any], run_id: str, action: str) -> Iterator[None]:
    name = f"{get_run_key(run_id)}.{action}.{create_token()}"
    announcement = store.directory / _ATTEMPTS_DIRECTORY / name
    try:
        announcement.write_bytes(b"")
        yield
    finally:
        announcement.delete()


def _is_announced(store: RunStore[Any], run_id: str, action: str) -> bool:
    return any(f".{action}." in name for name in _list_entries(store, run_id))


def _is_attempt_name(name: str) -> bool:
    return name.split(".")[1] not in (_DELETING, _PROMOTING)


def delete_abandoned_attempts(store: RunStore[Any]) -> None:
    """Delete the attempts and announcements that are older than `ABANDONED_AFTER`."""
    for name in _list_entries(store):
        if is_abandoned(name.split(".")[2]):
            _delete_attempt(store, name)
            log.info("Deleted the abandoned attempt %s.", name)


def _delete_attempt(store: RunStore[Any], name: str) -> None:
    """Delete the marker and the summary first, so that the attempt cannot commit partially."""
    directory = store.directory / _ATTEMPTS_DIRECTORY / name
    if _is_attempt_name(name):
        (directory / MARKER_FILE).delete()
        (directory / SUMMARY_FILE).delete()
    try:
        directory.delete()
    except OSError:  # its tasks may have created a file during the deletion
        directory.delete()


def _list_entries(store: RunStore[Any], run_id: str | None = None) -> list[str]:
    prefix = "" if run_id is None else get_run_key(run_id)
    names = (store.directory / _ATTEMPTS_DIRECTORY).list_names()
    return [name for name in names if name.startswith(prefix) and _is_entry_name(name)]


def _is_entry_name(name: str) -> bool:
    return name.count(".") == 2 and not name.startswith(".")


def _is_run_file(name: str) -> bool:
    """Exclude the files of stalled or speculative tasks in Spark's `_temporary` directory."""
    parts = name.split("/")
    return parts[0] in _RUN_ENTRIES and "_temporary" not in parts


def get_run_key(run_id: str) -> str:
    """Hash `run_id`: it can be too long for a file name, and some file systems ignore case."""
    return hashlib.sha256(run_id.lower().encode()).hexdigest()[:16]


def _check_is_directory(path: StoragePath) -> None:
    if path.is_file():
        raise InputError(f"{path} is a file, not a directory. Set a different --output.")
