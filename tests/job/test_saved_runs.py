"""Output directories that were written in each model format version, and are never regenerated.

Each was written in saved/ by:
    centroidal fit customers.csv --k 3 --id-col customer --run-id first --no-report --output NAME
Version 3 has these flags in place of --k 3:
    --k 2 --group-by visits --balanced --contamination 0.25 --neighbors 2
"""

import json
import shutil
from pathlib import Path

import pytest

from centroidal.job.summary import parse_summary

SAVED = Path(__file__).parent / "saved"
CUSTOMERS = SAVED / "customers.csv"


@pytest.fixture(params=[("version-1", "none"), ("version-2", "standard")], ids=lambda pair: pair[0])
def saved_summary(request, out):
    name, scaling = request.param
    shutil.copytree(SAVED / name, out.path)
    summary = json.loads((out.run() / "summary.json").read_text())
    assert summary["settings"]["scaling"] == scaling
    return summary


def test_saved_run_scores_the_same(spark, saved_summary, command, out, tmp_path):
    predictions = type(out)(tmp_path / "scored")
    summary = command("predict", out, CUSTOMERS, "--output", predictions, "--json").summary
    assert predictions.read_table()["cluster"] == out.read_table()["cluster"]
    expected_distances = pytest.approx(out.read_table()["distance"].to_pylist(), rel=1e-12)
    assert predictions.read_table()["distance"].to_pylist() == expected_distances
    assert summary["cost_ratio"] == pytest.approx(1)


def list_keys(value, path=""):
    """Return the path of every key in a JSON value."""
    if isinstance(value, list):
        return {key for item in value for key in list_keys(item, f"{path}[]")}
    items = value.items() if isinstance(value, dict) else ()
    children = {f"{path}.{key}": item for key, item in items}
    return set(children).union(*(list_keys(item, child) for child, item in children.items()))


def test_new_summary_has_every_key_of_the_saved_ones(fit):
    summary = fit(CUSTOMERS, "--k", 3, "--id-col", "customer", "--no-report").summary
    for path in SAVED.glob("version-[12]/runs/first/summary.json"):
        assert list_keys(json.loads(path.read_text())) - list_keys(summary) == set()
    golden = json.loads((SAVED / "version-2/runs/first/summary.json").read_text())
    for key in ("features", "left_out", "clusters", "read_options", "skipped_lines"):
        assert summary[key] == golden[key]
    assert {key: summary["settings"][key] for key in golden["settings"]} == golden["settings"]
    assert [key for key in summary if key in golden] == list(golden)
    assert summary["route"]


@pytest.mark.parametrize("name", ["version-1", "version-2", "version-3"])
def test_saved_summary_round_trips_through_typed_summary(name):
    content = json.loads((SAVED / name / "runs/first/summary.json").read_text())
    summary = parse_summary(content | {"unknown_key": 1})
    assert (summary.run_id, summary.row_count, summary.is_backfill) == ("first", 36, False)
    assert {key: summary.to_json()[key] for key in content} == content


def test_rerun_keeps_ids_and_scaling_even_without_latest(saved_summary, fit, out):
    (out.path / "LATEST").unlink()
    summary = fit(CUSTOMERS, "--scaling", "auto", "--no-report").summary
    assert summary["settings"]["scaling"] == saved_summary["settings"]["scaling"]
    assert out.read_table()["cluster"] == out.read_table("first")["cluster"]
    assert summary["drift"]["migration"]["stayed"] == 36


def test_rerun_of_version_3_inherits_its_groups_and_limits(fit, out):
    shutil.copytree(SAVED / "version-3", out.path)
    golden = json.loads((out.run() / "summary.json").read_text())
    summary = fit(CUSTOMERS, "--no-report").summary
    assert list_keys(golden) - list_keys(summary) == set()
    assert summary["drift"]["reassigned"] == 0
    for name in ("cluster", "outlier"):
        assert out.read_table()[name] == out.read_table("first")[name]
    assert "neighbors" in out.read_table().column_names


def test_changed_features_continue_above_the_saved_ids(saved_summary, fit):
    summary = fit(CUSTOMERS, "--features", "age,income", "--k", 2, "--no-report").summary
    assert [cluster["id"] for cluster in summary["clusters"]] == [3, 4]
