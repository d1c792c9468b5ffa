"""Fallbacks for forks that lack private Spark API. test_execution.py fits through them."""

import subprocess
import sys
from types import SimpleNamespace

import pyarrow as pa
import pytest
from py4j.protocol import Py4JError, Py4JNetworkError

from centroidal.spark import compat
from centroidal.spark.session import use_driver_interpreter


def test_import_does_not_load_pyspark():
    script = "import sys, centroidal.spark.compat; assert not {'pyspark', 'py4j'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "error",
    [
        AttributeError("_jdf"),
        Py4JError("py4j.Py4JException: Method toArrowBatchRdd([]) does not exist"),
        Py4JError("py4j.security.Py4JSecurityException: Method is not whitelisted"),
    ],
)
def test_missing_member_errors_are_suppressed(error):
    with compat.suppress_missing_api():
        raise error


@pytest.mark.parametrize(
    "error",
    [ValueError("bad row"), Py4JError("Answer is empty"), Py4JNetworkError("does not exist")],
)
def test_other_errors_propagate(error):
    with pytest.raises(type(error)), compat.suppress_missing_api():
        raise error


def test_collect_falls_back_to_public_to_arrow():
    table = pa.table({"x": [1.0, 2.0]})
    frame = SimpleNamespace(toArrow=lambda: table)
    assert compat.collect_arrow_batches(frame) == table.to_batches()


def test_unavailable_size_estimate_is_treated_as_large():
    assert compat.estimate_size_bytes(SimpleNamespace()) == sys.maxsize


def test_context_without_private_members_is_not_modified(monkeypatch):
    monkeypatch.delenv("PYSPARK_PYTHON")
    context = SimpleNamespace(master="local[2]")
    compat.clear_pending_broadcasts(context)
    assert compat.get_temp_directory(context) is None
    with use_driver_interpreter(SimpleNamespace(sparkContext=context)):
        assert vars(context) == {"master": "local[2]"}


def test_tcp_quickack_is_ignored_outside_a_python_worker():
    compat.enable_tcp_quickack()
