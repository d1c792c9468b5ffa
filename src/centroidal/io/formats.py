"""Detecting a file's format from its magic bytes, because file names are unreliable."""

import re

from centroidal.errors import InputError
from centroidal.io.listing import InputFile

MAGIC_BYTE_COUNT = 4096
FORMAT_ALIASES = {"tsv": "csv", "txt": "csv", "text": "csv", "jsonl": "json", "ndjson": "json"}

_CONVERT_ADVICE = "Save the table as CSV or Parquet."
_UNPACK_ADVICE = "Unpack it first."
_SUPPORTED_SIGNATURES = {
    rb"PK(\x03\x04(?!.{26}mimetype)|\x05\x06)": "zip",
    rb"PAR1[\x00-\x08\x10-\x1f]": "parquet",
    rb"ORC(?![\w ,;|-]{3})(?=.*[\x00-\x08])": "orc",
    rb'(\xef\xbb\xbf)?((#|//|```)[^\n]*\n)*\s*(\[\s*)?\{\s*("[^"\n]*"\s*:|\})': "json",
}
_UNSUPPORTED_SIGNATURES = {
    rb"PK\x03\x04.*opendocument": ("an OpenDocument file (ods)", _CONVERT_ADVICE),
    rb"\xd0\xcf\x11\xe0": ("an xls or password-protected workbook", _CONVERT_ADVICE),
    rb"\x1f\x8b": ("gzip data whose name does not end in .gz", "Rename it."),
    rb"BZh\d1AY&SY": ("bzip2 data whose name does not end in .bz2", "Rename it."),
    rb"\x28\xb5\x2f\xfd": ("zstd data whose name does not end in .zst", "Rename it."),
    rb"\xfd7zXZ": ("an xz archive", _UNPACK_ADVICE),
    rb"7z\xbc\xaf": ("a 7z archive", _UNPACK_ADVICE),
    rb"Rar!\x1a": ("a rar archive", _UNPACK_ADVICE),
    rb".{257}ustar[\x00 ]": ("a tar archive", _UNPACK_ADVICE),
    rb"Obj\x01": ("an Avro file", "Read it with --format avro and the spark-avro package."),
    rb"ARROW1\x00": ("an Arrow (Feather) file", _CONVERT_ADVICE),
    rb"SQLite format 3": ("an SQLite database", _CONVERT_ADVICE),
    rb"\x89HDF": ("an HDF5 file", _CONVERT_ADVICE),
    rb"\x93NUMPY": ("a NumPy file", _CONVERT_ADVICE),
    rb"%PDF-": ("a PDF document", _CONVERT_ADVICE),
    rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html|table)": (
        "an XML or HTML page",
        _CONVERT_ADVICE,
    ),
    rb"(\xef\xbb\xbf)?\s*\[\s*\[": ("JSON with arrays for rows", "Save one object to a line."),
}


def detect_format(file: InputFile, first_bytes: bytes, explicit_format: str | None = None) -> str:
    """Return "zip" for an archive, else `explicit_format`, else "parquet", "orc", "json" or "csv".

    Raises InputError for a recognized format that is not supported.
    """
    for magic, (description, advice) in _UNSUPPORTED_SIGNATURES.items():
        if re.match(magic, first_bytes, re.DOTALL):
            raise InputError(f"{file} is {description}, which Spark cannot read directly. {advice}")
    matches = (
        name
        for magic, name in _SUPPORTED_SIGNATURES.items()
        if re.match(magic, first_bytes, re.DOTALL)
    )
    detected = next(matches, "csv")
    return detected if detected == "zip" else explicit_format or detected
