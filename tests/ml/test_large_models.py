"""The routes of large models through Spark, with size thresholds lowered to a few kilobytes."""

import numpy as np
import pytest

from centroidal import KMeans, KMeansModel, load_predictor
from centroidal.cluster import sample_size
from centroidal.io import filesystem
from centroidal.spark import compat, exchange, shared_values
from tests import fits

ROWS = np.random.default_rng(0).normal(size=(2000, 24))
OPTIONS = {"k": 40, "maxIter": 2, "sampleSize": 500}
pytestmark = pytest.mark.short


@pytest.fixture(autouse=True)
def lowered_thresholds(monkeypatch):
    monkeypatch.setattr(sample_size, "_MIN_TWO_LEVEL_K", 0)
    monkeypatch.setattr(sample_size, "_MIN_TWO_LEVEL_WORK", 0)
    monkeypatch.setattr(filesystem, "_MAX_GATEWAY_BYTES", 1000)


@pytest.fixture
def frame(spark):
    return spark.createDataFrame([(row,) for row in ROWS.tolist()], "features array<double>")


def test_two_level_fit_equals_the_fit_without_spark(frame):
    model = KMeans(**OPTIONS).fit(frame.repartition(3))
    expected = fits.fit_model(ROWS, 40, max_iter=2, sample_size=500)
    np.testing.assert_array_equal(model.clusterCenters(), fits.get_centers(expected))


def test_large_model_is_fitted_saved_loaded_and_applied(spark, frame, tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_JOB_RESULT_BYTES", 15_000)
    monkeypatch.setattr(shared_values, "MAX_INLINE_BYTES", 7000)
    monkeypatch.setattr(compat, "get_temp_directory", lambda context: None)  # as on a cluster
    centers = ROWS[:60]
    model = KMeans(initialCenters=centers, maxIter=0, sampleSize=60).fit(frame)
    expected = fits.fit_model(ROWS, 60, initial_centers=centers, max_iter=0)
    assert model.summary.trainingCost == expected.cost
    model.save(f"file:{tmp_path}/model")
    loaded = KMeansModel.load(f"file:{tmp_path}/model")
    np.testing.assert_array_equal(loaded.clusterCenters(), centers)
    labels = fits.predict_labels(expected, ROWS).tolist()
    assert [row.prediction for row in loaded.transform(frame).collect()] == labels
    assert load_predictor(tmp_path / "model").predict(ROWS).tolist() == labels
