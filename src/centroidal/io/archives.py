"""Unpacking zip archives and xlsx workbooks into files for the other readers."""

import csv
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

lazy import openpyxl

from centroidal.errors import InputError
from centroidal.io.filesystem import SparkPath
from centroidal.io.listing import FileListing, InputFile, is_hidden_name

MAX_ZIP_BYTES = 2 << 30  # unpacked
MAX_XLSX_BYTES = 256 << 20  # of XML, unpacked: about 7 million cells

_DOCUMENTATION_NAME = re.compile(
    r"(readme|licen[cs]e)(\.txt)?|.*\.(md|pdf|html?|docx?|names)", re.I
)


def unpack_archives(listing: FileListing, sheet: str | None, target: SparkPath) -> bool:
    """Unpack every file into `target`, and return whether all of them are workbooks."""
    with TemporaryDirectory(prefix="centroidal-") as temporary_directory:
        archive_path = Path(temporary_directory, "archive")
        unpacked_directory = Path(temporary_directory, "unpacked")
        are_workbooks = True
        for file in listing.files:
            _check_size(file, file.size, MAX_ZIP_BYTES)
            listing.file_system.download_file(file.path, archive_path)
            relative_path = PurePosixPath(file.path.removeprefix(listing.base_path).strip("/"))
            directory = unpacked_directory / relative_path.parent
            directory.mkdir(parents=True, exist_ok=True)
            try:
                are_workbooks &= _unpack_archive(file, archive_path, sheet, directory)
            except (zipfile.BadZipFile, zlib.error, EOFError, SyntaxError, KeyError) as error:
                raise InputError(f"{file} is not a valid zip or xlsx file: {error}.") from None
            except RuntimeError, NotImplementedError:
                raise InputError(
                    f"{file} is encrypted or uses an unsupported compression. Unpack it first."
                ) from None
        target.upload_directory(unpacked_directory)
    return are_workbooks


def _unpack_archive(file: InputFile, path: Path, sheet: str | None, directory: Path) -> bool:
    """Unpack `file` from its local copy at `path`, and return whether it is a workbook."""
    archive_name = PurePosixPath(file.path).name
    with zipfile.ZipFile(path) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
        if "xl/workbook.xml" in archive.namelist():
            _check_size(file, byte_count, MAX_XLSX_BYTES)
            with (directory / f"{archive_name}.csv").open(
                "w", newline="", encoding="utf-8"
            ) as text:
                csv.writer(text).writerows(_read_sheet(file, path, sheet))
            return True
        if "[Content_Types].xml" in archive.namelist():
            raise InputError(f"{file} is an Office document but not a workbook. Save it as xlsx.")
        _check_size(file, byte_count, MAX_ZIP_BYTES)
        members = [member for member in archive.infolist() if _is_data_file(member)]
        if not members:
            raise InputError(f"{file} contains no data files.")
        for index, member in enumerate(members):
            name = PurePosixPath(member.filename.lstrip("/"))
            partitions = [part for part in name.parts[:-1] if "=" in part]
            # The index disambiguates members that have the same name.
            member_path = directory.joinpath(*partitions, f"{archive_name}-{index:05}-{name.name}")
            member_path.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as source, member_path.open("wb") as destination:
                shutil.copyfileobj(source, destination)
    return False


def _is_data_file(member: zipfile.ZipInfo) -> bool:
    parts = PurePosixPath(member.filename).parts
    if {"_delta_log", ".hoodie"} & set(parts) or member.filename.endswith(".metadata.json"):
        raise InputError(
            f"The archive contains a transaction log, {member.filename}. Unpack it first."
        )
    is_hidden = any(map(is_hidden_name, parts))
    return not (member.is_dir() or is_hidden or _DOCUMENTATION_NAME.fullmatch(parts[-1]))


def _check_size(file: InputFile, byte_count: int, limit: int) -> None:
    if byte_count > limit:
        raise InputError(
            f"{file} unpacks to at least {byte_count >> 20:,} MiB, and the limit is"
            f" {limit >> 20:,} MiB. Unpack it, or save the table as CSV or Parquet."
        )


def _read_sheet(file: InputFile, path: Path, sheet: str | None) -> Iterator[list[str]]:
    with (
        path.open("rb") as stream,
        closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as workbook,
    ):
        worksheets = {worksheet.title: worksheet for worksheet in workbook.worksheets}
        visible_names = (
            name for name, worksheet in worksheets.items() if worksheet.sheet_state == "visible"
        )
        name = next(visible_names, "") if sheet is None else sheet
        if name not in worksheets:
            raise InputError(
                f"{file} has no sheet {name!r}. Set --sheet to one of {list(worksheets)}."
            )
        worksheets[name].reset_dimensions()  # some writers store wrong dimensions
        rows = [list(map(_format_cell, row)) for row in worksheets[name].values]
    for row in rows:
        while row and not row[-1]:  # formatted but empty cells
            row.pop()
    column_count = max(map(len, rows), default=0)
    return (row and row + [""] * (column_count - len(row)) for row in rows)


def _format_cell(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time.min:
        return value.date().isoformat()
    return "" if value is None else str(value)
