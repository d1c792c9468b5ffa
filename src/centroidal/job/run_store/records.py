"""Names and contents of the small files through which jobs that share an output coordinate.

A record's name is unique to its writer, so a delayed write or delete never affects another job.
"""

import json
import uuid
from datetime import UTC, datetime, timedelta
from typing import Any

from centroidal.io.filesystem import StoragePath

# A more recent record may belong to a job that is still running.
ABANDONED_AFTER = timedelta(days=7)
_TOKEN_TIME_FORMAT = "%Y%m%dT%H%M%SZ"


def format_timestamp(age: timedelta = timedelta()) -> str:
    """Return the UTC time `age` ago, in a format that sorts lexicographically."""
    return (datetime.now(UTC) - age).isoformat(timespec="microseconds")


def create_token(random_digit_count: int = 12) -> str:
    """Return a unique string, without dots, that starts with the current time."""
    return f"{datetime.now(UTC):{_TOKEN_TIME_FORMAT}}-{uuid.uuid4().hex[:random_digit_count]}"


def is_abandoned(token: str) -> bool:
    """Return whether `token` was created more than `ABANDONED_AFTER` ago."""
    return token < f"{datetime.now(UTC) - ABANDONED_AFTER:{_TOKEN_TIME_FORMAT}}"


def read_text(path: StoragePath) -> str | None:
    """Return the file's text, or None if the file is missing or is deleted during the call."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    return content.decode("utf-8-sig", errors="replace").strip()


def read_json(path: StoragePath) -> dict[str, Any]:
    """Return the file's JSON object, or an empty one if the file is missing or invalid."""
    try:
        content = json.loads(read_text(path) or "{}")
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}
