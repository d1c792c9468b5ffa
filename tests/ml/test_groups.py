"""`groupCol` through the estimators."""

import datetime as dt
from collections import Counter
from decimal import Decimal

import pytest
from pyspark.ml.linalg import Vectors

from centroidal import (
    InputError,
    KMeans,
    KMeansModel,
    KMedoids,
    choose_k,
    evaluate,
    load_predictor,
)
from centroidal.cluster.groups import partitioning
from centroidal.spark.session import is_connect

ROWS = [("a", 0), ("a", 1), ("a", 10), ("a", 11), ("b", 5), (None, 7), (None, 9)]


@pytest.fixture(scope="module")
def frame(spark):
    return spark.createDataFrame(ROWS, "g string, x int")


@pytest.fixture(scope="module")
def model(frame):
    return KMeans(k=2, inputCols=["x"], groupCol="g").fit(frame)


def list_centers(model):
    return [center.tolist() for center in model.clusterCenters()]


@pytest.mark.short
def test_groups_transform_and_persistence(spark, model, tmp_path):
    model.save(f"{tmp_path}/model")
    loaded = KMeansModel.load(f"{tmp_path}/model").setNeighborsCol("near")
    assert loaded.summary == model.summary
    assert loaded.groups == ["a", "b", None]
    assert (loaded.getK(), loaded.clusterIds, loaded.summary.trainingCost) == (
        2,
        [0, 1, 0, 0, 1],
        1,
    )
    assert [list_centers(loaded.forGroup(group)) for group in loaded.groups] == [
        [[0.5], [10.5]],
        [[5]],
        [[7], [9]],
    ]
    queries = spark.createDataFrame([*ROWS, ("c", 0), ("a", None)], "g string, x int")
    rows = loaded.transform(queries).selectExpr("prediction", "near", loaded.toSql()).collect()
    expected = [0, 0, 1, 1, 0, 0, 1, None, None]
    assert [row[0] for row in rows] == [row[2] for row in rows] == expected
    assert [row.near for row in rows[3:]] == [
        [(1, 0.5), (0, 10.5)],
        [(0, 0)],
        [(0, 0), (1, 2)],
        [(1, 0), (0, 2)],
        None,
        None,
    ]
    predictor = load_predictor(tmp_path / "model")
    assert predictor.transform(queries.toArrow())["cluster"].to_pylist() == expected
    assert [loaded.predict({"x": 9, "g": group}) for group in ("a", None, "c")] == [1, 1, None]
    assert "All groups" in loaded.summary._repr_html_()


def test_group_model_is_an_ordinary_model(model, tmp_path):
    group_model = model.forGroup("a")
    assert (group_model.groups, group_model.getGroupCol(), group_model.predict([8])) == (
        None,
        None,
        1,
    )
    assert group_model.summary.scores["silhouette"] == pytest.approx(0.8997, abs=1e-4)
    assert [row.x for row in group_model.summary.predictions.collect()] == [0, 1, 10, 11]
    group_model.save(f"{tmp_path}/model")
    assert list_centers(KMeansModel.load(f"{tmp_path}/model")) == [[0.5], [10.5]]
    assert model.getGroupCol() == "g"


@pytest.mark.short
def test_shuffled_and_large_groups_in_one_fit(spark, frame, monkeypatch):
    monkeypatch.setattr(partitioning, "MAX_TASK_GROUP_BYTES", 70)  # only the group "a" is larger
    vectors = spark.createDataFrame([(g, Vectors.dense(x)) for g, x in ROWS], ["g", "features"])
    model = KMeans(k=2, groupCol="g", sampleSize=1).fit(vectors.repartition(2))
    assert list_centers(model) == [[0.5], [10.5], [5], [7], [9]]
    assert [row.prediction for row in model.transform(vectors).collect()] == [0, 0, 1, 1, 0, 0, 1]


def test_job_count_does_not_grow_with_the_groups(spark):
    if is_connect(spark):
        pytest.skip("Connect has no status tracker")
    job_counts = []
    for group_count in (2, 100):
        rows = spark.range(0, 1000, 1, 2).selectExpr(f"id % {group_count} AS g", "id AS x")
        spark.sparkContext.setJobGroup(f"groups-{group_count}", "")
        model = KMeans(k=2, inputCols=["x"], groupCol="g", sampleSize=500).fit(rows)
        assert model.groups == list(range(group_count))
        tracker = spark.sparkContext.statusTracker()
        job_counts.append(len(tracker.getJobIdsForGroup(f"groups-{group_count}")))
    spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)
    assert 0 < job_counts[1] <= job_counts[0]


def test_cost_and_scores(spark, model):
    rows = [
        ("a", 0, "u"),
        ("a", 1, "u"),
        ("a", 10, "v"),
        ("a", 11, "v"),
        ("b", 7, "u"),
        ("c", 1, "u"),
    ]
    queries = spark.createDataFrame(rows, "g string, x int, label string")
    scores = evaluate(model, queries, labelCol="label")
    assert (scores["cost"], scores["rows"], scores["skipped_rows"]) == (5, 6, 1)
    assert scores["silhouette"] == model.forGroup("a").summary.scores["silhouette"]
    assert (scores["adjusted_rand"], len(scores["silhouette_by_cluster"])) == (1, 5)
    assert [(group["group"], group["rows"]) for group in scores["groups"]] == [
        ("a", 4),
        ("b", 1),
        (None, 0),
    ]
    assert model.computeCost(queries) == 5


def test_size_limits_hold_in_each_group_with_duplicates(spark):
    rows = [(group, x) for group in "ab" for x in [0] * 6 + [10] * 2] + [("c", 0), ("c", 9)]
    frame = spark.createDataFrame(rows, "g string, x int")
    model = KMeans(k=2, inputCols=["x"], groupCol="g", balanced=True).fit(frame)
    sizes = Counter((row.g, row.prediction) for row in model.summary.predictions.collect())
    assert [sizes[key] for key in sorted(sizes)] == [4, 4, 4, 4, 1, 1]
    assert model.summary.trainingCost == pytest.approx(200)


def test_warm_start_inherits_the_group_column(spark, model):
    rows = spark.createDataFrame([("a", 0), ("a", 10), ("a", 11), ("a", 12)], "g string, x int")
    warm_model = KMeans(initialModel=model).fit(rows)
    assert (warm_model.getGroupCol(), list_centers(warm_model)) == ("g", [[0], [11]])
    assert warm_model.summary.drift["retired_groups"] == ["b", None]


@pytest.mark.parametrize(
    ("column_type", "values"),
    [
        ("string", ["", " a", "a"]),
        ("bigint", [-1, 2, 10, 2**62 + 1]),
        ("double", [-0.5, 1.0, 1e30]),
        ("decimal(5, 2)", [Decimal("1.5"), Decimal(10)]),
        ("boolean", [False, True]),
        ("date", [dt.date(2027, 1, 1)]),
        ("timestamp", [dt.datetime(2027, 1, 1, 0, 0, 0, 5, dt.UTC)]),
        ("timestamp_ntz", [dt.datetime(2027, 1, 1)]),
    ],
)
def test_group_types(spark, column_type, values):
    values = [*values, None]
    rows = [(value, x, f"r{x}") for x, value in enumerate(values)]
    frame = spark.createDataFrame(rows, f"g {column_type}, x int, id string").coalesce(1)
    model = KMedoids(k=1, inputCols=["x"], groupCol="G", idCol="id", distanceCol="d").fit(frame)
    assert model.groups == values
    assert [model.forGroup(value).medoidIds[0] for value in values] == [row[2] for row in rows]
    labeled = model.transform(frame).selectExpr("d", model.toSql())
    assert labeled.collect() == [(0, 0)] * len(values)
    assert model.forGroup(values[0]).summary.predictions.count() == 1


def test_errors(frame, model):
    estimator = KMeans(inputCols=["x"], groupCol="g")
    with pytest.raises(InputError, match="There is no column 'carrier'"):
        KMeans(inputCols=["x"], groupCol="carrier").fit(frame)
    with pytest.raises(InputError, match="There is no column 'g'"):
        model.transform(frame.drop("g"))
    with pytest.raises(InputError, match=r"groupCol .* has the type array<string>"):
        estimator.fit(frame.selectExpr("array(g) AS g", "x"))
    with pytest.raises(InputError, match=r"groupCol .* cannot be combined with choose_k"):
        choose_k(estimator, frame)
    with pytest.raises(InputError, match=r"initialModel .* fitted without groupCol"):
        estimator.setInitialModel(model.forGroup("a")).fit(frame)
    with pytest.raises(InputError, match="no group 'c' among the 3 values of 'g'"):
        model.forGroup("c")
    with pytest.raises(InputError, match="predict takes a dict or Row with 'g'"):
        model.predict([1])
