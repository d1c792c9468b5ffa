import pytest

from centroidal.data.column_names import match_column, quote_identifier
from centroidal.errors import InputError


def test_exact_match_takes_precedence():
    assert match_column("age", ["Age", "age"]) == "age"


@pytest.mark.parametrize(
    ("name", "actual_name"), [("age", " AGE "), (" Age", "age"), ("caf\u00e9", "Cafe\u0301")]
)
def test_match_ignores_case_whitespace_and_unicode_normalization(name, actual_name):
    assert match_column(name, ["x", actual_name]) == actual_name


def test_unknown_name_error_lists_columns():
    with pytest.raises(InputError, match=r"no column 'z'.*'a', 'b'"):
        match_column("z", ["a", "b"])
    with pytest.raises(InputError, match="and 950 more"):
        match_column("z", [f"c{i}" for i in range(1000)])


def test_duplicate_or_ambiguous_name_is_rejected():
    with pytest.raises(InputError, match="2 columns are named 'a'"):
        match_column("a", ["a", "a"])
    with pytest.raises(InputError, match="any of 'Age', 'AGE'"):
        match_column("age", ["Age", "AGE"])


def test_quoting_doubles_backticks():
    assert quote_identifier("a.`b") == "`a.``b`"
