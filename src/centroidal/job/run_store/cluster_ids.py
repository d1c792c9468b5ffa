"""The cluster id counter of an output directory, which outlives pruned runs.

    DIR/_cluster_ids/END.used.TOKEN   all ids below END have been used
    DIR/_cluster_ids/END.ATTEMPT      an attempt has reserved ids below END

A job writes its reservation and then lists the directory. Of two jobs whose ranges overlap, at
least one sees the other's reservation, so no atomic create is required.
"""

from centroidal.io.filesystem import StoragePath
from centroidal.job.run_store.records import create_token

_USED_PREFIX = "used."


class ClusterIdCounter:
    """The used and reserved cluster ids of an output directory."""

    def __init__(self, output_directory: StoragePath) -> None:
        self.directory = output_directory / "_cluster_ids"

    def is_initialized(self) -> bool:
        """Return whether any id has been marked as used."""
        return any(owner.startswith(_USED_PREFIX) for _, owner in self._list_entries())

    def get_next_id(self) -> int:
        """Return the lowest id above all used and reserved ids."""
        return max((end for end, _ in self._list_entries()), default=0)

    def reserve(self, owner: str, start: int | None, end: int) -> bool:
        """Reserve the ids in [start, end). Return False if another job has an id from `start` on.

        With `start` None, the reservation is unconditional.
        """
        reservation = self.directory / f"{end}.{owner}"
        reservation.write_bytes(b"")
        if start is None or start == end:
            return True
        if all(
            entry_owner == owner or entry_end <= start
            for entry_end, entry_owner in self._list_entries()
        ):
            return True
        reservation.delete()
        return False

    def release(self, owners: list[str]) -> None:
        """Delete the reservations of attempts that can no longer commit."""
        for end, owner in self._list_entries() if owners else []:
            if owner in owners:
                (self.directory / f"{end}.{owner}").delete()

    def mark_used(self, end: int) -> None:
        """Record permanently that the ids below `end` are used, and delete redundant entries."""
        entries = self._list_entries()
        highest = max(
            (entry for entry in entries if entry[1].startswith(_USED_PREFIX)), default=(0, "")
        )
        if highest[0] < end:
            highest = (end, _USED_PREFIX + create_token())
            (self.directory / f"{end}.{highest[1]}").write_bytes(b"")
        for entry_end, owner in entries:
            is_redundant = (
                (entry_end, owner) < highest if owner.startswith(_USED_PREFIX) else entry_end <= end
            )
            if is_redundant:
                (self.directory / f"{entry_end}.{owner}").delete()

    def _list_entries(self) -> list[tuple[int, str]]:
        parts = [name.partition(".") for name in self.directory.list_names()]
        return [(int(end), owner) for end, _, owner in parts if end.isdecimal()]
