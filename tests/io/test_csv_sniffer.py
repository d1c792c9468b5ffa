"""Layout detection for delimited text, without Spark."""

import pytest

from centroidal.errors import InputError
from centroidal.io.csv.sniffer import sniff_layout
from centroidal.io.table import ReadOptions


def sniff_text(text, **options):
    return sniff_layout(text, ReadOptions(**options).normalize())


def summarize_layout(text, **options):
    layout = sniff_text(text, **options)
    return layout.dialect.sep, " ".join(layout.names), len(layout.rows)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,y\n1,2\n3,4", (",", "x y", 2)),
        ("1,2\n2,1\n3,1\n5,4\n", (",", "c1 c2", 4)),
        ("1,2,3\n4,5,6\n7,8,9\n", (",", "c1 c2 c3", 3)),
        ("1,5;2,5\n3,5;4,5\n", (";", "c1 c2", 2)),
        ("1,5 2,5\n3,5 4,5\n", (" ", "c1 c2", 2)),
        ("1,5\t2,5\n3,5\t4,5\n", ("\t", "c1 c2", 2)),
        ("n;town;x\nAnn;Rome;1,5\nBo;Oslo;2,5\n", (";", "n town x", 2)),
        ("x, y\n1, 2\n3, 4\n", (",", "x y", 2)),
        ("x|y\n1|2\n3|4\n", ("|", "x y", 2)),
        ("tags,x\na;5;b,1\nc;6;d,2\n", (",", "tags x", 2)),
        ("place,x\nBlock 5,1\nBlock 6,2\n", (",", "place x", 2)),
        ("place\tx\nBlock 5\t1\nBlock 6\t2\n", ("\t", "place x", 2)),
        ("at,x\n2024-01-01 10:00,1\n2024-01-02 10:00,2\n", (",", "at x", 2)),
        ("   x     y\n 1.5  -2.0\n10.5   3.0\n", (" ", "x y", 2)),
        ("town      mean age\nNew York  31.5\nRome      40.5\n", ("  ", "town mean age", 2)),
        ("# x y\n1.5 2.5\n3.5 4.5\n", (" ", "x y", 2)),
        ('"x" "y"\n"a b" 1.5 2\n"c" 3.5 4\n', (" ", "c1 x y", 2)),
        ("x\n1\n2\n3\n", ("\t", "x", 3)),
        ("mean age\n1\n2\n3\n", ("\t", "mean age", 3)),
        ("1\n2\n3\n", ("\t", "c1", 3)),
        ("x\n1,5\n2\n3,25\n4\n", ("\t", "x", 4)),
        ("Weight, kg\n1,5\n2\n3,25\n4\n", ("\t", "Weight, kg", 4)),
        ("x,y\n1,2,\n3,4,\n", (",", "x y c3", 2)),
        (",x\n0,1.5\n1,2.5\n", (",", "c1 x", 2)),
        ("x,y,z\n1,2\n3,4\n", (",", "x y z", 2)),
        ("Blog,blog\na,1\nb,2\n", (",", "Blog blog_2", 2)),
        ("# Day: Monday\n# Source: shop\n1\t5\t2\n3\t4\t9\n", ("\t", "c1 c2 c3", 2)),
        ("# Day: Monday\n1 5 2\n3 4 9\n", (" ", "c1 c2 c3", 2)),
        ("#,x\n1,5\n2,4\n", (",", "# x", 2)),
        ("sep=;\nx;y\n1;2\n", (";", "x y", 1)),
    ],
)
def test_separator_and_names(text, expected):
    assert summarize_layout(text) == expected


@pytest.mark.parametrize(
    "titles",
    [
        "Sales\n",
        "Sales, north, 2024\n\n",
        "Sales,,\n,,\n",
        "# Exported: 2024-01-31\n# Source: shop, north, main\n",
        "Author,Ann,\nRows,3,\n,,\n",
        "Author,Ann\nRows,3\n",
        "Exported,2024-01-31\n",
        "Who,Measures,Measures\n",
        ",Measures,\n",
    ],
)
def test_lines_above_the_header_are_titles(titles):
    assert summarize_layout(f"{titles}name,x,y\na,1,2\nb,3,4\nc,5,7\n") == (",", "name x y", 3)


@pytest.mark.parametrize(
    ("text", "names", "row_count"),
    [
        ("x,y\nkg,cm\n1,2\n3,4\n5,6\n", "x y", 4),
        ("x,y\nNA,NA\n1,2\n3,4\n5,6\n", "x y", 4),
        ("NA,NA\n1,2\n3,4\n5,6\n", "c1 c2", 4),
        ("a,NA,NA\nb,1,2\nc,3,4\nd,5,9\n", "c1 c2 c3", 4),
        ("1,?\n1,2\n3,4\n5,6\n", "c1 c2", 4),
        ("1,2\nbad,row\n3,4\n5,6\n7,8\n", "c1 c2", 5),
        ("Points\n\n1,2\n3,4\n", "c1 c2", 2),
        ("a,1.5\nb,2.5\n", "c1 c2", 2),
        ("country,2019,2020\nPeru,1.5,2\nChad,3,4.5\n", "country 2019 2020", 2),
        (",0,1\n0,1.5,2.5\n1,3.5,4.5\n", "c1 0 1", 2),
        ("colour,size\nred,big\nred,small\n", "colour size", 2),
        ("red,big\nred,small\nblue,big\n", "c1 c2", 3),
        ("x,y\n1,2\nx,y\n3,4\n5,6\n", "x y", 3),
    ],
)
def test_header_is_distinguished_from_data(text, names, row_count):
    assert summarize_layout(text)[1:] == (names, row_count)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,2\n.5,.1,.2\n.3,.9,.4\n", "--header or --no-header"),
        ("oops,1.5,7\n1,2.5,3\n4,5.5,9\n", "--header or --no-header"),
        ("x,y\n1,5,2,5\n3,5,4,5\n", "does not name the 4 fields"),
        ("x,y\n1,5,2\n3,5,4\n", "line 2 has 3 fields"),
        ("x\n1,5\n2,5\n", "--decimal"),
        ("x,y\n1,2\n3,4,5\n6,7\n8,9\n", "line 3 has 3 fields"),
        ("x y z\n1 2 3\n4   6\n7 8 9\n1 1 2\n", "line 3 has 2 fields"),
        ("x,y,x\n1,2,3\n", "columns 1 and 3 are both named 'x'"),
        ('n,x\na,1\n"b,2\nc,3\n', "line 3 opens a quote"),
        ('n,x\na,1\n"b,2\n"c",3\n', "line 3 opens a quote"),
        ('x,n\n1,a\n2,"b', "line 3 opens a quote"),
    ],
)
def test_ambiguous_or_malformed_text_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        sniff_text(text)


def test_options_override_detection():
    assert summarize_layout("0,1\n.5,.1\n", header=True) == (",", "0 1", 1)
    assert summarize_layout("0,1\n.5,.1\n", options={"Header": "false"}) == (",", "c1 c2", 2)
    assert summarize_layout("x,y\n1,2\n3,4\n", header=False) == (",", "c1 c2", 3)
    assert summarize_layout("Points\n1,2\n3,4\n", header=False) == (",", "c1 c2", 2)
    assert summarize_layout("x\n1,5\n2,5\n", decimal=",")[1:] == ("x", 2)
    assert summarize_layout("x::y\n1::2\n", sep="::") == ("::", "x y", 1)
    assert summarize_layout("x\ty\n1\t2\n", sep="\\t") == ("\t", "x y", 1)
    assert summarize_layout('n,x\n"a,1\nb,2\n', options={"quote": ""}) == (",", "n x", 2)


@pytest.mark.parametrize("title", ["", "Sales by year\n\n", "Source,World Bank\nUnit,USD\n"])
@pytest.mark.parametrize(
    "periods",
    [
        [2019, 2020, 2021],
        [2019, 2020],
        [2021, 2020, 2019],
        [1990, 2000, 2015, 2020],
        range(1960, 2020),
        ["2024-01-31", "2024-02-29"],
    ],
)
@pytest.mark.parametrize("first_value", ["500", ""])
def test_header_of_years_or_dates_is_not_a_row(title, periods, first_value):
    names = ["country", *map(str, periods)]
    rows = [
        [name, *[str(size)] * len(periods)]
        for name, size in zip("ABCD", (500, 600, 9000, 9100), strict=True)
    ]
    rows[0][1] = first_value
    text = title + "".join(",".join(row) + "\n" for row in [names, *rows])
    assert summarize_layout(text) == (",", " ".join(names), 4)


def test_rows_of_years_are_not_a_header():
    assert summarize_layout("Ann,2001,2005\nBo,1999,2020\nCy,2010,2011\n") == (",", "c1 c2 c3", 3)
    assert summarize_layout("name,start,end\nAnn,2001,2005\nBo,7,9\nCy,1,3\n") == (
        ",",
        "name start end",
        3,
    )
    with pytest.raises(InputError, match="--header or --no-header"):
        sniff_text("country,2019\nA,500\nB,9000\n")
