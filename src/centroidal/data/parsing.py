"""Parsing Arrow columns as numbers, and inferring the logical type of text columns.

This runs on the executors for every batch. Well-formed text costs one Arrow cast. Only a batch on
which that cast fails takes the slower path with regular expressions.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from centroidal.data.dates import parse_timestamps, split_timestamps

LOGICAL_TYPES = ("number", "boolean", "date", "time", "category")
"""A "date" is parsed as days since 1970, and a "time" as seconds. A "category" is not parsed."""

METADATA_KEY = "centroidal"
"""The key of the metadata `{"kind", "decimal", "date_order"}` that readers set on text columns."""

FloatArray = NDArray[np.floating[Any]]

NULL_TOKENS = ("", "na", "n/a", "#n/a", "nan", "null", "\\n", "?", "-")
_MIN_TYPE_FRACTION = 0.8
# A failing cast builds a message for each invalid value, so it is tried on a short prefix first.
_CAST_PROBE_SIZE = 16
MICROSECONDS_PER_UNIT = {"date": 86_400e6, "time": 1e6}

PLAIN_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_GROUP_SEPARATORS = r" '\x{2019}\x{a0}\x{2009}\x{202f}"
_CURRENCY = r"[$€£¥₹][ \x{a0}]*"
NUMBER_REWRITES = (
    (r"^\x{2212}", "-"),
    (rf"^{_CURRENCY}-$|^-[ \x{{a0}}]*{_CURRENCY}$", "0"),  # Excel's accounting zero
    (rf"^([+(-]?){_CURRENCY}", r"\1"),
    (rf"[ \x{{a0}}]*{_CURRENCY}$", ""),
    (r"^(?:\((.+)\)|(.+)-)$", r"-\1\2"),
    (r"[ \x{a0}\x{202f}]*%$", "e-2"),
)
DIGIT_SEPARATOR = f"[,{_GROUP_SEPARATORS}]"
# Groups of three, or India's groups of two before the last three.
_DIGIT_GROUPS = rf"\d{{0,2}}(?:{DIGIT_SEPARATOR}\d{{3}})+|\d?(?:,\d\d)+,\d{{3}}"
GROUPED_NUMBER = rf"^[+-]?[1-9](?:{_DIGIT_GROUPS})(?:\.\d*)?(?:e-2)?$"
_FULL_WIDTH = r"\x{ff01}-\x{ff5e}\x{ffe0}-\x{ffe6}\x{3000}"


def parse_numbers(
    array: pa.Array,
    logical_type: str,
    decimal: str = ".",
    null_values: Sequence[str] = (),
    date_order: str = "",
) -> FloatArray:
    """Return `array` as float64, or float32 if it is float32. The result may be read-only.

    Missing and unparsable values, and those in `null_values`, are NaN. Typed dates become days
    since 1970 and typed timestamps seconds, unless `logical_type` names the other unit.
    """
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if pa.types.is_date(array.type) and logical_type != "time":
        logical_type = "date"
    elif pa.types.is_timestamp(array.type) and logical_type != "date":
        logical_type = "time"
    values = (
        _parse_text(array, logical_type, decimal, date_order)
        if is_string_type(array.type)
        else _convert_typed(array, logical_type)
    )
    if null_values:
        null_numbers = _parse_text(
            pa.array(null_values, pa.string()), logical_type, decimal, date_order
        )
        with np.errstate(over="ignore"):
            values = np.where(np.isin(values, null_numbers.astype(values.dtype)), np.nan, values)
    return values


def count_logical_types(
    array: pa.Array, decimal: str = ".", null_values: Sequence[str] = ()
) -> Counter[str]:
    """Count the non-null text values that parse as each logical type."""
    type_counts: Counter[str] = Counter()
    remaining = drop_null_tokens(array, null_values)
    parsers: dict[str, Callable[[pa.Array], FloatArray]] = {
        "number": lambda text: _parse_decimals(text, decimal),
        "boolean": _parse_booleans,
        "time": _parse_microseconds,
    }
    for logical_type, parse in parsers.items():
        if len(remaining) == 0:
            break
        is_unparsed = np.isnan(parse(remaining))
        type_counts[logical_type] = len(remaining) - int(is_unparsed.sum())
        if logical_type == "time":
            has_no_time = np.isnan(split_timestamps(remaining.filter(~is_unparsed))[1])
            type_counts["date"] = int(has_no_time.sum())
            type_counts["time"] -= type_counts["date"]
        remaining = remaining.filter(is_unparsed)
    type_counts["category"] = len(remaining)
    return +type_counts


def infer_logical_type(type_counts: Mapping[str, int]) -> str:
    """Return the logical type of at least 80% of the values, or of all but one; else "category".

    A column with no values is "number".
    """
    counts = Counter(type_counts)
    total = sum(counts.values())
    if counts["time"]:  # a date among timestamps means midnight
        counts["time"] += counts.pop("date", 0)
    logical_type = max(LOGICAL_TYPES[:-1], key=lambda name: counts[name])
    is_dominant = (
        counts[logical_type] >= _MIN_TYPE_FRACTION * total or counts[logical_type] == total - 1 >= 2
    )
    return logical_type if is_dominant else "category"


def drop_null_tokens(array: pa.Array, null_values: Sequence[str] = ()) -> pa.Array:
    """Return the trimmed text values that are not null, in NULL_TOKENS or in `null_values`."""
    text = pc.utf8_trim_whitespace(array.drop_null().cast(pa.string()))
    null_tokens = pa.array([*NULL_TOKENS, *(token.strip().lower() for token in null_values)])
    return text.filter(pc.invert(pc.is_in(pc.utf8_lower(text), null_tokens)))


def is_string_type(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is string or large_string."""
    return bool(pa.types.is_string(dtype) or pa.types.is_large_string(dtype))


def _to_numpy(values: pa.Array) -> FloatArray:
    result: FloatArray = values.to_numpy(zero_copy_only=False)
    return result


def _convert_typed(array: pa.Array, logical_type: str) -> FloatArray:
    if pa.types.is_float32(array.type):
        return _to_numpy(array)
    if pa.types.is_decimal(array.type):
        # A direct cast to float64 can be off by one ulp.
        array = array.cast(pa.string())
    if pa.types.is_date(array.type) or pa.types.is_timestamp(array.type):
        time_zone = getattr(array.type, "tz", None)
        microseconds = array.cast(pa.timestamp("us", time_zone), safe=False).cast(pa.int64())
        return (
            _to_numpy(microseconds.cast(pa.float64(), safe=False))
            / MICROSECONDS_PER_UNIT[logical_type]
        )
    return _to_numpy(array.cast(pa.float64(), safe=False))


def _parse_text(text: pa.Array, logical_type: str, decimal: str, date_order: str) -> FloatArray:
    if logical_type in MICROSECONDS_PER_UNIT:
        return _parse_microseconds(text, date_order) / MICROSECONDS_PER_UNIT[logical_type]
    if logical_type == "boolean":
        values = _parse_booleans(text)
        is_unparsed = np.isnan(values)
        values[is_unparsed] = _parse_decimals(text.filter(is_unparsed), decimal)
        return values
    return _parse_decimals(text, decimal)


def try_cast(text: pa.Array, dtype: pa.DataType) -> pa.Array | None:
    """Return `text` cast to `dtype`, or None if any value fails to convert."""
    with suppress(pa.ArrowInvalid):
        text[:_CAST_PROBE_SIZE].cast(dtype)
        return text.cast(dtype)
    return None


def normalize_width(text: pa.Array) -> pa.Array:
    """Replace full-width digits and punctuation with ASCII.

    NFKC applies only to values with nothing else in them, since it would also turn 10² into 102.
    """
    if pc.all(pc.string_is_ascii(text)).as_py() is not False:
        return text
    is_convertible = pc.match_substring_regex(text, rf"^[ -~{_FULL_WIDTH}\x{{2212}}年月日]*$")
    return pc.if_else(is_convertible, pc.utf8_normalize(text, "NFKC"), text)


def _parse_decimals(text: pa.Array, decimal: str) -> FloatArray:
    if decimal != "," and (converted := try_cast(text, pa.float64())) is not None:
        return _to_numpy(converted)
    text = normalize_width(text)
    # Swap commas and periods, so that the code below handles only decimal points.
    if decimal == ",":
        replacements = [(".", "\0"), (",", "."), ("\0", ",")]
        has_periods = pc.any(pc.match_substring(text, ".")).as_py()
        for old, new in replacements if has_periods else replacements[1:2]:
            text = pc.replace_substring(text, old, new)
        if (converted := try_cast(text, pa.float64())) is not None:
            return _to_numpy(converted)
    text = pc.utf8_trim_whitespace(text)
    values = _parse_plain_numbers(text).copy()
    is_unparsed = np.isnan(values)
    if is_unparsed.any():
        values[is_unparsed] = _parse_formatted_numbers(text.filter(is_unparsed))
    return values


def _parse_plain_numbers(text: pa.Array) -> FloatArray:
    plain = pc.if_else(pc.match_substring_regex(text, PLAIN_NUMBER), text, None)
    return _to_numpy(plain.cast(pa.float64()))


def _parse_formatted_numbers(text: pa.Array) -> FloatArray:
    """Parse spreadsheet number formats: -$1,234.50, (12.5), 12.5-, 1 234 € or 12%."""
    for pattern, replacement in NUMBER_REWRITES:
        text = pc.replace_substring_regex(text, pattern, replacement)
    is_grouped = pc.match_substring_regex(text, GROUPED_NUMBER)
    ungrouped = pc.replace_substring_regex(text, DIGIT_SEPARATOR, "")
    return _parse_plain_numbers(pc.if_else(is_grouped, ungrouped, text))


def _parse_booleans(text: pa.Array) -> FloatArray:
    tokens = pc.ascii_lower(pc.utf8_trim_whitespace(text))
    indices = pc.index_in(tokens, pa.array(["false", "true"], text.type))
    return _to_numpy(indices.cast(pa.float64())).copy()


def _parse_microseconds(text: pa.Array, date_order: str = "") -> FloatArray:
    """Parse dates and timestamps as microseconds since 1970. A value with no time zone is UTC."""
    for dtype in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        if (converted := try_cast(text, dtype)) is not None:
            return _to_numpy(converted.cast(pa.int64()).cast(pa.float64(), safe=False))
    return parse_timestamps(normalize_width(text), date_order)
