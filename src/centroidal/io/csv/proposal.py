"""Proposing the format of each file of delimited text from its first bytes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa

from centroidal.data.column_names import format_column_names, normalize_column_name
from centroidal.errors import InputError
from centroidal.io.csv.dialect import are_numbers
from centroidal.io.csv.sniffer import FileLayout, sniff_layout
from centroidal.io.csv.tokenizer import CsvFormat, make_row_key
from centroidal.io.encoding import decode_prefix, get_codec_name, is_ascii_compatible
from centroidal.io.formats import detect_format
from centroidal.io.listing import FileListing, InputFile
from centroidal.io.splits import MAX_LINE_BYTES, check_line_length
from centroidal.io.table import ReadOptions

SNIFF_BYTES = 1 << 17
_MIN_SNIFF_LINES = 32
_THREAD_COUNT = 8  # an object store has a high latency, but serves many requests at once


def propose_formats(
    listing: FileListing, options: ReadOptions
) -> tuple[FileLayout, dict[str, CsvFormat]]:
    """Return the layout of the reference file, and the format of each file that is not blank."""
    min_size = min(SNIFF_BYTES, max(file.size for file in listing.files)) / 2
    reference_file = next(file for file in listing.files if file.size >= min_size)
    reference, preamble = _sniff_file(listing, reference_file, options)
    if reference is None:
        raise InputError(f"{reference_file} has no rows.")
    reference_format = _create_format(reference, reference.names, options)
    expected_names = reference.header.fields if reference.header else ()
    if reference.header:
        options = replace(options, header=True)
    else:
        options = replace(options, sep=reference.dialect.sep)

    def propose_format(file: InputFile) -> CsvFormat | None:
        if file is reference_file:
            return reference_format
        if reference.header and listing.read_first_bytes(file, len(preamble)) == preamble:
            return reference_format
        if not preamble and len(listing.files) > _THREAD_COUNT:
            return reference_format  # such as the parts of a Spark job
        layout = _sniff_file(listing, file, options, expected_names)[0]
        if layout is None:
            return None
        names = _match_column_names(layout.names, reference.names, file, reference_file)
        return _create_format(layout, names, options)

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        formats = zip(listing.files, pool.map(propose_format, listing.files), strict=True)
        return reference, {file.path: csv_format for file, csv_format in formats if csv_format}


def _sniff_file(
    listing: FileListing, file: InputFile, options: ReadOptions, expected_names: Sequence[str] = ()
) -> tuple[FileLayout | None, bytes]:
    """Return the file's layout, and a prefix of its bytes that covers the preamble, if any."""
    byte_count = SNIFF_BYTES
    while True:
        data = listing.read_first_bytes(file, byte_count)
        lines = data.splitlines(keepends=True)
        is_complete = len(data) < byte_count
        if (file_format := detect_format(file, data[:SNIFF_BYTES], options.format)) != "csv":
            raise InputError(
                f"{file} is {file_format} among delimited text. Select one table with a glob."
            )
        check_line_length(max(map(len, lines), default=0), file)
        if is_complete or len(lines) >= _MIN_SNIFF_LINES or byte_count > MAX_LINE_BYTES:
            break
        byte_count = min(16 * byte_count, MAX_LINE_BYTES + 2 * SNIFF_BYTES)
    text = decode_prefix(file, data, options.encoding, is_complete)
    try:
        layout = sniff_layout(text, options, is_complete=is_complete, expected_names=expected_names)
    except InputError as error:
        raise InputError(f"In {file}, {error}") from None
    if layout is None or not layout.preamble:
        return layout, b""
    if not is_ascii_compatible(options.encoding):  # its lines are not those of bytes.splitlines
        return layout, data
    return layout, b"".join(lines[: len(layout.preamble)])


def _create_format(layout: FileLayout, names: Sequence[str], options: ReadOptions) -> CsvFormat:
    reasons = [(row, "title") for row in layout.titles]
    reasons += [(layout.header, "header")] if layout.header else []
    encoding = get_codec_name(options.encoding)
    return CsvFormat(
        layout.dialect,
        tuple(names),
        encoding,
        layout.preamble,
        # Concatenated files repeat these lines. An all-numeric one could also be a data row.
        skipped_rows={
            make_row_key(row.fields, len(names)): reason
            for row, reason in reasons
            if not are_numbers(pa.array(row.non_blank_fields)).all()
        },
        is_splittable=layout.is_splittable and is_ascii_compatible(encoding),
        is_escape_fixed="escape" in options.options,
    )


def _match_column_names(
    names: Sequence[str], expected: Sequence[str], file: InputFile, reference_file: InputFile
) -> list[str]:
    """Return a file's column names in its own order, spelled as in the reference file."""
    spellings = {normalize_column_name(name): name for name in expected}
    matched = [spellings.get(normalize_column_name(name), name) for name in names]
    if unmatched := sorted(set(matched) ^ set(expected)):
        raise InputError(
            f"{file} and {reference_file} have different columns: only one of them has"
            f" {format_column_names(unmatched)}. Select the files of one table with a glob."
        )
    return matched
