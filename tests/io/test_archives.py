import zipfile
from datetime import date

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from centroidal.errors import InputError
from centroidal.io import archives

CSV = "name,day,amount\n=Ann,2025-01-13,1.234\nBo,2025-01-02,2000\nCy,,-3\n"


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.fixture
def workbook(tmp_path):
    book = openpyxl.Workbook()
    rows = [["Sales"], [], ["name", "day", "amount"], ["=Ann", date(2025, 1, 13), 1.234]]
    for row in [*rows, ["Bo", date(2025, 1, 2), 2000], ["Cy", None, -3], ["Total", None, 1998.234]]:
        book.active.append(row)
    book.active["A4"].data_type = "s"
    book.active["H20"].number_format = "0.00"
    book.create_sheet("Other").append(["x"])
    book["Other"].append([5])
    book.save(tmp_path / "book.xlsx")
    return tmp_path / "book.xlsx"


def test_workbook_and_zip_equal_the_csv(read_input, write_file, workbook, tmp_path):
    members = {"a/license.csv": CSV, "__MACOSX/a/._data.csv": "\0", "README.txt": "Notes"}
    expected = read_input(write_file(CSV)).frame
    for path in (workbook, write_zip(tmp_path / "export.dat", members)):
        frame = read_input(path).frame
        assert (frame.schema, frame.collect()) == (expected.schema, expected.collect())


def test_sheet_is_selected_by_name(read_input, workbook):
    assert read_input(workbook, sheet="Other").frame.first().asDict() == {"x": "5"}
    with pytest.raises(InputError, match=r"no sheet 'Typo'.*'Other'"):
        read_input(workbook, sheet="Typo")


def test_zip_of_partitioned_parquet_files(read_input, tmp_path):
    pq.write_table(pa.table({"x": [1.5]}), tmp_path / "part")
    members = {f"t/day={day}/part.parquet": (tmp_path / "part").read_bytes() for day in (1, 2)}
    frame = read_input(write_zip(tmp_path / "t.zip", members)).frame
    assert sorted(map(tuple, frame.collect())) == [(1.5, 1), (1.5, 2)]


def test_oversized_or_truncated_archive_is_rejected(read_input, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_ZIP_BYTES", 1 << 20)
    path = write_zip(tmp_path / "a.zip", {"a.csv": "1\n" * (1 << 20)})
    with pytest.raises(InputError, match=r"a\.zip unpacks to at least 2 MiB, and the limit is 1"):
        read_input(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"a\.zip is not a valid zip"):
        read_input(path)
