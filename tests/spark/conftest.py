"""Fixtures for the tests of the execution routes."""

import pytest

from centroidal.spark.execution import ExecutionPlan


@pytest.fixture
def execution_plans(monkeypatch):
    """A list that receives every `ExecutionPlan` that the test opens."""
    plans = []
    open_batches = ExecutionPlan.open_batches

    def record_and_open(plan, *args):
        plans.append(plan)
        return open_batches(plan, *args)

    monkeypatch.setattr(ExecutionPlan, "open_batches", record_and_open)
    return plans
