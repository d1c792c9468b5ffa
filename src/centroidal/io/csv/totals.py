"""Identifying the rows of totals that spreadsheets add to a table.

A row is a totals row if its first value is exactly a totals word and its numbers equal the sums
of the file's rows, or of the rows since the previous totals row.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from centroidal.data.parsing import parse_numbers
from centroidal.io.csv.tokenizer import CsvFormat, RowKey, Tokenizer, get_row_labels, make_row_key
from centroidal.io.splits import Split
from centroidal.kernels.matrix import Array

MAX_CANDIDATES = 10_000  # in one file; beyond that, the word is the value of a category

_TOTALS_WORDS = (
    *("total", "totals", "grand total", "subtotal", "sub-total", "sub total", "sum"),
    *("summe", "gesamt", "gesamtsumme", "gesamtergebnis", "zwischensumme", "totale", "totaal"),
    *("total général", "total general", "totaux", "suma", "razem", "итого"),
    *("合计", "总计", "合計", "総計"),
)
_RELATIVE_TOLERANCE = 1e-3


def is_totals_word(values: pa.Array) -> Array:
    """Return a mask of the values that are a label such as "Total" or "Subtotal:"."""
    words = pc.utf8_lower(pc.utf8_trim(values, " :"))
    return np.asarray(pc.is_in(words, pa.array(_TOTALS_WORDS)))


@dataclass
class _Section:
    """Consecutive rows: ordinary ones, or one row that starts with a totals word."""

    sums: Array  # (3, numeric columns): the sum, the sum of magnitudes, and the value count
    candidate: RowKey | None = None


@dataclass
class _Sections:
    by_split: dict[tuple[str, int], list[_Section]] = field(default_factory=dict)

    def merge(self, other: _Sections) -> None:
        self.by_split |= other.by_split


@dataclass(frozen=True)
class TotalsAggregator:
    """Sums the numeric columns between the candidate rows of the files in `formats`."""

    formats: Mapping[str, CsvFormat]
    decimal_marks: Mapping[str, str]  # of the numeric columns
    null_values: Sequence[str]
    nbytes = 1 << 20

    def start(self) -> _Sections:
        return _Sections()

    def add(self, partial: _Sections, split: Split) -> None:
        if split.file.path not in self.formats:
            return
        sections = partial.by_split.setdefault((split.file.path, split.offset), [])
        for batch in Tokenizer(split, self.formats[split.file.path]):
            for section in self._divide_batch(batch):
                if sections and not (section.candidate or sections[-1].candidate):
                    sections[-1].sums += section.sums
                else:
                    sections.append(section)

    def classify_candidates(self, partial: _Sections) -> Iterator[tuple[str, RowKey, bool]]:
        """Yield the file path and the values of each candidate, and whether it is a totals row."""
        by_file: dict[str, list[_Section]] = {}
        for (path, _), sections in sorted(partial.by_split.items()):
            by_file.setdefault(path, []).extend(sections)
        for path, sections in by_file.items():
            zeros = np.zeros((3, len(self.decimal_marks)))
            file_sums = sum((section.sums for section in sections if not section.candidate), zeros)
            running_sums = zeros
            data_row_keys = set()
            candidate_keys = []
            for section in sections:
                if key := section.candidate:
                    is_totals = any(
                        self._matches_sums(path, section, sums)
                        for sums in (running_sums, file_sums)
                    )
                    candidate_keys.append(key)
                    if is_totals:
                        running_sums = zeros
                        continue
                    data_row_keys.add(key)
                    file_sums = file_sums + section.sums
                running_sums = running_sums + section.sums
            yield from ((path, key, key not in data_row_keys) for key in candidate_keys)

    def _divide_batch(self, batch: pa.RecordBatch) -> Iterator[_Section]:
        numbers = np.empty((len(batch), len(self.decimal_marks)))
        for index, (name, mark) in enumerate(self.decimal_marks.items()):
            numbers[:, index] = parse_numbers(batch[name], "number", mark, self.null_values)
        is_valid = np.isfinite(numbers)
        numbers[~is_valid] = 0
        is_candidate = is_totals_word(get_row_labels(batch))
        indices = np.flatnonzero(is_candidate)
        for start, end in pairwise(np.unique([0, *indices, *(indices + 1), len(batch)])):
            terms = (numbers[start:end], np.abs(numbers[start:end]), is_valid[start:end])
            section = _Section(np.array([term.sum(axis=0) for term in terms]))
            if is_candidate[start]:
                values = [column[start].as_py() for column in batch.columns]
                section.candidate = make_row_key(values, len(values))
            yield section

    def _matches_sums(self, path: str, section: _Section, sums: Array) -> bool:
        assert section.candidate is not None
        totals, _, has_total = section.sums
        expected, magnitudes, counts = sums
        if not has_total.any():  # in a table of text, the label alone is not sufficient
            return sum(map(bool, section.candidate)) == 1 < len(section.candidate)
        texts = dict(zip(self.formats[path].column_names, section.candidate, strict=True))
        tolerances = _RELATIVE_TOLERANCE * np.abs(expected) + 1e-9 * magnitudes
        for index, (name, mark) in enumerate(self.decimal_marks.items()):
            # The displayed values are rounded, which matters where the signs cancel.
            if (decimals := re.search(rf"\{mark}(\d+)", texts[name])) is not None:
                tolerances[index] += 10.0 ** -len(decimals[1]) * np.sqrt(counts[index])
        return bool(counts.any() and (np.abs(totals - expected) <= tolerances)[has_total > 0].all())
