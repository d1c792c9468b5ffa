"""Starts Spark's JVM when spark-submit has not, and redirects its output to the debug log."""

import logging
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path

import pyspark
from pyspark.java_gateway import launch_gateway

from centroidal.errors import InputError
from centroidal.job import java
from centroidal.job.redaction import is_secret_key
from centroidal.spark.compat import ensure_gateway, find_spark_home

log = logging.getLogger(__name__)


def launch_jvm(conf: Mapping[str, str], is_short_run: bool) -> None:
    """Start the JVM and connect PySpark to it. `is_short_run` optimizes for startup time.

    Defaults are passed as environment variables, so `conf` and spark-defaults.conf override them.
    """
    version_output = java.check_java(pyspark.__version__)
    spark_home = os.environ.setdefault("SPARK_HOME", find_spark_home())
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_DRIVER_MEMORY", java.compute_heap_size())
    # Writing the archive delays the JVM's exit, and with it the release of a metastore's lock.
    options = java.get_class_archive_options(
        version_output, Path(spark_home), may_write=is_short_run and not conf
    )
    options += java.SHORT_RUN_OPTIONS if is_short_run else java.get_long_run_options()
    user_options = os.environ.get("SPARK_SUBMIT_OPTS", "")
    os.environ["SPARK_SUBMIT_OPTS"] = " ".join([*map(_quote_option, options), user_options])

    # These become the JVM's arguments, which every user of the machine can list.
    public_conf = [(key, value) for key, value in conf.items() if not is_secret_key(key)]
    output = _JvmOutputReader()
    try:
        gateway = launch_gateway(
            pyspark.SparkConf().setAll(public_conf),
            popen_kwargs={"stdout": output.write_descriptor, "stderr": subprocess.STDOUT},
        )
    except RuntimeError:
        raise InputError(
            f"Spark did not start. Its output was:\n{output.get_output_tail()}"
        ) from None
    ensure_gateway(gateway)


def _quote_option(option: str) -> str:
    return '"' + option.replace("\\", "\\\\").replace('"', '\\"') + '"'


class _JvmOutputReader:
    """Copies the JVM's output to the debug log, on a background thread."""

    def __init__(self) -> None:
        read_descriptor, self.write_descriptor = os.pipe()
        self._recent_lines: deque[str] = deque(maxlen=200)
        lines = os.fdopen(read_descriptor, errors="replace")
        self._thread = threading.Thread(target=self._log_lines, args=[lines], daemon=True)
        self._thread.start()

    def get_output_tail(self) -> str:
        os.close(self.write_descriptor)
        self._thread.join(timeout=5)
        return "\n".join(list(self._recent_lines)[-8:])

    def _log_lines(self, lines: Iterable[str]) -> None:
        for line in map(str.rstrip, lines):
            log.debug("%s", line)
            if "has not accepted any resources" in line:
                log.warning("Waiting for the cluster to provide an executor.")
            if line and not line.startswith("\t"):  # skip stack frames
                self._recent_lines.append(line)
