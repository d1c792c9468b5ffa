from collections import Counter
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from centroidal.data.parsing import count_logical_types, infer_logical_type, parse_numbers

NAN = np.nan


@pytest.mark.parametrize("dtype", [pa.string(), pa.large_string()])
@pytest.mark.parametrize(
    ("decimal", "expected"),
    [
        (".", {"1": 1, "-.5": -0.5, "+1E3": 1000, " 2.5\t": 2.5, "-inf": -np.inf, "007": 7}),
        (".", {"1,234": 1234, "1,234,567.5": 1234567.5, "1 234": 1234, "1'234.5": 1234.5}),
        (".", {"12,34,567": 1234567, "\u22123": -3, "(4.5)": -4.5, "4.5-": -4.5, "7%": 0.07}),
        (".", {"$1,200.50": 1200.5, "-$3": -3, "($3)": -3, "$-3": -3}),
        (".", dict.fromkeys(["1,5", "0,123", "1234,567", "1,23", "1 2", "1.2.3", "(-1)"], NAN)),
        (".", dict.fromkeys([None, "", "NA", "?", "NaN", "ca. 5", "0x10", "1d", "$", "-"], NAN)),
        (",", {"1,5": 1.5, "1,234": 1.234, "1.234,5": 1234.5, "1\u00a0234,5 €": 1234.5}),
        (
            ".",
            {
                "\uff11\uff12\uff0e\uff15": 12.5,
                "\uff0d\uff13": -3,
                "10\u00b2": NAN,
                "\uffe5\uff15": 5,
            },
        ),
        (".", {" $-   ": 0, " -   \u20ac ": 0, " $(1,200.00)": -1200, " $ 5.00 ": 5}),
        (",", {"\uff11\uff0c\uff15": 1.5}),
        (",", {"1.234": 1234, "1.5": NAN, "1,2,3": NAN, "1,5e2": 150}),
    ],
)
def test_number_parsing_is_independent_of_batch(dtype, decimal, expected):
    batch_values = parse_numbers(pa.array([*expected, "invalid"], dtype), "number", decimal)
    assert_array_equal(batch_values, [*expected.values(), NAN])
    for text, value in expected.items():
        assert_array_equal(parse_numbers(pa.array([text], dtype), "number", decimal), [value])


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([1, None, 2**62 + 1]), [1, NAN, 2.0**62]),
        (pa.array([True, None, False]), [1, NAN, 0]),
        (pa.array([Decimal("0.07"), Decimal("1234.565"), None]), [0.07, 1234.565, NAN]),
        (pa.nulls(2), [NAN, NAN]),
        (pa.array(["1", "2", "1"]).dictionary_encode(), [1, 2, 1]),
        (pa.array([9.0, 1.0, None])[1:], [1, NAN]),
        (pa.array([], pa.string()), []),
    ],
)
def test_typed_arrays_convert_to_float64(array, expected):
    values = parse_numbers(array, "number")
    assert values.dtype == np.float64
    assert_array_equal(values, expected)


def test_null_values_apply_to_text_and_to_typed_numbers():
    null_values = ["-999.9", "absent"]
    for array in (
        pa.array(["-999.90", "1"]),
        pa.array(["absent", "1"]),
        pa.array([-999.9, 1]),
        pa.array([-999.9, 1], pa.float32()),
    ):
        assert_array_equal(parse_numbers(array, "number", null_values=null_values), [NAN, 1])
    days = pa.array([date(1900, 1, 1), date(1970, 1, 2)])
    assert_array_equal(parse_numbers(days, "date", null_values=["1900-01-01"]), [NAN, 1])


@pytest.mark.parametrize("invalid_texts", [[], ["2023-02-29", "31/01/2024", "2024-01-00", None]])
def test_dates_and_times_in_text_agree_with_typed_ones(invalid_texts):
    def parse_texts(texts, logical_type):
        values = parse_numbers(pa.array(texts + invalid_texts), logical_type)
        assert np.isnan(values[len(texts) :]).all()
        return values[: len(texts)]

    days = pa.array([date(2024, 2, 29), date(1969, 12, 31)])
    assert_array_equal(parse_numbers(days, "date"), [19782, -1])
    assert_array_equal(parse_texts(["2024-02-29", "1969-12-31"], "date"), [19782, -1])
    assert_array_equal(
        parse_texts(["2024-02-29", "1969-12-31"], "time"), parse_numbers(days, "time")
    )
    timestamp = datetime(2024, 2, 29, 12, 30, 1, 250000, UTC)
    for dtype in (pa.timestamp("us"), pa.timestamp("ns", "Asia/Tokyo")):
        assert parse_numbers(pa.array([timestamp], dtype), "time") == timestamp.timestamp()
    for text in (
        "2024-02-29 12:30:01.25",
        "2024-02-29T12:30:01.250Z",
        "2024-02-29T09:00:01.25-03:30",
    ):
        assert parse_texts([text], "time") == timestamp.timestamp()


@pytest.mark.parametrize(
    ("text", "date_order"),
    [
        *((text, "dmy") for text in ("13.01.2025", "13/1/25", "13-01-2025", "13. 1. 2025")),
        *((text, "mdy") for text in ("1/13/2025", "01-13-25", "1/13/2025 12:00 AM")),
        *((text, "") for text in ("2025/01/13", "2025.1.13", "2025\u5e741\u670813\u65e5")),
        *((text, "") for text in ("13 Jan 2025", "13-Jan-25", "Monday, January 13th, 2025")),
        ("25/01/13", "ymd"),
    ],
)
def test_date_formats(text, date_order):
    values = parse_numbers(
        pa.array([text, "1.2.10", "32/13/2025", None]), "date", date_order=date_order
    )
    assert_array_equal(values, [20101, NAN, NAN, NAN])


def test_booleans_in_text():
    array = pa.array(["TRUE", " false", "1", "maybe", None])
    assert_array_equal(parse_numbers(array, "boolean"), [1, 0, 1, NAN, NAN])


def test_type_counts_exclude_nulls_and_are_additive():
    array = pa.array(["1", "NA", None, "x", "true", "2024-01-31", "2024-01-31 10:00", "-9", "n/a"])
    type_counts = count_logical_types(array, null_values=["-9"])
    assert type_counts == Counter(number=1, category=1, boolean=1, date=1, time=1)
    assert (
        count_logical_types(array[:4]) + count_logical_types(array[4:], null_values=["-9"])
        == type_counts
    )


@pytest.mark.parametrize(
    ("type_counts", "logical_type"),
    [
        (Counter(number=95, category=5), "number"),
        (Counter(number=2, category=1), "number"),
        (Counter(number=1, category=1), "category"),
        (Counter(number=50, category=50), "category"),
        (Counter(date=50, time=50), "time"),
        (Counter(date=9), "date"),
        (Counter(boolean=9), "boolean"),
        (Counter(category=1), "category"),
        (Counter(), "number"),
    ],
)
def test_infer_logical_type(type_counts, logical_type):
    assert infer_logical_type(type_counts) == logical_type
