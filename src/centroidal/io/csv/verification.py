"""The pass over all rows of delimited text that verifies each file's proposed format."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from centroidal.errors import InputError
from centroidal.io.csv.tokenizer import CsvParser, FormatMismatchError, Tokenizer, get_row_labels
from centroidal.io.csv.totals import is_totals_word
from centroidal.io.splits import Split
from centroidal.io.type_inference import ColumnProfile

type _Position = tuple[str, int]  # the file path and offset of a split

_SAMPLE_VALUES = 200_000


@dataclass
class TableProfile:
    """The result of the pass. `corrections` and `errors` invalidate the other fields."""

    row_count: int = 0
    skipped_lines: Counter[str] = field(default_factory=Counter)
    columns: dict[str, ColumnProfile] = field(default_factory=lambda: defaultdict(ColumnProfile))
    totals_candidates: Counter[str] = field(default_factory=Counter)  # by file path
    corrections: dict[str, dict[str, Any]] = field(default_factory=dict)  # by file path
    errors: dict[_Position, str] = field(default_factory=dict)
    first_rows: list[tuple[_Position, pa.RecordBatch]] = field(default_factory=list)

    def merge(self, other: TableProfile) -> None:
        """Add the results of `other`, which covers different splits."""
        self.row_count += other.row_count
        self.skipped_lines += other.skipped_lines
        for name, profile in other.columns.items():
            self.columns[name].merge(profile)
        self.totals_candidates += other.totals_candidates
        for path, corrections in other.corrections.items():
            self.corrections.setdefault(path, {}).update(corrections)
        self.errors |= other.errors
        self.add_first_rows(other.first_rows)

    def add_first_rows(self, batches: list[tuple[_Position, pa.RecordBatch]]) -> None:
        """Keep the first _SAMPLE_VALUES values of the table, in complete rows."""
        ordered = sorted([*self.first_rows, *batches], key=lambda pair: pair[0])
        self.first_rows = []
        row_count = 0
        for position, batch in ordered:
            remaining = max(100, _SAMPLE_VALUES // batch.num_columns) - row_count
            if remaining > 0:
                self.first_rows.append((position, batch[:remaining]))
                row_count += len(batch)


@dataclass(frozen=True)
class VerificationAggregator:
    """Tokenizes every split, and profiles its rows and columns."""

    parser: CsvParser
    null_values: tuple[str, ...]
    nbytes = 4 << 20

    def start(self) -> TableProfile:
        return TableProfile()

    def add(self, profile: TableProfile, split: Split) -> None:
        """Record failures instead of raising them: an earlier split's may be their cause."""
        file = split.file
        tokenizer = Tokenizer(split, self.parser.formats[file.path])
        try:
            for batch in tokenizer:
                is_candidate = is_totals_word(get_row_labels(batch))
                batch = self.parser.align_columns(batch, file)
                profile.row_count += len(batch)
                profile.totals_candidates[file.path] += int(is_candidate.sum())
                self._add_values(profile.columns, batch, str(file), bool(is_candidate.any()))
                data_rows = batch.filter(~is_candidate) if is_candidate.any() else batch
                profile.add_first_rows([((file.path, split.offset), data_rows)])
        except FormatMismatchError as error:
            profile.corrections.setdefault(file.path, {}).update(error.corrections)
        except InputError as error:
            profile.errors[file.path, split.offset] = str(error)
        profile.skipped_lines += tokenizer.skipped_lines

    def _add_values(
        self,
        columns: Mapping[str, ColumnProfile],
        batch: pa.RecordBatch,
        file_name: str,
        has_totals_words: bool,
    ) -> None:
        for name, values in zip(batch.schema.names, batch.columns, strict=True):
            values = values.filter(~is_totals_word(values)) if has_totals_words else values
            columns[name].add(values, file_name, self.null_values)
