"""SHA-256 checksums of a saved stage. A failed verification raises ValueError.

The metadata's "checksums" object has up to three keys: "metadata" covers the rest of the metadata,
"table" the table's values, and "file" the Parquet file's bytes, unless Spark wrote that file.
"""

import hashlib
import json
from collections.abc import Buffer
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def dump_metadata(
    metadata: dict[str, Any], table: pa.Table | None, file_content: Buffer | None = None
) -> str:
    """Return `metadata` and its checksums as one line of JSON."""
    checksums = {} if table is None else {"table": _hash_table(table)}
    checksums |= {} if file_content is None else {"file": _hash_bytes(file_content)}
    metadata = metadata | {"checksums": checksums}
    checksums["metadata"] = _hash_bytes(json.dumps(metadata).encode())
    return json.dumps(metadata)


def load_metadata(content: bytes) -> dict[str, Any]:
    """Parse the metadata, and verify it if it has checksums."""
    metadata = json.loads(content)
    if not isinstance(metadata, dict):
        raise ValueError("it is not a JSON object")
    if "checksums" in metadata:
        expected = metadata["checksums"].pop("metadata", None)
        _verify_checksum(expected, _hash_bytes(json.dumps(metadata).encode()))
    return metadata


def require_checksums(metadata: dict[str, Any]) -> None:
    """Reject metadata without checksums, except in format version 1, which had none."""
    if metadata["formatVersion"] != 1 and "checksums" not in metadata:
        raise ValueError("its checksums are missing")


def verify_file(metadata: dict[str, Any], content: bytes) -> None:
    """Verify the bytes of the Parquet file, if `metadata` has their checksum."""
    if expected := metadata.get("checksums", {}).get("file"):
        _verify_checksum(expected, _hash_bytes(content))


def verify_table(metadata: dict[str, Any], table: pa.Table) -> None:
    """Verify the values of the table, if `metadata` has their checksum."""
    if expected := metadata.get("checksums", {}).get("table"):
        try:
            actual = _hash_table(table)
        except KeyError as error:
            raise ValueError(f"a column is missing: {error}") from None
        _verify_checksum(expected, actual)


def _verify_checksum(expected: str | None, actual: str) -> None:
    if expected != actual:
        raise ValueError("its content does not match the saved checksum")


def _hash_bytes(content: Buffer) -> str:
    return hashlib.sha256(content).hexdigest()


def sort_rows(table: pa.Table) -> pa.Table:
    """Return `table` by array name and row. Runs of sorted rows are not copied."""
    order = np.asarray(pc.sort_indices(table, [("array", "ascending"), ("row", "ascending")]))
    runs = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
    return pa.concat_tables(table.slice(run[0] if len(run) else 0, len(run)) for run in runs)


def _hash_table(table: pa.Table) -> str:
    """Hash independently of row order and Arrow types, which a round trip through Spark changes."""
    table = sort_rows(table)
    digest = hashlib.sha256(json.dumps(table.select(["array", "row"]).to_pydict()).encode())
    for name, dtype in (("indices", "<i4"), ("values", "<f8")):
        lengths = pc.list_value_length(table[name]).fill_null(-1)
        digest.update(np.asarray(lengths, "<i8").tobytes())
        for chunk in table[name].chunks:
            digest.update(np.ascontiguousarray(chunk.flatten(), dtype))
    if "medoid_id" in table.column_names:
        ids = table["medoid_id"]
        if pa.types.is_temporal(ids.type):  # as integers, which have no time zone
            ids = ids.cast(pa.int32() if ids.type.bit_width == 32 else pa.int64())
        digest.update(json.dumps(ids.to_pylist(), default=str).encode())
    return digest.hexdigest()
