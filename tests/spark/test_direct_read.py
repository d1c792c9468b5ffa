"""The direct Parquet read returns the same values as Spark's reader, or is not used."""

from base64 import b64encode
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.parquet import encryption
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from centroidal import KMeans
from centroidal.spark import readers
from centroidal.spark.session import is_connect


@pytest.fixture
def fit_mean(spark, monkeypatch):
    """A function that returns the mean of the features, and whether Parquet was read directly."""
    if is_connect(spark):
        pytest.skip("Connect always reads through Spark")
    monkeypatch.setattr(readers, "MAX_COLLECTED_BYTES", 0)

    def fit_single_center(frame, *column_names):
        model = KMeans(k=1, inputCols=list(column_names)).fit(frame)
        is_direct = model.summary.route["read"] == "direct_parquet"
        return np.asarray(model.clusterCenters()[0]).tolist(), is_direct

    return fit_single_center


def write_parquet(path, **columns):
    path.parent.mkdir(exist_ok=True, parents=True)
    pq.write_table(pa.table(columns), path, row_group_size=1)


@contextmanager
def enable_setting(spark, setting):
    spark.conf.set(setting, "true")
    try:
        yield
    finally:
        spark.conf.unset(setting)


@pytest.mark.short
def test_supported_filters_and_projections_are_read_directly(spark, fit_mean, tmp_path):
    directory = tmp_path / "a b%20+é"
    write_parquet(
        directory / "day=1/a.parquet", x=[1, 2, None], v=[[1.0], [2.0], None], y=["1", "2", "9"]
    )
    fixed_size_list = pa.array([[9.0]], pa.list_(pa.float64(), 1))
    write_parquet(directory / "day=4/b.parquet", y=["3"], v=fixed_size_list, x=[6])
    write_parquet(
        directory / "unpartitioned.parquet", x=[1000], v=[[1000.0]], y=["1000"]
    )  # Spark ignores it
    frame = spark.read.parquet(str(directory))
    assert fit_mean(frame.withColumnRenamed("x", "z"), "y", "z") == ([2, 3], True)
    assert fit_mean(frame, "v") == ([4], True)
    assert fit_mean(frame, "day") == ([1.75], False)
    assert fit_mean(frame.where("x > 1"), "x") == ([4], True)
    assert fit_mean(frame.where("day = 1"), "x") == ([1.5], True)
    assert fit_mean(frame.where("day = 4 OR x = 1"), "x") == ([3.5], False)
    assert fit_mean(frame.limit(9), "x") == ([3], False)
    assert fit_mean(frame.withColumn("x", F.col("x") * 2), "x") == ([6], False)


@pytest.mark.short
def test_vector_column_is_read_directly(spark, fit_mean, tmp_path):
    rows = [(Vectors.dense(1, 2),), (Vectors.sparse(2, {0: 3}),), (None,)]
    spark.createDataFrame(rows, ["v"]).write.parquet(f"{tmp_path}/in")
    assert fit_mean(spark.read.parquet(f"{tmp_path}/in"), "v") == ([2, 1], True)


@pytest.mark.short
def test_array_to_vector_of_stored_floats_is_read_directly(spark, fit_mean, tmp_path):
    float32_lists = pa.array([[0.5, 2], [1.5, 4]], pa.list_(pa.float32(), 2))
    write_parquet(
        tmp_path / "a.parquet", d=[[1.0, 2.0], [3.0, 4.0]], f=float32_lists, i=[[1, 2], [3, 6]]
    )
    frame = spark.read.parquet(str(tmp_path))
    expected_results = {"d": ([2, 3], True), "f": ([1, 3], True), "i": ([2, 4], False)}
    for name, expected in expected_results.items():
        assert fit_mean(frame.withColumn("v", array_to_vector(F.col(name))), "v") == expected
    assert fit_mean(frame.withColumn("v", array_to_vector(F.reverse("d"))), "v") == ([3, 2], False)


def test_mismatched_schemas_and_cached_frames_are_read_by_spark(spark, fit_mean, tmp_path):
    write_parquet(tmp_path / "a.parquet", x=[1.0, 2.0])
    write_parquet(tmp_path / "b.parquet", X=[6.0])
    assert fit_mean(spark.read.parquet(str(tmp_path)), "x") == ([3], False)
    cached = spark.read.parquet(f"{tmp_path}/a.parquet").cache()
    cached.count()
    write_parquet(tmp_path / "a.parquet", x=[7.0, 8.0])
    assert fit_mean(cached, "x") == ([1.5], False)
    cached.unpersist()


def test_field_id_matching_is_read_by_spark(spark, fit_mean, tmp_path):
    field_ids = {"x": "1", "y": "2"}
    fields = [
        pa.field(name, "double", metadata={"PARQUET:field_id": field_ids[name]})
        for name in field_ids
    ]
    pq.write_table(pa.table([[1.0], [9.0]], schema=pa.schema(fields)), tmp_path / "a.parquet")
    (tmp_path / "b.parquet").write_bytes((tmp_path / "a.parquet").read_bytes())
    remapped_schema = StructType().add("x", "double", metadata={"parquet.field.id": 2})
    with enable_setting(spark, "spark.sql.parquet.fieldId.read.enabled"):
        assert fit_mean(spark.read.schema(remapped_schema).parquet(str(tmp_path)), "x") == (
            [9],
            False,
        )


def test_ignore_corrupt_files_setting_is_respected(spark, fit_mean, tmp_path):
    write_parquet(tmp_path / "a.parquet", x=[1.0, 2.0])
    write_parquet(tmp_path / "b.parquet", x=[9.0])
    with open(tmp_path / "b.parquet", "r+b") as file:
        file.write(b"PAR1" + b"\xff" * 16)  # overwrites the first page header only
    with enable_setting(spark, "spark.sql.files.ignoreCorruptFiles"):
        assert fit_mean(spark.read.parquet(str(tmp_path)), "x") == ([1.5], False)


def test_corrupt_value_fails_page_checksum(spark, fit_mean, tmp_path):
    file = tmp_path / "a.parquet"
    pq.write_table(pa.table({"x": [0.1, 0.2]}), file, row_group_size=1, write_page_checksum=True)
    file.write_bytes(file.read_bytes().replace(*(np.float64(x).tobytes() for x in (0.1, 0.7)), 1))
    with pytest.raises(Exception, match="CRC checksum verification failed"):
        fit_mean(spark.read.parquet(str(file)), "x")


def test_ignore_missing_files_setting_is_respected(spark, fit_mean, tmp_path, monkeypatch):
    write_parquet(tmp_path / "a.parquet", x=[1.0, 2.0])
    write_parquet(tmp_path / "b.parquet", x=[9.0])
    plan_parquet_scan = readers.plan_parquet_scan

    def plan_then_delete_file(*args):
        try:
            return plan_parquet_scan(*args)
        finally:
            (tmp_path / "b.parquet").unlink()

    monkeypatch.setattr(readers, "plan_parquet_scan", plan_then_delete_file)
    with enable_setting(spark, "spark.sql.files.ignoreMissingFiles"):
        assert fit_mean(spark.read.parquet(str(tmp_path)), "x") == ([1.5], False)


def test_encrypted_files_are_read_by_spark(spark, fit_mean, tmp_path):
    class PlaintextKmsClient(encryption.KmsClient):
        def wrap_key(self, key, name):
            return b64encode(key)

    configuration = encryption.EncryptionConfiguration(
        "f", column_keys={"c": ["x"]}, plaintext_footer=True
    )
    factory = encryption.CryptoFactory(lambda _: PlaintextKmsClient())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), configuration)
    table = pa.table({"x": [1.0, 2.0], "y": [3.0, 4.0]})
    pq.write_table(
        table, tmp_path / "a.parquet", row_group_size=1, encryption_properties=properties
    )
    frame = spark.read.parquet(str(tmp_path))
    assert fit_mean(frame, "y") == ([3.5], False)
    with pytest.raises(Exception, match="ParquetCryptoRuntimeException"):
        fit_mean(frame, "x")
