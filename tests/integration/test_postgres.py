"""Exported SQL, run in a PostgreSQL server that the test starts on the loopback interface."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.sql_cases import CASES

_COLUMN_TYPES = {
    "double": "float8",
    "int32": "int",
    "int64": "bigint",
    "string": "text",
    "bool": "boolean",
    "date32[day]": "date",
    "timestamp[us]": "timestamp",
    "timestamp[us, tz=UTC]": "timestamptz",
    "list<item: float>": "real[]",
    "list<item: double>": "float8[]",
}


@pytest.fixture(scope="module")
def run_script():
    """Start a server, and yield a function that returns the output lines of a SQL script."""
    installations = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not installations:
        pytest.fail("PostgreSQL is not installed. Install Debian's postgresql package.")
    programs = installations[-1].parent
    user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
    environment = {"LANG": "C.UTF-8", "PGTZ": "America/New_York", "PGCLIENTENCODING": "UTF8"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_program(name, *arguments, script=None):
            result = subprocess.run(
                [programs / name, *arguments],
                input=script,
                capture_output=True,
                text=True,
                cwd=directory,
                env=environment,
                user=user,
                timeout=300,
            )
            assert result.returncode == 0, result.stderr[:2000]
            return result.stdout.splitlines()

        run_program("initdb", "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -k {directory} -F"
        run_program("pg_ctl", "start", "-w", "-D", "data", "-l", "server.log", "-o", options)
        client_flags = ["-h", "127.0.0.1", "-p", port, "-U", "test", "-d", "postgres", "-XqAt"]
        try:
            yield lambda script: run_program(
                "psql", *client_flags, "-v", "ON_ERROR_STOP=1", script=script
            )
        finally:
            run_program("pg_ctl", "stop", "-w", "-D", "data", "-m", "immediate")


def format_literal(value):
    if value is None:
        return "NULL"
    if isinstance(value, list):
        value = "{" + ",".join("NULL" if item is None else str(item) for item in value) + "}"
    return "'" + str(value).replace("'", "''") + "'"


@pytest.mark.parametrize("name", CASES)
def test_labels_equal_the_model(run_script, name):
    case = CASES[name]
    columns = ", ".join(
        f'"{item.name.replace('"', '""')}" {_COLUMN_TYPES[str(item.type)]}'
        for item in case.table.schema
    )
    rows = ", ".join(
        f"({', '.join(map(format_literal, row.values()))})" for row in case.table.to_pylist()
    )
    lines = run_script(
        f"CREATE TEMPORARY TABLE rows ({columns}); INSERT INTO rows VALUES {rows};"
        f" SELECT {case.get_sql('postgres')} FROM rows ORDER BY row_index;"
    )
    assert [int(line) if line else None for line in lines] == case.get_expected_labels()
