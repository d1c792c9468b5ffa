"""Exported SQL, run in Spark."""

import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql.pandas.types import from_arrow_schema

from centroidal import KMeans
from tests.sql_cases import CASES

# Each query takes Spark a second to plan, so the other cases run with the slow tests.
MARKS = {
    **dict.fromkeys(("quoting", "array", "timestamps", "formatted-numbers"), pytest.mark.short),
    **dict.fromkeys(("standard-scaling", "gower-skip", "kmeans-euclidean-offsets"), ()),
}


@pytest.fixture
def new_york_session(spark):
    previous_zone = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    yield spark
    spark.conf.set("spark.sql.session.timeZone", previous_zone)


def create_frame(spark, table):
    schema = from_arrow_schema(table.schema, prefer_timestamp_ntz=True)
    return spark.createDataFrame(table, schema)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, pytest.mark.slow)) for name in CASES]
)
def test_labels_equal_the_model(new_york_session, name):
    case = CASES[name]
    create_frame(new_york_session, case.table).createOrReplaceTempView("sql_rows")
    rows = new_york_session.sql(f"SELECT {case.get_sql('spark')} FROM sql_rows").collect()
    assert [row[0] for row in rows] == case.get_expected_labels()


def test_vector_column_and_struct_field(spark):
    vectors = [Vectors.dense(0, 1, 0), Vectors.sparse(3, {2: 9}), Vectors.dense(1), None]
    rows = [(vector, (x,)) for vector, x in zip(vectors, [0.0, 9.0, 1.0, None], strict=True)]
    frame = spark.createDataFrame(rows, ["features", "p"])
    for estimator in (KMeans(), KMeans(inputCols=["p._1"])):
        model = estimator.fit(frame)
        labels = model.transform(frame).selectExpr("prediction", model.toSql()).collect()
        assert [row[1] for row in labels] == [row[0] for row in labels]
        assert {row[1] for row in labels} == {0, 1, None}
