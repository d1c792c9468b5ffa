from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from centroidal.io.filesystem import HadoopPath

pytestmark = pytest.mark.short


def test_write_list_and_delete(spark, tmp_path):
    root = HadoopPath(spark, str(tmp_path / "a b%20é"))
    assert not root.exists()
    assert root.list_children() == []

    (root / "deep" / "one").write_bytes(bytes(range(256)))
    (root / "empty").write_bytes(b"")

    assert (tmp_path / "a b%20é/deep/one").read_bytes() == bytes(range(256))
    assert (root / "deep/one").read_bytes() == bytes(range(256))
    assert (root / "empty").read_bytes() == b""
    listed = [(child.name, child.is_dir()) for child in root.list_children()]
    assert listed == [("deep", True), ("empty", False)]
    assert str(root.absolute()) == f"file:{tmp_path}/a b%20é"

    root.delete()
    root.delete()
    assert list(tmp_path.iterdir()) == []


def test_overwrite_removes_the_stale_checksum(spark, tmp_path):
    spark.sql("select 'old'").write.text(str(tmp_path / "out"))
    [part] = (tmp_path / "out").glob("part-*")
    HadoopPath(spark, str(part)).write_bytes(b"new\n")
    assert spark.read.text(str(part)).first().value == "new"


def test_concurrent_writes_are_atomic(spark, tmp_path):
    path = HadoopPath(spark, str(tmp_path / "file"))
    contents = [b"a" * 50_000, b"b" * 70_000]
    path.write_bytes(contents[0])
    observed_contents = set()
    with ThreadPoolExecutor() as pool:
        writes = [pool.submit(path.write_bytes, data) for data in contents * 3]
        while not observed_contents or not all(write.done() for write in writes):
            observed_contents.add((tmp_path / "file").read_bytes())
    assert [write.result() for write in writes] == [None] * 6
    assert observed_contents <= set(contents)
    assert [entry.name for entry in tmp_path.iterdir()] == ["file"]


def test_overwrite_when_rename_does_not_replace_as_on_hdfs(spark, tmp_path, monkeypatch):
    path = HadoopPath(spark, str(tmp_path / "file"))
    path.write_bytes(b"old")
    file_system = path._raw_file_system
    non_overwriting = SimpleNamespace(
        create=file_system.create, delete=file_system.delete, rename=lambda *_: False
    )
    monkeypatch.setattr(HadoopPath, "_raw_file_system", non_overwriting)
    path.write_bytes(b"new")
    assert {entry.name: entry.read_bytes() for entry in tmp_path.iterdir()} == {"file": b"new"}
