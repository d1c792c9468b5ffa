"""The options and the result of reading an input table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

from centroidal.data.dates import parse_date_format
from centroidal.errors import InputError
from centroidal.io.listing import FileListing, InputFile
from centroidal.spark.session import get_core_count

_SEPARATOR_NAMES = {"\\t": "\t", "tab": "\t", "space": " ", "whitespace": " "}
_MIN_SHUFFLE_BYTES = 2**25  # uncompressed
_TYPICAL_COMPRESSION_RATIO = 3


@dataclass(frozen=True)
class ReadOptions:
    """The user's description of the input format. A field that is None is detected."""

    format: str | None = None
    sep: str | None = None
    header: bool | None = None
    encoding: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    date_format: str | None = None
    default_date_order: str | None = None  # from an earlier run; for ambiguous date columns
    options: Mapping[str, str] = field(default_factory=dict)  # for Spark's reader
    null_values: Sequence[str] = ()
    keep_order: bool = False  # never shuffle rows to increase parallelism

    def normalize(self) -> ReadOptions:
        """Validate the options and return them in canonical form.

        A Spark option that has an equivalent field, such as `delimiter`, moves to that field.
        """
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be '.' or ',', got {self.decimal!r}.")
        if self.date_format:
            parse_date_format(self.date_format)
        spark_options = {key.lower(): str(value) for key, value in self.options.items()}
        sep = spark_options.pop("sep", spark_options.pop("delimiter", None))
        encoding = spark_options.pop("encoding", spark_options.pop("charset", None))
        header = (
            spark_options.pop("header").lower() == "true" if "header" in spark_options else None
        )
        sep = self.sep or sep
        return replace(
            self,
            format=self.format and self.format.lower(),
            sep=_SEPARATOR_NAMES.get(sep, sep) if sep else None,
            header=header if self.header is None else self.header,
            encoding=self.encoding or encoding,
            options=spark_options,
            null_values=tuple(self.null_values or ()),
        )


@dataclass(frozen=True)
class InputTable:
    """An opened input, with the metadata that reading it produced."""

    frame: DataFrame
    sample: pa.Table  # the first rows of the scalar columns; dates and decimals as text
    description: str  # one line on how it was read
    is_fully_sampled: bool = False  # whether `sample` contains every row
    null_values: Sequence[str] = ()
    original_names: Mapping[str, str] = field(default_factory=dict)  # of the renamed columns
    skipped_lines: Mapping[str, int] = field(default_factory=dict)  # line counts by reason
    row_count: int | None = None  # if opening the table has counted its rows
    notes: Sequence[str] = ()  # warnings for the log, the summary and the report
    date_order: str | None = None  # the day and month order that the date columns agree on
    snapshot: dict[str, Any] | None = None  # the version of a Delta or Iceberg table


def repartition_if_unsplittable(
    frame: DataFrame,
    listing: FileListing,
    files: Sequence[InputFile],
    options: ReadOptions,
    is_splittable: bool = True,
) -> DataFrame:
    """Shuffle the rows if one large unsplittable file would leave most cores idle."""
    sizes = [
        file.size * (_TYPICAL_COMPRESSION_RATIO if file.is_compressed else 1) for file in files
    ]
    unsplittable_sizes = [
        size
        for file, size in zip(files, sizes, strict=True)
        if not is_splittable or (file.is_compressed and not file.path.endswith(".bz2"))
    ]
    max_size = max(unsplittable_sizes, default=0)
    if options.keep_order or max_size < _MIN_SHUFFLE_BYTES:
        return frame
    core_count = get_core_count(listing.spark)
    return frame if max_size < 1.5 * sum(sizes) / core_count else frame.repartition(core_count)
