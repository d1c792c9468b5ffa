"""Size limits, fixed centers and outliers through the command line."""

from collections import Counter

import pytest


@pytest.fixture
def write_values(tmp_path):
    def write(values, name="rows.csv"):
        path = tmp_path / name
        path.write_text("id,x\n" + "".join(f"r{i},{value}\n" for i, value in enumerate(values)))
        return path

    return write


def get_column(summary, key):
    return [cluster[key] for cluster in summary["clusters"]]


def test_assignments_meet_the_limits_which_reruns_inherit(fit, out, write_values, tmp_path):
    source = write_values([0, 0, 10, 0, 0, 10, 0, 0])
    config = tmp_path / "job.toml"
    config.write_text("k = 2\nbalanced = true\n")
    first = fit(source, "--config", config, "--id-col", "id").summary
    rows = out.read_rows()
    assert [row["id"] for row in rows] == [f"r{index}" for index in range(8)]
    assert Counter(row["cluster"] for row in rows) == {0: 4, 1: 4}
    assert sum(row["distance"] ** 2 for row in rows) == first["cost"] == 100
    assert get_column(first, "offset") == pytest.approx([25, 0])
    assert "<dt>Size limits</dt><dd>balanced</dd>" in (out.run() / "report.html").read_text()

    second = fit(source, "--max-reassigned", 0, "--no-report").summary
    assert second["settings"]["balanced"] is True
    assert second["drift"]["migration"]["moved"] == 0
    assert get_column(fit(source, "--no-balanced", "--no-report").summary, "size") == [6, 2]


def test_trim_adds_the_outlier_column_to_fit_and_predict(fit, command, out, write_values, tmp_path):
    values = [0, 1, 2, 10, 11, 12, 13, 14, 1000, -1000]
    summary = fit(write_values(values), "--k", 2, "--trim", 0.2).summary
    assert [row["outlier"] for row in out.read_rows()] == [False] * 8 + [True] * 2
    assert get_column(summary, "center") == [[12], [1]]
    assert get_column(summary, "outliers") == [1, 1]
    assert (summary["cost"], summary["trimmed_weight"], summary["outlier_rows"]) == (12, 2, 2)
    assert summary["outlier_threshold"] == pytest.approx(2)
    report = (out.run() / "report.html").read_text()
    assert "<th>Outliers</th>" in report
    assert "-1,000" in report.partition('id="outlying"')[2]

    source = write_values([*values[:8], 500, 600], "new.csv")
    flags = ("--output", tmp_path / "scored", "--json", "--max-cost-ratio", 1.5)
    result = command("predict", out, source, *flags)
    assert result.status == 0, result.err
    assert (result.summary["cost_ratio"], result.summary["outlier_rows"]) == (1, 2)


def test_fixed_centers_are_read_from_a_file_and_inherited(fit, out, write_values, tmp_path):
    source = write_values([0, 1, 2, 10, 11, 12])
    (tmp_path / "depots.csv").write_text("x\n4\n-500\n")
    summary = fit(source, "--k", 3, "--fixed-centers", tmp_path / "depots.csv").summary
    assert get_column(summary, "center") == [[4], [-500], [11]]
    assert get_column(summary, "size") == [3, 0, 3]
    assert get_column(summary, "fixed") == [True, True, False]
    assert (out.run() / "report.html").read_text().count(">fixed</td>") == 2
    assert fit(source, "--no-report").summary["clusters"] == summary["clusters"]
    assert fit(source, "--fixed-centers", "none", "--k", 2, "--no-report").summary["cost"] == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--size-max", 3), "hold at most 9 rows, but the data has 10 rows"),
        (("--trim", 1), "trim (--trim) must be at least 0 and less than 1, got 1.0"),
        (("--contamination", -0.1), "must be at least 0 and less than 1, got -0.1"),
    ],
)
def test_invalid_values_are_usage_errors(fit, write_values, flags, message):
    result = fit(write_values(range(10)), "--k", 3, *flags, status=2)
    assert message in " ".join(result.err.split())
