"""Directories, globs and the formats that store column types."""

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from centroidal.errors import InputError
from centroidal.io.centers import read_centers
from centroidal.io.errors import explain_failure
from centroidal.io.table import ReadOptions


def collect_sorted_rows(table):
    return sorted(map(tuple, table.frame.collect()))


def test_files_are_matched_by_name(read_input, write_file, tmp_path, route):
    write_file("x,y\n1,2\n1,3\n1,4\n", "a.csv")
    write_file("Monday\nY;x\n6;5\n", "b.csv")
    write_file("x,y\n7,8\n", "deeper/c.csv")
    write_file("x,y\n", "d.csv")
    write_file("", "e.csv")
    write_file("done", "_SUCCESS")
    assert collect_sorted_rows(read_input(tmp_path)) == [
        ("1", "2"),
        ("1", "3"),
        ("1", "4"),
        ("5", "6"),
        ("7", "8"),
    ]
    write_file("x,z\n1,2\n", "f.csv")
    with pytest.raises(InputError, match=r"f\.csv and .* different columns.*'y', 'z'"):
        read_input(tmp_path)


@pytest.mark.parametrize("row_count", [3, 100_000])
@pytest.mark.parametrize("sep", [",", ";"])
def test_files_with_different_decimal_marks_are_rejected(
    read_input, write_file, tmp_path, sep, row_count
):
    write_file("x,y\n".replace(",", sep) + f"6.446{sep}2.25\n" * row_count, "a.csv")
    write_file("x;y\n" + "7;1\n" * row_count, "b.csv")
    assert read_input(tmp_path).frame.columns == ["x", "y"]
    write_file("x;y\n" + "6,446;2,25\n" * row_count, "c.csv")
    with pytest.raises(InputError, match=r"'y' has decimal points in .*a\.csv and .* in .*c\.csv"):
        read_input(tmp_path)


def test_thousands_separators_and_text_are_not_decimal_marks(read_input, write_file, tmp_path):
    write_file("x;note\n1.5;Dr. Who\n", "a.csv")
    write_file("x;note\n1,234;Who, Dr\n1,234.5;none\n", "b.csv")
    assert len(collect_sorted_rows(read_input(tmp_path))) == 3


def test_globs_uris_and_special_file_names(read_input, write_file, tmp_path, route):
    special_path = write_file("x\n1\n", "my files (2)/a[1] 50%.csv")
    write_file("x\n2\n", "my files (2)/b.csv")
    write_file("notes", "my files (2)/README")
    assert collect_sorted_rows(read_input(special_path)) == [("1",)]
    assert collect_sorted_rows(read_input(f"file://{tmp_path}/*/*.csv")) == [("1",), ("2",)]
    with pytest.raises(InputError, match="does not exist"):
        read_input(tmp_path / "*.tsv")


@pytest.mark.parametrize("other_column", ["2,25", "7"])
def test_decimal_point_in_one_of_many_files_is_rejected(
    read_input, write_file, tmp_path, other_column
):
    for index in range(100):
        value = "5.313" if index == 50 else "6,233"
        write_file(f"x;y\n{value};{other_column if index == 50 else '2,25'}\n", f"{index:03}.csv")
    with pytest.raises(InputError, match=r"050\.csv, column 'x', '5\.313'"):
        read_input(tmp_path)


@pytest.mark.parametrize(("pattern", "expected"), [("[^t]*", [1, 2]), ("{a,t}.parquet", [1, 3])])
def test_path_glob_filter_follows_hadoop(read_input, tmp_path, pattern, expected):
    for value, name in enumerate("abt", 1):
        pq.write_table(pa.table({"x": [value]}), tmp_path / f"{name}.parquet")
    assert collect_sorted_rows(read_input(tmp_path, options={"pathGlobFilter": pattern})) == [
        (x,) for x in expected
    ]


@pytest.mark.parametrize(
    "source", ["t", "t/day=1", "t/day=*", "t/*/*.csv", "t/day=1/a.csv", "*/day=1", ""]
)
@pytest.mark.parametrize(
    ("log", "table_format"),
    [
        ("_delta_log/0.json", "delta"),
        (".hoodie/a", "hudi"),
        ("metadata/v1.metadata.json", "iceberg"),
    ],
)
def test_files_of_a_transactional_table_are_rejected(
    read_input, write_file, tmp_path, source, log, table_format
):
    write_file("x\n1\n", "t/day=1/a.csv")
    write_file("{}", f"t/{log}")
    with pytest.raises(InputError, match=f"(?i){table_format} table"):
        read_input(tmp_path / source)


def test_empty_parquet_part_is_rejected(read_input, write_file, tmp_path):
    pq.write_table(pa.table({"x": [1]}), tmp_path / "a.parquet")
    write_file("", "_SUCCESS")
    assert collect_sorted_rows(read_input(tmp_path)) == [(1,)]
    write_file("", "b.parquet")
    with pytest.raises(InputError, match=r"b\.parquet has 0 bytes"):
        read_input(tmp_path)


def test_text_columns_of_typed_files_are_verified_in_all_rows(read_input, tmp_path):
    columns = {"late": [None] * 2000 + ["1,5"], "day": ["01/02/2024"] * 2000 + ["13/02/2024"]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    late, day = (field.metadata["centroidal"] for field in read_input(tmp_path).frame.schema)
    assert (late["kind"], late["decimal"], day["date_order"]) == ("number", ",", "dmy")


@pytest.mark.short
def test_partition_columns_keep_leading_zeros(read_input, write_file, tmp_path, route):
    for store, x in (("007", 1), ("010", 2)):
        write_file(f"x\n{x}\n", f"text/store={store}/part.csv")
        pq.write_table(pa.table({"x": [x]}), write_file("", f"typed/store={store}/part.parquet"))
    assert collect_sorted_rows(read_input(tmp_path / "text")) == [("1", "007"), ("2", "010")]
    assert collect_sorted_rows(read_input(tmp_path / "typed/store=*")) == [(1, "007"), (2, "010")]


def test_earlier_output_is_not_input(read_input, write_file, tmp_path):
    write_file("x\n1\n", "data.csv")
    for output in (tmp_path / "out", tmp_path):
        prefix = "out/" if output.name == "out" else ""
        latest = write_file("r1\n", f"{prefix}LATEST")
        earlier = write_file("x,cluster\n1,0\n", f"{prefix}runs/r1/assignments/part.csv")
        assert (
            collect_sorted_rows(read_input(tmp_path, output))
            == collect_sorted_rows(read_input(tmp_path / "*", output))
            == [("1",)]
        )
        assert collect_sorted_rows(read_input(output / "runs/*/assignments", output)) == [
            ("1", "0")
        ]
        latest.unlink()
        earlier.unlink()


def test_delta_table_is_not_read_as_plain_files(read_input, write_file, tmp_path):
    write_file("{}", "_delta_log/0.json")
    with pytest.raises(InputError, match=r"package io\.delta:delta-spark_"):
        read_input(tmp_path)


def test_typed_formats_are_detected_by_content(read_input, write_file, spark):
    table = pa.table({"y": [1.5, 2.5], "a.b": ["007", "008"]})
    pq.write_table(table, parquet := write_file("", "one"))
    pyarrow.orc.write_table(table, orc := write_file("", "two"))
    lines = write_file('{"y": 1.5, "a.b": "007"}\n\n{"a.b": "008", "y": 2.5}\n', "three")
    array = write_file('[\n {"y": 1.5,\n "a.b": "007"},\n {"y": 2.5, "a.b": "008"}]', "four")
    spark.read.parquet(str(parquet)).createOrReplaceTempView("tables_test")
    for source in (parquet, orc, lines, array, "table:tables_test"):
        assert collect_sorted_rows(read_input(source)) == [(1.5, "007"), (2.5, "008")]
    spark.catalog.dropTempView("tables_test")
    with pytest.raises(InputError, match="tables_test"):
        read_input("table:tables_test")


def test_parquet_schemas_are_merged_by_name(read_input, tmp_path):
    pq.write_table(pa.table({"x": [1], "y": [2]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"y": [4], "x": [3], "z": [5]}), tmp_path / "b.parquet")
    assert collect_sorted_rows(read_input(tmp_path)) == [(1, 2, None), (3, 4, 5)]


def test_corrupt_typed_files_are_rejected(read_input, write_file):
    pq.write_table(pa.table({"x": [1]}), path := write_file("", "cut.parquet"))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"cut\.parquet is corrupt"):
        read_input(path)
    with pytest.raises(InputError, match="not a complete JSON object"):
        read_input(write_file('{"x": 1}\n{"x": 2\n{"x": 3}\n'))
    with pytest.raises(InputError, match="one object per line"):
        read_input(write_file('{\n"x": 1}\n{\n"x": 2}\n'))
    with pytest.raises(InputError, match=r"several JSON objects.*2.*3"):
        read_input(write_file('{"x": 1, "s": "}{"}\n{"x": 2}{"x": 3}\n'))


def test_unrelated_failure_is_not_an_input_error():
    assert explain_failure(RuntimeError("No space left on device")) is None


@pytest.mark.parametrize(
    ("text", "names", "centers"),
    [
        ("21\n1\n", None, [[21], [1]]),
        ("0,1\n5.5,6.5\n", None, [[0, 1], [5.5, 6.5]]),
        ("x;y\n1,5;2\n", ["x", "y"], [[1.5, 2]]),
        (
            "cluster,size,medoid_id,'=x,sign\n0,9,a,-1.5,'+ve\n1,3,b,2,none\n",
            ["=x", "sign"],
            [[-1.5, "+ve"], [2, "none"]],
        ),
    ],
)
def test_read_centers(read_input, spark, write_file, text, names, centers):
    assert read_centers(spark, str(write_file(text)), ReadOptions(format="parquet")) == (
        names,
        centers,
    )


def test_each_file_may_have_its_own_title(read_input, write_file, tmp_path):
    for x, title in enumerate(["Monday\n", "Wednesday, late\n", "", "Friday\n\n"]):
        write_file(f"{title}x,y\n{x},9\n", f"{x}.csv")
    assert collect_sorted_rows(read_input(tmp_path)) == [(str(x), "9") for x in range(4)]
