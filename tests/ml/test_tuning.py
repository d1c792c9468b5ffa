"""`choose_k`, `evaluate` and a summary's scores, on Spark."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn import metrics

from centroidal import InputError, KMeans, KMeansModel, KMedoids, choose_k, evaluate
from centroidal.metrics import internal
from centroidal.spark.session import is_connect

FEATURES = ["<b>x</b>", "$y$"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    true_labels = rng.integers(3, size=300)
    rows = np.array([[0, 0], [9, 0], [0, 9]])[true_labels] + rng.normal(0, 1.5, (300, 2)).round()
    return pd.DataFrame(rows, columns=FEATURES).assign(
        species=np.array(["a", "b", "c"])[true_labels]
    )


@pytest.fixture(scope="module")
def frame(spark, table):
    return spark.createDataFrame(table)


@pytest.fixture(scope="module")
def choice(frame):
    return choose_k(KMeans(inputCols=FEATURES), frame, [5, 2, 3, 4, 3])


def test_choose_k_selects_highest_silhouette(choice):
    assert (choice.k, choice.elbow, choice.hasStructure) == (3, 3, True)
    assert choice.rule == "the highest silhouette"
    assert choice.model.getK() == len(choice.model.clusterCenters()) == 3
    scores = choice.toPandas()
    assert list(scores.index) == list(choice.models) == [2, 3, 4, 5]
    assert scores.cost.is_monotonic_decreasing
    assert scores.cost[4] == choice.models[4].summary.trainingCost
    assert scores.silhouette[3] == choice.model.summary.scores["silhouette"]


def test_as_dict_has_the_keys_of_summary_json(choice):
    assert list(choice.asDict()) == ["table", "k", "rule", "elbow", "has_structure", "notes"]


def test_default_candidates_are_limited_by_distinct_rows(spark):
    small_frame = spark.createDataFrame([(0,), (1,), (9,), (10,)] * 3, "x int")
    assert list(choose_k(KMedoids(inputCols=["x"]), small_frame).models) == [2, 3, 4]
    with pytest.raises(InputError, match=r"k=5 needs at least 5 .* has 4"):
        choose_k(KMedoids(inputCols=["x"]), small_frame, [2, 5])


@pytest.mark.parametrize("ks", [[], 5, "auto", [0, 2], [2.5], range(2, 10**12)])
def test_invalid_candidates_are_rejected(frame, ks):
    with pytest.raises(InputError, match="must"):
        choose_k(KMeans(inputCols=FEATURES), frame, ks)


@pytest.mark.short
def test_evaluate_agrees_with_scikit_learn_for_any_partitions(spark, choice, table, frame):
    model = choice.model
    rows = table[FEATURES].to_numpy()
    labels = [model.predict(row) for row in rows.tolist()]
    invalid_frame = spark.createDataFrame([(None, 1.0, "a")], frame.schema)
    scores = evaluate(model, frame.union(invalid_frame).repartition(3), labelCol="Species")
    expected = {
        "rows": 301,
        "skipped_rows": 1,
        "cost": model.summary.trainingCost,
        "silhouette": metrics.silhouette_score(rows, labels),
        "calinski_harabasz": metrics.calinski_harabasz_score(rows, labels),
        "davies_bouldin": metrics.davies_bouldin_score(rows, labels),
        "adjusted_rand": metrics.adjusted_rand_score(table.species, labels),
        "normalized_mutual_info": metrics.normalized_mutual_info_score(table.species, labels),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert scores["contingency"]["counts"] == pd.crosstab(table.species, labels).values.tolist()
    assert scores["silhouette"] == model.summary.scores["silhouette"]


def test_evaluate_on_executors_leaves_nothing_cached(spark, choice):
    def create_frame(partition_count):
        columns = "id % 997 / 90 AS `<b>x</b>`", "id % 991 / 90 AS `$y$`", "id % 2 AS odd", "id"
        return spark.range(0, 300_000, 1, partition_count).selectExpr(*columns)

    scores = evaluate(choice.model, create_frame(1), "odd")
    assert scores == evaluate(choice.model, create_frame(5), "odd")
    assert not scores["silhouette_exact"]
    assert 0 < scores["silhouette_error"] < 0.01
    assert np.sum(scores["contingency"]["counts"]) == 300_000
    with pytest.raises(InputError, match="more than 10,000 different"):
        evaluate(choice.model, create_frame(2), "id")
    if not is_connect(spark):
        assert not spark.sparkContext._jsc.getPersistentRDDs()


def test_label_column_cannot_be_a_feature(choice, frame):
    with pytest.raises(InputError, match="also a feature"):
        evaluate(choice.model, frame, "$Y$")


def test_scores_are_lazy_and_saved_with_the_model(frame, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(internal, "ChunkedPairwiseDistances", None)
        model = KMeans(k=3, inputCols=FEATURES).fit(frame)
    model.save(str(tmp_path / "model"))
    for restored_model in (
        KMeansModel.load(str(tmp_path / "model")),
        pickle.loads(pickle.dumps(model)),
    ):
        assert restored_model.summary.scores == model.summary.scores
        assert restored_model.summary.scores["silhouette"] > 0.5
        assert restored_model.summary.plot().axes[0].get_title("left") == "Rows in each cluster"


def test_notebook_tables_and_plots_render(choice):
    summary = choice.model.summary
    assert "<th>&lt;b&gt;x&lt;/b&gt;</th>" in summary._repr_html_()
    assert f"<td>{summary.clusterSizes[0]}</td>" in summary._repr_html_()
    assert choice._repr_html_().count("<tr") == 5
    assert "Chose k = 3: the highest silhouette." in repr(choice)
    assert ">$y$</text>" in summary.plot()._repr_html_()
    figure = Figure()
    assert choice.plot(figure) is figure
    assert figure.axes[0].lines[0].get_ydata().tolist() == [row["cost"] for row in choice.table]
    png_buffer = io.BytesIO()
    summary.plot().savefig(png_buffer, format="png")
    assert png_buffer.getvalue().startswith(b"\x89PNG")
