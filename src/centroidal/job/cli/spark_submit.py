"""Access to the JVM, files and logging configuration that spark-submit has set up."""

import os
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from centroidal.spark.compat import ensure_gateway


def is_submitted() -> bool:
    """Return whether spark-submit started this process."""
    return "PYSPARK_GATEWAY_PORT" in os.environ


def read_submitted_file(name: str) -> bytes | None:
    """Return the content of the `--files` entry with this file name or `#alias`, if any."""
    if not is_submitted():
        return None
    from centroidal.io.filesystem import read_hadoop_file

    jvm = ensure_gateway()
    conf = jvm.SparkConf()
    entries = ",".join(conf.get(key, "") for key in ("spark.files", "spark.yarn.dist.files"))
    for uri, _, alias in (entry.partition("#") for entry in entries.split(",") if entry):
        if Path(name).name == (alias or PurePosixPath(unquote(urlsplit(uri).path)).name):
            hadoop_conf = jvm.org.apache.spark.deploy.SparkHadoopUtil.get().newConfiguration(conf)
            return read_hadoop_file(jvm, uri, hadoop_conf)
    return None


def has_logging_config() -> bool:
    """Return whether the user has configured Log4j, by a system property or on the classpath."""
    jvm = ensure_gateway()
    properties = ("log4j.configurationFile", "log4j2.configurationFile", "log4j.configuration")
    return any(map(jvm.System.getProperty, properties)) or any(
        jvm.ClassLoader.getSystemResource(f"log4j2.{suffix}") for suffix in ("properties", "xml")
    )
