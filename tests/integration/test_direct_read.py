"""Direct reads from S3 and Delta give the model that Spark's reader gives, or are not used."""

import numpy as np
import pytest
from pyspark.ml.feature import VectorAssembler

from centroidal import KMeans
from centroidal.spark import readers

ROWS = "SELECT id, id % 2 AS part, double(id) AS x, double(-id) AS y FROM range(0, 40, 1, 2)"


@pytest.fixture(autouse=True)
def disable_driver_collect(monkeypatch):
    monkeypatch.setattr(readers, "MAX_COLLECTED_BYTES", 0)


def fit_mean(frame):
    """Return the mean of x over the filtered pipeline, and how the rows were read."""
    assembler = VectorAssembler(inputCols=["x", "y"], outputCol="features")
    model = KMeans(k=1).fit(assembler.transform(frame.where("part = 0 AND id >= 10")))
    return np.asarray(model.clusterCenters())[0, 0], model.summary.route["read"]


def test_parquet_on_s3_is_read_directly_with_static_keys_only(spark, store):
    spark.sql(ROWS).write.partitionBy("part").parquet(f"{store.uri}/a b")
    frame = spark.read.parquet(f"{store.uri}/a b")
    assert fit_mean(frame) == (24, "direct_parquet")
    spark.conf.set("fs.s3a.bucket.lake.requester.pays.enabled", "false")
    try:
        assert fit_mean(frame) == (24, "spark_arrow")
    finally:
        spark.conf.unset("fs.s3a.bucket.lake.requester.pays.enabled")


@pytest.mark.parametrize(
    ("table_property", "expected_route"),
    [
        ("delta.enableDeletionVectors = false", "direct_parquet"),
        ("delta.enableDeletionVectors = true", "spark_arrow"),
        ("delta.columnMapping.mode = 'name'", "spark_arrow"),
    ],
)
def test_delta_table_gives_its_live_rows(spark, store, table_property, expected_route):
    table = f"delta.`{store.uri}/table`"
    options = f"USING delta PARTITIONED BY (part) TBLPROPERTIES ({table_property})"
    spark.sql(f"CREATE TABLE {table} {options} AS {ROWS}")
    spark.sql(f"DELETE FROM {table} WHERE id = 38")
    assert fit_mean(spark.table(table)) == (23, expected_route)
    assert fit_mean(spark.sql(f"SELECT * FROM {table} VERSION AS OF 0"))[0] == 24
