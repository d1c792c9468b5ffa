"""Seeded interleavings of attempts, stalls, kills, backfills and pruning, without Spark."""

import json
import random
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest

from centroidal.errors import InputError
from centroidal.job import publishing
from centroidal.job.config import Destination
from centroidal.job.run_store import records
from centroidal.job.run_store.attempts import AttemptFencedError
from centroidal.job.run_store.runs import RunStore
from centroidal.job.summary import FitSummary
from tests.job.memory_filesystem import SEMANTICS, Job, JobKilled, MemoryFileSystem, MemoryPath

SPARK = SimpleNamespace(version="0")
ROWS = ["0", "1", "2"]


class Simulation:
    """Each job writes one file per row and one new cluster. Invariants hold after every change."""

    def __init__(self, monkeypatch, semantics, seed=0):
        self.random = random.Random(seed)
        self.system = MemoryFileSystem(semantics)
        self.system.on_change = self.check_invariants
        self.store = RunStore(MemoryPath(self.system, "out"))
        self.newest_published = ""
        self.id_owners = {}
        self.violations = []
        self.now = datetime(2027, 1, 1, tzinfo=UTC)
        self._writers = count()
        monkeypatch.setattr(publishing, "open_path", lambda _, path: MemoryPath(self.system, path))
        monkeypatch.setattr(publishing, "unwrap_executor_errors", nullcontext)
        monkeypatch.setattr(records, "datetime", SimpleNamespace(now=self.advance_clock))
        monkeypatch.setattr(records, "uuid", SimpleNamespace(uuid4=self.create_uuid))

    def advance_clock(self, zone):
        self.now += timedelta(milliseconds=50)
        return self.now

    def create_uuid(self):
        return SimpleNamespace(hex=self.random.randbytes(16).hex())

    def publish(self, run_id, latest=True, keep=None, gates=()):
        writer = next(self._writers)

        def write(attempt, store):
            while not attempt.reserve_cluster_ids(start := store.get_next_cluster_id(), start + 1):
                pass
            directory = attempt.get_path("assignments")
            for row in ROWS:
                (directory / f"part-{row}-{writer}").write_bytes(row.encode())
            attempt.get_path("centers.csv").write_bytes(str(writer).encode())
            return FitSummary(
                settings={"writer": writer}, clusters=[{"id": start}], failed_gates=list(gates)
            )

        destination = Destination("out", "parquet", run_id, False, latest, keep, None)
        return publishing.publish_run(SPARK, destination, "fit", write)

    def check_invariants(self):
        try:
            summaries = {
                path.split("/")[2]: json.loads(content)
                for path, content in self.system.files.items()
                if path.startswith("out/runs/") and path.endswith("/summary.json")
            }
            for summary in summaries.values():
                self.check_run(summary)
            self.check_latest(summaries)
        except AssertionError as error:  # raising would run the job's cleanup
            self.violations.append(error)

    def check_run(self, summary):
        directory, writer = f"out/runs/{summary['run_id']}", summary["settings"]["writer"]
        files = self.system.find_files(f"{directory}/assignments")
        assert files == [f"part-{row}-{writer}" for row in ROWS]
        assert self.system.files.get(f"{directory}/centers.csv") == str(writer).encode()
        assert self.id_owners.setdefault(summary["clusters"][0]["id"], writer) == writer

    def check_latest(self, summaries):
        if "out/LATEST" not in self.system.files:
            assert not self.newest_published or self.system.semantics == "delete-then-rename"
            return
        run_id = self.system.files["out/LATEST"].decode()
        assert run_id in summaries
        summary = summaries[run_id]
        assert not summary["backfill"]
        assert not summary["failed_gates"]
        if self.system.semantics != "object-store":  # where a late write cannot be fenced
            assert summary["finished"] >= self.newest_published
        self.newest_published = max(self.newest_published, summary["finished"])

    def run_random_jobs(self):
        choose = self.random.choice
        jobs = []
        for _ in range(8):
            options = {"latest": choose([True, True, False]), "keep": choose([None, 1, 1])}
            options["gates"] = choose([[], [], [], [], ["Too small."]])
            jobs.append(Job(partial(self.publish, choose(["a", "a", "b", "c", None]), **options)))
        while running := [job for job in jobs if not job.is_done]:
            job = choose(running[: choose([2, 4, 8])])
            for _ in range(self.random.randint(1, choose([3, 30, 150]))):
                if not job.is_done:
                    job.run_step()
            job.is_killed |= self.random.random() < 0.05
        return [job.error for job in jobs if job.error is not None]


@pytest.mark.parametrize("semantics", SEMANTICS)
def test_latest_names_a_complete_run_under_any_interleaving(monkeypatch, semantics):
    for seed in range(60):
        simulation = Simulation(monkeypatch, semantics, seed)
        errors = simulation.run_random_jobs()
        assert [
            error for error in errors if not isinstance(error, JobKilled | AttemptFencedError)
        ] == [], seed
        if simulation.newest_published:
            assert simulation.store.find_latest_run().finish_time >= simulation.newest_published, (
                seed
            )
        simulation.now += timedelta(days=8)
        simulation.publish("last", keep=1)
        assert simulation.violations == [], seed
        assert simulation.system.files["out/LATEST"] == b"last", seed
        assert simulation.system.find_files("out/_attempts") == [], seed


@pytest.mark.parametrize("semantics", SEMANTICS)
def test_job_stalled_at_each_call_is_retried_and_superseded(monkeypatch, semantics):
    for step_count in count():
        simulation = Simulation(monkeypatch, semantics)
        simulation.publish("old")
        job = Job(partial(simulation.publish, "a", keep=1))
        for _ in range(step_count):
            job.run_step()
        if job.is_done:
            break
        assert simulation.store.find_latest_id() in ("old", "a")
        assert simulation.publish("a").id == "a"
        assert simulation.system.files["out/LATEST"] == b"a"
        simulation.publish("b", keep=1)
        recreated = simulation.publish("old")  # the stalled job may still be deleting it
        while not job.is_done:
            job.run_step()
        assert not isinstance(job.error, InputError)
        assert simulation.violations == [], step_count
        assert simulation.store.find_latest_run().finish_time >= recreated.finish_time


@pytest.mark.parametrize("latest", [False, True])
def test_call_count_does_not_grow_with_earlier_runs(monkeypatch, latest):
    simulation = Simulation(monkeypatch, "object-store")
    call_counts = []
    for _ in range(20):
        simulation.system.call_count = 0
        simulation.publish(None, latest=latest)
        call_counts.append(simulation.system.call_count)
    assert call_counts[-1] == call_counts[2]
