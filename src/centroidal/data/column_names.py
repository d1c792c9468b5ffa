"""Resolving user-supplied column names, and quoting them for Spark SQL."""

import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from centroidal.errors import InputError

_MAX_LISTED_NAMES = 50


def match_column(name: str, names: Sequence[str]) -> str:
    """Return the column named `name`: the exact match, else the match after normalization.

    Raise InputError if there is no match or more than one.
    """
    matches = find_matching_columns(name, names)
    if not matches:
        raise make_missing_column_error(name, names)
    if len(set(matches)) > 1:
        raise InputError(
            f"The column {name!r} could be any of {format_column_names(matches)}."
            " Use the exact name."
        )
    if len(matches) > 1:
        raise InputError(
            f"{len(matches)} columns are named {matches[0]!r}. Rename them to be unique."
        )
    return matches[0]


def make_missing_column_error(name: str, names: Sequence[str]) -> InputError:
    """Return the error for a column `name` that is not among `names`."""
    return InputError(f"There is no column {name!r}. The columns are {format_column_names(names)}.")


def resolve_path(
    name: str, fields: Sequence[tuple[str, Any]], get_children: Callable[[Any], Any]
) -> tuple[tuple[str, ...], Any] | None:
    """Return the actual path and the value of the column or nested field `name`, or None.

    `fields` are (name, value) pairs, and `get_children` returns those of a struct value. At each
    level, a field that matches the whole remainder of `name` takes precedence over a nested one.
    """
    names = [field_name for field_name, _ in fields]
    ends = [len(name), *(index for index in range(len(name))[::-1] if name[index] == ".")]
    for end in ends:
        if not find_matching_columns(name[:end], names):
            continue
        actual_name = match_column(name[:end], names)
        value = fields[names.index(actual_name)][1]
        if end == len(name):
            return (actual_name,), value
        if nested := resolve_path(name[end + 1 :], get_children(value), get_children):
            return (actual_name, *nested[0]), nested[1]
    return None


def find_matching_columns(name: str, names: Sequence[str]) -> list[str]:
    """Return the exact matches of `name` or, if there are none, the matches after normalization."""
    normalized_name = normalize_column_name(name)
    return [actual_name for actual_name in names if actual_name == name] or [
        actual_name
        for actual_name in names
        if normalize_column_name(actual_name) == normalized_name
    ]


def normalize_column_name(name: str) -> str:
    """Return `name` stripped, NFC-normalized and case-folded."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


def format_column_names(names: Sequence[str]) -> str:
    """Format `names` for a message, truncating a long list."""
    listed_names = ", ".join(repr(name) for name in names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed_names} and {omitted_count} more" if omitted_count > 0 else listed_names


def quote_identifier(name: str) -> str:
    """Quote `name` for Spark SQL, so that dots, spaces and backticks are literal."""
    return "`" + name.replace("`", "``") + "`"
