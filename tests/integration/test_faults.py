"""Killed drivers, concurrent jobs and outages, on real stores."""

import os
import re
import signal
import threading
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from py4j.protocol import Py4JJavaError

from centroidal.io.filesystem import HadoopPath
from centroidal.io.output_table import OutputTable
from centroidal.job import inputs, publishing
from centroidal.job.cli import main
from centroidal.job.config import Destination
from centroidal.job.run_store.runs import RunStore
from centroidal.job.summary import FitSummary
from tests.integration.servers import wait_until
from tests.integration.stores import FEATURE_FLAGS, get_expected_assignments

ON_EACH_STORE = pytest.mark.parametrize("store", ["s3", "hdfs"], indirect=True)


def publish_label(store, run_id, **options):
    """Publish a run without a fit. Its assignments are two files, of one row with the run's id."""

    def write_files(attempt, _):
        attempt.reserve_cluster_ids(None, 1)
        for index in range(2):
            sink = pa.BufferOutputStream()
            pq.write_table(pa.table({"label": [run_id]}), sink)
            path = attempt.get_path("assignments") / f"part-{index}.parquet"
            path.write_bytes(sink.getvalue().to_pybytes())
        return FitSummary()

    options = {"force": False, "update_latest": True, "keep_count": None, "view": None} | options
    destination = Destination(store.output, "parquet", run_id, **options)
    return publishing.publish_run(store.spark, destination, "fit", write_files)


def read_labels(store):
    directory = store.get_path(f"out/runs/{store.read_latest()}/assignments")
    contents = [(directory / name).read_bytes() for name in directory.list_files()]
    return [pq.read_table(pa.BufferReader(content))["label"][0].as_py() for content in contents]


def run_until_killed(spark, function, steps, step_count):
    """Fork a driver that gets SIGKILL after `step_count` calls of `steps`; return if it did.

    The fork shares this process's JVM, which would take longer to start than all the steps.
    """
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid:
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert exit_code in (0, -signal.SIGKILL)
        return exit_code != 0
    try:
        client = spark.sparkContext._gateway._gateway_client
        inherited_connection = client.thread_connection  # noqa: F841 (closed if it is collected)
        client.thread_connection = threading.local()
        counter = count(1)

        def kill_after(step):
            def run_step(*arguments):
                has_effect = step.__name__ != "delete" or arguments[0].exists()
                result = step(*arguments)
                if has_effect and next(counter) == step_count:
                    os.kill(os.getpid(), signal.SIGKILL)
                return result

            return run_step

        for owner, name in steps:
            setattr(owner, name, kill_after(getattr(owner, name)))
        function()
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


@ON_EACH_STORE
def test_driver_killed_after_each_change_leaves_one_complete_run(store):
    steps = [(HadoopPath, name) for name in ("write_bytes", "move_files", "replace", "delete")]
    published_ids = []
    publish_label(store, "0")
    for step_count in count(1):
        old_id, new_id = str(step_count - 1), str(step_count)
        publish = partial(publish_label, store, new_id)
        if not run_until_killed(store.spark, publish, steps, step_count):
            break
        assert read_labels(store) in ([old_id] * 2, [new_id] * 2), step_count
        published_ids.append(store.read_latest() == new_id)
        publish()
        assert read_labels(store) == [new_id] * 2
    assert set(published_ids) == {False, True}


def test_driver_killed_around_the_table_commit_and_the_view_switch(spark, store):
    names = {"view": "sales.killed_view", "output_table": "sales.killed_table"}
    steps = [
        (publishing.Attempt, "commit"),
        (OutputTable, "replace_run"),
        (publishing, "switch_view"),
    ]

    def read_readers():
        spark.catalog.refreshTable(names["output_table"])
        table, view = (spark.table(names[key]).collect() for key in ("output_table", "view"))
        assert all(row.label == row.run_id for row in table + view)
        assert set(Counter(table).values()) == set(Counter(view).values()) == {2}
        return max(row.run_id for row in table), view[0].run_id, store.read_latest()

    publish_label(store, "0", **names)
    for step_count, expected in enumerate([("0", "0", "0"), ("2", "1", "1"), ("3", "3", "2")], 1):
        publish = partial(publish_label, store, str(step_count), **names)
        assert run_until_killed(spark, publish, steps, step_count)
        assert read_readers() == expected
        publish()
    assert read_readers() == ("3", "3", "3")


@ON_EACH_STORE
def test_concurrent_fits_both_complete_with_different_new_ids(store, monkeypatch):
    store.fit(store.write_groups("first", 0, 10), *FEATURE_FLAGS, "--k", 2)
    sources = [store.write_groups(f"x{x_value}", 0, 10, x_value) for x_value in (50, -50)]
    barrier = threading.Barrier(2, timeout=300)
    commit = publishing.Attempt.commit

    def commit_together(attempt, summary):
        barrier.wait()
        return commit(attempt, summary)

    def run_fit(source):
        return main(["fit", source, "--k", "3", "--no-report", "--output", store.output])

    monkeypatch.setattr(publishing.Attempt, "commit", commit_together)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run_fit, sources)) == [0, 0]
    newest, other, _ = RunStore(store.get_path("out")).list_runs()
    new_ids = [run.summary.drift["new_ids"][0] for run in (newest, other)]
    assert new_ids[0] != new_ids[1]
    assert store.read_latest() == newest.id
    assert store.read_assignments() == get_expected_assignments(0, 1, new_ids[0])


@ON_EACH_STORE
def test_short_outage_during_the_commit_loses_no_row(store, monkeypatch):
    publish_label(store, "old")
    move_files = HadoopPath.move_files
    refused_count = store.proxy.refused_count

    def end_outage():
        wait_until(lambda: store.proxy.refused_count >= refused_count + 2)
        store.proxy.end_outage()

    def move_during_outage(path, names, target):
        if len(names) > 1:
            store.proxy.begin_outage()
            threading.Thread(target=end_outage, daemon=True).start()
        move_files(path, names, target)

    with monkeypatch.context() as patch, suppress(Py4JJavaError):  # only S3A retries by default
        patch.setattr(HadoopPath, "move_files", move_during_outage)
        publish_label(store, "new")
    store.proxy.end_outage()
    assert store.proxy.refused_count > refused_count
    assert read_labels(store) in (["old"] * 2, ["new"] * 2)
    publish_label(store, "new")
    assert read_labels(store) == ["new"] * 2


@ON_EACH_STORE
def test_lasting_outage_is_not_blamed_on_the_input(store, monkeypatch):
    source = store.write_groups("rows", 0, 10)
    store.fit(source, *FEATURE_FLAGS, "--k", 2, "--run-id", "old")
    read_table = inputs.read_table

    def read_during_outage(*arguments, **options):
        store.proxy.begin_outage()
        return read_table(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(inputs, "read_table", read_during_outage)
        store.fit(source, "--run-id", "new", status=1)  # a scheduler retries 1, and not 2
    store.proxy.end_outage()
    assert store.read_latest() == "old"
    store.fit(source, "--run-id", "new")
    assert (store.read_latest(), store.read_assignments()) == (
        "new",
        get_expected_assignments(0, 1),
    )


def test_s3_requests_do_not_grow_with_earlier_runs(store):
    request_counts = []
    for index in range(7):
        store.proxy.requests.clear()
        run_id = f"run-{index}"
        publish_label(store, run_id, keep_count=5)
        # S3A's checks for empty directories vary with the order of a run's own parallel moves.
        own_paths = re.compile(f"_attempts|{run_id}")
        request_counts.append(sum(not own_paths.search(path) for _, path in store.proxy.requests))
    assert request_counts[1] == request_counts[4] > 0
    assert request_counts[5] == request_counts[6]  # these also delete one run each
