"""Column types, struct fields, and the columns that `transform` adds."""

import datetime as dt
import time
from decimal import Decimal

import pytest
from pyspark.ml.feature import OneHotEncoder
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from centroidal import InputError, KMeans, KMeansModel, KMedoids, evaluate


def collect_predictions(model, frame):
    return [row.prediction for row in model.transform(frame).collect()]


@pytest.mark.parametrize(
    ("distance", "codes"),
    [("hamming", "71001 71001 22002 22002 84003B"), ("gower", "10001 10001 10002 10002 94105")],
)
def test_strings_are_categorical_under_hamming_and_gower(spark, distance, codes):
    frame = spark.createDataFrame([(code,) for code in codes.split()], "code string")
    summary = KMedoids(inputCols=["code"], distanceMeasure=distance).fit(frame).summary
    assert (summary.skippedRows, summary.trainingCost) == (0, 1)
    assert sorted(summary.clusterSizes) == [2, 3]


def test_logical_type_metadata_applies_unless_column_is_categorical(spark):
    frame = spark.createDataFrame([("1",), ("2",), ("4",)], "x string")
    frame = frame.withMetadata("x", {"centroidal": {"kind": "number"}})
    estimator = KMedoids(k=1, inputCols=["x"], distanceMeasure="gower")
    assert estimator.fit(frame).summary.trainingCost == pytest.approx(1)
    assert estimator.setCategoricalCols(["x"]).fit(frame).summary.trainingCost == 2


def test_predict_equals_transform_for_categorical_columns_of_any_type(spark):
    rows = [
        (
            number,
            number * 1e7,
            number / 10,
            Decimal(number),
            number == 1,
            dt.date(2024, 1, number),
            dt.datetime(2024, 1, number),
        )
        for number in (1, 1, 2)
    ]
    schema = "a int, b double, c float, d decimal(3,2), e boolean, f date, g timestamp"
    frame = spark.createDataFrame(rows, schema)
    for name in frame.columns:
        model = KMeans(inputCols=[name], categoricalCols=[name]).fit(frame)
        assert [center.tolist() for center in model.clusterCenters()] in (
            [[1, 0], [0, 1]],
            [[0, 1], [1, 0]],
        )
        assert [model.predict(row) for row in frame.collect()] == [0, 0, 1]
    estimator = KMeans(
        inputCols=frame.columns, categoricalCols=frame.columns, distanceCol="distance"
    )
    assert [row.distance for row in estimator.fit(frame).transform(frame).collect()] == [0, 0, 0]


def test_categorical_column_must_be_a_scalar_feature(spark):
    frame = spark.createDataFrame([(1, [1.0]), (2, [2.0])], "x int, v array<double>")
    with pytest.raises(InputError, match=r"categoricalCols.*'v'.*not a feature"):
        KMeans(inputCols=["x"], categoricalCols=["v"]).fit(frame)
    with pytest.raises(InputError, match=r"categoricalCols.*'v'.*vectors"):
        KMeans(featuresCol="v", categoricalCols=["v"]).fit(frame)


def test_struct_fields_are_features(spark, tmp_path):
    rows = [((x, (x,)),) for x in (0.0, 1.0, 2.0, 10.0)] + [(None,)]
    frame = spark.createDataFrame(rows, "p struct<x: double, `a.b`: struct<y: double>>")
    KMeans(inputCols=["P.x", "p.a.b.y"]).fit(frame).save(f"{tmp_path}/model")
    model = KMeansModel.load(f"{tmp_path}/model")
    assert model.featureNames == ["p.x", "p.a.b.y"]
    assert collect_predictions(model, frame) == [0, 0, 0, 1, None]
    assert [model.predict(row) for row in frame.collect()] == [0, 0, 0, 1, None]
    assert evaluate(model, frame)["cost"] == 4
    shadowed = frame.withColumn("p.x", F.lit(7))
    assert KMeans(k=1, inputCols=["p.x"]).fit(shadowed).clusterCenters()[0] == [7]
    with pytest.raises(InputError, match=r"no column 'p\.z'"):
        KMeans(inputCols=["p.z"]).fit(frame)


@pytest.fixture
def new_york_time(spark, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "America/New_York")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize("data_type", ["timestamp", "timestamp_ntz", "string"])
def test_predict_equals_transform_in_any_time_zone(spark, new_york_time, data_type):
    hours = "timestamp_seconds(1700000000 + id * 3600)"
    frame = spark.range(48).selectExpr(f"CAST({hours} AS {data_type}) AS t")
    model = KMeans(k=4, inputCols=["t"]).fit(frame)
    rows = model.transform(frame).collect()
    times = [dt.datetime.fromisoformat(str(row.t)) for row in rows]
    assert [model.predict([value]) for value in times] == [row.prediction for row in rows]
    estimator = KMeans(inputCols=["t"], initialCenters=[[times[0]]], maxIter=0, distanceCol="d")
    assert estimator.fit(frame).transform(frame).first().d == 0


@pytest.mark.parametrize("distance_col", [None, "distance"])
def test_prediction_column_is_nominal(spark, distance_col):
    frame = spark.createDataFrame([(Vectors.dense(x),) for x in (0, 10, 20)], ["features"])
    model = KMeans(k=3, distanceCol=distance_col).fit(frame).withIdOffset(2)
    output = model.transform(frame)
    assert output.schema["prediction"].metadata == {"ml_attr": {"type": "nominal", "num_vals": 5}}
    encoder = OneHotEncoder(inputCol="prediction", outputCol="encoded").fit(output.limit(1))
    assert encoder.categorySizes == [5]


def test_input_file_name_is_correct_or_rejected(spark, tmp_path):
    for index in range(3):
        (tmp_path / f"{index}.csv").write_text(f"{index}\n" * 100)
    frame = spark.read.csv(str(tmp_path), "x int")
    model = KMeans(inputCols=["x"]).fit(frame)
    with pytest.raises(Exception, match="input_file_name"):
        model.transform(frame).withColumn("file", F.input_file_name()).collect()
    before = model.transform(frame.withColumn("file", F.input_file_name()))
    after = model.transform(frame).withColumn("file", F.col("_metadata.file_path"))
    for output in (before, after):
        assert all(row.file.endswith(f"/{row.x}.csv") for row in output.collect())


def test_fit_accepts_plan_with_huge_size_estimate(spark):
    frame = spark.createDataFrame([(0,), (1,), (10,), (11,)], "id long")
    for _ in range(9):  # each self-join squares the estimate; a checkpoint keeps it
        renamed_frame = frame.selectExpr("id AS other")
        frame = frame.join(renamed_frame, F.expr("id = other")).select("id").localCheckpoint()
    assert KMeans(inputCols=["id"]).fit(frame).summary.clusterSizes == [2, 2]
