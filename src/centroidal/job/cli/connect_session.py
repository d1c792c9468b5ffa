"""The job's Spark Connect session."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from pyspark.sql import SparkSession

from centroidal.errors import InputError

CONNECT_TIMEOUT_SECONDS = 30
_CONNECT_MODE_VARIABLE = "SPARK_CONNECT_MODE_ENABLED"


def find_active_connect_session() -> SparkSession | None:
    """Return the Spark Connect session that this process already has, such as a notebook's."""
    return SparkSession.getActiveSession() if _CONNECT_MODE_VARIABLE in os.environ else None


@contextmanager
def open_connect_session(url: str) -> Iterator[SparkSession]:
    """Yield a new session on the server at `url`, and release it on exit."""
    if not url.startswith("sc://"):
        raise InputError("--remote and SPARK_REMOTE take a URL such as sc://host:15002.")
    if not all(map(find_spec, ("grpc", "grpc_status", "sqlglot"))):
        raise InputError('Spark Connect needs an extra. Install it with pip install ".[connect]".')
    _wait_for_server(url)
    was_connect_mode = _CONNECT_MODE_VARIABLE in os.environ
    spark = SparkSession.builder.remote(url).create()
    try:
        yield spark
    finally:
        spark.client.set_retry_policies([])  # the server may be gone
        spark.stop()
        if not was_connect_mode:
            os.environ.pop(_CONNECT_MODE_VARIABLE, None)


def _wait_for_server(url: str) -> None:
    """Fail early, since the client would retry a wrong address for ten minutes."""
    import grpc
    from pyspark.errors import PySparkValueError
    from pyspark.sql.connect.client import DefaultChannelBuilder

    try:
        builder = DefaultChannelBuilder(url)
    except PySparkValueError, ValueError:  # the message may contain a token
        raise InputError("--remote is not a URL such as sc://host:15002/;token=TOKEN.") from None
    with builder.toChannel() as channel:
        try:
            grpc.channel_ready_future(channel).result(CONNECT_TIMEOUT_SECONDS)
        except grpc.FutureTimeoutError:
            raise ConnectionError(
                f"No Spark Connect server answered at {builder.endpoint} within"
                f" {CONNECT_TIMEOUT_SECONDS} seconds. Check --remote."
            ) from None
