"""`--k` as a range, `--label-col` and the report, on the command line."""

import pytest


def test_k_range_with_label_column(spark, command, fit, out, tmp_path):
    lines = [f"{index % 3 * 10 + index / 50},{index % 2 / 10},{index % 3}\n" for index in range(30)]
    source = tmp_path / "rows.csv"
    source.write_text("x,y,class\n" + "".join(lines))
    summary = fit(source, "--k", "2..5", "--label-col", "class").summary

    assert (summary["k"], summary["settings"]["k"], summary["features"]) == (3, 3, ["x", "y"])
    k_selection, scores = summary["choice"], summary["scores"]
    assert [row["k"] for row in k_selection["table"]] == [2, 3, 4, 5]
    assert (k_selection["k"], k_selection["has_structure"]) == (3, True)
    assert k_selection["table"][1]["silhouette"] == scores["silhouette"] > 0.9
    assert (scores["adjusted_rand"], scores["contingency"]["labels"]) == (1, ["0", "1", "2"])
    html = (out.run() / "report.html").read_text(encoding="utf-8")
    assert all(part in html for part in ('id="choice"', 'id="labels"', summary["run_id"]))

    before = out.read_rows()
    result = command("fit", source, "--output", out, "--k", "auto", "--no-report")
    assert "Chose k = 3: the highest silhouette." in result.out, result.err
    assert out.read_rows() == before
    assert not (out.run() / "report.html").exists()


def test_label_column_is_excluded_from_explicit_features(fit, write_groups):
    summary = fit(write_groups(0, 10), "--k", 2, "--features", "x,y", "--label-col", "y").summary
    assert (summary["features"], summary["left_out"]["y"]) == (["x"], "the label column")
    assert summary["choice"] is None


@pytest.mark.parametrize("k", ["5..2", "0..3", "2..5000", "2-5", "2.5"])
def test_invalid_k_range_is_rejected(command, out, k):
    result = command("fit", "rows.csv", "--output", out, "--k", k)
    assert (result.status, "--k" in result.err) == (2, True)
