"""`centroidal runs` and `centroidal promote`."""

import json
import shutil
from functools import partial
from itertools import count

import pytest

from centroidal.errors import InputError
from centroidal.job import promote, run_listing
from centroidal.job.config import PromoteRequest
from tests.job.memory_filesystem import SEMANTICS, Job, MemoryPath
from tests.job.test_interleavings import SPARK, Simulation
from tests.job.test_saved_runs import SAVED


class History(Simulation):
    """A simulation in which LATEST may move back, and may name a run that failed a gate."""

    def __init__(self, monkeypatch, semantics="posix"):
        super().__init__(monkeypatch, semantics)
        monkeypatch.setattr(run_listing, "open_path", lambda _, path: MemoryPath(self.system, path))

    def check_latest(self, summaries):
        assert self.system.files.get("out/LATEST", b"").decode() in ("", *summaries)

    def promote(self, run_id):
        promote.run_job(SPARK, PromoteRequest("out", run_id))

    def get_statuses(self):
        entries = run_listing.list_runs(self.store).entries
        return {entry["run_id"]: entry["status"] + "*" * entry["latest"] for entry in entries}


def test_rollback_survives_retries_and_a_lost_latest(monkeypatch):
    history = History(monkeypatch)
    history.publish("a")
    history.publish("b")
    history.publish("backfill", latest=False)
    history.promote("a")
    expected = {"a": "published*", "b": "rolled_back", "backfill": "backfill"}
    history.publish("b")
    assert history.get_statuses() == expected
    for name in ("LATEST", "_published"):
        (history.store.directory / name).delete()
        assert history.get_statuses() == expected
    history.promote("b")
    history.publish("a")
    assert history.get_statuses() == expected | {"a": "published", "b": "promoted*"}
    history.publish("c")
    assert history.system.files["out/LATEST"] == b"c"


def test_promoting_an_older_rejected_run_rolls_back_nothing(monkeypatch):
    history = History(monkeypatch)
    history.publish("february", gates=["Too small."])
    history.publish("march")
    for _ in range(2):
        history.promote("february")
        assert history.get_statuses() == {"february": "promoted*", "march": "published"}
    history.publish("march")
    assert history.system.files["out/LATEST"] == b"february"
    history.promote("march")
    assert history.get_statuses() == {"february": "promoted", "march": "published*"}


@pytest.mark.parametrize("semantics", SEMANTICS)
@pytest.mark.parametrize("stalled", ["promotion", "pruning"])
def test_pruning_never_deletes_the_promoted_run(monkeypatch, semantics, stalled):
    for step_count in count():
        history = History(monkeypatch, semantics)
        history.publish("old")
        history.publish("new")
        jobs = {
            "promotion": Job(partial(history.promote, "old")),
            "pruning": Job(partial(history.publish, "newest", keep=1)),
        }
        stalled_job = jobs.pop(stalled)
        for _ in range(step_count):
            stalled_job.run_step()
        was_done = stalled_job.is_done
        for job in (*jobs.values(), stalled_job):
            while not job.is_done:
                job.run_step()
            assert isinstance(job.error, InputError | OSError | None)
        assert history.violations == [], step_count
        assert history.store.find_latest_run() is not None, step_count
        if was_done:
            break


@pytest.mark.parametrize("semantics", SEMANTICS)
def test_repeating_a_killed_rollback_completes_it(monkeypatch, semantics):
    for step_count in count():
        history = History(monkeypatch, semantics)
        history.publish("a")
        history.publish("b")
        job = Job(partial(history.promote, "a"))
        for _ in range(step_count):
            job.run_step()
        if job.is_done:
            break
        job.is_killed = True
        job.run_step()
        history.promote("a")
        assert history.get_statuses() == {"a": "published*", "b": "rolled_back"}, step_count
        assert history.violations == []


def test_pruning_reads_no_more_files_as_kept_runs_accumulate(monkeypatch):
    call_counts = []
    for keep_count in (2, 12):
        history = History(monkeypatch, "object-store")
        for _ in range(keep_count + 2):
            history.system.call_count = 0
            history.publish(None, keep=keep_count)
        call_counts.append(history.system.call_count)
        assert len(history.get_statuses()) == keep_count
    assert call_counts[0] == call_counts[1]


@pytest.mark.parametrize("name", ["version-1", "version-2"])
def test_saved_run_is_listed_and_restored(fit, command, out, name):
    shutil.copytree(SAVED / name, out.path)
    saved_summary = json.loads((out.run() / "summary.json").read_text())
    assert command("runs", out, "--json").summary == [
        {key: saved_summary[key] for key in ("run_id", "finished", "k", "cost", "rows")}
        | {"status": "published", "latest": True, "failed_gates": []}
    ]
    flags = SAVED / "customers.csv", "--no-report", "--run-id", "next", "--min-cluster-size", 99
    fit(*flags, status=3)
    assert command("promote", out, "next").status == 0
    fit(*flags)  # the retry of a promoted run succeeds
    assert out.latest == "next"
    rows = [line.split() for line in command("promote", out, "first").out.splitlines()[2:]]
    assert [(row[0], row[3], row[-1]) for row in rows] == [
        ("next", "rolled_back", "36"),
        ("first", "published", "LATEST"),
    ]
    assert out.latest == "first"


def test_invalid_arguments_change_nothing(spark, command, out):
    assert "has no runs" in command("runs", out).err
    shutil.copytree(SAVED / "version-2", out.path)
    files = out.read_files()
    for arguments, message in [
        (["missing"], "no complete run"),
        (["../first"], "not a run id"),
        (["first", "--output-table", "segments"], "--view"),
    ]:
        result = command("promote", out, *arguments)
        assert (result.status, message in result.err) == (2, True), result.err
    assert out.read_files() == files
