"""Selects the file system implementations for a session: Hadoop's, or those for Spark Connect."""

from pyspark.sql import SparkSession

from centroidal.io.filesystem import HadoopFileSystem, HadoopPath, InputFileSystem, SparkPath
from centroidal.spark.session import is_connect
lazy from centroidal.io.arrow_path import ArrowPath
lazy from centroidal.io.connect_filesystem import ConnectFileSystem


def open_path(spark: SparkSession, path: str) -> SparkPath:
    """Return a path that both this process and Spark read and write."""
    return ArrowPath.from_uri(path) if is_connect(spark) else HadoopPath(spark, path)


def open_input_file_system(spark: SparkSession, path: str) -> InputFileSystem:
    """Return the file system of an input, which only Spark needs to reach."""
    return ConnectFileSystem(spark, path) if is_connect(spark) else HadoopFileSystem(spark, path)
