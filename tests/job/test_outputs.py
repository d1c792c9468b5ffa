"""centers.csv, assignment files, redaction and console output, without a fit."""

import csv
import io
import logging
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from pyspark.ml.linalg import SparseVector, Vectors

from centroidal.io.filesystem import HadoopPath
from centroidal.io.writer import read_assignments, write_frame
from centroidal.job import centers as job_centers
from centroidal.job.centers import describe_clusters, format_centers_csv
from centroidal.job.cli.console import log_to_console
from centroidal.job.redaction import SecretRedactor
from centroidal.job.summary import FitSummary


def create_model_stub(centers, names, medoid_ids):
    return SimpleNamespace(
        algorithm="kmedoids",
        clusterOffsets=[0.0] * len(centers),
        prediction_model=SimpleNamespace(is_fixed=None),
        clusterCenters=lambda: centers,
        clusterIds=range(len(centers)),
        featureNames=names,
        medoidIds=medoid_ids,
    )


def get_centers_csv_rows(centers, names, medoid_ids=None):
    model = create_model_stub(centers, names, medoid_ids)
    center_names, clusters = describe_clusters(model, [3] * len(centers))
    text = format_centers_csv(
        FitSummary(center_names=center_names, clusters=clusters), model
    ).decode()
    return list(csv.reader(io.StringIO(text)))


def test_centers_csv_escapes_formulas():
    centers = [np.array([-1.5, "@SUM(A1)"], object), np.array([np.nan, "a;+1"], object)]
    assert get_centers_csv_rows(centers, ["=x", " -y"], ["=1+1", "-7"]) == [
        ["cluster", "size", "medoid_id", "'=x", "' -y"],
        ["0", "3", "'=1+1", "-1.5", "'@SUM(A1)"],
        ["1", "3", "-7", "", "a;'+1"],
    ]


def test_sparse_center_is_written_as_index_value_pairs():
    rows = get_centers_csv_rows([SparseVector(2**20, [3, 99_999], [0.5, -2.0])], None)
    assert rows == [["cluster", "size", "center"], ["0", "3", "3:0.5 99999:-2.0"]]


@pytest.mark.short
@pytest.mark.parametrize("file_format", ["csv", "json", "orc"])
def test_assignments_round_trip(spark, tmp_path, file_format):
    frame = spark.sql(
        r"""select ' a "b",\n\\ ' as `a.b`, timestamp'2027-01-02 03:04:05.123456' as seen,
        cast(null as int) as cluster, 0.1D / 3 as distance"""
    )
    directory = HadoopPath(spark, str(tmp_path / "a[1]"))
    schema = write_frame(frame, directory, file_format)
    assert read_assignments(spark, directory, file_format, schema).collect() == frame.collect()


@pytest.mark.short
def test_nested_values_are_written_as_json_in_csv(spark, tmp_path):
    frame = spark.createDataFrame([([1.0, 2.0], Vectors.dense(3.0), 'a "b"')], ["a", "v", "t"])
    write_frame(frame.coalesce(1), HadoopPath(spark, str(tmp_path / "out")), "csv")
    [part] = (tmp_path / "out").glob("*.csv")
    [row] = csv.DictReader(io.StringIO(part.read_text()))
    assert row == {"a": "[1.0,2.0]", "v": '{"type":1,"values":[3.0]}', "t": 'a "b"'}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3a://AKIA:ab/c+d@bucket/x", "s3a://***@bucket/x"),
        ("https://host/a.csv?sv=1&sig=abc done", "https://host/a.csv?sv=***&sig=*** done"),
        ("jdbc:postgresql://db/x?password=abc", "jdbc:postgresql://db/x?password=***"),
        ("denied for hunter2!", "denied for ***!"),
        ("abfss://data@account.example/day=1/a?.csv", None),
        ("hdfs://namenode:8020/users/a@b/x", None),
    ],
)
def test_credentials_are_redacted(text, expected):
    redactor = SecretRedactor()
    redactor.register_secrets(
        {"spark.hadoop.fs.s3a.secret.key": "hunter2", "spark.app.name": "denied"}
    )
    assert redactor.redact(text) == (expected or text)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_log_output_escapes_markup_and_control_characters(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with log_to_console(SecretRedactor(), verbose=False):
        log = logging.getLogger("centroidal.any")
        log.warning("%s", "[/bold] \x1b[2J")
        log.info("Pass 1", extra={"pass_number": 1, "max_passes": 5})
    stderr = capsys.readouterr().err
    assert "Note: [/bold] \\x1b[2J" in stderr
    assert "\x1b[2J" not in stderr
    assert "Pass 1" in stderr


def test_large_centers_are_only_in_centers_csv(monkeypatch):
    monkeypatch.setattr(job_centers, "MAX_SUMMARY_CENTER_VALUES", 3)
    monkeypatch.setattr(job_centers, "_CSV_BATCH_VALUES", 4)
    centers = np.array([[0.1, -2e-300], [np.nan, 1 / 3], [7.0, 1e22]])
    model = create_model_stub(list(centers), ["x", "y"], ["a", "b\r\nc", "=d"])
    model.fitted_model = SimpleNamespace(center_values=centers)
    center_names, clusters = describe_clusters(model, [3] * 3)
    assert [cluster["center"] for cluster in clusters] == [None] * 3
    content = format_centers_csv(FitSummary(center_names=center_names, clusters=clusters), model)
    _, *rows = csv.reader(io.StringIO(content.decode(), newline=""))
    assert [row[2] for row in rows] == ["a", "b\r\nc", "'=d"]
    np.testing.assert_array_equal([[float(x or "nan") for x in row[3:]] for row in rows], centers)
