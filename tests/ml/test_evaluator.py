"""`ClusterEvaluator`."""

import pytest
from pyspark.ml import Pipeline
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder

from centroidal import ClusterEvaluator, InputError, KMeans, KMedoids, evaluate
from centroidal.spark.session import is_connect


@pytest.fixture(scope="module")
def frame(spark):
    rows = [(None if i == 7 else i % 3 * 100 + i / 10, i % 2 / 10, i % 3, i % 2) for i in range(36)]
    return spark.createDataFrame(rows, "x double, y double, label int, fold int")


@pytest.mark.short
def test_cross_validator_selects_k_on_plain_columns_with_a_skipped_row(spark, frame, tmp_path):
    estimator = KMeans(inputCols=["x", "y"], scaling="none")
    validator = CrossValidator(
        estimator=Pipeline(stages=[estimator]),
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.k, [1, 3, 5]).build(),
        evaluator=ClusterEvaluator(),
        numFolds=2,
    )
    model = validator.fit(frame)
    assert model.bestModel.stages[0].getK() == 3
    assert model.avgMetrics[0] == float("-inf")
    if not is_connect(spark):
        model.save(f"{tmp_path}/model")
        evaluator = CrossValidatorModel.load(f"{tmp_path}/model").getEvaluator()
        assert evaluator.getMetricName() == "silhouette"


def test_metrics_equal_those_of_evaluate(frame):
    model = KMeans(k=2, inputCols=["x", "y"], scaling="standard").fit(frame)
    expected = evaluate(model, frame, "label")
    predictions = model.transform(frame)
    is_larger_better = {
        "silhouette": True,
        "davies_bouldin": False,
        "cost": False,
        "adjusted_rand": True,
    }
    for name, direction in is_larger_better.items():
        evaluator = ClusterEvaluator(metricName=name, labelCol="label")
        assert evaluator.evaluate(predictions) == expected[name]
        assert evaluator.isLargerBetter() == direction


def test_errors(frame):
    predictions = KMedoids(inputCols=["x"], distanceMeasure="manhattan").fit(frame).transform(frame)
    for metric, message in [
        ("inertia", "metricName must be one of"),
        ("adjusted_rand", "requires labelCol"),
        ("davies_bouldin", "not defined for distanceMeasure 'manhattan'"),
    ]:
        with pytest.raises(InputError, match=message):
            ClusterEvaluator(metricName=metric).evaluate(predictions)
    with pytest.raises(InputError, match="the DataFrame that a centroidal model's transform"):
        ClusterEvaluator().evaluate(frame)
