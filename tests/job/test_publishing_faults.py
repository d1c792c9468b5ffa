"""Faults during publishing, gates, and cluster ids over the lifetime of an output directory."""

import json
import shutil
import zipfile

import pytest

from centroidal.job import fit as fit_command
from centroidal.job import predict as predict_command


def get_ids_by_center(summary):
    return {round(cluster["center"][0]): cluster["id"] for cluster in summary["clusters"]}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return tmp_path_factory.mktemp("template") / "out"


@pytest.fixture
def published(template, fit, write_groups, out):
    """Groups at 0, 10 and 20 with the ids 0, 1 and 2, as the run `first`."""
    if template.exists():
        shutil.copytree(template, out.path)
    else:
        fit(write_groups(0, 10, 20), "--k", 3, "--run-id", "first", "--no-report")
        shutil.copytree(out.path, template)


def test_stalled_attempt_adds_no_rows_to_its_retry(spark, fit, write_groups, out, monkeypatch):
    arguments = write_groups(0, 10), "--k", 2, "--run-id", "a", "--no-report"
    write_assignments = fit_command.write_assignments

    def write_after_retry(table, model, directory, *options):
        monkeypatch.undo()
        fit(*arguments)
        model.transform(table.frame).write.mode("append").parquet(str(directory))  # a late commit
        return write_assignments(table, model, directory / "_rest", *options)

    monkeypatch.setattr(fit_command, "write_assignments", write_after_retry)
    assert "taken over" in fit(*arguments, status=1).err
    assert len(out.read_rows()) == spark.read.parquet(str(out.run() / "assignments")).count() == 24
    assert {row["cluster"] for row in out.read_rows()} == {0, 1}
    assert list(out.path.glob("_attempts/*")) == []


@pytest.mark.parametrize(
    ("module", "file_format"),
    [(fit_command, "parquet"), (fit_command, "csv"), (predict_command, "parquet")],
)
def test_rows_invisible_to_the_driver_are_not_published(
    published, command, write_groups, out, tmp_path, monkeypatch, module, file_format
):
    write_assignments = module.write_assignments

    def write_and_lose_files(table, model, directory, *options):
        schema = write_assignments(table, model, directory, *options)
        for file in directory.to_local_path().glob("part-*"):
            file.unlink()
        return schema

    monkeypatch.setattr(module, "write_assignments", write_and_lose_files)
    arguments = ["fit", "--k", 3] if module is fit_command else ["predict", out]
    flags = ["--output", tmp_path / "new", "--output-format", file_format]
    result = command(*arguments, write_groups(0, 10, 20), *flags)
    assert result.status == 1
    assert "0 rows, expected 33" in result.err
    assert not (tmp_path / "new").exists()


def test_lost_latest_keeps_ids_and_gates(published, fit, write_groups, out):
    (out.path / "LATEST").unlink()
    summary = fit(write_groups(-30, 11, 1), "--k", 3, "--max-reassigned", 0.1, status=3).summary
    assert get_ids_by_center(summary) == {1: 0, 11: 1, -30: 3}
    assert "of the same rows" in summary["failed_gates"][0]
    assert out.latest == "first"


def test_gate_that_cannot_be_evaluated_fails_unless_fresh(published, fit, write_groups, out):
    flags = "--features", "x", "--k", 3, "--max-reassigned", 0.2, "--no-report"
    rejected = fit(write_groups(0, 10, 20), *flags, "--label-col", "y", status=3).summary
    assert "cannot be evaluated" in rejected["failed_gates"][0]
    assert get_ids_by_center(rejected) == {0: 3, 10: 4, 20: 5}
    assert rejected["scores"]["contingency"]["clusters"] == [3, 4, 5]
    assert {row["cluster"] for row in out.read_rows(rejected["run_id"])} == {3, 4, 5}
    assert out.latest == "first"
    fresh = fit(write_groups(0, 10, 20), *flags, "--fresh", "--keep", 1).summary
    assert get_ids_by_center(fresh) == {0: 0, 10: 1, 20: 2}
    assert (
        get_ids_by_center(fit(write_groups(0, 10, 20, 90), "--k", 4, "--no-report").summary)[90]
        == 6
    )


def test_backfill_and_next_run_get_different_ids(published, fit, write_groups):
    backfill = fit(write_groups(0, 10, 20, 50), "--k", 4, "--no-latest", "--no-report").summary
    following = fit(write_groups(0, 10, 20, -50), "--k", 4, "--no-report").summary
    assert (get_ids_by_center(backfill)[50], get_ids_by_center(following)[-50]) == (3, 4)


def test_concurrent_fits_get_different_ids(published, fit, write_groups, monkeypatch):
    fit_estimator, concurrent = fit_command.KMeans.fit, []

    def fit_during_another_job(estimator, frame):
        monkeypatch.undo()
        source = write_groups(0, 10, 20, 50, name="other.csv")
        concurrent.append(fit(source, "--k", 4, "--no-report").summary)
        return fit_estimator(estimator, frame)

    monkeypatch.setattr(fit_command.KMeans, "fit", fit_during_another_job)
    summary = fit(write_groups(0, 10, 20, -50), "--k", 4, "--no-report").summary
    assert (get_ids_by_center(concurrent[0])[50], get_ids_by_center(summary)[-50]) == (3, 4)


def test_cost_ratio_is_printed_and_gated(published, command, write_groups, out, tmp_path):
    predict = "predict", out, "--output", tmp_path / "scored", "--max-cost-ratio", 10
    same = command(*predict, write_groups(0, 10, 20), "--run-id", "same", "--json")
    assert (same.status, same.summary["cost_ratio"]) == (0, pytest.approx(1))
    shifted = command(*predict, write_groups(1, 11, 21), "--run-id", "shifted")
    assert shifted.status == 3
    assert "cost_ratio" in shifted.out
    summary = json.loads((tmp_path / "scored/runs/shifted/summary.json").read_text())
    assert summary["cost_ratio"] == pytest.approx(1 + 33 / same.summary["cost"])
    assert (tmp_path / "scored/LATEST").read_text() == "same"


def test_table_as_output_is_a_usage_error(command):
    result = command("fit", "rows.csv", "--output", "table:segments")
    assert (result.status, "--output-table" in result.err) == (2, True)


def test_weights_and_read_options_reach_predict(spark, fit, command, out, tmp_path):
    source = tmp_path / "rows.csv"
    source.write_text("name|x|w\n~a|b~|0|1\nc|1|3\nd|10|0.5\n")
    options = "--read-option", "quote=~", "--read-option", "password=hunter22"
    fitted = fit(source, "--k", 2, "--weight-col", "w", "--sep", "|", *options, "--format", "csv")
    assert fitted.summary["read_options"]["options"] == {"quote": "~"}
    assert fitted.summary["skipped_lines"] == {"header": 1}
    spark.createDataFrame([(0, 1.0), (1, 3.0), (10, 0.5)], "x int, w double").write.parquet(
        str(tmp_path / "typed")
    )
    summaries = [fitted.summary, fit(source, "--no-report").summary]
    for path in (source, tmp_path / "typed"):
        result = command("predict", out, path, "--output", tmp_path / "scored", "--json")
        assert result.summary["cost_ratio"] == pytest.approx(1)
        summaries.append(result.summary)
    for summary in summaries:
        assert [(cluster["size"], cluster["weight"]) for cluster in summary["clusters"]] == [
            (2, 4),
            (1, 0.5),
        ]
    assert (out.run() / "centers.csv").read_text().splitlines()[0] == "cluster,size,x"
    assert not any(b"hunter22" in content for content in out.read_files().values())


@pytest.mark.parametrize("file_format", ["parquet", "csv", "json", "orc"])
def test_migration_counts_each_entity_once(fit, out, tmp_path, file_format):
    source = tmp_path / "rows.csv"
    source.write_text("name,x\n=a,0\nb,0\nb,0\nc,0\nd,10\ngone,10\nbad,0\nsplit,0\n,0\n")
    flags = "--id-col", "name", "--features", "x", "--k", 2
    fit(source, *flags, "--output-format", file_format, "--run-id", "first", "--no-report")
    source.write_text("name,x\n=a,0\nb,0\nc,10\nd,10\nnew,10\nbad,\nsplit,0\nsplit,10\n,0\n,0\n")
    assert fit(source).summary["drift"]["migration"] == {
        "run_id": "first",
        "id_col": "name",
        "stayed": 3,
        "moved": 1,
        "skipped": 1,
        "arrived": 1,
        "departed": 1,
        "ambiguous": 1,
        "rows_without_id": 2,
        "truncated": False,
        "transitions": [
            {"from": 0, "to": 0, "count": 2},
            {"from": 0, "to": None, "count": 1},
            {"from": 0, "to": 1, "count": 1},
            {"from": 1, "to": 1, "count": 1},
        ],
        "arrivals": [{"to": 1, "count": 1}],
        "departures": [{"from": 1, "count": 1}],
    }
    assert "3 stayed, 1 moved" in (out.run() / "report.html").read_text()


def test_zip_input_is_staged_and_categorical_columns_are_inherited(fit, out, tmp_path):
    source = tmp_path / "rows.zip"
    with zipfile.ZipFile(source, "w") as archive:
        archive.writestr("rows.csv", "code,x\n10001,0\n10001,0\n10002,0\n10002,0\n94105,0\n")
    flags = "--algorithm", "kmedoids", "--distance", "gower", "--features", "code", "--k", 2
    first = fit(source, *flags, "--categorical", 1, "--no-report").summary
    second = fit(source, "--no-report").summary
    for summary in (first, second):
        assert (summary["settings"]["categorical_cols"], summary["cost"]) == (["code"], 1)
    assert second["drift"]["reassigned"] == 0
    assert list(out.path.glob("_attempts/*")) == []
