"""Repeated fits into one output directory."""

import shutil

import pytest

from centroidal.io.filesystem import HadoopPath
from centroidal.job.cli import main
from centroidal.job.cli.commands import root_command
from centroidal.job.planning import plan_fit
from centroidal.job.run_store.runs import RunStore


@pytest.fixture(scope="module")
def first_output(spark, tmp_path_factory):
    return tmp_path_factory.mktemp("first-output") / "out"


@pytest.fixture(autouse=True)
def published(first_output, write_groups, out):
    """Groups at 0, 10 and 20 under the ids 0, 1 and 2, as the run `first`."""
    if not first_output.exists():
        flags = ["--k", "3", "--missing", "impute", "--run-id", "first"]
        assert (
            main(["fit", str(write_groups(0, 10, 20)), "--output", str(first_output), *flags]) == 0
        )
    shutil.copytree(first_output, out.path)


def get_ids_by_center(summary):
    return {round(cluster["center"][0]): cluster["id"] for cluster in summary["clusters"]}


@pytest.mark.short
def test_new_cluster_gets_new_id_and_drift_is_reported(fit, write_groups):
    summary = fit(write_groups(-30, 21, 11, 1), "--k", 4).summary
    assert get_ids_by_center(summary) == {1: 0, 11: 1, 21: 2, -30: 3}
    moves = {cluster["id"]: cluster["move"] for cluster in summary["drift"]["clusters"]}
    assert [moves[cluster] for cluster in range(3)] == pytest.approx([1, 1, 1], abs=0.01)
    assert summary["drift"]["new_ids"] == [3]


def test_removed_cluster_retires_id_and_gates_block_publishing(fit, write_groups, out):
    gates = ["--max-reassigned", 0.1, "--min-cluster-size", 10, "--keep", 1]
    result = fit(write_groups(-30, 11, 1), *gates, status=3)
    summary = result.summary
    assert get_ids_by_center(summary) == {1: 0, 11: 1, -30: 3}
    assert summary["drift"]["retired_ids"] == [2]
    assert len(summary["failed_gates"]) == 2
    assert "Cluster 0 has 9 rows" in result.err
    assert out.latest == "first"
    assert len(out.read_rows(summary["run_id"])) == 33
    fit("no input is read", "--run-id", summary["run_id"], status=3)


def test_rerun_without_flags_keeps_ids_with_input_inside_output(fit, write_groups, out):
    write_groups(0, 10, 20, name="out/groups.csv")
    summary = fit(out).summary
    assert out.latest == summary["run_id"] != "first"
    assert out.read_rows() == out.read_rows("first")
    assert summary["settings"]["missing"] == "impute"


def test_columns_are_matched_by_name_and_new_columns_excluded(fit, tmp_path):
    source = tmp_path / "next.csv"
    source.write_text("extra,y,X\n" + "".join(f"{9 * x},0,{x}\n" for x in (20, 20, 20, 10, 10, 0)))
    summary = fit(source, "--no-latest").summary
    assert summary["features"] == ["X", "y"]
    assert get_ids_by_center(summary) == {0: 0, 10: 1, 20: 2}


def test_missing_column_is_reported_and_output_unchanged(fit, out, tmp_path):
    before = out.read_files()
    (tmp_path / "next.csv").write_text("x,z\n1,2\n3,4\n5,7\n")
    assert "uses 'y'" in fit(tmp_path / "next.csv", status=2).err
    assert out.read_files() == before


def test_invalid_latest_requires_fresh(fit, write_groups, out):
    (out.path / "LATEST").write_text("gone")
    assert "--fresh" in fit(write_groups(0, 10, 20), "--k", 3, status=2).err


def test_warm_start_inherits_ids_from_another_output(fit, write_groups, first_output, out):
    shutil.rmtree(out.path)
    summary = fit(write_groups(20, 10, 0), "--warm-start", first_output).summary
    assert get_ids_by_center(summary) == {0: 0, 10: 1, 20: 2}


@pytest.mark.parametrize(
    ("flags", "is_warm_start"),
    [
        ("--features y,x --distance euclidean --scaling none --algorithm kmeans", True),
        ("--exclude id --init auto", True),
        ("--fresh", False),
        ("--algorithm kmedoids", False),
        ("--distance cosine", False),
        ("--scaling standard", False),
        ("--features x", False),
        ("--exclude y", False),
        ("--weight-col y", False),
        ("--init random", False),
    ],
)
def test_flags_that_reset_cluster_ids(spark, write_groups, out, caplog, flags, is_warm_start):
    arguments = [
        "fit",
        str(write_groups(0, 10, 20)),
        "--output",
        str(out),
        "--k",
        "3",
        *flags.split(),
    ]
    request = root_command.main(arguments, standalone_mode=False).request
    plan = plan_fit(spark, request, RunStore(HadoopPath(spark, str(out))))
    assert ("initial_model" in plan.settings) == is_warm_start
    assert ("ids are reset" in caplog.text) != is_warm_start
