"""The Arrow file system that reads the same bytes as Hadoop's, with the same credentials."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlparse

from pyarrow import fs
from pyspark.sql import SparkSession

from centroidal.spark import compat
from centroidal.spark.direct import UnsupportedScanError

_S3A_PREFIX = "fs.s3a."
_S3A_CLASS = "org.apache.hadoop.fs.s3a.S3AFileSystem"
_STATIC_KEY_PROVIDERS = (
    "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
    "org.apache.hadoop.fs.s3a.TemporaryAWSCredentialsProvider",
)
# Prefixes of the S3A settings that are either translated, or affect only writes and tuning.
_SUPPORTED_S3A_SETTINGS = (
    *("access.key", "secret.key", "session.token", "aws.credentials.provider", "impl"),
    *("endpoint.region", "path.style.access", "connection.", "bucket.", "user.agent."),
    *("attempts.", "retry.", "threads.", "readahead.", "vectored.", "experimental.input."),
    *("committer.", "multipart.", "fast.upload", "buffer.dir", "block.size", "downgrade."),
    *("directory.marker.", "create.", "input.stream."),
)


@dataclass(frozen=True)
class Storage:
    """The local file system or, with `s3_options`, one S3 bucket."""

    s3_options: Mapping[str, Any] | None = field(default=None, repr=False)  # has the secret key

    def create_filesystem(self, max_attempts: int) -> fs.FileSystem:
        """Return a client that sends each request up to `max_attempts` times."""
        if self.s3_options is None:
            return fs.LocalFileSystem()
        retry_strategy = fs.AwsStandardS3RetryStrategy(max_attempts)
        return fs.S3FileSystem(**self.s3_options, retry_strategy=retry_strategy)


def resolve_storage(spark: SparkSession, uris: Sequence[str]) -> tuple[Storage, list[str]]:
    """Return the storage that has all `uris`, and their paths in it."""
    parsed_uris = [urlparse(uri) for uri in uris]
    paths = [uri.netloc + unquote(uri.path) for uri in parsed_uris]
    match list({(uri.scheme, uri.netloc) for uri in parsed_uris}):
        case [("file", "")]:
            return Storage(), paths
        case [("s3a", bucket)]:
            return Storage(translate_s3a_settings(_read_s3a_settings(spark, bucket))), paths
    raise UnsupportedScanError("the files are neither mounted nor in one s3a bucket")


def translate_s3a_settings(settings: Mapping[str, str]) -> dict[str, Any]:
    """Return the arguments of `S3FileSystem` for S3A's non-default `settings`, without prefix.

    Only static keys are supported. Spark sends those to the executors too, whereas any other
    provider resolves on each machine, by rules that differ from Arrow's.
    """
    for key in settings:
        if key != "endpoint" and not key.startswith(_SUPPORTED_S3A_SETTINGS):
            raise UnsupportedScanError(f"{_S3A_PREFIX}{key} is set")
    provider = settings.get("aws.credentials.provider", "").partition(",")[0].strip()
    has_keys = settings.get("access.key") and settings.get("secret.key")
    is_s3a = settings.get("impl", _S3A_CLASS) == _S3A_CLASS
    if not (is_s3a and has_keys and provider in ("", *_STATIC_KEY_PROVIDERS)):
        raise UnsupportedScanError("S3A does not use static keys")
    endpoint, region = settings.get("endpoint"), settings.get("endpoint.region")
    if not endpoint and not region:
        raise UnsupportedScanError("S3A has neither an endpoint nor a region")
    uses_token = provider != _STATIC_KEY_PROVIDERS[0]
    options: dict[str, Any] = {
        "access_key": settings["access.key"],
        "secret_key": settings["secret.key"],
        "session_token": (settings.get("session.token") or None) if uses_token else None,
        "region": region or "us-east-1",
        "scheme": "http" if settings.get("connection.ssl.enabled") == "false" else "https",
    }
    if endpoint:
        scheme, _, authority = endpoint.rpartition("://")
        options |= {
            "scheme": scheme or options["scheme"],
            "endpoint_override": authority.rstrip("/"),
            "force_virtual_addressing": settings.get("path.style.access") != "true",
        }
    return options


def _read_s3a_settings(spark: SparkSession, bucket: str) -> dict[str, str]:
    """Return the settings that differ from Hadoop's defaults, with the bucket's overrides."""
    conf = compat.get_hadoop_conf(spark)
    if conf.get("hadoop.security.credential.provider.path"):
        raise UnsupportedScanError("a Hadoop credential provider is set")
    settings = {
        key: str(conf.getTrimmed(_S3A_PREFIX + key))
        for key in conf.getPropsWithPrefix(_S3A_PREFIX)
        if list(conf.getPropertySources(_S3A_PREFIX + key) or ()) != ["core-default.xml"]
    }
    bucket_prefix = f"bucket.{bucket}."
    return settings | {
        key.removeprefix(bucket_prefix): value
        for key, value in settings.items()
        if key.startswith(bucket_prefix)
    }
