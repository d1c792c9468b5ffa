"""The contract of the execution routes: each gives the same model and the same labels."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import DataFrame

from centroidal import KMeans
from centroidal.data.dataset import LocalDataset
from centroidal.errors import InputError
from centroidal.spark import compat, execution, readers
from centroidal.spark.columns import ColumnSelection, resolve_feature_columns
from centroidal.spark.execution import ROUTE_SETTING, ArrowSource, allows_shortcuts, plan_execution
from centroidal.spark.session import is_connect
from tests import fits

ROWS = np.random.default_rng(0).random((600, 2))
TABLE = pa.table({"x": ROWS[:, 0], "y": ROWS[:, 1]})
CLUSTER_COUNT = 4


@dataclass(frozen=True)
class RouteCase:
    """`configure(frame, monkeypatch)` forces the route, and may return another DataFrame."""

    expected_read: str
    expected_cache: str
    configure: Callable[..., DataFrame | None] = lambda frame, monkeypatch: None
    route_setting: str = "auto"


def disable_driver_collect(frame, monkeypatch):
    monkeypatch.setattr(readers, "MAX_COLLECTED_BYTES", 0)


def add_unsupported_filter(frame, monkeypatch):
    disable_driver_collect(frame, monkeypatch)
    return frame.where("sqrt(x) >= 0")


def wrap_in_arrow_source(frame, monkeypatch):
    class TableFrame(type(frame), ArrowSource):
        def open_batches(self, columns):
            table = TABLE.select(list(columns.values())).rename_columns(list(columns))
            return LocalDataset(table.to_batches(100)).persist_blocks()

    source = object.__new__(TableFrame)
    type(frame).__init__(source, compat.get_java_frame(frame), frame.sparkSession)
    return source


def hide_java_frame(frame, monkeypatch):
    """Simulate a fork whose JVM Dataset has none of the private methods."""
    java_object = compat.get_java_class(frame.sparkSession, "java.lang.Object")()
    monkeypatch.setattr(compat, "get_java_frame", lambda frame: java_object)


def hide_private_rdd_members(frame, monkeypatch):
    """Simulate a fork that has neither the temporary directory nor `RDD._reserialize`."""
    disable_driver_collect(frame, monkeypatch)
    monkeypatch.setattr(compat, "get_temp_directory", lambda context: None)
    monkeypatch.delattr("pyspark.RDD._reserialize")


def reject_persist(frame, monkeypatch):
    def raise_unsupported(self):
        raise RuntimeError("PERSIST TABLE is not supported")

    if not is_connect(frame.sparkSession):
        hide_java_frame(frame, monkeypatch)
    monkeypatch.setattr(type(frame), "persist", raise_unsupported)


ROUTE_CASES = {
    "driver": RouteCase("driver", "driver_memory"),
    "direct_parquet": RouteCase("direct_parquet", "spill_files", disable_driver_collect),
    "spark_arrow": RouteCase("spark_arrow", "spill_files", add_unsupported_filter),
    "arrow_source": RouteCase("arrow_source", "driver_memory", wrap_in_arrow_source),
    "no_shortcuts": RouteCase("spark_arrow", "rdd", route_setting="spark"),
    "no_shortcuts_arrow_source": RouteCase("spark_arrow", "rdd", wrap_in_arrow_source, "spark"),
    "fork_without_jvm_api": RouteCase("map_in_arrow", "spill_files", hide_java_frame),
    "fork_without_rdd_api": RouteCase("direct_parquet", "spill_files", hide_private_rdd_members),
    "fork_without_persist": RouteCase("map_in_arrow", "none", reject_persist),
    "connect": RouteCase("connect", "spill_files"),
    "connect_without_shortcuts": RouteCase("connect", "dataframe", route_setting="spark"),
    "connect_without_persist": RouteCase("connect", "none", reject_persist),
}


@pytest.fixture
def frame(spark, tmp_path):
    pq.write_table(TABLE, tmp_path / "rows.parquet", row_group_size=100)
    return spark.read.parquet(str(tmp_path / "rows.parquet"))


@pytest.fixture
def set_route(spark):
    yield lambda route: spark.conf.set(ROUTE_SETTING, route)
    spark.conf.unset(ROUTE_SETTING)


@pytest.mark.short
@pytest.mark.parametrize("case", ROUTE_CASES.values(), ids=ROUTE_CASES)
def test_every_route_gives_the_same_model_and_labels(
    spark, frame, case, set_route, execution_plans, monkeypatch
):
    if is_connect(spark) != (case.expected_read == "connect"):
        pytest.skip("The route does not exist for this --spark session type")
    set_route(case.route_setting)
    configured_frame = case.configure(frame, monkeypatch)
    frame = frame if configured_frame is None else configured_frame

    model = KMeans(k=CLUSTER_COUNT, inputCols=["x", "y"], scaling="none", seed=1).fit(frame)

    assert execution_plans[0].describe() == {
        "read": case.expected_read,
        "cache": case.expected_cache,
    }
    columns = TABLE.to_pydict()
    expected_fit = fits.fit_model(columns, CLUSTER_COUNT, scaling="none", seed=1)
    assert np.array_equal(model.clusterCenters(), fits.get_centers(expected_fit))
    labels = {row.x: row.prediction for row in model.transform(frame).collect()}
    assert labels == dict(
        zip(columns["x"], fits.predict_labels(expected_fit, columns), strict=True)
    )


def test_route_is_logged_once_and_unknown_until_opened(frame, caplog, monkeypatch):
    monkeypatch.setattr(execution.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(execution.logger, "propagate", False)
    plan = plan_execution(frame, ColumnSelection(resolve_feature_columns(frame, ["x"])))
    with pytest.raises(RuntimeError, match="open_batches"):
        plan.describe()
    with caplog.at_level(logging.INFO, "centroidal"), plan.open_batches():
        expected_message = "Execution route: read={read}, cache={cache}".format(**plan.describe())
    assert caplog.messages == [expected_message]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, True),
        ({ROUTE_SETTING: "auto"}, True),
        ({ROUTE_SETTING: " Spark "}, False),
        ({f"spark.{ROUTE_SETTING}": "spark"}, False),
        ({ROUTE_SETTING: "auto", f"spark.{ROUTE_SETTING}": "spark"}, True),
    ],
)
def test_allows_shortcuts_reads_the_route_setting(settings, expected):
    assert allows_shortcuts(SimpleNamespace(conf=settings)) is expected


@pytest.mark.parametrize(("value", "expected"), [("TRUE", False), ("false", True)])
def test_io_encryption_disables_spill_files(value, expected):
    spark = SimpleNamespace(conf={"spark.io.encryption.enabled": value})
    assert execution._allows_spill_files(spark) is expected


def test_fit_rejects_an_unknown_route(frame, set_route):
    set_route("direct")
    with pytest.raises(InputError, match=f"{ROUTE_SETTING} must be 'auto' or 'spark'.*'direct'"):
        KMeans(inputCols=["x"]).fit(frame)
