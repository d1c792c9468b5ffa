"""Switching a view while it is queried."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq

from centroidal.io.filesystem import HadoopPath
from centroidal.job.run_store.runs import Run
from centroidal.job.views import View, switch_view


def test_switch_keeps_properties_and_fails_no_query(spark, tmp_path):
    def create_run(run_id, **columns):
        (tmp_path / run_id / "assignments").mkdir(parents=True)
        pq.write_table(pa.table(columns), tmp_path / run_id / "assignments/part-0.parquet")
        summary = {"run_id": run_id, "output_format": "parquet"}
        return Run(HadoopPath(spark, str(tmp_path / run_id)), summary)

    runs = [create_run("a", cluster=[0]), create_run("b", cluster=[1], added=["x"])]
    switch_view(spark, View("switched"), runs[0])
    try:
        spark.sql("ALTER VIEW switched SET TBLPROPERTIES ('team' = 'sales')")
        with ThreadPoolExecutor(1) as pool:
            switches = pool.map(lambda run: switch_view(spark, View("switched"), run), runs * 2)
            for _ in range(4):
                [row] = spark.sql("SELECT run_id, cluster FROM switched").collect()
                assert tuple(row) in [("a", 0), ("b", 1)]
            list(switches)
        assert tuple(spark.table("switched").first()) == (1, "x", "b")
        assert spark.sql("SHOW TBLPROPERTIES switched ('team')").first().value == "sales"
    finally:
        spark.sql("DROP VIEW switched")
