"""Seeded random queries: a direct read returns exactly the rows that Spark returns."""

import random
from collections import Counter
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import functions as F

from centroidal import InputError, KMeans
from centroidal.data.vectors import extract_matrices
from centroidal.spark import readers
from centroidal.spark.direct import UnsupportedScanError
from centroidal.spark.direct.parquet import plan_parquet_scan
from centroidal.spark.direct.storage import translate_s3a_settings
from centroidal.spark.session import is_connect

ROW_COUNT = 400
QUERY_COUNT = 40
FLOATS = [0.0, -0.0, 0.0, 0.1, -2.5, 1e30, float("inf"), float("nan")]
FLOAT_LITERALS = ["0", "-0.0D", "0.1D", "0.1F", "double('nan')", "double('inf')"]
TIMESTAMPS = [datetime(year, 3, 4, 5, 6, 7, 8, UTC) for year in (1000, 1969, 2026)]
# Per column: its type, its values, and the literals to compare it with.
COLUMNS = {
    "flag": (pa.bool_(), [False, True], ["true", "false"]),
    "tiny": (pa.int8(), [-128, 0, 0, 5], ["0", "5", "4.5D"]),
    "small": (pa.int32(), [0, 0, 3, 2**31 - 1], ["3", "2147483647", "2147483648"]),
    "big": (pa.int64(), [0, 2**53 + 1, -(2**63)], ["0", "9007199254740993", "9007199254740992D"]),
    "single": (pa.float32(), FLOATS, FLOAT_LITERALS),
    "double": (pa.float64(), FLOATS, FLOAT_LITERALS),
    "text": (pa.string(), ["", "a", "A", "é", "\U0001f600", "\uffee"], ["''", "'a'", "'\uffee'"]),
    "day": (pa.date32(), [date(1000, 1, 1), date(2026, 5, 1)], ["'1000-01-01'", "'2026-01-01'"]),
    "time": (pa.timestamp("us", "UTC"), TIMESTAMPS, ["'1969-03-04 05:06:07.000008Z'", "'2000'"]),
}
NUMERIC_NAMES = ["flag", "tiny", "small", "big", "single", "double"]
COMPARISONS = ["=", "!=", "<", "<=", ">", ">=", "<=>"]


@pytest.fixture(autouse=True)
def require_classic_spark(spark):
    if is_connect(spark):
        pytest.skip("Connect always reads through Spark")


def generate_table(rng):
    columns = {
        name: pa.array(rng.choices([*values, None], k=ROW_COUNT), dtype)
        for name, (dtype, values, _) in COLUMNS.items()
    }
    parts = rng.choices(["a", "b c", None], k=ROW_COUNT)
    return pa.table(columns | {"id": range(ROW_COUNT), "part": parts}).sort_by("small")


def generate_predicate(rng, depth=2):
    if depth and rng.random() < 0.6:
        left, right = (generate_predicate(rng, depth - 1) for _ in range(2))
        return f"{rng.choice(['', 'NOT '])}({left} {rng.choice(['AND', 'OR'])} {right})"
    name = rng.choice(list(COLUMNS))
    literals = COLUMNS[name][2]
    comparison = rng.choice(COMPARISONS)
    return rng.choice(
        [
            *3 * [f"{name} {comparison} {rng.choice(literals)}"],
            f"{name} IS NULL",
            f"{rng.choice(['single', 'big', 'tiny'])} {comparison} double",
            f"isnan({rng.choice(['single', 'double'])})",
            "text IN ('a', 'é')",
            f"id IN ({', '.join(map(str, range(0, ROW_COUNT, 7)))})",
            f"double * 2 - single {comparison} 0.1D",
        ]
    )


def generate_query(frame, rng):
    frame = frame.where(generate_predicate(rng))
    frame = frame.where(rng.choice(["true", "part = 'b c'", "part IS NULL", "small <= 3"]))
    names = rng.sample(NUMERIC_NAMES, rng.randint(1, len(NUMERIC_NAMES)))
    frame = rng.choice([frame, frame.fillna(7), frame.dropna(thresh=1, subset=names)])
    handle_invalid = rng.choice(["keep", "skip"])
    assembler = VectorAssembler(inputCols=names, outputCol="v", handleInvalid=handle_invalid)
    vector = F.unwrap_udt("v").alias("v")
    return assembler.transform(frame).select(vector, "id", "text", "day", "time")


def count_rows(batches):
    """Return the multiset of rows. A vector is its bytes, and whether it is stored as sparse."""
    rows = Counter()
    for batch in filter(len, batches):
        [(_, matrix)] = extract_matrices(batch["v"])
        matrix = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
        vectors = [row.tobytes() for row in np.where(np.isnan(matrix), np.nan, matrix)]
        is_sparse = [isinstance(row, dict) and not row["type"] for row in batch["v"].to_pylist()]
        others = [column.to_pylist() for column in batch.columns[1:]]
        rows.update(zip(vectors, is_sparse, *others, strict=True))
    return rows


@pytest.mark.parametrize("writer", ["spark", pytest.param("arrow", marks=pytest.mark.short)])
def test_random_queries_return_the_rows_of_spark(spark, tmp_path, writer):
    rng = random.Random(writer)
    table = generate_table(rng)
    if writer == "spark":  # with INT96 timestamps
        spark.createDataFrame(table).write.partitionBy("part").parquet(f"{tmp_path}/in")
    else:  # Spark prunes by float statistics that ignore NaN, which would make it the wrong one
        exact_names = [name for name in table.column_names if name not in ("single", "double")]
        options = {"row_group_size": 20, "write_statistics": exact_names}
        pq.write_to_dataset(table, tmp_path / "in", ["part"], **options)
    source = spark.read.parquet(f"{tmp_path}/in")
    direct_count = 0
    for _ in range(QUERY_COUNT):
        frame = generate_query(source, rng)
        try:
            scan, row_groups = plan_parquet_scan(frame)
        except UnsupportedScanError:
            continue
        direct_count += 1
        assert count_rows(scan(row_groups)) == count_rows(frame.toArrow().to_batches())
    assert direct_count > 0.7 * QUERY_COUNT


def test_statistics_exclude_row_groups(spark, tmp_path):
    pq.write_table(pa.table({"x": range(100)}), tmp_path / "a.parquet", row_group_size=10)
    frame = spark.read.parquet(str(tmp_path)).where("x >= 19 AND x <= 30")
    assert [group.index_in_file for group in plan_parquet_scan(frame)[1]] == [1, 2, 3]


@pytest.mark.parametrize(
    "condition",
    [
        "collate(text, 'UTF8_LCASE') = 'a'",
        "id + 1 > 2",
        "id > (SELECT max(id) FROM range(3))",
        "_metadata.row_index > 1",
        "_metadata.file_name = 'a.parquet'",
        "rand() < 0.5",
        "(id IN (1, NULL)) IS NULL",
    ],
)
def test_other_conditions_are_left_to_spark(spark, tmp_path, condition):
    table = pa.table({"id": [1, 2], "text": ["a", "A"], "file_name": ["a.parquet", "b"]})
    pq.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(UnsupportedScanError):
        plan_parquet_scan(spark.read.parquet(str(tmp_path)).where(condition))


def test_julian_dates_are_left_to_spark(spark, tmp_path):
    dates = spark.sql("SELECT DATE'1000-01-01' AS day")
    spark.conf.set("spark.sql.parquet.datetimeRebaseModeInWrite", "LEGACY")
    try:
        dates.write.parquet(f"{tmp_path}/in")
    finally:
        spark.conf.unset("spark.sql.parquet.datetimeRebaseModeInWrite")
    with pytest.raises(UnsupportedScanError, match="Julian"):
        plan_parquet_scan(spark.read.parquet(f"{tmp_path}/in"))


def test_assembler_in_error_mode_fails_the_fit(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_COLLECTED_BYTES", 0)
    pq.write_table(pa.table({"x": [1.0, 2.0, None]}), tmp_path / "a.parquet", row_group_size=1)
    assembler = VectorAssembler(inputCols=["x"], outputCol="features")
    with pytest.raises(InputError, match='handleInvalid="error"'):
        KMeans(k=1).fit(assembler.transform(spark.read.parquet(str(tmp_path))))


STATIC_KEYS = {"access.key": "dummy", "secret.key": "dummy-secret", "endpoint": "127.0.0.1:9"}


def test_s3a_settings_are_translated():
    settings = STATIC_KEYS | {"connection.ssl.enabled": "false", "path.style.access": "true"}
    assert translate_s3a_settings(settings | {"threads.max": "4"}) == {
        "access_key": "dummy",
        "secret_key": "dummy-secret",
        "session_token": None,
        "region": "us-east-1",
        "scheme": "http",
        "endpoint_override": "127.0.0.1:9",
        "force_virtual_addressing": False,
    }


@pytest.mark.parametrize(
    "settings",
    [
        {"secret.key": ""},
        {"endpoint": ""},
        {"aws.credentials.provider": "org.apache.hadoop.fs.s3a.auth.AssumedRoleCredentialProvider"},
        {"encryption.algorithm": "CSE-KMS"},
        {"proxy.host": "127.0.0.1"},
        {"impl": "com.example.VendorFileSystem"},
    ],
)
def test_other_s3a_settings_are_left_to_spark(settings):
    with pytest.raises(UnsupportedScanError):
        translate_s3a_settings(STATIC_KEYS | settings)
