"""Saving and loading estimators, models and pipelines."""

import datetime as dt
import json
import shutil
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import ClusteringEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import SparseVector
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

from centroidal import InputError, KMeans, KMeansModel, KMedoids, KMedoidsModel
from centroidal.data.schema import FeatureColumn, FeatureSchema
from centroidal.io.filesystem import HadoopPath
from centroidal.serialization.model_format import decode_model, encode_model
from centroidal.spark.session import is_connect
from tests.fits import fit_model

FIXTURES = Path(__file__).parent / "saved"


@pytest.fixture(scope="module")
def frame(spark):
    rows = [
        (
            f"r{index}",
            index % 2 * 10.0 + index / 10,
            None if index == 3 else index * index,
            "ab"[index % 2],
        )
        for index in range(8)
    ]
    rows = [
        (*row, SparseVector(5000, {index % 2 * 4000: index + 1.0}))
        for index, row in enumerate(rows)
    ]
    return spark.createDataFrame(rows, ["name", "x", "y", "plan", "words"])


ESTIMATORS = {
    "kmeans": KMeans(inputCols=["x", "y", "plan"], missing="impute", scaling="standard"),
    "kmedoids": KMedoids(inputCols=["x", "y", "plan"], distanceMeasure="gower", idCol="name"),
    "whitened": KMeans(inputCols=["x", "y"], distanceMeasure="mahalanobis"),
    "sparse": KMeans(featuresCol="words", scaling="minmax"),
    "sparse-medoids": KMedoids(featuresCol="words", distanceMeasure="cosine"),
}


def collect_predictions(model, frame):
    return model.setDistanceCol("d").transform(frame).select("prediction", "d").collect()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_model_round_trips(frame, tmp_path, name):
    model = ESTIMATORS[name].fit(frame)
    model.save(f"{tmp_path}/model")
    loaded = type(model).load(f"{tmp_path}/model")
    assert loaded.extractParamMap() == model.extractParamMap()
    assert loaded.summary == model.summary
    assert repr(loaded.clusterCenters()) == repr(model.clusterCenters())
    assert getattr(loaded, "medoidIds", None) == getattr(model, "medoidIds", None)
    assert collect_predictions(loaded, frame) == collect_predictions(model, frame)


@pytest.mark.short
def test_format_version_1_loads(frame):
    kmeans_model = KMeansModel.load(str(FIXTURES / "v1-kmeans"))
    assert kmeans_model.featureNames == ["x", "y", "plan=a", "plan=b"]
    np.testing.assert_allclose(kmeans_model.clusterCenters()[0], [0.3, 14, 1, 0])
    assert kmeans_model.computeCost(frame) == pytest.approx(kmeans_model.summary.trainingCost)
    medoids = KMedoidsModel.load(str(FIXTURES / "v1-kmedoids"))
    assert (medoids.medoidIds, medoids.summary.clusterSizes) == (["r4", "r3"], [4, 4])
    assert [medoids.predict(row) for row in ([1, 5, "a"], [9, None, "b"])] == [0, 1]
    sparse_model = KMeansModel.load(str(FIXTURES / "v1-sparse"))
    assert sparse_model.computeCost(frame) == pytest.approx(sparse_model.summary.trainingCost)


@pytest.mark.short
def test_pipeline_round_trips(frame, tmp_path):
    pipeline = Pipeline(stages=[VectorAssembler(inputCols=["x"], outputCol="features"), KMeans()])
    pipeline.save(f"{tmp_path}/pipeline")
    Pipeline.load(f"{tmp_path}/pipeline").fit(frame).save(f"{tmp_path}/model")
    output = PipelineModel.load(f"{tmp_path}/model").transform(frame)
    assert [row.prediction for row in output.collect()] == [0, 1] * 4


def test_estimator_saves_initial_centers_and_model(frame, tmp_path):
    KMeans(inputCols=["x"], initialCenters=np.array([[10], [0]])).save(f"{tmp_path}/estimator")
    first = KMeans.load(f"{tmp_path}/estimator").fit(frame)
    KMeans(initialModel=first).save(f"{tmp_path}/warm")
    assert KMeans.load(f"{tmp_path}/warm").fit(frame).predict([10]) == 0


def test_initial_centers_from_collected_rows_round_trip(spark, tmp_path):
    rows = [
        (Decimal(f"{day}.5"), dt.date(1970, 1, day), dt.datetime(1970, 1, day)) for day in (9, 1)
    ]
    frame = spark.createDataFrame(rows, "a decimal(2,1), b date, c timestamp_ntz")
    KMeans(inputCols=frame.columns, initialCenters=frame.collect(), maxIter=0).save(f"{tmp_path}/e")
    centers = KMeans.load(f"{tmp_path}/e").fit(frame).clusterCenters()
    assert np.array_equal(centers, [[9.5, 8, 8 * 86_400], [1.5, 0, 0]])


def test_parameter_grid_of_numpy_values_round_trips(spark, tmp_path):
    estimator = KMeans()
    grid = ParamGridBuilder().addGrid(estimator.k, np.arange(2, 4)).build()
    params = {
        "estimator": estimator,
        "estimatorParamMaps": grid,
        "evaluator": ClusteringEvaluator(),
    }
    CrossValidator(**params).save(f"{tmp_path}/search")
    loaded = CrossValidator.load(f"{tmp_path}/search").getEstimatorParamMaps()
    assert [list(param_map.values()) for param_map in loaded] == [[2], [3]]


def test_path_is_not_expanded_as_glob(frame, tmp_path):
    for k, name in enumerate(["m1", "m[1]"], 2):
        KMeans(k=k, inputCols=["x"]).fit(frame).save(f"{tmp_path}/{name}")
    assert KMeansModel.load(f"{tmp_path}/m[1]").clusterIds == [0, 1, 2]


def test_sparse_initial_centers_round_trip(frame, tmp_path):
    initial_centers = [SparseVector(5000, {index: 1.0}) for index in (0, 4000)]
    KMeans(featuresCol="words", initialCenters=initial_centers).save(f"{tmp_path}/estimator")
    centers = KMeans.load(f"{tmp_path}/estimator").fit(frame).clusterCenters()
    assert centers == [SparseVector(5000, {0: 4.0}), SparseVector(5000, {4000: 5.0})]


def test_overwrite_is_atomic(spark, frame, tmp_path, monkeypatch):
    path = f"{tmp_path}/model"
    old_model, new_model = (KMeans(k=k, inputCols=["x"]).fit(frame) for k in (2, 3))
    old_model.save(path)
    with pytest.raises(Exception, match="already exists"):
        new_model.save(path)
    if not is_connect(spark):
        original_write = HadoopPath.write_bytes

        def fail_on_metadata(self, data):
            if "metadata" in str(self):
                raise OSError("No space left on device")
            original_write(self, data)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(HadoopPath, "write_bytes", fail_on_metadata)
            new_model.write().overwrite().save(path)
    assert KMeansModel.load(path).clusterIds == [0, 1]
    new_model.write().overwrite().save(path)
    assert KMeansModel.load(path).clusterIds == [0, 1, 2]
    assert len(list(Path(path).glob("data/save=*"))) == 1


def test_load_error_names_the_cause(spark, tmp_path):
    with pytest.raises(InputError, match="no saved model at"):
        KMeansModel.load(f"{tmp_path}/nothing")
    with pytest.raises(InputError, match="holds a KMedoidsModel, not a KMeansModel"):
        KMeansModel.load(str(FIXTURES / "v1-kmedoids"))
    (tmp_path / "metadata").mkdir()
    future_metadata = {"formatVersion": 99, "centroidalVersion": "9.0"}
    (tmp_path / "metadata/part-00000").write_text(json.dumps(future_metadata))
    with pytest.raises(InputError, match=r"format version 99.*Upgrade to centroidal 9\.0"):
        KMeansModel.load(str(tmp_path))


def test_fit_and_save_without_persist_support(frame, tmp_path, monkeypatch):
    def raise_unsupported(*args):
        raise RuntimeError("PERSIST TABLE is not supported on serverless compute")

    monkeypatch.setattr(type(frame), "persist", raise_unsupported)
    KMeans(inputCols=["x"], sampleSize=3).fit(frame).save(f"{tmp_path}/model")
    output = KMeansModel.load(f"{tmp_path}/model").transform(frame)
    assert [row.prediction for row in output.collect()] == [0, 1] * 4


@pytest.mark.short
def test_format_version_2_loads(frame):
    model = KMeansModel.load(str(FIXTURES / "v2-kmeans"))
    assert (model.getScaling(), model.getCategoricalCols()) == ("log", ["tier"])
    assert model.featureNames == ["x", "y", "tier=0", "tier=1"]
    assert (model.summary.clusterWeights, model.summary.trainingWeight) == ([6, 10], 16)
    geometric_means = np.expm1(np.log1p([[0, 0], [0.2, 4], [0.4, 16], [0.6, 36]]).mean(axis=0))
    np.testing.assert_allclose(model.clusterCenters()[0], [*geometric_means, 1, 0])
    rows = frame.selectExpr("*", "int(x > 5) AS tier", "1.5D + int(x > 5) AS weight")
    assert model.computeCost(rows) == pytest.approx(15.067108467159851)


def test_column_formats_round_trip():
    fitted_model = fit_model({"day": [1.0, 2.0]}, 2).fitted_model
    column = FeatureColumn("day", "date", date_order="dmy", naive_is_utc=True)
    description, table = encode_model(
        replace(fitted_model, feature_schema=FeatureSchema((column,)))
    )
    description = json.loads(json.dumps(description))
    assert decode_model(description, table).feature_schema.columns == (column,)
    del description["columns"][0]["date_order"]
    assert decode_model(description, table).feature_schema.columns[0].date_order == ""


def test_format_version_1_stays_unscaled_in_a_warm_start(frame):
    previous = KMeansModel.load(str(FIXTURES / "v1-sparse"))
    assert previous.summary.trainingWeight is None
    assert KMeans(initialModel=previous).fit(frame).getScaling() == previous.getScaling()
    medoids = KMedoids(initialModel=str(FIXTURES / "v1-kmedoids"), distanceMeasure="euclidean")
    assert medoids.fit(frame).getScaling() == "none"


@pytest.mark.parametrize("directory", ["metadata", "data"])
def test_bit_flip_error_names_the_file(frame, tmp_path, directory):
    model = KMedoids(inputCols=["x"]).fit(frame)
    model.save(f"{tmp_path}/model")
    for checksum_file in tmp_path.rglob("*.crc"):
        checksum_file.unlink()
    [path] = (tmp_path / "model" / directory).rglob("part-*")
    content = path.read_bytes()
    if directory == "data":
        offsets = [content.index(model.clusterCenters()[0].tobytes()[:4]), len(content) - 1]
    else:
        offsets = [0, *(content.index(key) + len(key) for key in (b'"ids": [', b'"formatV'))]
    for offset in offsets:
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        with pytest.raises(InputError, match=f"model/{directory}.* is corrupt"):
            KMedoidsModel.load(f"{tmp_path}/model")


@pytest.mark.parametrize("failing_directory", ["data", "metadata"])
def test_failed_overwrite_through_spark_keeps_the_old_model(
    frame, tmp_path, monkeypatch, failing_directory
):
    """Uses the writer of Spark Connect on any session."""
    monkeypatch.setattr("centroidal.ml.persistence.is_connect", lambda spark: True)
    path = f"{tmp_path}/model"
    old_model, new_model = (KMeans(k=k, inputCols=["x"]).fit(frame) for k in (2, 3))
    old_model.save(path)
    method = "parquet" if failing_directory == "data" else "text"
    original_write = getattr(type(frame.write), method)

    def delete_then_fail(self, target):
        if target != f"{path}/{failing_directory}":
            return original_write(self, target)
        shutil.rmtree(target, ignore_errors=True)
        raise OSError("No space left on device")

    for _ in range(2):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(type(frame.write), method, delete_then_fail)
            new_model.write().overwrite().save(path)
        assert KMeansModel.load(path).clusterIds == [0, 1]
    new_model.write().overwrite().save(path)
    assert KMeansModel.load(path).clusterIds == [0, 1, 2]
    assert len(list(Path(path).rglob("*.parquet"))) == 1
