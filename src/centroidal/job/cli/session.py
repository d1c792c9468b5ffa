"""The job's SparkSession: an existing one, that of spark-submit, a new one, or one on Connect.

pyspark is imported inside the functions, so that the job's modules load while the JVM starts.
"""

import glob
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from centroidal.errors import InputError
from centroidal.job.cli.signals import stop_on_signals
from centroidal.job.cli.spark_submit import has_logging_config, is_submitted
from centroidal.spark.compat import ensure_gateway, get_active_context
from centroidal.spark.session import is_local_master

if TYPE_CHECKING:
    from pyspark import SparkConf
    from pyspark.sql import SparkSession

log = logging.getLogger(__name__)

_MAX_SMALL_INPUT_BYTES = 16 * 2**20
_SESSION_KEY_PREFIXES = ("spark.sql.catalog.", "fs.", "centroidal.", "spark.centroidal.")
# In local mode, nothing needs to listen on an external interface.
_LOCAL_DEFAULTS = {
    "spark.ui.enabled": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
}


@contextmanager
def open_spark_session(
    conf: Mapping[str, str], input_path: str, module_name: str, verbose: bool, uses_catalog: bool
) -> Iterator[SparkSession]:
    """Yield a session for reading `input_path`. Import `module_name` while the JVM starts."""
    from pyspark.sql import SparkSession

    from centroidal.job.cli.connect_session import find_active_connect_session, open_connect_session

    connect_session = None if "spark.remote" in conf else find_active_connect_session()
    url = conf.get("spark.remote", os.environ.get("SPARK_REMOTE"))
    if connect_session is not None or url is not None:
        if "spark.master" in conf:
            raise InputError("--master cannot be combined with --remote or SPARK_REMOTE.")
        with (
            nullcontext(connect_session)
            if connect_session
            else open_connect_session(str(url)) as spark,
            _reuse_session(spark, {key: conf[key] for key in conf if key != "spark.remote"}),
            stop_on_signals((lambda: None) if connect_session else spark.interruptAll),
        ):
            yield spark
        return

    if get_active_context() is not None:
        # A thread has no active session if another started it, or after an interrupt.
        active_session = SparkSession.getActiveSession() or SparkSession.builder.getOrCreate()
        with _reuse_session(active_session, conf):
            yield active_session
        return

    import_thread = threading.Thread(target=_preload_module, args=[module_name], daemon=True)
    import_thread.start()
    spark = _start_session(conf, input_path, verbose, uses_catalog)
    context = spark.sparkContext
    try:
        with stop_on_signals(context.cancelAllJobs):
            import_thread.join()
            yield spark
    finally:
        # A local JVM that this process launched exits with it, which is faster than stop().
        if is_submitted() or not is_local_master(context.master):
            with suppress(Exception):  # the JVM may have exited; keep the original error
                spark.stop()


@contextmanager
def _reuse_session(spark: SparkSession, conf: Mapping[str, str]) -> Iterator[None]:
    """Apply `conf` to an existing session, such as a notebook's, and restore it on exit."""
    # isModifiable knows only Spark SQL's own keys, not those of catalogs, Hadoop or centroidal.
    previous_values = {
        key: spark.conf.get(key, None)
        for key in conf
        if spark.conf.isModifiable(key) or key.startswith(_SESSION_KEY_PREFIXES)
    }
    for key, value in conf.items():
        if key in previous_values:
            spark.conf.set(key, value)
        else:
            log.warning("Ignoring %s, since Spark is already running.", key)
    try:
        yield
    finally:
        for key, previous_value in previous_values.items():
            if previous_value is None:
                spark.conf.unset(key)
            else:
                spark.conf.set(key, previous_value)


def _start_session(
    conf: Mapping[str, str], input_path: str, verbose: bool, uses_catalog: bool
) -> SparkSession:
    import pyspark
    from pyspark.logger import PySparkLogger
    from pyspark.sql import SparkSession

    from centroidal.job.cli.launcher import launch_jvm

    if is_submitted():
        ensure_gateway()
    else:
        launch_jvm(conf, is_short_run=_is_small_input(input_path))
    for prefix in ("DataFrame", "SQL"):  # these print a failure as JSON before it is raised
        PySparkLogger.getLogger(f"{prefix}QueryContextLogger").disabled = True
    return SparkSession(pyspark.SparkContext(conf=_build_spark_conf(conf, uses_catalog, verbose)))


def _build_spark_conf(conf: Mapping[str, str], uses_catalog: bool, verbose: bool) -> SparkConf:
    """Merge, in order of precedence: spark-submit's properties, `conf`, and the defaults."""
    from pyspark import SparkConf

    spark_conf = SparkConf()
    for key, value in conf.items():
        if not (is_submitted() and spark_conf.contains(key)):
            spark_conf.set(key, value)
        elif spark_conf.get(key) != value:
            log.warning("Ignoring the job's %s, since spark-submit sets its own.", key)
    if "spark.app.name" not in conf and not is_submitted():
        spark_conf.setAppName("centroidal")
    defaults: dict[str, str] = {}
    if not is_submitted():
        spark_conf.set("spark.ui.showConsoleProgress", "false")
        defaults |= (
            _LOCAL_DEFAULTS if is_local_master(spark_conf.get("spark.master", "local")) else {}
        )
    elif not has_logging_config():
        defaults["spark.log.level"] = "WARN" if verbose else "FATAL"
    if uses_catalog:  # the default in-memory catalog starts empty
        defaults["spark.sql.catalogImplementation"] = "hive"
    for key, value in defaults.items():
        spark_conf.setIfMissing(key, value)
    return spark_conf


def _is_small_input(input_path: str) -> bool:
    """Return whether the input is local and small enough that JVM startup dominates the run."""
    total_bytes = 0
    with suppress(OSError):  # another job may be moving its files there
        for match in map(Path, glob.iglob(input_path)):
            for path in match.rglob("*") if match.is_dir() else [match]:
                total_bytes += path.stat().st_size if path.is_file() else 0
                if total_bytes > _MAX_SMALL_INPUT_BYTES:
                    return False
    return total_bytes > 0


def _preload_module(module_name: str) -> None:
    with suppress(Exception):  # the main thread gets the same error, and reports it
        import_module(module_name)
