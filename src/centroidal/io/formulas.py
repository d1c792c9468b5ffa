"""Preventing CSV injection: a leading apostrophe stops a spreadsheet from evaluating text."""

import re
from typing import Any

from pyspark.sql import Column
from pyspark.sql import functions as F

# These patterns mean the same in Python and in Java.
_NUMBER_PATTERN = r"\A *(?:-|[+-]?[$€£¥₹]? *[0-9.,]*[0-9](?:[eE][+-]?[0-9]+)? ?[%$€£¥₹]?) *\z"
# Also after a semicolon or tab, where a spreadsheet of another locale would start a cell.
_FORMULA_START_TEMPLATE = (
    r"(?:^|(?<=[;\t\r\n])){0}(?=\s*[=+\-@\uff1d\uff0b\uff0d\uff20])|^{0}(?=[\t\r])"
)


def escape_formula(value: Any) -> Any:
    """Escape `value` if it is a string that a spreadsheet would evaluate. Numbers are unchanged."""
    if isinstance(value, str) and not re.match(_NUMBER_PATTERN, value):
        return re.sub(_FORMULA_START_TEMPLATE.format(""), "'", value)
    return value


def escape_formula_column(column: Column) -> Column:
    """Apply `escape_formula` to a string column."""
    escaped = F.regexp_replace(column, _FORMULA_START_TEMPLATE.format(""), "'")
    may_be_formula = column.rlike(r"[=+\-@\t\r\uff0b-\uff20]")  # a faster test than the other two
    return F.when(may_be_formula & ~column.rlike(_NUMBER_PATTERN), escaped).otherwise(column)


def unescape_formula(text: str) -> str:
    """Remove the apostrophes that `escape_formula` inserted."""
    return re.sub(_FORMULA_START_TEMPLATE.format("'"), "", text)
