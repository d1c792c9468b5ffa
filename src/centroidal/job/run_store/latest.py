"""LATEST, and the publication records from which it is written and recovered.

    DIR/_published/TIME.TOKEN                the id of the run that was published at TIME
    DIR/_published/TIME.TOKEN.TOKEN.LATEST   a draft of LATEST for that record

TIME is the run's finish time, or the time of its promotion. A job writes a draft, checks that
its record is still the newest, deletes all older drafts and renames its own. A stalled job thus has
no draft left with which to move LATEST back.

On an object store LATEST is overwritten directly, because a rename would delete it first. Only
its owner deletes a draft there, so a draft marks a write that is still pending, or completed late.
"""

import re
from datetime import UTC, datetime

from centroidal.io.filesystem import StoragePath
from centroidal.job.run_store.records import create_token, is_abandoned, read_text

_DRAFT_SUFFIX = ".LATEST"
_BEFORE_ALL_RUNS = "0"
_TIME_DIGIT_COUNT = 20  # down to microseconds; the digits of the UTC offset follow


class LatestPointer:
    """The LATEST file of an output directory."""

    def __init__(self, output_directory: StoragePath) -> None:
        self._file = output_directory / "LATEST"
        self._directory = output_directory / "_published"

    def read_run_id(self) -> str | None:
        """Return the id in LATEST, or None if the file is missing or a stalled write reset it."""
        run_id = read_text(self._file)
        if self._file.is_object_store and run_id in self._read_drafts():
            return run_id if run_id == self.read_recorded_id() else None
        return run_id

    def read_recorded_id(self) -> str | None:
        """Return the id in the newest record: "" if nothing is published, None with no record."""
        return self._read_newest_record()[1]

    def read_referenced_ids(self) -> set[str | None]:
        """Return the ids that LATEST names, or that a pending write may put there."""
        return self._read_drafts() | {read_text(self._file)}

    def initialize(self) -> None:
        """Record that nothing is published, which saves later jobs a search through all runs."""
        if not self._get_newest_name():
            (self._directory / f"{_BEFORE_ALL_RUNS}.{create_token()}").write_bytes(b"")

    def read_publication_time(self) -> str:
        """Return the time of the newest record, or "" if nothing is published."""
        key = self._get_newest_name().partition(".")[0]
        if len(key) < _TIME_DIGIT_COUNT:
            return ""
        time = datetime.strptime(key[:_TIME_DIGIT_COUNT], "%Y%m%d%H%M%S%f").replace(tzinfo=UTC)
        return time.isoformat(timespec="microseconds")

    def advance(self, run_id: str, publication_time: str) -> bool:
        """Point LATEST at the run. Return False if there is a later publication."""
        key = re.sub(r"\D", "", publication_time)
        newest_key = self._get_newest_name().partition(".")[0]
        if newest_key > key:
            return False
        if newest_key < key or self.read_recorded_id() != run_id:
            (self._directory / f"{key}.{create_token()}").write_bytes(run_id.encode())
        return self._synchronize() == run_id

    def restore(self, run_id: str, publication_time: str) -> None:
        """Write a lost LATEST: from the newest record if that names the run, else as `advance`."""
        if self.read_recorded_id() == run_id:
            self._synchronize()
        else:
            self.advance(run_id, publication_time)

    def _synchronize(self) -> str:
        """Write the newest record's id to LATEST, until no newer record appears."""
        drafts = []
        while True:
            record, run_id = self._read_newest_record()
            if not run_id:
                raise OSError(f"Cannot update {self._file}: {self._directory} was deleted.")
            drafts.append(self._directory / f"{record}.{create_token()}{_DRAFT_SUFFIX}")
            try:
                drafts[-1].write_bytes(run_id.encode())
                self._apply_draft(drafts[-1], record, run_id)
            except Exception:
                # A concurrent job may have deleted the draft, or written the same id.
                if self._get_newest_name() == record and read_text(self._file) != run_id:
                    raise
            if self._get_newest_name() == record:
                break
        for draft in drafts:
            draft.delete()
        return run_id

    def _apply_draft(self, draft: StoragePath, record: str, run_id: str) -> None:
        names = self._list_names()
        if _find_newest_record(names) != record:
            return
        for name in names:
            is_pending = self._file.is_object_store and name.endswith(_DRAFT_SUFFIX)
            if name < record and (not is_pending or is_abandoned(name.split(".")[2])):
                (self._directory / name).delete()
        if self._file.is_object_store:
            self._file.write_bytes(run_id.encode())
        else:
            draft.replace(self._file)

    def _read_newest_record(self) -> tuple[str, str | None]:
        while name := self._get_newest_name():
            if (run_id := read_text(self._directory / name)) is not None:
                return name, run_id
            if name == self._get_newest_name():
                raise OSError(f"Cannot read {self._directory / name}.")
        return "", None

    def _read_drafts(self) -> set[str | None]:
        names = [name for name in self._list_names() if name.endswith(_DRAFT_SUFFIX)]
        return {read_text(self._directory / name) for name in names}

    def _get_newest_name(self) -> str:
        return _find_newest_record(self._list_names())

    def _list_names(self) -> list[str]:
        return [name for name in self._directory.list_names() if name[0].isdigit()]


def _find_newest_record(names: list[str]) -> str:
    return max((name for name in names if not name.endswith(_DRAFT_SUFFIX)), default="")
