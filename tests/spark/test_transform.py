"""The query plans of `transform`, which all give the same rows."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from centroidal import KMeans
from centroidal.spark import compat, transform
from centroidal.spark.catalyst import iterate_seq
from centroidal.spark.execution import ROUTE_SETTING
from centroidal.spark.native_assembler import replace_assembler
from centroidal.spark.session import is_connect

NAMES = ["a", "b", "c", "d", "e"]


@pytest.fixture(params=[False, True], ids=["small", "large"])
def is_large(request, monkeypatch):
    monkeypatch.setattr(transform, "MIN_NATIVE_BYTES", 0 if request.param else float("inf"))
    return request.param


@pytest.fixture
def require_compiled_code(spark, monkeypatch):
    """Treat every input as large, and make Spark fail on generated code that does not compile."""
    monkeypatch.setattr(transform, "MIN_NATIVE_BYTES", 0)
    spark.conf.set("spark.sql.codegen.fallback", "false")
    yield
    spark.conf.unset("spark.sql.codegen.fallback")


@pytest.fixture
def grid_frame(spark, tmp_path):
    """Rows on a coarse grid, so that ties and zeros are common, followed by invalid values."""
    values = np.random.default_rng(0).choice([-0.0, 0.0, 0.0, 1.0, 2.0], (400, len(NAMES)))
    values[-4:, 0] = [np.nan, np.inf, -1e101, 1e100]
    columns = dict(zip(NAMES, values.T, strict=True))
    columns |= {
        "b": pa.array(values[:, 1].astype(np.int32), mask=np.arange(400) == 395),
        "c": (values[:, 2] / 10).astype(np.float32),
    }
    pq.write_table(pa.table(columns | {"id": range(400)}), tmp_path / "grid.parquet")
    return spark.read.parquet(str(tmp_path / "grid.parquet"))


def assemble_columns(frame, handle_invalid="keep"):
    assembler = VectorAssembler(inputCols=NAMES, outputCol="features", handleInvalid=handle_invalid)
    return assembler.transform(frame)


def collect_text(frame):
    """Return the rows as text, in which NaN equals NaN, and -0 differs from 0."""
    return sorted(map(repr, frame.collect()))


@pytest.mark.short
@pytest.mark.usefixtures("require_compiled_code")
@pytest.mark.parametrize(
    ("column_kind", "scaling"), [("plain", "standard"), ("array", "none"), ("vector", "none")]
)
def test_native_prediction_equals_the_udf(spark, grid_frame, column_kind, scaling, capsys):
    frame, params = grid_frame, {}
    if column_kind == "plain":
        params = {"inputCols": NAMES}
    elif column_kind == "array":
        array = F.array(*NAMES)
        lengths = F.when(F.col("id") > 390, F.col("id") % 4 + 3).otherwise(len(NAMES))
        frame = frame.withColumn("features", F.when(F.col("id") != 389, F.slice(array, 1, lengths)))
    else:
        frame = assemble_columns(frame)
    centers = np.random.default_rng(1).permutation(2 * np.eye(len(NAMES)))
    estimator = KMeans(initialCenters=centers, maxIter=0, scaling=scaling, **params)
    model = estimator.fit(frame.where("id < 380")).withIdOffset(3)
    predictions = model.transform(frame)
    predictions.explain()
    assert "EvalPython" not in capsys.readouterr().out
    spark.conf.set(ROUTE_SETTING, "spark")
    try:
        expected = model.transform(frame)
    finally:
        spark.conf.unset(ROUTE_SETTING)
    assert predictions.schema == expected.schema
    assert collect_text(predictions) == collect_text(expected)


@pytest.mark.short
def test_source_size_ignores_joins_and_unknown_sizes(spark, grid_frame, tmp_path):
    file_bytes = (tmp_path / "grid.parquet").stat().st_size
    unknown = spark.createDataFrame([(1,)], "key int")
    size = compat.estimate_source_bytes(grid_frame.crossJoin(unknown).crossJoin(spark.range(10**9)))
    assert size == pytest.approx(file_bytes, rel=0.05)


@pytest.mark.usefixtures("require_compiled_code")
def test_training_labels_under_size_limits_are_not_replaced(spark):
    frame = spark.createDataFrame([(x,) for x in (0.0, 1.0, 1.0, 2.0)], ["x"])
    model = KMeans(inputCols=["x"], fixedCenters=[[0.0], [2.0]], balanced=True).fit(frame)
    assert sorted(row.prediction for row in model.summary.predictions.collect()) == [0, 0, 1, 1]


@pytest.mark.short
@pytest.mark.usefixtures("is_large")
@pytest.mark.parametrize("params", [{}, {"distanceCol": "distance"}], ids=["ids", "distances"])
def test_null_and_mismatched_vectors_get_no_cluster(spark, params):
    vectors = [Vectors.dense(0, 0), Vectors.sparse(2, {1: 9}), Vectors.dense(0, 8)]
    others = [None, Vectors.dense(1, 2, 3), Vectors.sparse(3, {0: 1})]
    frame = spark.createDataFrame(list(enumerate(vectors + others)), ["id", "features"])
    rows = KMeans(k=2, **params).fit(frame.where("id < 3")).transform(frame).sort("id").collect()
    assert [row.prediction for row in rows] == [1, 0, 0, None, None, None]


@pytest.mark.short
@pytest.mark.usefixtures("require_compiled_code")
@pytest.mark.parametrize(("k", "feature_count"), [(32, 12), (12, 32)])
def test_generated_methods_are_small_enough_for_the_jit(spark, tmp_path, k, feature_count):
    if is_connect(spark):
        pytest.skip("Connect does not expose the generated code")
    names = [f"x{index}" for index in range(feature_count)]
    rows = np.random.default_rng(0).random((feature_count, 100))
    pq.write_table(pa.table(list(rows), names), tmp_path / "a.parquet")
    source = spark.read.parquet(str(tmp_path))
    frame = VectorAssembler(inputCols=names, outputCol="features").transform(source)
    model = KMeans(k=k, scaling="standard").fit(frame)
    query = compat.get_java_frame(model.transform(frame).where("prediction = 1")).queryExecution()
    assert "EvalPython" not in query.executedPlan().toString()
    sizes = [stage._3().maxMethodCodeSize() for stage in iterate_seq(query.debug().codegenToSeq())]
    assert 0 < max(sizes) < 8000


@pytest.mark.short
@pytest.mark.usefixtures("require_compiled_code")
def test_replaced_assembler_gives_the_same_vectors_and_errors(spark, grid_frame):
    if is_connect(spark):
        pytest.skip("Connect does not expose the plan")
    frame = assemble_columns(grid_frame).where("id > 3").select("id", "features")
    replaced = replace_assembler(frame)
    assert replaced is not frame
    assert replaced.schema == frame.schema
    assert collect_text(replaced.select(frame.id, frame.features)) == collect_text(frame)
    for row_id, cause in ((395, "null"), (396, "NaN")):
        with pytest.raises(Exception, match=f"Encountered {cause} while assembling"):
            replace_assembler(assemble_columns(grid_frame.where(f"id = {row_id}"), "error")).first()
    try:
        assert replace_assembler(frame.cache()) is frame
    finally:
        frame.unpersist()


@pytest.mark.usefixtures("is_large")
def test_filter_pushdown_and_column_pruning_reach_the_scan(spark, tmp_path, capsys):
    path = str(tmp_path / "input")
    spark.range(9).selectExpr("id", "id * 2.5D AS x", "'a' AS unused").write.parquet(path)
    frame = spark.read.parquet(path)
    predictions = KMeans(inputCols=["x"]).fit(frame).transform(frame)
    filtered = predictions.where(frame.id > 7).select("prediction")
    filtered.explain("formatted")
    plan_text = capsys.readouterr().out
    assert "GreaterThan(id,7)" in plan_text
    assert "struct<id:bigint,x:double>" in plan_text
    assert filtered.count() == 1
