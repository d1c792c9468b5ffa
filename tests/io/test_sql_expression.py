"""The parser that Spark Connect uses must classify a condition's columns as Spark's does."""

import pytest

from centroidal.io import sql_expression
from centroidal.io.filter import _find_usages, _Usage

CONDITIONS = [
    "age > 30 AND (`zip code` = '02134' OR t.age <= 1.5)",
    "day >= '2026-01-01' AND day BETWEEN '2026-01-01' AND \"2026-02-01\"",
    "day != '2026-01-01' OR day <=> '2026-01-02' OR day NOT IN ('2026-01-03')",
    "day LIKE '2026-%' AND zip NOT LIKE '02%' AND zip RLIKE r'\\d'",
    "length(a) = 5 AND substr(b, 1, 2) = 1 AND lpad(c, 5) = 1 AND ltrim(d) = 1 AND e || f = 1",
    "left(a, 1) = 1 AND upper(b) = 1 AND md5(c) = 1 AND crc32(d) = 1 AND reverse(e) = 1",
    "cast(a AS string) = 1 AND string(b) = 1 AND cast(c AS int) = 1 AND d::string = 1",
    "day > DATE '2026-01-01' AND year(other) = 2026 AND to_date(text, 'yyyy') IS NULL",
    "year(day) = 2026 AND month(day) = 1 AND datediff(day, other) > 1",
    "NOT flag AND abs(x) > 1 AND coalesce(y, 0) > 1 AND startswith(z, 'a')",
]


@pytest.mark.parametrize("condition", CONDITIONS)
def test_both_parsers_find_the_same_usages(spark, monkeypatch, condition):
    def find_usages():
        return set(_find_usages(sql_expression.parse_expression(spark, condition), _Usage.VALUE))

    expected = find_usages()
    monkeypatch.setattr(sql_expression, "is_connect", lambda spark: True)
    assert find_usages() == expected != set()
