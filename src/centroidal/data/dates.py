"""Parsing dates and timestamps from text.

A date is split from its time of day with Arrow. The distinct dates, which are few, are then parsed
in Python.
"""

import calendar
import re
from contextlib import suppress
from datetime import date
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from centroidal.errors import InputError

DATE_ORDERS = ("dmy", "mdy", "ymd")
AMBIGUOUS_ORDER = "ambiguous"
"""The date order of a column whose values fit several orders, or no single one."""

_EPOCH = date(1970, 1, 1).toordinal()
FIRST_TWO_DIGIT_YEAR = 1950
MONTH_NUMBERS = {"sept": 9} | {
    spelling.lower(): month.value
    for month in calendar.Month
    for spelling in (month.name, month.name[:3])
}
DATE_PATTERN = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?(?:[./-] ?| |年)"
    r"(\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?(?:[.,/-] ?| |月)(\d{1,4})[.日]?",
    re.ASCII,
)
# Not dates: a list of numbers, or a version number such as 1.2.10.
NUMBER_LIST_PATTERN = r"[\d ]+|\d\d?\.\d\.\d\d?|\d\.\d+\.\d\d?"
_TIMESTAMP = (
    r"^(?P<date>.*?)(?:(?:T|,? +)(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d(?:\.\d+)?))? ?(?P<meridiem>[AaPp][Mm])?"
    r" ?(?:Z|UTC|GMT|(?P<sign>[+-])(?P<zone_hour>[01]\d)(?::?(?P<zone_minute>[0-5]\d))?)?)?$"
)
_ISO_HOUR_ONLY = r"^(\d{4}-\d\d-\d\d[T ]\d\d)($|[ Z+-])"


def parse_date_format(pattern: str) -> str:
    """Return the date order of a strptime pattern, a Spark pattern, or one of DATE_ORDERS."""
    letters = re.findall(r"[dmy]", pattern.lower().replace("%b", "m"))
    order = "".join(dict.fromkeys(letters))
    if order not in DATE_ORDERS or not (pattern == order or re.search(r"[^%a-zA-Z]", pattern)):
        raise InputError(
            f"--date-format {pattern!r} is not supported. Use dmy, mdy, ymd, or a pattern with"
            " separators such as %d/%m/%Y or MM/dd/yyyy."
        )
    return order


def format_ambiguous_date_error(value: str) -> str:
    return (
        f"{value!r} is a date, and its column does not determine the order of day and month."
        " Set --date-format, such as %d/%m/%Y or %m/%d/%Y."
    )


@lru_cache(maxsize=1 << 16)
def parse_date(text: str) -> dict[str, int]:
    """Return the days since 1970 under each date order in which `text` is a valid date.

    A format that determines the order itself, such as 2025/01/13 or 13 Jan 2025, has the key "".
    """
    if not (match := DATE_PATTERN.fullmatch(text.lower())):
        return {}
    fields = match.groups()
    if len(fields[0]) == 4 and fields[0].isdigit():
        orders = {"": "ymd"}
    elif not (fields[0] + fields[1]).isdigit():
        orders = {"": "dmy" if fields[0].isdigit() else "mdy"}
    else:
        orders = {order: order for order in DATE_ORDERS}
    if all(map(str.isdigit, fields)) and re.fullmatch(NUMBER_LIST_PATTERN, text):
        return {}
    days = {}
    for key, order in orders.items():
        day, month, year = (fields[order.index(letter)] for letter in "dmy")
        with suppress(ValueError):
            if len(year) in (2, 4) and not (key == "ymd" and "." in text):
                full_year = int(year)
                if len(year) == 2:
                    full_year = FIRST_TWO_DIGIT_YEAR + (full_year - FIRST_TWO_DIGIT_YEAR) % 100
                month_number = MONTH_NUMBERS.get(month) or int(month)
                days[key] = date(full_year, month_number, int(day)).toordinal() - _EPOCH
    return days


def split_timestamps(text: pa.Array) -> tuple[pa.DictionaryArray, NDArray[np.float64]]:
    """Return the date part of each value, and its microseconds since UTC midnight or NaN."""
    text = pc.replace_substring_regex(text.cast(pa.string()), _ISO_HOUR_ONLY, r"\1:00\2")
    parts = pc.extract_regex(pc.utf8_trim_whitespace(text), _TIMESTAMP)

    def get_field(name: str) -> pa.Array:
        return pc.struct_field(parts, name).fill_null("")

    def get_number(name: str) -> NDArray[np.float64]:
        return np.asarray(pc.utf8_lpad(get_field(name), 1, "0").cast(pa.float64()))

    def is_equal(name: str, value: str) -> NDArray[np.bool_]:
        return np.asarray(pc.equal(pc.ascii_lower(get_field(name)), value))

    hours = get_number("hour")
    hours = np.where(is_equal("meridiem", ""), hours, hours % 12 + 12 * is_equal("meridiem", "pm"))
    offsets = get_number("zone_hour") * 60 + get_number("zone_minute")
    minutes = hours * 60 + get_number("minute") - np.where(is_equal("sign", "-"), -offsets, offsets)
    microseconds = minutes * 60e6 + np.round(get_number("second") * 1e6)
    return get_field("date").dictionary_encode(), np.where(
        is_equal("hour", ""), np.nan, microseconds
    )


def parse_timestamps(text: pa.Array, date_order: str) -> NDArray[np.float64]:
    """Return microseconds since 1970, or NaN. A value with no time zone is UTC."""
    dates, microseconds = split_timestamps(text)
    days = np.empty(len(dates.dictionary))
    for index, value in enumerate(dates.dictionary.to_pylist()):
        by_order = parse_date(value)
        if date_order == AMBIGUOUS_ORDER and by_order and "" not in by_order:
            raise InputError(format_ambiguous_date_error(value))
        days[index] = by_order.get("", by_order.get(date_order, np.nan))
    timestamps: NDArray[np.float64] = days[np.asarray(dates.indices)] * 86_400e6
    return timestamps + np.nan_to_num(microseconds)
