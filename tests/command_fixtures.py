"""Runs the command line in this process, on the shared session."""

import json
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from centroidal.job.cli import main


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def summary(self):
        assert self.out, self.err
        return json.loads(self.out)


@dataclass
class OutputDirectory:
    """An --output directory, as a downstream job reads it."""

    path: Path

    def __fspath__(self):
        return str(self.path)

    def __str__(self):
        return str(self.path)

    @property
    def latest(self):
        return (self.path / "LATEST").read_text()

    @property
    def runs(self):
        return sorted(run.name for run in (self.path / "runs").iterdir())

    def run(self, run_id=None):
        return self.path / "runs" / (run_id or self.latest)

    def read_table(self, run_id=None):
        return pq.read_table(self.run(run_id) / "assignments")

    def read_rows(self, run_id=None):
        return self.read_table(run_id).to_pylist()

    def read_files(self):
        return {file: file.read_bytes() for file in self.path.rglob("*") if file.is_file()}


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return CommandResult(status, *capsys.readouterr())

    return run


@pytest.fixture
def out(tmp_path):
    return OutputDirectory(tmp_path / "out")


@pytest.fixture
def fit(spark, command, out):
    def run(source, *flags, status=0):
        result = command("fit", source, "--output", out, "--json", *flags)
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture
def write_groups(tmp_path):
    """Return a function that writes a CSV with one compact group per x value, largest first."""

    def write(*x_values, name="groups.csv"):
        rows = [
            (x_value + step / 100, step % 2 / 100)
            for index, x_value in enumerate(x_values)
            for step in range(index - 6, 7 - index)
        ]
        lines = [f"{number:04},{x},{y}\n" for number, (x, y) in enumerate(rows, 1)]
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("id,x,y\n" + "".join(lines))
        return path

    return write
