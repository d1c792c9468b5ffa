"""The directory of a saved stage: one line of JSON and at most one Parquet table.

PATH/metadata/part-00000      where pyspark.ml looks for a stage's class and settings
PATH/data/save=TOKEN/         the table; the metadata names the token
PATH/backup/                  the previous stage, during an overwrite on Spark Connect
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from centroidal.errors import InputError
from centroidal.serialization.checksums import (
    load_metadata,
    require_checksums,
    verify_file,
    verify_table,
)

log = logging.getLogger("centroidal")

FORMAT_VERSION = 3


@dataclass(frozen=True)
class SerializedStage:
    """The JSON metadata of a stage, and the table of its arrays if it has any."""

    metadata: dict[str, Any]
    table: pa.Table | None = None


class StageReader(ABC):
    """Reads and verifies saved stages. A subclass provides the file access."""

    @abstractmethod
    def read_part_file(self, directory: str) -> tuple[str, bytes]:
        """Return the name and content of the first `part-` file, or raise FileNotFoundError."""

    def read_stage(self, path: str) -> SerializedStage:
        """Read the stage at `path`, or its backup if an overwrite did not finish."""
        try:
            return self.read_directory(path)
        except InputError:
            with suppress(InputError):
                backup = self.read_directory(f"{path}/backup")
                log.warning("An overwrite of %s did not finish. Loaded the previous model.", path)
                return backup
            raise

    def read_directory(self, path: str) -> SerializedStage:
        """Read the stage at `path`. Raise InputError if it is missing, corrupt or too new."""
        with translate_read_errors(f"{path}/metadata", f"There is no saved model at {path}."):
            file_name, text = self.read_part_file(f"{path}/metadata")
        with translate_read_errors(file_name):
            metadata = load_metadata(text)
        if "formatVersion" not in metadata:
            raise InputError(
                f"{path} holds a {metadata.get('class')}, which centroidal did not save. To start"
                " from an MLlib KMeansModel, load it with MLlib and pass it as initialModel."
            )
        if metadata["formatVersion"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {metadata['formatVersion']}, and this release reads up"
                f" to {FORMAT_VERSION}. Upgrade to centroidal {metadata['centroidalVersion']} or"
                " later."
            )
        with translate_read_errors(file_name):
            require_checksums(metadata)
        if metadata["data"] is None:
            return SerializedStage(metadata)
        return SerializedStage(
            metadata, self.read_table(f"{path}/data/{metadata['data']}", metadata)
        )

    def read_table(self, directory: str, metadata: dict[str, Any]) -> pa.Table:
        """Return the table in `directory`, verified against the checksums in `metadata`."""
        with translate_read_errors(directory):
            file_name, content = self.read_part_file(directory)
        with translate_read_errors(file_name):
            verify_file(metadata, content)
            table = pq.ParquetFile(pa.BufferReader(content)).read()
            verify_table(metadata, table)
        return table


@contextmanager
def translate_read_errors(file_name: str, missing_message: str | None = None) -> Iterator[None]:
    """Raise a failure to read or verify `file_name` as an InputError."""
    try:
        yield
    except FileNotFoundError:
        message = missing_message or f"The model is incomplete: {file_name} cannot be read."
        raise InputError(message) from None
    except (ValueError, OSError, pa.ArrowException) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{file_name} is corrupt: {cause}. Restore the model from a copy, or fit it again."
        ) from error
