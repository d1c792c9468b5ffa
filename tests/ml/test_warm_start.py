"""Settings inherited from `initialModel`, and copies of a model."""

import numpy as np
import pytest
from pyspark.ml import clustering
from pyspark.ml.feature import VectorAssembler

from centroidal import InputError, KMeans, KMedoids


@pytest.fixture(scope="module")
def frame(spark):
    incomes = np.random.default_rng(0).normal(5e4, 1e4, 60).tolist()
    rows = [
        (25.0 + 30 * (index % 3 == 0), income, index % 2, 1.5)
        for index, income in enumerate(incomes)
    ]
    return spark.createDataFrame(rows, "age double, income double, plan int, weight double")


def test_model_reports_the_resolved_scaling(frame):
    estimator = KMeans(inputCols=["age", "income"])
    assert (estimator.getScaling(), estimator.fit(frame).getScaling()) == ("auto", "standard")
    assert KMeans(inputCols=["age"]).fit(frame).getScaling() == "none"


@pytest.mark.parametrize("scaling", ["none", "minmax", "log"])
def test_preprocessing_is_inherited_unless_set(frame, scaling):
    params = {"scaling": scaling, "distanceMeasure": "manhattan", "missing": "impute"}
    params |= {"nullValues": ["-999"], "categoricalCols": ["plan"], "weightCol": "weight"}
    first = KMedoids(k=3, inputCols=["age", "income", "plan"], **params).fit(frame)
    second = KMedoids(initialModel=first).fit(frame)
    assert {name: second.getOrDefault(name) for name in params} == params
    assert second.summary.drift["reassigned"] == 0
    third = KMedoids(initialModel=first, scaling="robust", categoricalCols=[]).fit(frame)
    assert third.getScaling() == "robust"
    assert third.clusterCenters()[0][2] in ("0", "1")


def test_incompatible_settings_are_not_inherited(frame):
    first = KMedoids(inputCols=["age"], distanceMeasure="manhattan", scaling="log").fit(frame)
    assert KMeans(initialModel=first).fit(frame).getDistanceMeasure() == "euclidean"
    assert KMedoids(initialModel=first, distanceMeasure="gower").fit(frame).getScaling() == "none"


def test_mllib_model_keeps_its_ids(frame, tmp_path):
    vectors = VectorAssembler(inputCols=["age", "plan"], outputCol="v").transform(frame)
    mllib_model = clustering.KMeans(k=4, seed=1, featuresCol="v").fit(vectors)
    expected = [row.prediction for row in mllib_model.transform(vectors).collect()]
    KMeans(initialModel=mllib_model).save(f"{tmp_path}/estimator")
    for estimator in (
        KMeans.load(f"{tmp_path}/estimator"),
        KMeans(initialModel=mllib_model, inputCols=["age", "plan"]),
    ):
        model = estimator.fit(vectors)
        assert [model.predict([row.age, row.plan]) for row in frame.collect()] == expected
        assert (model.summary.drift["reassigned"], model.getScaling()) == (0, "none")


def test_summary_has_weights(frame):
    summary = KMeans(inputCols=["age"], weightCol="weight").fit(frame).summary
    assert (summary.clusterWeights, summary.trainingWeight) == ([60, 30], 90)
    summary = KMeans(inputCols=["age"]).fit(frame).summary
    assert (summary.clusterWeights, summary.trainingWeight) == (None, 60)


def test_copied_summary_uses_params_of_the_copy(frame):
    model = KMeans(inputCols=["age"]).fit(frame)
    summary = model.copy({model.predictionCol: "p"}).summary
    assert (summary.predictionCol, summary.predictions.columns[-1]) == ("p", "p")
    assert model.summary.predictionCol == "prediction"


def test_id_offset_and_next_id(frame):
    model = KMeans(inputCols=["age"]).fit(frame)
    shifted = model.withIdOffset(5)
    assert (shifted.clusterIds, shifted.nextId, shifted.predict([55])) == ([5, 6], 7, 6)
    assert shifted.summary.scores == model.summary.scores
    assert (model.clusterIds, model.withNextId(1).nextId) == ([0, 1], 2)
    estimator = KMeans(k=3, initialModel=model.withNextId(9))
    rows = frame.union(frame.limit(1).selectExpr("1000D", "income", "plan", "weight"))
    assert estimator.fit(rows).clusterIds == [0, 1, 9]
    with pytest.raises(InputError, match="offset must be an integer"):
        model.withIdOffset(-1)
