"""Stop signals, and the state of the session after an interrupt."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from centroidal.job.cli.signals import SignalInterrupt, stop_on_signals
from centroidal.spark.rdd_dataset import RddDataset


def test_error_during_unwinding_does_not_mask_signal():
    def fail_after_signal():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            raise ConnectionError

    with pytest.raises(SignalInterrupt, match="SIGTERM"), stop_on_signals():
        fail_after_signal()
    with pytest.raises(ConnectionError), stop_on_signals():
        raise ConnectionError


@pytest.mark.short
def test_interrupt_during_pickling_does_not_affect_next_job(spark):
    class Interrupting:
        def __reduce__(self):
            raise KeyboardInterrupt

    rdd = spark.sparkContext.parallelize([1], 1)
    with pytest.raises(KeyboardInterrupt):
        RddDataset(rdd, (Interrupting(),)).aggregate_blocks([], "pass")
    assert rdd.map(str).collect() == ["1"]


@pytest.mark.short
def test_thread_without_active_session_reuses_running_session(fit, write_groups):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fit, write_groups(0, 10), "--k", 2).result().summary["rows"] == 24
