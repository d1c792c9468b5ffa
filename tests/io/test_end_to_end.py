"""Input formats, tested through the command line."""

import csv
import gzip
from collections import Counter
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

# Starts the shared session, which must be classic.
pytestmark = pytest.mark.usefixtures("read_input")


@pytest.fixture
def run_fit(command, tmp_path_factory):
    def run_fit(source, *flags):
        output = tmp_path_factory.mktemp("output")
        outcome = command("fit", source, "--k", 2, "--output", output, "--json", *flags)
        if outcome.status:
            return outcome, None
        run = output / "runs" / (output / "LATEST").read_text().strip()
        return outcome, pq.read_table(run / "assignments").to_pydict()

    return run_fit


def test_spreadsheet_export_matches_parquet(run_fit, write_file):
    names = ["a.b", "a `b` (c)", "年龄"]
    export = "\ufeffSales;;;\r\n;;;\r\nid;" + ";".join(names) + "\r\n"
    export += "01;1,5;1.000;1\r\n02;2,5;1.002;1\r\n;;;\r\n03;90,5;7;2\r\n"
    columns = [[1.5, 2.5, 90.5], [1000, 1002, 7], [1, 1, 2]]
    pq.write_table(pa.table(columns, names), typed := write_file("", "copy.parquet"))
    (text, rows), (copy, _) = run_fit(write_file(export)), run_fit(typed)
    assert text.summary["clusters"] == copy.summary["clusters"]
    assert text.summary["cost"] == pytest.approx(2.5)
    assert (rows["id"], rows["cluster"]) == (["01", "02", "03"], [0, 0, 1])


@pytest.mark.parametrize("mark", ",.")
def test_ambiguous_decimal_mark_after_the_prefix_fails(
    run_fit, write_file, small_read_limits, mark
):
    table = write_file("x;y\n" + "1;2\n5;7\n" * 200 + f"1{mark}250;2\n")
    outcome, _ = run_fit(table)
    assert outcome.status == 2
    assert f"'1{mark}250' could be a decimal" in outcome.err
    outcome, _ = run_fit(table, "--decimal", mark)
    assert outcome.summary["cost"] == pytest.approx(0.25**2 * 200 / 201)


@pytest.mark.parametrize(("sep", "value"), [(";", "1,25"), (";", "1.25"), ("\t", "1.250")])
def test_first_fraction_after_the_prefix_is_a_number(
    run_fit, write_file, small_read_limits, sep, value
):
    text = "x;y\n" + "1;2\n5;7\n" * 200 + f"{value};2\n"
    outcome, _ = run_fit(write_file(text.replace(";", sep)))
    assert outcome.summary["cost"] == pytest.approx(0.25**2 * 200 / 201)


def test_decimal_commas_after_the_prefix_are_detected(run_fit, write_file, small_read_limits):
    table = write_file("x;y\n" + "1;\n5;\n" * 200 + "1;2,5\n5;2,5\n")
    outcome, _ = run_fit(table, "--missing", "impute")
    assert [cluster["center"] for cluster in outcome.summary["clusters"]] == [[1, 2.5], [5, 2.5]]


@pytest.mark.parametrize("note", ['say "hi" twice', 'pipe, 5"'])
def test_backslash_escapes_after_the_prefix_are_detected(
    run_fit, write_file, small_read_limits, note
):
    escaped = note.replace('"', '\\"')
    table = write_file("x,note,size\n" + "1,ok,S\n5,ok,M\n" * 200 + f'2,"{escaped}","S, M"\n')
    assert run_fit(table)[1]["note"][-1] == note
    assert run_fit(table, "--read-option", "escape=\\")[1]["note"][-1] == note


def test_backslash_among_doubled_quotes_is_literal(run_fit, write_file, small_read_limits):
    _, rows = run_fit(write_file("x,note\n" + "1,ok\n5,ok\n" * 200 + '2,"C:\\"\n2,"a,""b\\""c"\n'))
    assert rows["note"][-2:] == ["C:\\", 'a,"b\\"c']


@pytest.mark.parametrize("pair_count", [2, 200])
def test_concatenated_files_with_byte_order_marks(
    run_fit, write_file, small_read_limits, pair_count
):
    _, rows = run_fit(write_file(("\ufeffx,y\n" + "1,2\n5,7\n" * pair_count) * 3))
    assert rows["x"] == ["1", "5"] * pair_count * 3


def test_backslash_escape_in_the_last_sniffed_row(run_fit, write_file):
    _, rows = run_fit(write_file('x,note\n1,ok\n5,ok\n2,"a \\"b\\",c"\n'))
    assert rows["note"] == ["ok", "ok", 'a "b",c']


def test_extra_field_after_the_prefix_fails(run_fit, write_file, small_read_limits):
    outcome, _ = run_fit(write_file("x,note\n" + "1,ok\n5,ok\n" * 200 + "2,not,ok\n"))
    assert outcome.status == 2
    assert "'2,not,ok'" in outcome.err
    assert "Traceback" not in outcome.err


@pytest.mark.short
@pytest.mark.parametrize("sample_size", [5, 1000])
def test_direct_read_equals_read_through_spark(run_fit, write_file, route, sample_size):
    irregular_rows = '007,"1,234.5",2,"a, ""b"""\n008\x1f,NA,3,\n\n009,4\n010, 5 ,"6",年\n'
    path = write_file(
        "id,x,y,note\n"
        + "".join(f"1{index},{index}.5,{index % 7},ok\n" for index in range(300))
        + irregular_rows
    )
    direct, rows = run_fit(path, "--sample-size", sample_size)
    by_spark, expected = run_fit(path, "--sample-size", sample_size, "--where", "true")
    assert direct.summary["clusters"] == by_spark.summary["clusters"]
    assert rows == expected
    assert (rows["x"][-4:], rows["note"][-4]) == (["1,234.5", "NA", "4", " 5 "], 'a, "b"')


@pytest.mark.parametrize(
    ("name", "row_count"),
    [
        ("driver.csv", 70_000),
        ("one_task.csv", 150_000),
        ("split.csv", 900_000),
        ("a.csv.gz", 900_000),
    ],
)
def test_output_preserves_row_order(run_fit, tmp_path, name, row_count):
    ids = [f"row{index:07}" for index in range(row_count)]
    lines = (f"{row_id},{index * index % 9973},{index % 7}\n" for index, row_id in enumerate(ids))
    with (gzip.open if name.endswith(".gz") else open)(tmp_path / name, "wt") as file:
        file.write("id,x,y\n" + "".join(lines))
    _, rows = run_fit(tmp_path / name, "--no-report")
    assert (
        next((index for index in range(row_count) if rows["id"][index] != ids[index]), None) is None
    )


def test_header_of_years_is_not_clustered(run_fit, write_file):
    text = (
        "country,2019,2020,2021\nA,500,520,510\nB,600,620,610\nC,9000,8700,9300\nD,9100,8800,9400\n"
    )
    summary = run_fit(write_file(text), "--scaling", "none")[0].summary
    assert (summary["rows"], summary["cost"]) == (4, pytest.approx(30_000))


@pytest.mark.parametrize("date_format", ["%d.%m.%Y", "%-m/%-d/%Y", "%Y/%m/%d", "%d %b %Y"])
def test_date_formats_match_iso_dates(run_fit, write_file, date_format):
    days = [date(2025, 1, 2), date(2025, 1, 13), date(2025, 3, 1), date(2025, 3, 4)]
    outcome, _ = run_fit(
        write_file("day,x\n" + "".join(f"{day:{date_format}},1\n" for day in days)),
        "--features",
        "day",
    )
    assert [cluster["center"] for cluster in outcome.summary["clusters"]] == [[20095.5], [20149.5]]


def test_ambiguous_dates_need_date_format(run_fit, write_file):
    path = write_file("day,x\n03/01/2026,1\n04/02/2026,2\n")
    assert run_fit(path)[0].status == 0
    for flags in (["--features", "day"], ["--where", "day >= '2026-01-01'"]):
        outcome, _ = run_fit(path, *flags)
        assert (outcome.status, "--date-format" in outcome.err) == (2, True)
    outcome, _ = run_fit(path, "--features", "day", "--date-format", "%d/%m/%Y")
    assert [cluster["center"] for cluster in outcome.summary["clusters"]] == [[20456], [20488]]


@pytest.mark.parametrize("flags", [[], ["--where", "x > -100"]], ids=["arrow", "spark"])
@pytest.mark.parametrize("has_checksums", [False, True])
def test_corrupt_parquet_page_is_rejected(run_fit, tmp_path, flags, has_checksums):
    table = pa.table({"x": np.random.default_rng(0).normal(size=200_000)})
    for name in "ab":
        pq.write_table(
            table,
            tmp_path / f"{name}.parquet",
            use_dictionary=False,
            write_page_checksum=has_checksums,
        )
    content = bytearray((tmp_path / "b.parquet").read_bytes())
    content[len(content) // 2 if has_checksums else 4] ^= 0x08  # a value, or a page header
    (tmp_path / "b.parquet").write_bytes(content)
    outcome, _ = run_fit(tmp_path, *flags)
    assert (outcome.status, "b.parquet" in outcome.err) == (2, True), outcome.err
    assert "Traceback" not in outcome.err


@pytest.mark.parametrize("escapes", [True, False])
def test_formulas_are_escaped_in_csv_output(command, write_file, out, escapes):
    notes = ["=1+1", "+cmd", "@x", "-2+3", "-9", "-1,5", "a-b"]
    path = write_file(
        "x,=note\n" + "".join(f'{-index},"{note}"\n' for index, note in enumerate(notes))
    )
    flags = ["--output-format", "csv", *([] if escapes else ["--no-escape-formulas"])]
    assert command("fit", path, "--k", 2, "--output", out, *flags).status == 0
    [part] = (out.run() / "assignments").glob("*.csv")
    prefix = "'" if escapes else ""
    expected = [prefix + text for text in ["=note", *notes[:4]]] + notes[4:]
    assert [row[1] for row in csv.reader(part.read_text().splitlines())] == expected


def test_invalid_arrays_get_a_null_cluster(run_fit, write_file):
    invalid_points = [None, [float("nan"), 1], [float("inf"), 1], [1]]
    points = [[i % 2 * 50.0, i % 7] for i in range(100)] + invalid_points
    pq.write_table(pa.table({"point": points}), path := write_file("", "points.parquet"))
    assert Counter(run_fit(path)[1]["cluster"]) == {0: 50, 1: 50, None: 4}
    outcome, _ = run_fit(path, "--missing", "error")
    assert outcome.status == 2
    assert "point" in outcome.err.partition("Error:")[2]


def test_mall_customers(run_fit, data):
    outcome, rows = run_fit(data / "tables/Mall_Customers.csv")
    assert outcome.summary["features"] == ["Age", "Annual Income (k$)", "Spending Score (1-100)"]
    assert rows["CustomerID"][0] == "0001"


def test_credit_cards(run_fit, data):
    outcome, rows = run_fit(data / "tables/CC GENERAL.csv")
    assert (len(rows["cluster"]), rows["cluster"].count(None)) == (8950, 314)
    warnings = [line for line in outcome.err.splitlines() if "314" in line]
    assert any("CREDIT_LIMIT" in line and "MINIMUM_PAYMENTS" in line for line in warnings)
    _, rows = run_fit(data / "tables/CC GENERAL.csv", "--missing", "impute")
    assert set(rows["cluster"]) == {0, 1}


@pytest.mark.slow
def test_every_public_table_fits_with_no_flags(run_fit, data):
    for path in [*(data / "classic").iterdir(), *(data / "tables").iterdir()]:
        outcome, rows = run_fit(path)
        assert outcome.status == 0, outcome.err
        assert set(rows["cluster"]) - {None} == {0, 1}, path.name
