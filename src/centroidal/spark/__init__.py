"""Execution on Spark: the execution plan, distributed datasets and the prediction UDF."""
