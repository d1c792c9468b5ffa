"""The job as a subprocess: exit status, standard output and error, and signals."""

import json
import os
import signal
import sys
from contextlib import ExitStack

import pytest

from tests.processes import (
    CENTROIDAL,
    ROOT,
    SLOW_CONVERGENCE_FLAGS,
    SPARK_SUBMIT,
    create_environment,
    create_submit_environment,
    run_process,
    start_process,
    wait_for_output,
    write_uniform_data,
)

pytestmark = pytest.mark.slow


def test_output_has_no_spark_logs_or_tracebacks(write_groups, out, tmp_path):
    source = write_groups(0, 10)
    fit = [*CENTROIDAL, "fit", source, "--k", 2, "--output", out]
    stdout, stderr = run_process(*fit, "--json", cwd=tmp_path)
    assert json.loads(stdout)["run_id"] == out.latest
    assert not any(word in stderr for word in ("WARN", "Warning", "log4j", "Stage")), stderr

    stdout, stderr = run_process(*fit, "--where", "cast(x as int) / 0 > 1", cwd=tmp_path, status=2)
    assert (stdout, "--where" in stderr, "\tat " in stderr) == ("", True, False), stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["groups.csv", "out"]


def test_launch_failure_reports_cause(tmp_path):
    fit = [*CENTROIDAL, "fit", "in.csv", "--output", "out"]
    _, stderr = run_process(
        *fit, cwd=tmp_path, env=create_environment(JAVA_HOME=tmp_path), status=2
    )
    assert "Spark needs Java" in stderr
    _, stderr = run_process(*fit, "--master", "nonsense", cwd=tmp_path, status=2)
    assert "Master must" in stderr


def test_spark_submit_reads_files_config_and_takes_precedence(write_groups, out, tmp_path):
    config = tmp_path / "elsewhere/job.toml"
    config.parent.mkdir()
    config.write_text(
        f"input = '{write_groups(0, 10)}'\noutput = '{out}'\nk = 2\nmaster = 'nonsense'\n"
        "conf = { 'spark.sql.parquet.compression.codec' = 'gzip' }"
    )
    submit = [*SPARK_SUBMIT, "--master", "local[2]", "--conf", "spark.ui.enabled=false"]
    fit = ["--files", config, ROOT / "jobs/fit.py", "--config", "job.toml", "--json"]
    stdout, stderr = run_process(*submit, *fit, cwd=tmp_path, env=create_submit_environment())
    assert json.loads(stdout)["run_id"] == out.latest
    assert "Ignoring the job's spark.master" in stderr
    assert "FutureWarning" not in stdout + stderr
    assert list((out.run() / "assignments").glob("*.gz.parquet"))

    predict = [ROOT / "jobs/predict.py", out, "missing.csv", "--output", "scored"]
    _, stderr = run_process(
        *submit, *predict, cwd=tmp_path, env=create_submit_environment(), status=2
    )
    assert "missing.csv does not exist" in stderr


def test_interrupted_and_killed_jobs_leave_latest_unchanged(out, tmp_path):
    fit = [
        *CENTROIDAL,
        "fit",
        write_uniform_data(tmp_path / "noise"),
        "--output",
        out,
        *SLOW_CONVERGENCE_FLAGS,
    ]
    run_process(*fit, 1, "--run-id", "first", cwd=tmp_path)
    before = out.read_files()

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        with start_process(*fit, 1000, cwd=tmp_path) as process:
            wait_for_output(process, "pass 2")
            process.send_signal(signal_number)
            _, stderr = process.communicate(timeout=60)
        assert process.returncode == 1
        assert stderr.endswith(f"Stopped by {signal_number.name}.\n")
        assert "Traceback" not in stderr
        assert out.read_files() == before

    for log_message in ("pass 1", "writing the assignments"):
        with start_process(*fit, 3, "--run-id", "second", cwd=tmp_path) as process:
            wait_for_output(process, log_message)
            os.killpg(process.pid, signal.SIGKILL)
        assert out.latest == "first"
    run_process(*fit, 3, "--run-id", "second", cwd=tmp_path)
    assert out.latest == "second"
    assert len(out.read_rows()) == len(out.read_rows("first")) == 100_000


def test_concurrent_jobs_with_output_inside_input_directory(write_groups, out, tmp_path):
    write_groups(0, 10)
    fit = [*CENTROIDAL, "fit", tmp_path, "--k", 2, "--output", out]
    with ExitStack() as stack:
        processes = [stack.enter_context(start_process(*fit, cwd=tmp_path)) for _ in range(2)]
        logs = [process.communicate(timeout=600) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], logs
    assert [len(out.read_rows(run_id)) for run_id in out.runs] == [24, 24]
    assert out.latest in out.runs
    run_process(*fit, cwd=tmp_path)
    assert len(out.read_rows()) == 24


def test_view_tracks_published_runs_and_persists(write_groups, tmp_path):
    script = """if True:
        import sys
        from pyspark.sql import SparkSession
        from centroidal.job.cli import main
        spark = SparkSession.builder.enableHiveSupport().getOrCreate()
        spark.sql("create table taken (a int) using parquet")
        fit = ["fit", sys.argv[1], "--k", "2", "--output", "out[1]", "--view"]
        for flags, status in [
            ("taken", 2),
            ("nowhere.segments", 2),
            ("segments --run-id a", 0),
            ("default.segments --run-id b", 0),
            ("segments --run-id backfill --no-latest", 0),
            ("segments --run-id rejected --min-cluster-size 99", 3),
        ]:
            assert main(fit + flags.split()) == status, flags
    """
    env = create_submit_environment()
    run_process(sys.executable, "-c", script, write_groups(0, 10), cwd=tmp_path, env=env)
    refit = ["fit", "table:segments", "--features", "x", "--k", 2, "--where", "run_id = 'b'"]
    names = ["--prediction-col", "c", "--distance-col", "d", "--output", "again", "--json"]
    stdout, _ = run_process(*CENTROIDAL, *refit, *names, cwd=tmp_path)
    assert json.loads(stdout)["rows"] == 24


def test_skin_dataset_with_spark_submit(data, out, tmp_path):
    source, predictions = data / "quality/skin.csv.gz", type(out)(tmp_path / "scored")
    submit = [*SPARK_SUBMIT, "--conf", "spark.ui.enabled=false", ROOT / "jobs/fit.py"]
    flags = [source, "--k", 25, "--output", out, "--json"]
    stdout, _ = run_process(*submit, *flags, cwd=tmp_path, env=create_submit_environment())
    assert json.loads(stdout)["cost"] == pytest.approx(1.0228e8, rel=0.01)
    run_process(*CENTROIDAL, "predict", out, source, "--output", predictions, cwd=tmp_path)
    # As tables: pytest would take minutes to show how two such long lists differ.
    assert predictions.read_table().equals(out.read_table())
