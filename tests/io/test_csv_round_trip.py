"""Seeded tables, written in random dialects over random files, read back as the same rows."""

import csv
import io
import random
from contextlib import nullcontext
from datetime import date, timedelta

import pyarrow as pa
import pytest

from centroidal.data.dataset import LocalDataset
from centroidal.data.parsing import METADATA_KEY, parse_numbers
from centroidal.errors import InputError
from centroidal.io import splits

NAMES = ["Ann", "Total Energies", "Zoë", "年龄", "O'Neil", "Summers", "Bo Li"]
QUOTED_NAMES = ["Li, Bo", 'the "best"', "a;b", "two\nlines", "x\n\n1,2,3\n", 'pipe, 5"', "C:\\dir"]
EPOCH = date(1970, 1, 1)


def generate_rows(rng):
    rows = [
        (rng.choice(NAMES), rng.randrange(19_000, 21_000), rng.randrange(-(10**6), 10**6) / 100)
        for _ in range(rng.choice([4, 30, 400]))
    ]
    for index in rng.sample(range(len(rows)), rng.choice([0, 1, 3])):
        rows[index] = (rng.choice(QUOTED_NAMES), *rows[index][1:])
    return rows


def write_files(rng, rows, write_file):
    """Write `rows` to files, and return the number of totals rows."""
    date_format = rng.choice(["%Y-%m-%d", "%d.%m.%Y", "%-m/%-d/%Y", "%Y/%m/%d", "%d %b %Y"])
    number_format = rng.choice(["{:.2f}", "{:,.2f}", "${:,.2f}"])
    marks = rng.choice([{}, str.maketrans(".,", ",.")])
    bounds = sorted({0, len(rows), *rng.sample(range(len(rows)), rng.choice([0, 1, 3]))})
    totals_count = 0
    for index, start in enumerate(bounds[:-1]):
        part = rows[start : bounds[index + 1]]
        lines = [(name, f"{EPOCH + timedelta(day):{date_format}}", x) for name, day, x in part]
        if rng.random() < 0.3:
            lines.append(("Total", "", sum(row[2] for row in part)))
            totals_count += 1
        lines = [[name, day, number_format.format(x).translate(marks)] for name, day, x in lines]
        order = rng.choice([[0, 1, 2], [0, 2, 1]])
        lines = [[line[column] for column in order] for line in [["name", "day", "x"], *lines]]
        lines.insert(rng.randrange(1, len(lines) + 1), rng.choice([[], ["", "", ""]]))
        text = io.StringIO(newline="")
        csv.writer(
            text,
            delimiter=rng.choice(",;\t|"),
            quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
            lineterminator=rng.choice(["\n", "\r\n"]),
        ).writerows(rng.choice([[], [["Sales report"], []]]) + lines)
        content = rng.choice(["", "\ufeff"]) + text.getvalue()
        content = content.removesuffix("\n") if rng.random() < 0.3 else content
        write_file(content, f"{index}.csv{rng.choice(['', '', '.gz'])}")
    return totals_count


def check_round_trip(seed, read_input, write_file, directory, collect):
    rng = random.Random(seed)
    rows = generate_rows(rng)
    totals_count = write_files(rng, rows, write_file)
    table = read_input(directory)
    columns = collect(table.frame)
    day, amount = (table.frame.schema[name].metadata[METADATA_KEY] for name in ("day", "x"))
    amounts = parse_numbers(pa.array(columns["x"]), amount["kind"], amount["decimal"])
    assert sorted(zip(amounts, columns["name"], strict=True)) == sorted(
        (x, name) for name, _, x in rows
    )
    assert table.skipped_lines.get("totals", 0) == totals_count
    dates = [EPOCH + timedelta(row[1]) for row in rows]
    arguments = (pa.array(columns["day"]), day["kind"], ".", (), day.get("date_order", ""))
    if day.get("date_order") == "ambiguous":
        assert max(row_date.day for row_date in dates) <= 12
        with pytest.raises(InputError, match="--date-format"):
            parse_numbers(*arguments)
    else:
        assert sorted(zip(amounts, parse_numbers(*arguments), strict=True)) == sorted(
            (x, day) for _, day, x in rows
        )


@pytest.mark.parametrize("seed", range(60))
def test_round_trip_over_random_splits(
    read_input, write_file, tmp_path, small_read_limits, monkeypatch, seed
):
    """The splits are those of the executors, read in this process."""
    monkeypatch.setattr(splits, "_MAX_SPLIT_BYTES", 50 + 97 * seed)

    def open_locally(source):
        return nullcontext(LocalDataset(source.tasks, splits._open_ranges))

    def collect(frame):
        with frame.open_batches({name: name for name in frame.columns}) as batches:
            return pa.Table.from_batches(list(batches.transform(batches.blocks))).to_pydict()

    monkeypatch.setattr(splits._MountedSource, "open", open_locally)
    check_round_trip(seed, read_input, write_file, tmp_path, collect)


@pytest.mark.parametrize("seed", range(100, 104))
def test_round_trip_through_spark(read_input, write_file, tmp_path, route, seed):
    check_round_trip(
        seed, read_input, write_file, tmp_path, lambda frame: frame.toArrow().to_pydict()
    )
