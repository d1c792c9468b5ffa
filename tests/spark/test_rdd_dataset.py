"""The memory use of Spark's own block cache."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import fits
from tests.processes import run_process

# The route setting makes Spark read and cache the rows, as on a cluster.
FIT_SCRIPT = """
import sys
from pyspark.sql import SparkSession
from centroidal import KMeans

settings = {"spark.driver.memory": "1g", "centroidal.execution.route": "spark"}
spark = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
frame = spark.read.parquet(sys.argv[1])
print(sum(KMeans(sampleSize=1000, maxIter=1).fit(frame).summary.clusterSizes))
"""


@pytest.mark.slow
def test_fit_succeeds_on_input_larger_than_the_heap(tmp_path):
    rows = np.random.default_rng(0).random((500_000, 32))  # a row group of Spark's default size
    pq.write_table(pa.table(fits.to_arrow_columns(rows)), tmp_path / "0.parquet")
    for file_index in range(1, 12):
        (tmp_path / f"{file_index}.parquet").hardlink_to(tmp_path / "0.parquet")
    stdout, _ = run_process(sys.executable, "-c", FIT_SCRIPT, tmp_path, cwd=tmp_path)
    assert stdout.split() == ["6000000"]
