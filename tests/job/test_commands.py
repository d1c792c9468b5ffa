"""`fit` and `predict` from end to end."""

import csv
import json
from pathlib import Path

import pytest
from pyspark.ml.linalg import SparseVector

SUMMARY_KEYS = {
    *("run_id", "algorithm", "distance", "k", "features", "rows", "skipped_rows", "cost"),
    *("iterations", "converged", "clusters", "history", "scores", "drift", "settings"),
    *("timings", "versions"),
}
CONF_DIRECTORY = Path(__file__).parents[2] / "conf"


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.short
def test_fit_publishes_run_and_predict_reproduces_labels(fit, command, write_groups, out, tmp_path):
    source = write_groups(0, 10, 20)
    source.write_text(source.read_text() + "0099,NA,1\n")
    secrets = ["--conf", "spark.hadoop.fs.s3a.secret.key=hunter2"]
    result = fit(source, "--k", 3, "--weight-col", "id", *secrets)

    summary = result.summary
    assert summary == json.loads((out.run() / "summary.json").read_text())
    assert summary.keys() >= SUMMARY_KEYS
    assert (summary["features"], summary["rows"], summary["skipped_rows"]) == (["x", "y"], 34, 1)
    assert "Features: 'x', 'y'." in result.err
    assert "hunter2" not in result.err
    assert not any(b"hunter2" in content for content in out.read_files().values())
    rows = out.read_rows()
    assert list(rows[0]) == ["id", "x", "y", "cluster", "distance"]
    assert rows[0]["id"] == "0001"
    assert [row["cluster"] for row in rows] == [0] * 13 + [1] * 11 + [2] * 9 + [None]
    centers = read_csv(out.run() / "centers.csv")
    assert [(row["cluster"], row["size"], round(float(row["x"]))) for row in centers] == [
        ("0", "13", 0),
        ("1", "11", 10),
        ("2", "9", 20),
    ]

    predictions = type(out)(tmp_path / "scored")
    result = command("predict", out, source, "--output", predictions)
    assert result.status == 0, result.err
    assert "34 rows, 1 skipped" in result.out
    assert predictions.read_rows() == rows
    predicted = json.loads((predictions.run() / "summary.json").read_text())
    assert predicted["clusters"] == summary["clusters"]
    assert predicted["cost"] == pytest.approx(summary["cost"])

    before = predictions.read_files()
    for model, flags, message in [
        (out.run(), ["--missing", "error"], "'x'"),
        (out.run() / "model", ["--where", "id = 'none'"], "no rows to label"),
        (predictions, [], "contains predictions and no model"),
        (tmp_path / "nothing", [], "does not exist"),
    ]:
        result = command("predict", model, source, "--output", predictions, *flags)
        assert (result.status, message in result.err) == (2, True), result.err
        assert "Traceback" not in result.err
    assert predictions.read_files() == before


def test_initial_centers_are_matched_by_name_and_keep_order(fit, write_groups, tmp_path):
    centers_path = tmp_path / "start.csv"
    centers_path.write_text("y,x\n0.5,11\n0.5,1\n")
    clusters = fit(write_groups(0, 10), "--init-centers", centers_path).summary["clusters"]
    assert [(cluster["id"], round(cluster["center"][0])) for cluster in clusters] == [
        (0, 10),
        (1, 0),
    ]


@pytest.mark.parametrize("algorithm", ["kmeans", "kmedoids"])
def test_sparse_centers_csv_is_accepted_as_initial_centers(spark, fit, out, tmp_path, algorithm):
    sparse_rows = [{}] * 4 + [{3: -1.5, 99_999: 1e-7}] * 3 + [{7: 2.0}] * 2
    source, centers_path = str(tmp_path / "rows"), tmp_path / "start.csv"
    spark.createDataFrame([(SparseVector(2**20, entry),) for entry in sparse_rows]).write.parquet(
        source
    )
    first = fit(source, "--k", 3, "--algorithm", algorithm).summary
    header, *rows = (out.run() / "centers.csv").read_text().splitlines()
    centers_path.write_text("\n".join([header, *reversed(rows)]))
    second = fit(source, "--init-centers", centers_path, "--algorithm", algorithm).summary
    centers = [[entry["center"] for entry in run["clusters"]] for run in (first, second)]
    assert centers[1] == centers[0][::-1]
    assert [entry["size"] for entry in second["clusters"]] == [2, 3, 4]
    centers_path.write_text(f"cluster,size,center\n0,1,3:1\n1,1,{2**20}:1\n")
    assert "'1048576:1'" in fit(source, "--init-centers", centers_path, status=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--k"),
        (["--k", 99], "99"),
        (["--k", 2, "--features", "z"], "'id', 'x', 'y'"),
        (["--k", 2, "--distance", "manhattan"], "medoids"),
        (["--k", 2, "--distance-col", "x"], "--distance-col"),
    ],
)
def test_invalid_input_prints_error_and_writes_no_output(fit, write_groups, out, flags, message):
    result = fit(write_groups(0, 10), *flags, status=2)
    assert message in result.err.partition("Error:")[2]
    assert "Traceback" not in result.err
    assert not out.path.exists()


class TestExampleConfigs:
    @pytest.fixture
    def fit_config(self, spark, command, tmp_path):
        def run_fit(name, source, *flags):
            arguments = [
                "--config",
                CONF_DIRECTORY / name,
                "--output",
                tmp_path / "out",
                "--k",
                2,
                "--json",
            ]
            result = command("fit", source, *arguments, *flags)
            assert result.status == 0, result.err
            return result.summary

        return run_fit

    def test_customers(self, fit_config, tmp_path):
        rows = [f"{n},{20 + n % 2 * 40},{n % 7},{n % 2 * 900}.5,{n % 2}\n" for n in range(70)]
        header = "customer_id,age,orders,spend,days_since_order\n"
        (tmp_path / "2027-01-01.csv").write_text(header + "".join(rows))
        summary = fit_config("customers.toml", tmp_path / "{date}.csv", "--var", "date=2027-01-01")
        assert (summary["run_id"], summary["rows"]) == ("2027-01-01", 60)

    def test_places(self, fit_config, tmp_path, out):
        (tmp_path / "places.csv").write_text(
            "address,longitude,latitude,parcels\n=1+1,179.5,0,5\nb,-179.5,0,1\nc,1,0,1\nd,2,0,3\n"
        )
        fit_config("places.toml", tmp_path / "places.csv")
        centers = read_csv(out.run() / "centers.csv")
        assert list(centers[0]) == ["cluster", "size", "medoid_id", "latitude", "longitude"]
        assert {row["medoid_id"] for row in centers} == {"'=1+1", "d"}
        [part] = (out.run() / "assignments").glob("*.csv")
        assert [row["address"] for row in read_csv(part)] == ["'=1+1", "b", "c", "d"]

    def test_documents(self, fit_config, spark, tmp_path):
        rows = [(SparseVector(2**18, [term], [1.0 + n]),) for term in (7, 99) for n in range(3)]
        spark.createDataFrame(rows, ["tfidf"]).write.parquet(str(tmp_path / "documents"))
        summary = fit_config("documents.toml", tmp_path / "documents")
        assert sorted(cluster["center"]["indices"] for cluster in summary["clusters"]) == [
            [7],
            [99],
        ]
        assert spark.conf.get("spark.sql.parquet.compression.codec") == "snappy"
