from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from centroidal.errors import InputError
from centroidal.job.feature_selection import (
    FeatureSelection,
    is_named_as_id,
    is_row_number,
    select_columns,
    select_features,
)

ORIGINAL_NAMES = {name: name for name in ["a", "Size, cm", "2019", "b-c", "B"]} | {"A_2": "A"}
PEOPLE = """name,n,user_id,age,town,member,joined,w,none
Ann,3,7,31,Rome,true,2024-01-31,1,
Bo,1,9,unknown,Oslo,false,2024-02-01,2,
Cy,2,7,45,Rome,true,2024-02-02,1,
Di,5,8,52,Rome,true,2024-02-03,1,
Ed,4,9,28,Oslo,false,2024-02-04,3,
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("b, a,", ["B", "a"]),
        ("a,size, cm,b-c", ["a", "Size, cm", "b-c"]),
        ("2-4,1,2", ["Size, cm", "2019", "b-c", "a"]),
        ("2019,5-", ["2019", "B", "A_2"]),
        ("A", ["A_2"]),
    ],
)
def test_names_positions_and_ranges(text, expected):
    assert select_columns(text, ORIGINAL_NAMES, "--features") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("0", "positions 1 to 6"), ("3-9", "positions"), ("z", "'Size, cm'"), (",", "no column")],
)
def test_invalid_selection_is_rejected(text, message):
    with pytest.raises(InputError, match=f"--exclude.*{message}"):
        select_columns(text, ORIGINAL_NAMES, "--exclude")


def test_identifier_name_detection():
    values = pa.array(["7", "9"])
    for name in ("id", "CustomerID", "CUSTOMERID", "CUST_ID", "Order No.", "Unnamed: 0", "id_pay"):
        assert is_named_as_id(name, values), name
    for name in ("paid", "citric acid", "HUMID", "idle", "index", "number of orders"):
        assert not is_named_as_id(name, values), name
    assert not is_named_as_id("ID (mm)", pa.array([1.5, 2.25]))


def test_row_number_detection():
    assert is_row_number(pa.array([3, 0, 1, 2, 4]), is_fully_sampled=True)
    assert is_row_number(pa.array(range(500, 700)), is_fully_sampled=False)
    assert not is_row_number(pa.array(range(1900, 2020)), is_fully_sampled=True)
    assert not is_row_number(pa.array([1, 2, 3]), is_fully_sampled=True)
    assert not is_row_number(pa.array([1, 2, 3, 4, 1000]), is_fully_sampled=True)


def test_default_features_and_exclusion_reasons(read_input, write_file):
    table = read_input(write_file(PEOPLE))
    assert select_features(table, weight_col="W") == FeatureSelection(
        input_cols=["age"],
        id_col="name",
        weight_col="w",
        left_out={
            "name": "row names",
            "n": "a row number",
            "user_id": "an identifier",
            "town": "text",
            "member": "true or false",
            "joined": "dates",
            "w": "the weight column",
            "none": "empty",
        },
    )
    assert select_features(table, distance="gower").input_cols == ["age", "town", "member", "w"]
    explicit = select_features(table, features="2,4-8", exclude="member", id_col="3", label_col="w")
    assert (explicit.input_cols, explicit.id_col) == (["n", "age", "town", "joined"], "user_id")
    with pytest.raises(InputError, match=r"No column is left.*'town': text"):
        select_features(table, exclude="age,w,n")


def test_column_type_uses_rows_after_the_sniffed_prefix(read_input, write_file, small_read_limits):
    text = "x,late,words,never\n" + "1,,NA,\n2,,,\n" * 300 + "3,4.5,hello,\n"
    selection = select_features(read_input(write_file(text)))
    assert selection.input_cols == ["x", "late"]
    assert selection.left_out == {"words": "text", "never": "empty"}


def test_coordinates_match_by_name_and_ambiguous_dates_are_rejected(read_input, write_file):
    table = read_input(
        write_file("lng,height,Latitude,day\n1.5,2,3.5,01/02/2024\n4.5,5,6.5,03/04/2024\n")
    )
    assert select_features(table, distance="haversine").input_cols == ["Latitude", "lng"]
    with pytest.raises(InputError, match=r"'day', '01/02/2024'.*--date-format"):
        select_features(table, features="height,day")


def test_typed_columns(read_input, tmp_path):
    columns = {
        "price": [Decimal("1.5")],
        "day": [date(2024, 1, 31)],
        "count": ["12"],
        "tags": [["a"]],
        "embedding": [[1.0, 2.0]],
    }
    pq.write_table(pa.table(columns), tmp_path / "table.parquet")
    table = read_input(tmp_path)
    assert select_features(table).features_col == "embedding"
    assert select_features(table, exclude="embedding").input_cols == ["price", "count"]
    with pytest.raises(InputError, match="only feature"):
        select_features(table, features="price,embedding")
    with pytest.raises(InputError, match="array<string>"):
        select_features(table, features="tags")


@pytest.mark.parametrize(
    ("name", "row_count", "feature_count", "id_col"),
    [
        ("classic/testSet", 80, 2, None),
        ("classic/blogdata.txt", 99, 706, "Blog"),
        ("classic/zebo.txt", 35, 500, "Item"),
        ("classic/wine.data", 178, 14, None),
        ("classic/iris.data", 150, 4, None),
        ("tables/Mall_Customers.csv", 200, 3, "CustomerID"),
        ("tables/CC GENERAL.csv", 8950, 17, "CUST_ID"),
        ("tables/winequality-red.csv", 1599, 12, None),
        ("tables/penguins.csv", 344, 5, None),
        ("tables/summer-travel-gps-full.csv", 1759, 2, None),
    ],
)
def test_public_tables(read_input, data, name, row_count, feature_count, id_col):
    table = read_input(data / name)
    selection = select_features(table)
    assert (table.frame.count(), len(selection.input_cols), selection.id_col) == (
        row_count,
        feature_count,
        id_col,
    )
