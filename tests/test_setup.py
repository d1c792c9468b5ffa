"""The Makefile's prerequisite checks, and the spark-submit entry points."""

import runpy

import pytest

from tests.processes import ROOT, create_environment, run_process


@pytest.mark.parametrize(
    ("program", "script", "message"),
    [
        ("python", '[ "$1" = -V ] && echo Python 3.11.2', "requires Python 3.15 or later"),
        ("java", "echo 'openjdk version \"11.0.2\"' >&2", "needs Java 17 or later"),
    ],
)
def test_unsupported_runtime_fails_before_installation(tmp_path, program, script, message):
    path = tmp_path / "bin" / program
    path.parent.mkdir()
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    variables = {"PYTHON": path} if program == "python" else {"JAVA_HOME": tmp_path}
    command = ["make", "demo", f"VENV={tmp_path}/venv"]
    _, errors = run_process(*command, cwd=ROOT, env=create_environment(**variables), status=2)
    assert message in errors.splitlines()[0]
    assert not (tmp_path / "venv").exists()


@pytest.mark.parametrize("command", ["fit", "predict"])
def test_job_script_raises_system_exit_only_on_failure(monkeypatch, command):
    script = str(ROOT / f"jobs/{command}.py")
    monkeypatch.setattr("centroidal.job.cli.main", lambda arguments: 0)
    assert runpy.run_path(script, run_name="__main__")["exit_status"] == 0
    monkeypatch.setattr("centroidal.job.cli.main", lambda arguments: 3)
    with pytest.raises(SystemExit, match="3"):
        runpy.run_path(script, run_name="__main__")
