"""--group-by, --neighbors and `centroidal export`."""

import csv
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from centroidal import load_predictor

SAVED = Path(__file__).parent / "saved"
FLIGHTS = "id,carrier,x\n1,a,0\n2,a,1\n3,a,10\n4,a,11\n5,<b>,5\n6,,7\n7,,9\n"


@pytest.fixture
def write_csv(tmp_path):
    def write(text, name="flights.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def list_clusters(summary):
    return [(item["group"], item["id"], item["size"]) for item in summary["clusters"]]


def test_fit_from_a_config_file_writes_every_output(spark, fit, out, write_csv):
    config = write_csv(
        'group-by = "carrier"\nneighbors = 2\nk = 2\ncontamination = 0\n', "job.toml"
    )
    summary = fit(write_csv(FLIGHTS), "--config", config).summary
    assert (summary["k"], summary["cost"], summary["features"]) == (2, 1, ["x"])
    assert summary["left_out"]["carrier"] == "the group column"
    assert [
        (item["group"], item["k"], item["outlier_threshold"]) for item in summary["groups"]
    ] == [
        ("<b>", 1, 0),
        ("a", 2, pytest.approx(0.5)),
        (None, 2, 0),
    ]
    assert list_clusters(summary) == [
        ("<b>", 0, 1),
        ("a", 0, 2),
        ("a", 1, 2),
        (None, 0, 1),
        (None, 1, 1),
    ]
    rows = out.read_rows()
    assert [row["cluster"] for row in rows] == [0, 0, 1, 1, 0, 0, 1]
    assert rows[0]["neighbors"] == [
        {"cluster": 0, "distance": 0.5},
        {"cluster": 1, "distance": 10.5},
    ]
    assert (out.run() / "centers.csv").read_text().splitlines()[:3] == [
        "group,cluster,size,x",
        "<b>,0,1,5.0",
        "a,0,2,0.5",
    ]
    report = (out.run() / "report.html").read_text()
    assert "3 groups of <bdi>carrier</bdi>" in report
    assert "<bdi>&lt;b&gt;</bdi>" in report
    assert spark.read.parquet(str(out.run() / "assignments")).first().neighbors[1] == (1, 10.5)
    assert load_predictor(out).predict([{"carrier": "a", "x": 9}]).tolist() == [1]


def test_rerun_keeps_ids_and_applies_gates(fit, out, write_csv, command):
    fit(write_csv(FLIGHTS), "--k", 2, "--group-by", 2, "--id-col", "id", "--no-report")
    later = write_csv("id,carrier,x\n1,a,0\n2,a,12\n3,a,10\n4,a,11\n5,c,1\n8,c,2\n", "later.csv")
    gates = ("--max-reassigned", 0.2, "--min-cluster-size", 2)
    rejected = fit(later, *gates, "--no-report", status=3).summary
    assert "Cluster 0 of the group 'a' has 1 rows" in rejected["failed_gates"][0]
    assert "33.33% of the same rows" in rejected["failed_gates"][1]
    result = command("fit", later, "--output", out)
    assert "2 new clusters; 3 retired clusters; 1 new group; 2 retired groups" in result.out
    assert "3 stayed, 1 moved, 2 arrived, 3 departed" in result.out
    assert [row["cluster"] for row in out.read_rows()] == [0, 1, 1, 1, 0, 1]
    assert "2 of the earlier model's groups have no rows" in (out.run() / "report.html").read_text()
    ungrouped = fit(later, "--group-by", "", "--k", 2, *gates[:2], "--no-report", status=3).summary
    assert ungrouped["groups"] is None
    assert "had groups" in ungrouped["failed_gates"][0]


def test_predict_counts_clusters_by_group(fit, out, command, tmp_path):
    table = pa.table({"g": ["=x", "=x", "", None], "x": [0.5, 9.5, 3.5, 4.5]})
    pq.write_table(table, tmp_path / "input.parquet")
    pq.write_table(
        pa.concat_tables([table, table[1:3], pa.table({"g": ["new"], "x": [0.5]})]),
        tmp_path / "new.parquet",
    )
    fit(tmp_path / "input.parquet", "--k", 2, "--group-by", "g", "--no-report")
    scored = type(out)(tmp_path / "scored")
    flags = ("--output", scored, "--output-format", "csv", "--neighbors", 1, "--json")
    summary = command("predict", out, tmp_path / "new.parquet", *flags).summary
    assert list_clusters(summary) == [("", 0, 2), ("=x", 0, 1), ("=x", 1, 2), (None, 0, 1)]
    assert (summary["k"], summary["rows"], summary["skipped_rows"]) == (2, 7, 1)
    typed = command(
        "predict", out, tmp_path / "new.parquet", "--output", tmp_path / "typed", "--json"
    )
    assert typed.summary["clusters"] == summary["clusters"]
    [file] = (scored.run() / "assignments").glob("part-*")
    with file.open() as lines:
        assert next(csv.DictReader(lines))["neighbors"] == '[{"cluster":0,"distance":0.0}]'


def test_group_errors(fit, write_csv):
    path = write_csv(FLIGHTS)
    assert (
        "--group-by: There is no column 'g'" in fit(path, "--k", 2, "--group-by", "g", status=2).err
    )
    assert "--k auto" in fit(path, "--k", "auto", "--group-by", "carrier", status=2).err


def test_exported_sql_gives_the_saved_assignments(command):
    result = command("export", SAVED / "version-2", "--sql", "duckdb")
    assert result.status == 0, result.err
    with duckdb.connect() as connection:
        query = f"SELECT {result.out} FROM read_csv(?)"
        labels = connection.execute(query, [str(SAVED / "customers.csv")]).fetchall()
    expected = pq.read_table(SAVED / "version-2/runs/first/assignments")["cluster"]
    assert [label for (label,) in labels] == expected.to_pylist()


def test_export_errors(command, tmp_path):
    assert command("export", SAVED / "version-2", "--sql", "mysql").status == 2
    result = command("export", tmp_path / "absent", "--sql", "spark")
    assert (result.status, result.out) == (2, "")
    assert "does not exist" in result.err
