"""Delta or Iceberg tables on S3, as the input and as --output-table."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyspark.sql import functions as F

from centroidal import KMeans
from centroidal.errors import InputError
from centroidal.io.output_table import OutputTable
from centroidal.io.reader import read_table
from centroidal.io.table import ReadOptions
from tests.integration.stores import (
    FEATURE_FLAGS,
    TABLE_FORMAT,
    create_groups,
    get_expected_assignments,
)


@pytest.fixture
def name(store):
    return f"sales.{store.uri.rpartition('/')[2]}"


def count_rows_by_run(spark, name):
    return dict(spark.sql(f"SELECT run_id, count(*) FROM {name} GROUP BY run_id").collect())


def test_three_scheduled_months_with_retry_promotion_and_rollback(spark, store, name, tmp_path):
    months = {"2027-01": (0, 10, 20), "2027-02": (0, 10, 21), "2027-03": (0, 10)}
    spark.sql(f"CREATE TABLE {name}_in (id int, x double, month string) USING {TABLE_FORMAT}")
    config = tmp_path / "job.toml"
    config.write_text(f"""
        input = "table:{name}_in"
        where = "month = '{{month}}'"
        run-id = "{{month}}"
        features = ["x"]
        id-col = "id"
        k = 3
        min-cluster-size = 8
        report = false
        output = "{store.output}"
        output-table = "{name}"
        view = "{name}_latest"
    """)

    def run_month(month, status=0):
        return store.run("fit", "--config", config, "--var", f"month={month}", status=status)

    def read_view():
        return count_rows_by_run(spark, f"{name}_latest")

    for month, x_values in months.items():
        create_groups(spark, *x_values).withColumn("month", F.lit(month)).writeTo(
            f"{name}_in"
        ).append()
        summary = run_month(month, status=3 if month == "2027-03" else 0).summary
        assert summary["snapshot"]["format"] == TABLE_FORMAT
    assert "already complete" in run_month("2027-02").err
    assert count_rows_by_run(spark, name) == {"2027-01": 30, "2027-02": 30}
    assert read_view() == {"2027-02": 30}

    store.promote("2027-03", "--config", config)
    occurrences = spark.sql(f"""
        SELECT count(t.id) AS n FROM {name}_in i
        FULL JOIN {name} t ON i.month = t.run_id AND i.id = t.id GROUP BY i.month, i.id
    """)
    assert [row.n for row in occurrences.collect()] == [1] * (30 + 30 + 22)
    assert (store.read_latest(), read_view()) == ("2027-03", {"2027-03": 22})

    store.promote("2027-01")
    run_month("2027-02")  # a late retry does not undo the rollback
    assert count_rows_by_run(spark, name) == read_view() == {"2027-01": 30}
    assert store.read_latest() == "2027-01"
    assert list(store.get_statuses().values()) == ["rolled_back", "rolled_back", "published"]


def test_commit_to_the_input_during_a_run_is_not_read(spark, store, name, monkeypatch):
    create_groups(spark, 0, 10).writeTo(name).using(TABLE_FORMAT).create()
    fit_estimator = KMeans.fit

    def fit_after_commit(estimator, frame):
        create_groups(spark, 50).writeTo(name).overwrite(F.lit(True))
        return fit_estimator(estimator, frame)

    with monkeypatch.context() as patch:
        patch.setattr(KMeans, "fit", fit_after_commit)
        summary = store.fit(f"table:{name}", *FEATURE_FLAGS, "--k", 2).summary
    assert store.read_assignments() == get_expected_assignments(0, 1)
    assert [round(cluster["center"][0]) for cluster in summary["clusters"]] == [0, 10]
    version = summary["snapshot"]["version"]
    assert spark.sql(f"SELECT * FROM {name} VERSION AS OF {version}").count() == 22

    predict = "predict", store.output, f"table:{name}", "--output", f"{store.uri}/scored"
    scored = store.run(*predict, "--output-table", f"{name}_scored", "--run-id", "now").summary
    assert scored["snapshot"]["version"] != version
    assert count_rows_by_run(spark, f"{name}_scored") == {"now": 12}
    earlier = read_table(spark, f"table:{name}", ReadOptions(options={"versionAsOf": version}))
    assert (earlier.frame.count(), earlier.snapshot) == (22, summary["snapshot"])


def test_deleted_rows_and_renamed_columns_are_applied(spark, store, name):
    properties = {
        "delta": "delta.enableDeletionVectors = true, delta.columnMapping.mode = 'name'",
        "iceberg": "'write.delete.mode' = 'merge-on-read', 'format-version' = '2'",
    }
    spark.sql(
        f"CREATE TABLE {name} (id int, x double, y double) USING {TABLE_FORMAT}"
        f" TBLPROPERTIES ({properties[TABLE_FORMAT]})"
    )
    rows = create_groups(spark, 0, 10, 20).select(
        "id", F.lit(-1.0).alias("x"), F.col("x").alias("y")
    )
    rows.writeTo(name).append()
    spark.sql(f"DELETE FROM {name} WHERE id >= 200")
    if TABLE_FORMAT == "delta":
        metrics = spark.sql(f"DESCRIBE HISTORY {name} LIMIT 1").first().operationMetrics
        assert metrics["numDeletionVectorsAdded"] == "1"
    else:
        assert spark.table(f"{name}.delete_files").count() == 1
    spark.sql(f"ALTER TABLE {name} RENAME COLUMN x TO constant")
    spark.sql(f"ALTER TABLE {name} RENAME COLUMN y TO x")
    summary = store.fit(f"table:{name}", *FEATURE_FLAGS, "--k", 2).summary
    assert [round(cluster["center"][0]) for cluster in summary["clusters"]] == [0, 10]
    assert store.read_assignments() == get_expected_assignments(0, 1)


def test_table_gains_columns_and_refuses_lossy_types(spark, store, name):
    table = OutputTable.open(spark, name, store.output)
    table.replace_run("a", spark.sql("SELECT 1L AS id, 'it' AS `old name`"))
    table.replace_run("b", spark.sql("SELECT array(0.5D) AS added, 2 AS ID"))
    with pytest.raises(InputError, match="has type double, but bigint"):
        table.replace_run("c", spark.sql("SELECT 2.5D AS id"))
    assert sorted(map(tuple, spark.table(name).collect())) == [
        (1, "it", "a", None),
        (2, None, "b", [0.5]),
    ]
    with pytest.raises(InputError, match="holds the runs of"):
        OutputTable.open(spark, name, f"{store.uri}/other")


def test_concurrent_runs_create_the_table_and_keep_both_partitions(spark, store, name):
    barrier = threading.Barrier(2, timeout=120)

    def write_run(run_id):
        # Spark takes spark.sql.defaultCatalog from the thread's active session.
        spark._jvm.SparkSession.setActiveSession(spark._jsparkSession)
        table = OutputTable.open(spark, name, store.output)
        for row_count in (2, 3):  # the creation, then an overwrite
            barrier.wait()
            table.replace_run(run_id, spark.range(row_count, numPartitions=1))

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_run, "ab"))
    assert count_rows_by_run(spark, name) == {"a": 3, "b": 3}


def test_unsuitable_tables_are_refused_before_any_output(spark, store, name):
    spark.sql(f"CREATE TABLE {name} (id int, run_id string) USING {TABLE_FORMAT}")
    plain_name = f"spark_catalog.default.{name.removeprefix('sales.')}"
    spark.sql(f"CREATE TABLE {plain_name} (id int, run_id string) USING parquet")
    for table, message in [
        (name, "not partitioned by run_id"),
        (plain_name, "--view"),
        ("nowhere.segments", "database"),
        ("a; DROP TABLE b", "takes a name"),
    ]:
        assert message in store.fit("rows.csv", "--output-table", table, status=2).err
    assert not store.get_path("out").exists()
