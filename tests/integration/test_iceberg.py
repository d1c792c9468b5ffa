"""What only Iceberg has: branches, metadata files as paths, and the Hadoop catalog."""

import pytest

from centroidal.errors import InputError
from centroidal.io.catalog import describe_table
from centroidal.io.reader import read_table
from centroidal.io.table import ReadOptions


def read_ids(spark, source, **options):
    table = read_table(spark, source, ReadOptions(options=options))
    assert table.snapshot["format"] == "iceberg"
    return sorted(row.id for row in table.frame.collect())


def add_hadoop_catalog(spark, name, warehouse):
    spark.conf.set(f"spark.sql.catalog.{name}", "org.apache.iceberg.spark.SparkCatalog")
    spark.conf.set(f"spark.sql.catalog.{name}.type", "hadoop")
    spark.conf.set(f"spark.sql.catalog.{name}.warehouse", warehouse)


def test_branch_and_metadata_file_are_read(spark):
    spark.sql("CREATE TABLE sales.branched USING iceberg AS SELECT 1 AS id")
    spark.sql("ALTER TABLE sales.branched CREATE BRANCH audit")
    spark.sql("INSERT INTO sales.branched VALUES (2)")
    assert read_ids(spark, "table:sales.branched") == [1, 2]
    assert read_ids(spark, "table:sales.branched", branch="audit") == [1]
    assert read_ids(spark, "table:lake.sales.branched.branch_audit") == [1]
    entries = spark.table("sales.branched.metadata_log_entries").orderBy("timestamp").collect()
    assert read_ids(spark, entries[0].file) == [1]
    with pytest.raises(InputError, match="only its catalog knows"):
        read_ids(spark, describe_table(spark, ["sales", "branched"]).location)


def test_path_is_read_at_one_snapshot_without_deleted_rows(spark, tmp_path):
    add_hadoop_catalog(spark, "files", str(tmp_path))
    spark.sql(
        "CREATE TABLE files.db.t USING iceberg TBLPROPERTIES ('format-version' = '3',"
        " 'write.delete.mode' = 'merge-on-read') AS SELECT id FROM range(0, 3, 1, 1)"
    )
    spark.sql("DELETE FROM files.db.t WHERE id = 1")
    assert spark.table("files.db.t.delete_files").count() == 1
    table = read_table(spark, f"{tmp_path}/db/t", ReadOptions())
    spark.sql("INSERT INTO files.db.t VALUES (3)")
    assert sorted(row.id for row in table.frame.collect()) == [0, 2]
    assert read_ids(spark, f"{tmp_path}/db/t") == [0, 2, 3]


def test_hadoop_catalog_on_s3_is_refused_as_output(spark, store):
    add_hadoop_catalog(spark, "renaming", f"{store.uri}/warehouse")
    error = store.fit("rows.csv", "--output-table", "renaming.db.t", status=2).err
    assert "not atomic" in error
    assert "--view" in error


def test_view_without_an_output_table_is_refused(store):
    assert "Add --output-table" in store.fit("rows.csv", "--view", "sales.latest", status=2).err
