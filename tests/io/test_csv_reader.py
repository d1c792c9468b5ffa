import pyarrow as pa
import pytest

from centroidal.data.parsing import METADATA_KEY, parse_numbers
from centroidal.errors import InputError
from centroidal.io import splits, table

PLAIN = "id,name,x,y\n001,Zoë,1.5,2000\n002,Bo,,-4.25\n003,Cy,0.125,6\n"
EXPECTED = [("001", "Zoë", 1.5, 2000), ("002", "Bo", None, -4.25), ("003", "Cy", 0.125, 6)]
QUOTED = "".join('"' + line.replace(",", '","') + '"\n' for line in PLAIN.splitlines())
LONG = "x,y,note\n" + "".join(f"{i % 7},{i % 5}.5,ok\n" for i in range(400))


def collect_values(table, numeric=("x", "y")):
    columns = dict(zip(table.frame.columns, zip(*table.frame.collect(), strict=True), strict=True))
    for name in numeric:
        metadata = table.frame.schema[name].metadata[METADATA_KEY]
        assert metadata["kind"] == "number"
        numbers = parse_numbers(pa.array(columns[name]), "number", metadata["decimal"])
        columns[name] = [None if number != number else number for number in numbers]
    return list(zip(*columns.values(), strict=True))


def get_error(read_input, path, **options):
    with pytest.raises(InputError) as caught:
        read_input(path, **options)
    return str(caught.value)


VARIANTS = {
    "commas": PLAIN,
    "decimal commas": PLAIN.replace(",", ";").replace(".", ",").replace("2000", "2.000"),
    "thousands": PLAIN.replace("2000", '"2,000"'),
    "tabs": PLAIN.replace(",", "\t"),
    "aligned": " " + PLAIN.replace(",,", ",NA,").replace(",", "   ").replace("Bo", '"Bo"'),
    "padded": PLAIN.replace("Bo", '"Bo"').replace(",", ", "),
    "windows": "\ufeff" + QUOTED.replace("\n", "\r\n"),
    "old mac": PLAIN.replace("\n", "\r"),
    "title": "Survey,,,\n,,,\n" + PLAIN,
    "blank rows": PLAIN.replace("\n002", '\n\n  \n,,,\n"","","",""\n002') + ",,,\n\n",
    "totals": PLAIN + "Total,,1.625,2001.75\n",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_dialect_variants_give_the_same_table(read_input, write_file, variant):
    table = read_input(write_file(VARIANTS[variant]))
    assert table.frame.columns == ["id", "name", "x", "y"]
    assert collect_values(table) == EXPECTED


def test_gzip_and_no_extension(read_input, write_file):
    assert (
        collect_values(read_input(write_file(PLAIN, "table.gz")))
        == collect_values(read_input(write_file(PLAIN, "table")))
        == EXPECTED
    )


@pytest.mark.short
@pytest.mark.parametrize(
    ("field", "text"),
    [
        ('"B, ""o"""', 'B, "o"'),
        ('"B \\"o\\", C"', 'B "o", C'),
        ('5" B', '5" B'),
        ('"C:\\"', "C:\\"),
        ('"B\no, ""C"""', 'B\no, "C"'),
    ],
)
def test_quotes(read_input, write_file, field, text):
    content = "\ufeff" + PLAIN.replace("id,", '"id",').replace("Bo", field) + "\n,,,\n"
    assert collect_values(read_input(write_file(content))) == [
        EXPECTED[0],
        ("002", text, None, -4.25),
        EXPECTED[2],
    ]


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16", "utf-16-be", "mac_roman"])
def test_non_utf8_text_requires_encoding(read_input, write_file, spark, encoding):
    path = write_file(("Café\r\n" + PLAIN.replace("\n", "\r\n")).encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        read_input(path)
    assert collect_values(read_input(path, encoding=encoding)) == EXPECTED
    spark.conf.unset("spark.sql.legacy.javaCharsets")


def test_ambiguous_comma_requires_decimal(read_input, write_file):
    path = write_file("x;y\n1,234;1\n5,678;2\n")
    with pytest.raises(InputError, match=r"column 'x', '1,234'.*--decimal"):
        read_input(path)
    assert collect_values(read_input(path, decimal=","))[0] == (1.234, 1)
    assert collect_values(read_input(path, decimal="."))[0] == (1234, 1)


@pytest.mark.short
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"1,2,ok,3", "more fields than the table's 3 columns: '1,2,ok,3'"),
        (b'1,2,"ok",,3', "more fields"),
        (b'1,2,"two\n3,4,lines', "a quote is not closed"),
        (b"1,2,\xa35", "--encoding"),
    ],
)
def test_malformed_row_after_the_prefix_is_reported(
    read_input, write_file, small_read_limits, row, message
):
    assert message in get_error(read_input, write_file(LONG.encode() + row + b"\n1,2,ok\n"))


def test_short_rows_quotes_and_totals_after_the_prefix(read_input, write_file, small_read_limits):
    rows = collect_values(read_input(write_file(LONG + '1\n"2",3\n4,5,"a,\ufffd"\nTotal,1008,\n')))
    assert rows[400:] == [(1, None, None), (2, 3, None), (4, 5, "a,\ufffd")]


def test_quoted_line_breaks_after_the_prefix_are_detected(read_input, write_file, route):
    text = LONG + '1,2,"two\r\n\n' + "3,4,lines\n" * 500 + '"\n'
    assert collect_values(read_input(write_file(text)))[400:] == [
        (1, 2, "two\r\n\n" + "3,4,lines\n" * 500)
    ]
    assert "'1,2,ok,,3'" in get_error(read_input, write_file(text + "1,2,ok,,3\n"))
    assert "not closed" in get_error(read_input, write_file(text + '1,"2,ok\n3,4,"a"\n'))
    assert "not closed" in get_error(read_input, write_file(text + '1,2,"ok\n3,4,a\n'))
    assert "--encoding" in get_error(read_input, write_file(text.encode() + b"1,2,\xe9\n"))


def test_utf16_is_read_on_every_route(read_input, write_file, route):
    rows = collect_values(
        read_input(write_file((LONG + "1,2,\u0a0a\u010a").encode("utf-16")), encoding="utf-16")
    )
    assert (len(rows), rows[-1]) == (401, (1, 2, "\u0a0a\u010a"))


def test_spark_csv_options_change_values(read_input, write_file):
    options = {"nullValue": "none", "ignoreTrailingWhiteSpace": "true", "comment": "!"}
    table = read_input(write_file("x,y,note\n1,2,none\n!a,b,c,d\n3,4,ok  \n"), options=options)
    assert collect_values(table) == [(1, 2, None), (3, 4, "ok")]
    assert table.skipped_lines == {"comment": 1, "header": 1}


@pytest.mark.parametrize("row_count", [1, 100_000])
def test_quoted_value_over_the_limit_is_rejected(read_input, write_file, row_count):
    text = "x,y\n" + "1,2\n" * row_count + '1,"' + "abcdefg\n" * (17 << 17) + '"\n'
    assert "line limit of 16 MiB" in get_error(read_input, write_file(text))


def test_comment_character_inside_quotes_is_text(read_input, write_file):
    table = read_input(write_file('x,y,note\n1,2,"a\n#b"\n#c\n3,4,d\n'), options={"comment": "#"})
    assert collect_values(table) == [(1, 2, "a\n#b"), (3, 4, "d")]


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.json"])
@pytest.mark.parametrize("row_count", [1, 100_000])
def test_line_over_the_limit_is_rejected(read_input, write_file, name, row_count):
    rows = '{"x": 1}\n' * row_count if name == "a.json" else "x,y\n" + "1,2\n" * row_count
    message = get_error(read_input, write_file(rows + "7" * (17 << 20) + "\n", name))
    assert name in message
    assert "line limit of 16 MiB" in message


@pytest.mark.parametrize(
    ("text", "kept_labels"),
    [
        ("Acme,1,50\nBolt,2,70\nTotal Energies,3,10\n", ["Acme", "Bolt", "Total Energies"]),
        ("Acme,1,50\nBolt,2,70\nTotal Energies,3,120\n", ["Acme", "Bolt", "Total Energies"]),
        ("Acme,1,50\nBolt,2,70\nTotal,3,10\n", ["Acme", "Bolt", "Total"]),
        ("Acme,1,50\nBolt,2,70\nc,3,120\n", ["Acme", "Bolt", "c"]),
        ("Acme,1,50\nBolt,2,70\nTotal,3,120\n", ["Acme", "Bolt"]),
        ("Acme,1,50\nBolt,2,70\nGRAND TOTAL:,,120\n\n", ["Acme", "Bolt"]),
        ("Acme,-1,5.01\nBolt,1,-5.00\nTotal,0,0.00\n", ["Acme", "Bolt"]),
        ("Acme,1,50\nTotal,1,50\n", ["Acme"]),
        ("Total,3,120\nAcme,1,50\nBolt,2,70\n", ["Acme", "Bolt"]),
        ("a,1,5\nb,2,7\nSubtotal,3,12\nc,4,1\nSubtotal,4,1\nTotal,7,13\n", ["a", "b", "c"]),
        ("Total,1,50\nBolt,2,70\nSum,3,120\n", ["Total", "Bolt"]),
    ],
)
def test_totals_row_needs_exact_label_and_matching_sums(read_input, write_file, text, kept_labels):
    table = read_input(write_file("company,staff,revenue\n" + text))
    assert [row.company for row in table.frame.collect()] == kept_labels
    skipped_count = len(text.strip().splitlines()) - len(kept_labels)
    assert table.skipped_lines.get("totals", 0) == skipped_count
    assert bool(table.notes) == ("Total" in kept_labels)


def test_totals_word_in_a_table_of_text_is_a_row(read_input, write_file):
    assert read_input(write_file("brand,land\nShell,UK\nBP,UK\nTotal,France\n")).frame.count() == 3


def test_totals_are_verified_in_every_file(read_input, write_file, tmp_path, route):
    rows = "".join(f"r{index},{index % 5 - 2},{index}.5\n" for index in range(300))
    for index in range(9):
        write_file(f"name,x,y\n{rows}", f"{index}.csv")
    write_file(f"name,x,y\n{rows}Total Energies,0,45000\n", "a.csv")
    write_file(f"Report\n\nname,x,y\n{rows}\nTotal,0,45000\n", "b.csv.gz")
    write_file(f"name,x,y\n{rows}Total,0,45000\n", "c.csv")
    table = read_input(tmp_path)
    assert table.frame.count() == 12 * 300 + 1
    assert table.skipped_lines == {"blank": 2, "header": 12, "title": 1, "totals": 2}


def test_last_short_row_does_not_imply_decimal_commas(read_input, write_file):
    assert collect_values(read_input(write_file("x,y\n1,2\n3,4\n5,6\n7\n"))) == [
        (1, 2),
        (3, 4),
        (5, 6),
        (7, None),
    ]


def test_numeric_header_is_skipped_by_position_only(read_input, write_file):
    assert read_input(write_file("0,1\n0,1\n2,3\n"), header=True).frame.count() == 2


def test_truncated_gzip_file_is_rejected(read_input, write_file):
    path = write_file(LONG, "table.csv.gz")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"table\.csv\.gz cannot be decompressed"):
        read_input(path)


def test_special_characters_in_column_names(read_input, write_file):
    names = ["a.b", "a b", "a(b)", "a`b", "年龄", "${env:HOME}", "_cells", "a,b", "value"]
    table = read_input(
        write_file(",".join(f'"{name}"' for name in names) + "\n1,3,2,4,5,6,7,8,9\n")
    )
    assert table.frame.columns == names
    assert collect_values(table, names) == [(1, 3, 2, 4, 5, 6, 7, 8, 9)]


def test_opening_text_starts_no_job(read_input, write_file, spark):
    tracker = spark.sparkContext.statusTracker()
    before = set(tracker.getJobIdsForGroup())
    read_input(write_file(PLAIN))
    assert set(tracker.getJobIdsForGroup()) <= before


def test_only_large_unsplittable_input_is_repartitioned(read_input, write_file, monkeypatch):
    path = write_file(LONG, "table.csv.gz")
    assert read_input(path).frame.rdd.getNumPartitions() == 1
    monkeypatch.setattr(table, "_MIN_SHUFFLE_BYTES", 100)
    frame = read_input(path).frame
    assert (frame.rdd.getNumPartitions(), frame.count()) == (2, 400)
    assert read_input(path, keep_order=True).frame.rdd.getNumPartitions() == 1


def test_multi_character_separator_inside_quotes_is_preserved(read_input, write_file):
    path = write_file('x::y::note\n1::2::"a::b"\n3::4::c\n')
    assert collect_values(read_input(path, sep="::")) == [(1, 2, "a::b"), (3, 4, "c")]


def test_utf16_files_with_the_same_title_keep_their_column_order(read_input, write_file, tmp_path):
    write_file("Sales\r\n\r\nx,y\r\n1,2\r\n3,4\r\n".encode("utf-16"), "a.csv")
    write_file("Sales\r\n\r\ny,x\r\n6,5\r\n8,7\r\n".encode("utf-16"), "b.csv")
    assert collect_values(read_input(tmp_path, encoding="utf-16")) == [
        (1, 2),
        (3, 4),
        (5, 6),
        (7, 8),
    ]


def test_totals_word_in_every_row_is_a_category(read_input, write_file, route):
    rows = collect_values(read_input(write_file("sex,x,y\nTotal,1,20\nTotal,5,7\nTotal,2,9\n")))
    assert rows == [("Total", 1, 20), ("Total", 5, 7), ("Total", 2, 9)]
    assert "no data rows" in get_error(read_input, write_file("name,x,y\nTotal,0,0\n"))


def test_route_selects_the_split_source(read_input, write_file, route):
    source_types = {
        "driver": splits.DriverSource,
        "mounted": splits._MountedSource,
        "spark": splits._SparkSource,
    }
    assert isinstance(read_input(write_file(PLAIN)).frame.split_source, source_types[route])
