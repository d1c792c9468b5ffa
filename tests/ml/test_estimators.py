"""The pyspark.ml interface. A small sampleSize keeps the rows on the executors."""

import datetime as dt
import pickle
import subprocess
import sys
from contextlib import ExitStack
from decimal import Decimal

import numpy as np
import pytest
from chispa import assert_df_equality
from pyspark.ml import clustering as mllib
from pyspark.ml.linalg import SparseVector, Vectors
from pyspark.ml.tuning import ParamGridBuilder
from pyspark.sql import Row
from pyspark.sql import functions as F

from centroidal import InputError, KMeans, KMedoids
from centroidal.spark import exchange
from centroidal.spark.session import is_connect, is_local, use_driver_interpreter
from tests import fits

ROWS = np.random.default_rng(0).random((200, 2))


def collect_column(frame, name):
    return [row[name] for row in frame.collect()]


def create_feature_frame(spark, values):
    return spark.createDataFrame([([float(value)],) for value in values], "features array<double>")


@pytest.mark.short
@pytest.mark.parametrize("estimator_class", [KMeans, mllib.KMeans])
def test_mllib_program_runs_unchanged(spark, estimator_class):
    points = [Vectors.dense(0, 0), Vectors.dense(1, 1), Vectors.dense(9, 8), Vectors.dense(8, 9)]
    rows = [(point, 2.0) for point in [*points, Vectors.sparse(2, {0: 0.5})]]
    frame = spark.createDataFrame(rows, ["features", "w"])
    estimator = estimator_class(k=2, initSteps=3, initMode="k-means||").setSeed(1).setWeightCol("w")
    model = estimator.setMaxIter(10).fit(frame).setPredictionCol("p")
    origin_cluster_id = model.predict(points[0])
    assert model.clusterCenters()[origin_cluster_id].tolist() == pytest.approx([0.5, 1 / 3])
    assert collect_column(model.transform(frame), "p") == [
        origin_cluster_id,
        origin_cluster_id,
        1 - origin_cluster_id,
        1 - origin_cluster_id,
        origin_cluster_id,
    ]
    assert model.hasSummary
    assert (model.summary.k, model.getMaxIter(), model.getK()) == (2, 10, 2)
    assert sorted(model.summary.clusterSizes) == [2, 3]
    assert model.summary.trainingCost == pytest.approx(13 / 3)
    assert model.summary.cluster.count() == 5


@pytest.mark.short
def test_every_mllib_param_and_setter_is_accepted(spark):
    reference, estimator = mllib.KMeans(), KMeans()
    for param in reference.params:
        assert estimator.hasParam(param.name)
    assert [name for name in dir(reference) if name[:3] == "set" and name not in dir(KMeans)] == []
    assert estimator.setIntermediateStorageLevel("NONE").getIntermediateStorageLevel() == "NONE"


@pytest.mark.short
@pytest.mark.parametrize("estimator_class", [KMeans, KMedoids])
def test_any_partitioning_matches_local_fit(spark, estimator_class):
    expected = fits.fit_model(ROWS, 5, estimator_class.__name__.lower(), sample_size=20, tol=0.01)
    frame = spark.createDataFrame(ROWS.tolist(), "x double, y double")
    estimator = estimator_class(k=5, inputCols=["x", "y"], sampleSize=20, tol=0.01)
    for partitioned_frame in (frame.coalesce(1), frame.repartition(16, F.floor(F.col("x") * 5))):
        model = estimator.fit(partitioned_frame)
        assert np.array_equal(model.clusterCenters(), fits.get_centers(expected))
        assert model.summary.trainingCost == expected.cost
    assert (
        collect_column(model.transform(frame), "prediction")
        == fits.predict_labels(expected, ROWS).tolist()
    )


def test_fit_is_deterministic_across_processes():
    script = "import numpy as np; from tests import fits; rows = np.random.default_rng(0)"
    script += ".random((200, 2)); "
    script += "print(fits.get_centers(fits.fit_model(rows[::-1], 5, partition_count=3)).tolist())"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == str(fits.get_centers(fits.fit_model(ROWS, 5)).tolist())


def test_large_partials_use_tree_reduction(spark, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_JOB_RESULT_BYTES", 1000)
    frame = spark.createDataFrame(ROWS.tolist(), "x double, y double").repartition(7)
    frame = frame if is_connect(spark) else frame.rdd.toDF()  # of unknown size, so never coalesced
    options = {"initialCenters": ROWS[:3], "maxIter": 1, "sampleSize": 9}
    model = KMeans(inputCols=["x", "y"], **options).fit(frame)
    expected = fits.fit_model(ROWS, 3, initial_centers=ROWS[:3], max_iter=1)
    assert np.array_equal(model.clusterCenters(), fits.get_centers(expected))


@pytest.mark.short
def test_invalid_rows_get_null_predictions(spark, tmp_path):
    valid_rows = [(index, [1.7e12 + index % 2 * 100, 0.0]) for index in range(100)]
    invalid_rows = [
        (100, None),
        (101, [float("nan"), 1.0]),
        (102, [float("inf"), None]),
        (103, [1.0]),
    ]
    spark.createDataFrame(valid_rows + invalid_rows, "id int, v array<double>").write.parquet(
        f"{tmp_path}/in"
    )
    frame = spark.read.parquet(f"{tmp_path}/in")
    model = KMeans(featuresCol="v", distanceCol="d").fit(frame)
    actual = model.transform(frame).orderBy("id").select("prediction", "d").collect()
    assert actual == [(0, 0.0), (1, 0.0)] * 50 + [(None, None)] * 4
    assert (model.summary.skippedRows, model.summary.skippedByColumn) == (4, {"v": 4})
    with pytest.raises(InputError, match="4 in 'v'"):
        KMeans(featuresCol="v", missing="error").fit(frame)
    with pytest.raises(Exception, match=r"Invalid values: . in 'v'"):
        model.setMissing("error").transform(frame).collect()


@pytest.mark.short
def test_transform_preserves_columns_of_any_name_and_type(spark):
    schema = (
        "`a.b` boolean, `a b` decimal(5,2), `a(b)` date, `a``b` timestamp, `年龄` string,"
        " n string, f float, other map<string,int>"
    )
    day, noon = dt.date(1970, 1, 11), dt.datetime(2024, 1, 1, 12)
    rows = [
        (True, Decimal("1.10"), day, noon, "老", "007", 0.5, {"a": 1}),
        (False, Decimal("2.25"), day, noon + dt.timedelta(1), "少", "8", 1.5, None),
    ]
    frame = spark.createDataFrame(rows, schema)
    names = ["A.B ", *frame.columns[1:-1]]
    model = KMeans(inputCols=names, scaling="minmax").fit(frame)
    assert model.featureNames[:6] == ["a.b", "a b", "a(b)", "a`b", "年龄=少", "年龄=老"]
    assert model.clusterCenters()[1].tolist() == [1, 1.1, 10, noon.timestamp(), 0, 1, 7, 0.5]
    output = model.transform(frame)
    assert_df_equality(output.drop("prediction"), frame)
    assert collect_column(output, "prediction") == [1, 0]
    assert [model.predict(row) for row in frame.collect()] == [1, 0]
    assert model.predict(rows[1][:-1]) == 0


@pytest.mark.short
@pytest.mark.parametrize("estimator_class", [KMeans, KMedoids])
def test_sparse_vectors_stay_sparse(spark, estimator_class):
    rows = [
        (f"d{index}", SparseVector(2**20, {index % 2 * 900_000: index + 1.0}))
        for index in range(20)
    ]
    frame = spark.createDataFrame([*rows, ("none", None)], ["doc", "features"])
    model = estimator_class(distanceMeasure="cosine", idCol="doc", sampleSize=3).fit(frame)
    assert [center.indices.tolist() for center in model.clusterCenters()] == [[900_000], [0]]
    assert collect_column(model.transform(frame), "prediction") == [1, 0] * 10 + [None]
    assert model.predict(rows[0][1]) == 1
    if estimator_class is KMedoids:
        assert [dict(rows)[name] for name in model.medoidIds] == model.clusterCenters()


@pytest.mark.short
@pytest.mark.parametrize("name", ["x", "v"])
def test_transform_parquet_with_vectors(spark, tmp_path, name):
    rows = [(0.0, Vectors.dense(0)), (9.0, Vectors.dense(9)), (None, None)]
    spark.createDataFrame(rows, ["x", "v"]).coalesce(1).write.parquet(f"{tmp_path}/in")
    frame = spark.read.parquet(f"{tmp_path}/in")
    output = KMeans(featuresCol=name).fit(frame).transform(frame)
    assert output.collect() == [(*rows[0], 0), (*rows[1], 1), (None, None, None)]


@pytest.mark.short
def test_summary_route_is_reported_but_not_saved(spark, tmp_path):
    model = KMeans().fit(create_feature_frame(spark, [0, 10]))
    assert model.summary.route.keys() == {"read", "cache"}
    assert model.withIdOffset(1).summary.route == model.summary.route
    model.save(f"{tmp_path}/model")
    assert type(model).load(f"{tmp_path}/model").summary.route is None


def test_model_scores_unseen_rows(spark):
    model = KMeans(distanceCol="d").fit(create_feature_frame(spark, [0, 10]))
    other_frame = create_feature_frame(spark, [1, 14])
    assert collect_column(model.transform(other_frame), "d") == [1, 4]
    assert model.computeCost(other_frame) == 17
    assert model.setWeightCol("w").computeCost(other_frame.withColumn("w", F.lit(2))) == 34
    assert [model.predict(row) for row in ([5], Row(features=[5.1]), [np.nan])] == [0, 1, None]
    assert [model.predict(row) for row in (None, Row(features=None))] == [None, None]
    assert pickle.loads(pickle.dumps(model)).predict([9]) == 1


def test_fit_with_parameter_grid(spark):
    estimator = KMeans(initMode="first")
    grid = ParamGridBuilder().addGrid(estimator.k, [1, 3]).build()
    models = estimator.fit(create_feature_frame(spark, [0, 10, 20]), grid)
    assert [model.summary.trainingCost for model in models] == [200, 0]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"k": 0}, r"k \(--k\) must be at least 1, got 0"),
        ({"inputCols": ["z"]}, "no column 'z'. The columns are 'x', 'm'"),
        ({"inputCols": ["m"]}, "'m' has the type map<string,int>"),
        ({"inputCols": ["x", "X"]}, "names 'x' twice"),
        ({}, "Name the features with inputCols"),
        ({"inputCols": ["x"], "predictionCol": "M"}, "column 'M' already.*predictionCol"),
        ({"inputCols": ["x"], "k": 3, "initialCenters": [[1]]}, "k is 3, but .* has 1 rows"),
        ({"inputCols": ["x"]}, "0 rows"),
    ],
)
def test_invalid_input_error_names_the_cause(spark, params, message):
    with pytest.raises(InputError, match=message):
        KMeans(**params).fit(spark.createDataFrame([], "x double, m map<string,int>"))


def test_executor_input_error_is_unwrapped(spark):
    frame = spark.range(600_000).select(F.array_repeat(F.col("id"), 400).alias("features"))
    with pytest.raises(InputError, match=r"^k x width is 400,000 x 400"):
        KMeans(k=400_000).fit(frame)


@pytest.mark.short
def test_fit_preserves_session_state(spark):
    def get_session_state():
        settings = spark.sql("SET").collect(), spark.catalog.listTables(), frame.storageLevel
        assert spark.catalog.isCached("cached_view")
        if is_connect(spark):
            return settings
        context = spark.sparkContext
        persisted_rdd_ids = sorted(context._jsc.getPersistentRDDs())
        return (
            settings,
            persisted_rdd_ids,
            context.getLocalProperty("spark.job.description"),
            context.pythonExec,
        )

    frame = create_feature_frame(spark, range(30)).cache()
    frame.count()
    spark.range(7).cache().createTempView("cached_view")
    before = get_session_state()
    KMeans(sampleSize=5, maxIter=1).fit(frame)
    with pytest.raises(InputError, match="has 30"):
        KMeans(k=31, sampleSize=5).fit(frame)
    assert get_session_state() == before
    frame.unpersist()
    spark.catalog.dropTempView("cached_view")


def test_overlapping_fits_use_driver_interpreter_until_last_exit(spark, monkeypatch):
    if not is_local(spark):
        pytest.skip("only local mode chooses the interpreter")
    monkeypatch.delenv("PYSPARK_PYTHON")
    monkeypatch.setattr(spark.sparkContext, "pythonExec", "python3")
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(use_driver_interpreter(spark))
        second.enter_context(use_driver_interpreter(spark))
        first.close()
        assert spark.sparkContext.pythonExec == sys.executable
    assert spark.sparkContext.pythonExec == "python3"


@pytest.mark.short
def test_fit_reads_source_once(spark, tmp_path):
    def record_reads(batches):
        for batch in batches:
            with open(tmp_path / "read", "ab") as file:
                file.write(b"." * len(batch))
            yield batch

    frame = spark.range(300).select(F.array("id").alias("features"))
    model = KMeans(k=3, sampleSize=20, tol=0.0).fit(frame.mapInArrow(record_reads, frame.schema))
    assert model.summary.numIter > 1
    assert (tmp_path / "read").stat().st_size == 300


def test_session_settings_apply_to_the_read(spark):
    text = spark.createDataFrame([("2024-01-01 junk",), ("2024-01-03 junk",)], "t string")
    spark.conf.set("spark.sql.legacy.timeParserPolicy", "LEGACY")
    try:
        frame = text.select(F.to_date("t", "yyyy-MM-dd").alias("day"))
        center = KMeans(k=1, inputCols=["day"], sampleSize=1).fit(frame).clusterCenters()[0]
    finally:
        spark.conf.unset("spark.sql.legacy.timeParserPolicy")
    assert center.tolist() == [(dt.date(2024, 1, 2) - dt.date(1970, 1, 1)).days]


@pytest.mark.short
def test_transform_stream(spark, tmp_path):
    frame = create_feature_frame(spark, [0, 1, 10])
    model = KMeans().fit(frame)
    frame.write.parquet(f"{tmp_path}/in")
    stream = model.transform(spark.readStream.schema(frame.schema).parquet(f"{tmp_path}/in"))
    writer = stream.writeStream.trigger(availableNow=True)
    writer.start(f"{tmp_path}/out", checkpointLocation=f"{tmp_path}/state").awaitTermination()
    assert sorted(collect_column(spark.read.parquet(f"{tmp_path}/out"), "prediction")) == [0, 0, 1]
