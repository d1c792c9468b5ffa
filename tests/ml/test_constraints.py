"""Size limits, fixed centers and outliers through the estimators."""

from collections import Counter

import numpy as np
import pytest
from pyspark.sql import functions as F

from centroidal import InputError, KMeans, KMeansModel, KMedoids, KMedoidsModel, evaluate


def create_frame(spark, values):
    return spark.createDataFrame(list(enumerate(values)), "id int, x int")


@pytest.mark.short
def test_predictions_split_duplicates_to_meet_the_limits(spark, tmp_path):
    frame = create_frame(spark, [0] * 6 + [10, None, 10]).repartition(3)
    estimator = KMeans(inputCols=["x"], idCol="id", balanced=True, sampleSize=1, distanceCol="d")
    model = estimator.fit(frame)
    predictions = model.summary.predictions
    assert predictions.schema == model.transform(frame).schema
    rows = sorted(predictions.collect())
    assert [row.prediction for row in rows] == [0, 0, 0, 0, 1, 1, 1, None, 1]
    assert [row.d for row in rows] == [0, 0, 0, 0, 5, 5, 5, None, 5]
    assert predictions.where("id = 5").first().prediction == 1
    assert model.summary.trainingCost == 100
    model.save(str(tmp_path / "model"))
    loaded = KMeansModel.load(str(tmp_path / "model"))
    assert loaded.clusterOffsets == model.clusterOffsets == pytest.approx([25, 0])
    assert [loaded.predict([x]) for x in (-1, 0, 1)] == [0, 0, 1]  # 1 is nearer to the center 0


def test_predictions_meet_a_weight_limit_with_vectors(spark):
    frame = spark.range(6000, numPartitions=3).select(
        F.array(F.col("id") % 97 * (F.col("id") % 5), F.col("id") % 3).alias("features"),
        (F.col("id") % 4 / 2).alias("weight"),
    )
    model = KMedoids(k=3, weightCol="weight", sizeMax=1520, sampleSize=100, maxIter=2).fit(frame)
    loads = Counter()
    for row in model.summary.predictions.collect():
        loads[row.prediction] += row.weight
    assert [loads[cluster] for cluster in model.clusterIds] == model.summary.clusterWeights
    assert max(loads.values()) <= 1520
    assert loads.total() == 4500


@pytest.mark.short
def test_outlier_threshold_is_saved_and_flags_new_rows(spark, tmp_path):
    frame = create_frame(spark, [0, 1, 2, 10, 11, 12, 13, 14, 1000, -1000])
    model = KMeans(inputCols=["x"], trim=0.2, outlierCol="outlier").fit(frame)
    model.save(str(tmp_path / "model"))
    loaded = KMeansModel.load(str(tmp_path / "model"))
    rows = loaded.transform(create_frame(spark, [14, 1000, -1000, 500, None])).collect()
    assert [row.outlier for row in rows] == [False, True, True, True, None]
    assert [row.prediction for row in rows] == [0, 0, 1, 0, None]
    assert (loaded.summary.trimmedWeight, loaded.summary.outlierCounts) == (2, [1, 1])
    assert loaded.computeCost(frame) == evaluate(loaded, frame)["cost"] == 12


@pytest.mark.parametrize(
    ("estimator_class", "model_class"), [(KMeans, KMeansModel), (KMedoids, KMedoidsModel)]
)
def test_warm_start_from_a_saved_model_inherits_the_constraints(
    spark, tmp_path, estimator_class, model_class
):
    frame = create_frame(spark, [0, 1, 2, 3, 10, 11]).withColumn("y", F.lit(7))
    params = {"inputCols": ["x", "y"], "fixedCenters": np.array([[0.3, 7]]), "sizeMax": 3}
    estimator_class(scaling="standard", **params).fit(frame).save(str(tmp_path / "model"))
    loaded = model_class.load(str(tmp_path / "model"))
    assert loaded.clusterCenters()[0].tolist() == [0.3, 7]
    assert loaded.fixedClusterIds == [0]
    model = estimator_class(initialModel=loaded, inputCols=["y", "x"]).fit(frame)
    assert model.clusterCenters()[0].tolist() == [7, 0.3]
    assert model.summary.clusterSizes == [3, 3]
    freed = estimator_class(initialModel=model, sizeMin=0, fixedCenters=[]).fit(frame)
    assert (freed.summary.clusterSizes, freed.fixedClusterIds) == ([4, 2], [])


def test_outlier_column_needs_a_threshold(spark):
    frame = create_frame(spark, [0, 1, 10])
    model = KMeans(inputCols=["x"]).fit(frame).setOutlierCol("outlier")
    with pytest.raises(InputError, match="no outlier threshold"):
        model.transform(frame)
