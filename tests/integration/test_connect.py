"""Reading files and running the commands through a Spark Connect server."""

import gzip
import json
import zipfile

from pyarrow import fs

from centroidal.errors import InputError
from centroidal.io import connect_filesystem
from centroidal.io.arrow_path import ArrowPath
from centroidal.io.listing import FileListing
from centroidal.job.cli import connect_session
from centroidal.job.cli.connect_session import open_connect_session
from tests.integration.servers import find_free_ports
from tests.processes import CENTROIDAL, create_environment, run_process


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def describe_listing(spark, source):
    try:
        listing = FileListing(spark, source)
    except InputError as error:
        return str(error)
    first_bytes = listing.read_first_bytes(listing.files[-1], 500)
    return listing.files, listing.empty_files, listing.has_streaming_log, first_bytes


def test_listing_equals_that_of_classic_spark(spark, remote, tmp_path, monkeypatch):
    monkeypatch.setattr(connect_filesystem, "_MAX_BINARY_READ_BYTES", 10)
    lines = b"x\r\n" + b"1\r\n" * 300
    log_entry = {"path": f"file:{tmp_path}/stream/a.csv", "size": len(lines), "action": "add"}
    log_entry |= {"isDir": False, "modificationTime": 0, "blockReplication": 1, "blockSize": 1}
    write_files(
        tmp_path,
        {
            "a [1]%/day=1/a.csv": b"x\n1",
            "a [1]%/day=1/empty.csv": b"",
            "a [1]%/day=2/b c.csv": lines,
            "a [1]%/_hidden/c.csv": lines,
            "zipped/a.csv.gz": gzip.compress(lines),
            "stream/a.csv": lines,
            "stream/_spark_metadata/0": f"v1\n{json.dumps(log_entry)}".encode(),
            "lake/t/day=1/a.csv": lines,
            "lake/t/_delta_log/0.json": b"{}",
        },
    )
    names = ["a [1]%", "a*/day=1", "zipped/a.csv.gz", "stream", "lake", "lake/t/day=1", "missing"]
    sources = [f"{tmp_path}/{name}" for name in names]
    expected = [describe_listing(spark, source) for source in sources]
    assert [isinstance(item, str) for item in expected] == [False] * 4 + [True] * 3
    with open_connect_session(remote) as session:
        assert [describe_listing(session, source) for source in sources] == expected


def test_command_line_filters_text_from_a_relative_path(remote, out, tmp_path):
    rows = b'id,x,zip\n1,0.5,02134\n2,"1",02134\n3,9,02134\n4,31.5,02134\n5,2,2134\n'
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        archive.writestr("day=1/a.csv", rows)
        archive.writestr("day=2/a.csv", rows)
    where = "--where", "day = 2 AND x < 30 AND zip = '02134'"
    fit = "fit", "rows.zip", *where, "--features", "x", "--k", 2, "--output", "out", "--json"
    env = create_environment(SPARK_REMOTE=remote)
    stdout, _ = run_process(*CENTROIDAL, *fit, "--no-report", cwd=tmp_path, env=env)
    assert json.loads(stdout)["route"]["read"] == "connect"
    assert [(row["id"], row["cluster"]) for row in out.read_rows()] == [
        ("1", 0),
        ("2", 0),
        ("3", 1),
    ]


def test_output_that_only_the_client_sees_is_refused(remote, command, tmp_path, monkeypatch):
    client_disk = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    output = ArrowPath(client_disk, "file:", "/absent-on-the-server")
    monkeypatch.setattr(ArrowPath, "from_uri", lambda uri: output)
    monkeypatch.setattr(ArrowPath, "to_local_path", lambda path: None)
    result = command("fit", "rows.csv", "--output", output, "--remote", remote)
    assert (result.status, "does not see" in result.err) == (2, True), result.err


def test_unreachable_server_fails_without_printing_its_token(command, out, monkeypatch):
    monkeypatch.setattr(connect_session, "CONNECT_TIMEOUT_SECONDS", 0.2)
    [port] = find_free_ports(1)
    result = command("runs", out, "--remote", f"sc://127.0.0.1:{port}/;token=hunter22", "--verbose")
    assert (result.status, "No Spark Connect server" in result.err) == (1, True)
    assert "hunter22" not in result.err
