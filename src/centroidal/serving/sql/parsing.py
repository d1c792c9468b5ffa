"""SQL that reads an input column as `data.parsing` does: a double, or null if it is invalid.

A column that was text in training may be text or typed in the query, so both are handled.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

from centroidal.data import dates, parsing
from centroidal.data.schema import (
    MAX_ABSOLUTE_VALUE,
    UNSEEN_CATEGORY,
    FeatureColumn,
    format_as_text,
)
from centroidal.serving.sql.dialects import Dialect

_WHITESPACE = (
    r"[\x{9}-\x{d}\x{1c}-\x{20}\x{85}\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}"
    r"\x{205f}\x{3000}]+"
)
_ASCII_CHARACTERS = "0123456789+-.,:/%()$Ee"
_FULL_WIDTH_CHARACTERS = "".join(chr(ord(character) + 0xFEE0) for character in _ASCII_CHARACTERS)
_TIME_PATTERN = (
    r"(?:(?:t|,? +)([01]?\d|2[0-3])(?::([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?)? ?([ap]m)?"
    r" ?(?:z|utc|gmt|([+-][01]\d)(?::?([0-5]\d))?)?)?"
)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def read_column(sql: Dialect, column: FeatureColumn, null_values: Sequence[str]) -> str:
    """Return the raw value of a scalar column. That of a category is its index."""
    value = sql.quote_path(column.path or [column.name])
    if column.logical_type == "category":
        codes = [sql.format_number(code) for code in range(len(column.categories))]
        results = dict(zip(column.categories, codes, strict=True))
        results |= dict.fromkeys(["", *null_values], "NULL")
        unseen = sql.format_number(UNSEEN_CATEGORY)
        return look_up_text(sql, value, results, unseen, "NULL", is_trimmed=True)
    is_text = column.naive_is_utc  # also set for timestamp_ntz, which then is read as text
    if column.logical_type in parsing.MICROSECONDS_PER_UNIT:
        microseconds = (
            _parse_timestamp(sql, value, column.date_order)
            if is_text
            else sql.get_epoch_microseconds(value)
        )
        unit = parsing.MICROSECONDS_PER_UNIT[column.logical_type]
        number = f"{microseconds} / {sql.format_number(unit)}"
    elif column.logical_type == "boolean":
        number = (
            f"CASE lower({_trim(sql, sql.cast_to_text(value))}) WHEN 'true' THEN"
            f" {sql.format_number(1)} WHEN 'false' THEN {sql.format_number(0)} ELSE"
            f" {_parse_number(sql, sql.cast_to_text(value), column.decimal)} END"
        )
    elif is_text:
        number = (
            f"CASE WHEN {sql.has_type(value, sql.string_types)} THEN"
            f" {_parse_number(sql, sql.cast_to_text(value), column.decimal)} ELSE"
            f" {sql.cast_to_double(value)} END"
        )
    else:
        number = sql.cast_to_double(value)
    null_numbers = column.parse_values(pa.array(null_values, pa.string()))
    null_numbers = null_numbers[np.abs(null_numbers) <= MAX_ABSOLUTE_VALUE]
    if column.logical_type == "number":  # the column may have single precision
        single_values = null_numbers[np.abs(null_numbers) < 1e38].astype(np.float32)
        null_numbers = np.union1d(null_numbers, single_values)
    if len(number) < 200:
        return discard_invalid(sql, number, null_numbers.tolist())
    return sql.bind_value(number, lambda name: discard_invalid(sql, name, null_numbers.tolist()))


def discard_invalid(sql: Dialect, number: str, null_numbers: Sequence[float] = ()) -> str:
    """Return null for NaN, which sorts above every number, an extreme value or a null value."""
    condition = f"abs({number}) <= {sql.format_number(MAX_ABSOLUTE_VALUE)}"
    if null_numbers:
        condition += f" AND {number} NOT IN ({', '.join(map(sql.format_number, null_numbers))})"
    return f"CASE WHEN {condition} THEN {number} END"


def look_up_text(
    sql: Dialect,
    value: str,
    results: dict[str, str],
    default: str,
    null_result: str,
    *,
    is_trimmed: bool,
) -> str:
    """Return the entry of `results` whose key is `format_as_text` of `value`.

    Engines format floats and timestamps in their own ways, so those are compared by value.
    """

    def select_case(subject: str, cases: dict[str, str], is_null: str) -> str:
        branches = "".join(f" WHEN {key} THEN {result}" for key, result in cases.items())
        selected = f"CASE {subject}{branches} ELSE {default} END" if cases else default
        return f"CASE WHEN {is_null} THEN {null_result} ELSE {selected} END"

    text = sql.cast_to_text(value)
    lookup = sql.bind_value(
        _trim(sql, text) if is_trimmed else text,
        lambda name: select_case(
            name,
            {sql.format_string(key): result for key, result in results.items()},
            f"{name} IS NULL",
        ),
    )
    floats, timestamps = {}, {}
    for key, result in results.items():
        with suppress(ValueError):
            if format_as_text(pa.array([float(key)]))[0].as_py() == key:
                is_finite = math.isfinite(float(key))
                infinity = f"CAST('{key}inity' AS {sql.double_type})"
                floats[sql.format_number(float(key)) if is_finite else infinity] = result
        if re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}", key):
            with suppress(ValueError):
                elapsed = datetime.fromisoformat(key).replace(tzinfo=UTC) - _EPOCH
                timestamps[sql.format_number(elapsed // timedelta(microseconds=1))] = result
    if floats:
        single_type = sql.float_types[0]
        number = (
            f"CASE WHEN {sql.has_type(value, [single_type])} THEN CAST(CAST({text} AS"
            f" {single_type}) AS {sql.double_type}) ELSE CAST({text} AS {sql.double_type}) END"
        )
        nan = f"CAST('NaN' AS {sql.double_type})"
        by_number = sql.bind_value(
            f"{number} + {sql.format_number(0)}",  # -0 is 0
            lambda name: select_case(name, floats, f"{name} IS NULL OR {name} = {nan}"),
        )
        lookup = (
            f"CASE WHEN {sql.has_type(value, sql.float_types)} THEN {by_number} ELSE {lookup} END"
        )
    if timestamps:
        by_time = sql.bind_value(
            _parse_timestamp(sql, value, ""),
            lambda name: select_case(name, timestamps, f"{name} IS NULL"),
        )
        lookup = (
            f"CASE WHEN {sql.has_type(value, sql.timestamp_types)} THEN {by_time} ELSE {lookup} END"
        )
    return lookup


def _trim(sql: Dialect, text: str) -> str:
    return sql.replace_pattern(text, f"^{_WHITESPACE}|{_WHITESPACE}$", "")


def _normalize_text(sql: Dialect, text: str) -> str:
    """Trim `text`, and replace full-width digits and punctuation."""
    old, new = _FULL_WIDTH_CHARACTERS + "\uffe1\uffe5", _ASCII_CHARACTERS + "£¥"
    return f"translate({_trim(sql, text)}, {sql.format_string(old)}, {sql.format_string(new)})"


def _parse_number(sql: Dialect, text: str, decimal: str) -> str:
    text = _normalize_text(sql, text)
    if decimal == ",":
        text = f"translate({text}, '.,', ',.')"
    for pattern, replacement in parsing.NUMBER_REWRITES:
        text = sql.replace_pattern(text, pattern, replacement)
    ungrouped = sql.bind_value(
        text,
        lambda name: (
            f"CASE WHEN {sql.match_pattern(name, parsing.GROUPED_NUMBER)} THEN"
            f" {sql.replace_pattern(name, parsing.DIGIT_SEPARATOR, '')} ELSE {name} END"
        ),
    )
    return sql.bind_value(
        ungrouped,
        lambda name: (
            f"CASE WHEN {sql.match_pattern(name, parsing.PLAIN_NUMBER)} THEN"
            f" {sql.parse_double(name)} END"
        ),
    )


def _parse_timestamp(sql: Dialect, value: str, date_order: str) -> str:
    """Return microseconds since 1970, for the spellings of `data.dates`."""
    pattern = f"^{dates.DATE_PATTERN.pattern}{_TIME_PATTERN}$"

    def extract_fields(text: str) -> str:
        is_number_list = sql.match_pattern(text, f"^(?:{dates.NUMBER_LIST_PATTERN})$")
        fields = [sql.extract_group(text, pattern, group) for group in range(1, 10)]
        return f"CASE WHEN NOT {is_number_list} THEN {sql.bind_values(fields, combine_fields)} END"

    def to_number(field: str, default: str = "NULL") -> str:
        is_number = sql.match_pattern(field, r"^[+-]?\d")
        return f"CASE WHEN {is_number} THEN CAST({field} AS {sql.double_type}) ELSE {default} END"

    def combine_fields(fields: list[str]) -> str:
        first, second, _, hour, minute, second_field, meridiem, zone_hour, zone_minute = fields
        orders = {
            sql.match_pattern(first, r"^\d{4}$"): "ymd",
            sql.match_pattern(first, "^[a-z]"): "mdy",
            sql.match_pattern(second, "^[a-z]"): "dmy",
        }
        if date_order in dates.DATE_ORDERS:
            orders["TRUE"] = date_order
        date_fields = [
            "CASE"
            + "".join(
                f" WHEN {condition} THEN {fields[order.index(letter)]}"
                for condition, order in orders.items()
            )
            + " END"
            for letter in "ymd"
        ]
        hours = to_number(hour, "0")
        hours = (
            f"CASE WHEN {meridiem} = '' THEN {hours} ELSE {hours} - 12 * floor({hours} / 12)"
            f" + CASE WHEN {meridiem} = 'pm' THEN 12 ELSE 0 END END"
        )
        offset = (
            f"60 * {to_number(zone_hour, '0')} + {to_number(zone_minute, '0')}"
            f" * CASE WHEN {zone_hour} LIKE '-%' THEN -1 ELSE 1 END"
        )
        minutes = f"60 * ({hours}) + {to_number(minute, '0')} - ({offset})"
        return (
            f"{sql.bind_values(date_fields, parse_date)} * {sql.format_number(86_400e6)}"
            f" + (({minutes}) * 60000000 + round({to_number(second_field, '0')} * 1000000))"
        )

    def parse_date(fields: list[str]) -> str:
        year, month, day = fields
        first_year = dates.FIRST_TWO_DIGIT_YEAR
        century = f"CASE WHEN {to_number(year)} < {first_year % 100} THEN 2000 ELSE 1900 END"
        full_year = (
            f"{to_number(year)} + CASE length({year}) WHEN 4 THEN 0 WHEN 2 THEN {century} END"
        )
        names = "".join(f" WHEN '{name}' THEN {n}" for name, n in dates.MONTH_NUMBERS.items())
        month_number = to_number(month, f"CASE {month}{names} END")
        return sql.bind_values([full_year, month_number, to_number(day)], _count_days)

    text = f"lower({_normalize_text(sql, sql.format_temporal(value))})"
    return sql.bind_value(text, extract_fields)


def _count_days(fields: list[str]) -> str:
    """Return the days since 1970 of a valid (year, month, day). Years start in March."""
    year, month, day = fields

    def count_to_month(month: str) -> str:
        march_year = f"({year} + floor(({month} - 3) / 12))"
        march_month = f"({month} - 3 - 12 * floor(({month} - 3) / 12))"
        leap_days = (
            f"floor({march_year} / 4) - floor({march_year} / 100) + floor({march_year} / 400)"
        )
        return f"(365 * {march_year} + {leap_days} + floor((153 * {march_month} + 2) / 5) - 719469)"

    days = f"{count_to_month(month)} + {day}"
    return (
        f"CASE WHEN {year} >= 1 AND {month} BETWEEN 1 AND 12 AND {day} >= 1 AND"
        f" {days} <= {count_to_month(f'{month} + 1')} THEN {days} END"
    )
