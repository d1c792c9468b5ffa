"""Publishing rules, with runs that contain two small files instead of a model."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from centroidal.errors import InputError
from centroidal.io.filesystem import HadoopPath
from centroidal.job.config import Destination
from centroidal.job.publishing import publish_run
from centroidal.job.summary import FitSummary

pytestmark = pytest.mark.short


@pytest.fixture
def run_job(spark, out):
    def run(run_id=None, *, on_write=lambda: None, gates=(), command="fit", **overrides):
        def write(attempt, store):
            attempt.get_path("centers.csv").write_bytes(b"first")
            on_write()
            attempt.get_path("report.html").write_bytes(b"second")
            return FitSummary(failed_gates=list(gates))

        defaults = {"force": False, "update_latest": True, "keep_count": None, "view": None}
        destination = Destination(str(out), "parquet", run_id, **defaults | overrides)
        return publish_run(spark, destination, command, write)

    return run


def raise_disk_full():
    raise OSError("No space left on device")


def test_retry_does_not_modify_complete_run(run_job, out):
    first = run_job("a")
    before = out.read_files()
    assert run_job("a", on_write=raise_disk_full).summary == first.summary
    assert out.read_files() == before


def test_retry_publishes_run_after_crash_before_latest_update(run_job, out):
    run_job("a")
    run_job("b")
    (out.path / "LATEST").write_text("a\n")
    run_job("b", on_write=raise_disk_full)
    assert out.latest == "b"


def test_retry_does_not_publish_old_backfill_or_rejected_run(run_job, out):
    run_job("old")
    run_job("new")
    run_job("backfill", update_latest=False)
    run_job("rejected", gates=["Too small."])
    for run_id in ("old", "backfill", "rejected"):
        run_job(run_id, on_write=raise_disk_full)
        assert out.latest == "new"


def test_force_writes_new_run_and_keeps_original(run_job, out):
    run_job("a")
    before = (out.run("a") / "summary.json").read_bytes()
    forced = run_job("a", force=True)
    assert out.runs == ["a", forced.id]
    assert out.latest == forced.id
    assert (out.run("a") / "summary.json").read_bytes() == before


def test_incomplete_run_is_replaced_unless_it_has_unknown_files(run_job, out):
    (out.run("a") / "assignments").mkdir(parents=True)
    run_job("a")
    assert not (out.run("a") / "assignments").exists()
    out.run("b").mkdir()
    (out.run("b") / "notes.txt").write_text("manual")
    with pytest.raises(InputError, match=r"unexpected entry 'notes\.txt'"):
        run_job("b")
    assert (out.run("b") / "notes.txt").read_text() == "manual"


def test_failed_first_run_removes_output_directory(run_job, out):
    with pytest.raises(OSError, match="No space"):
        run_job(on_write=raise_disk_full)
    assert not out.path.exists()


@pytest.mark.parametrize("failing_file", ["_attempt.json", "report.html", "summary.json", "LATEST"])
def test_full_disk_leaves_latest_valid_and_retry_succeeds(run_job, out, monkeypatch, failing_file):
    run_job("a")
    write_stream = HadoopPath._write_stream

    def write_half(self, path, data):
        write_stream(
            self, path, data[: len(data) // 2] if self.name.endswith(failing_file) else data
        )
        if self.name.endswith(failing_file):
            raise_disk_full()

    with monkeypatch.context() as patch:
        patch.setattr(HadoopPath, "_write_stream", write_half)
        with pytest.raises(OSError, match="No space"):
            run_job("b")
    assert out.latest == "a"
    run_job("b")
    assert json.loads((out.run() / "summary.json").read_text())["run_id"] == "b"


def test_concurrent_runs_both_complete(run_job, out):
    barrier = Barrier(2, timeout=60)
    with ThreadPoolExecutor() as pool:
        ids = list(pool.map(lambda _: run_job(on_write=barrier.wait, keep_count=1).id, range(2)))
    assert out.runs == sorted(ids)
    assert out.latest in ids
    assert all((out.run(run_id) / "summary.json").exists() for run_id in ids)


def test_fenced_attempt_fails(run_job, out):
    with pytest.raises(OSError, match="taken over"):
        run_job("a", on_write=lambda: run_job("a"))
    assert out.latest == "a"
    assert (out.run() / "report.html").read_text() == "second"


def test_keep_deletes_only_old_runs_written_by_jobs(run_job, out):
    run_job("z-oldest")
    shutil.copytree(out.run("z-oldest"), out.run("copy"))
    out.run("manual").mkdir()
    for name, started in (("abandoned", "2001-01-01"), ("active", "9999-01-01")):
        out.run(name).mkdir()
        (out.run(name) / "_attempt.json").write_text(json.dumps({"started": started}))
    run_job("latest")
    run_job("backfill", update_latest=False)
    run_job("newest", update_latest=False, keep_count=1)
    assert out.runs == ["active", "copy", "latest", "manual", "newest"]


def test_predict_rejects_output_directory_of_fit(run_job):
    run_job()
    with pytest.raises(InputError, match="separate --output"):
        run_job(command="predict")


def test_output_that_is_a_file_is_rejected(run_job, out):
    out.path.write_text("manual")
    with pytest.raises(InputError, match="is a file"):
        run_job()
    assert out.path.read_text() == "manual"


def test_view_is_rejected_with_in_memory_catalog(run_job, out):
    with pytest.raises(InputError, match="catalogImplementation=hive"):
        run_job(view="segments", on_write=raise_disk_full)
    assert not out.path.exists()
