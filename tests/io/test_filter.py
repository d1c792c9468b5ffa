from functools import partial

import pytest

from centroidal.errors import InputError
from centroidal.io.filter import filter_partitions, filter_rows
from centroidal.io.reader import read_table
from centroidal.io.table import ReadOptions

pytestmark = pytest.mark.short

PEOPLE = """\
name;age;a.limit;zip;account;seen;active
ann;30,5;9;02134;90071992547409921;2027-01-02T09:00:00;true
bob;NA;10;2134;90071992547409922;2027-01-02T11:00:00;false
cy;9;1.000,5;10001;90071992547409923;NA;TRUE
"""


@pytest.fixture(scope="module")
def table(spark, tmp_path_factory):
    path = tmp_path_factory.mktemp("where") / "people.csv"
    path.write_text(PEOPLE)
    return read_table(spark, str(path), ReadOptions())


@pytest.mark.parametrize(
    ("condition", "names"),
    [
        ("AGE > 30", ["ann"]),
        ("age is null or age between '8' and '10'", ["bob", "cy"]),
        ("age < `a.limit`", ["cy"]),
        ("zip = '02134' or zip like '10%'", ["ann", "cy"]),
        ("length(zip) = 4", ["bob"]),
        ("account = 90071992547409922", ["bob"]),
        ("seen < '2027-01-02 10:00' and active", ["ann"]),
    ],
)
def test_strings_compare_as_their_logical_type(table, condition, names):
    assert [row.name for row in filter_rows(table, condition).collect()] == names


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("day >= '2026-01-01'", "bc"),
        ("day = '2026-01-03' or day in ('2025-11-27')", "ab"),
        ("month(day) = 11", "a"),
        ("day between date'2026-01-04' and '2026-12-31'", "c"),
        ("seen > '2026-01-03 12:00'", "bc"),
        ("day = '03/01/2026'", "b"),
        ("to_date(day, 'dd/MM/yyyy') < '2026-01-01'", "a"),
        ("day like '2026-%'", None),
        ("name >= '2026-01-01'", None),
    ],
)
def test_local_dates_compare_as_dates(spark, tmp_path, condition, expected):
    (tmp_path / "a.csv").write_text(
        "name,day,seen\na,27/11/2025,1/3/2026 11:30 AM\nb,03/01/2026,1/3/2026 1:30 PM\n"
        "c,15/01/2026,1/15/2026 12:00 AM\n"
    )
    table = read_table(spark, str(tmp_path), ReadOptions())
    if expected is None:
        with pytest.raises(InputError, match="--where"):
            filter_rows(table, condition)
    else:
        assert "".join(row.name for row in filter_rows(table, condition).collect()) == expected


@pytest.mark.parametrize(
    "term", ["day = '2027-01-02'", "day between '2027-01-02' and '2027-01-05'"]
)
def test_excluded_partitions_are_not_verified(spark, tmp_path, term):
    for day, rows in (("01", '1\n"unclosed\n'), ("02", "2\n3\n")):
        (tmp_path / f"day=2027-01-{day}").mkdir()
        (tmp_path / f"day=2027-01-{day}/a.csv").write_text("x\n" + "0\n" * 70_000 + rows)
    condition, options = f"x > 2 and {term}", ReadOptions()
    partition_filter = partial(filter_partitions, condition, options)
    table = read_table(spark, str(tmp_path), options, partition_filter=partition_filter)
    assert list(map(tuple, filter_rows(table, condition).collect())) == [("3", "2027-01-02")]


def test_values_and_metadata_are_unchanged(table):
    filtered = filter_rows(table, "age > 30")
    assert filtered.schema == table.frame.schema
    assert filtered.first()[:4] == ("ann", "30,5", "9", "02134")


@pytest.mark.parametrize("condition", ["agee > 3", "age >", "age + 1"])
def test_invalid_condition_is_reported(table, condition):
    with pytest.raises(InputError, match=r"^--where: .* The columns are 'name'"):
        filter_rows(table, condition)


def test_partition_filter_with_a_streaming_log(spark, tmp_path):
    source, sink = tmp_path / "source", tmp_path / "sink"
    source.mkdir()
    (source / "a.csv").write_text("1,a\n2,b\n")
    stream = spark.readStream.schema("x int, store string").csv(str(source))
    writer = stream.writeStream.format("csv").partitionBy("store").trigger(availableNow=True)
    writer.start(str(sink), checkpointLocation=str(tmp_path / "checkpoint")).awaitTermination()
    condition, options = "store = 'a'", ReadOptions()
    partition_filter = partial(filter_partitions, condition, options)
    table = read_table(spark, str(sink), options, partition_filter=partition_filter)
    assert list(map(tuple, filter_rows(table, condition).collect())) == [("1", "a")]


def test_null_values_apply_to_dates(spark, tmp_path):
    (tmp_path / "a.csv").write_text("name,day\na,1900-01-01\nb,2020-01-01\nc,2030-01-01\n")
    table = read_table(spark, str(tmp_path), ReadOptions(null_values=["1900-01-01"]))
    assert [row.name for row in filter_rows(table, "day < '2025-01-01'").collect()] == ["b"]
