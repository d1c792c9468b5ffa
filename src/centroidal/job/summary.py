"""The typed summary of a run, and its mapping to and from summary.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NotRequired, TypedDict

import numpy as np
from pyspark.ml.linalg import SparseVector

# The keys of summary.json are a released format. A key that is not listed here has a field of the
# same name.
_FIELD_BY_KEY = {
    "input": "input_path",
    "model": "model_path",
    "left_out": "excluded_columns",
    "rows": "row_count",
    "skipped_rows": "skipped_row_count",
    "outlier_rows": "outlier_row_count",
    "iterations": "iteration_count",
    "choice": "k_selection",
    "backfill": "is_backfill",
}
_HEADER_KEYS = ("run_id", "command", "algorithm", "distance", "k")
_INPUT_KEYS = ("input", "snapshot", "where", "read_options", "skipped_lines", "features")
_OUTLIER_KEYS = ("outlier_threshold", "outlier_rows")
_PUBLICATION_KEYS = (
    "versions",
    "output_format",
    "view",
    "output_table",
    "backfill",
    "started",
    "finished",
)


class ClusterEntry(TypedDict):
    """An item of `clusters`."""

    group: NotRequired[Any]  # only with --group-by
    id: int
    size: int
    weight: NotRequired[float]  # only with a weight column
    outliers: NotRequired[int]  # only with an outlier column
    offset: NotRequired[float]  # only if a size limit binds
    fixed: NotRequired[bool]  # only with fixed centers
    # A list of values, or the `size`, `indices` and `values` of a sparse vector. None above
    # `MAX_SUMMARY_CENTER_VALUES`.
    center: Any
    medoid_id: NotRequired[Any]  # only for medoids with an id column


class Drift(TypedDict):
    """The comparison of a warm-started model with its initial model."""

    clusters: list[dict[str, Any]]
    new_ids: list[Any]  # with --group-by, these two lists have a `group` and an `id` in each item
    retired_ids: list[Any]
    new_groups: NotRequired[list[Any]]
    retired_groups: NotRequired[list[Any]]
    kept_warm_start: bool
    reassigned: float  # the fraction of the rows that the two models label differently
    migration: NotRequired[dict[str, Any] | None]  # see `centroidal.job.migration`


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """The fields that the summaries of all commands share.

    Every field has a default, because summaries of earlier releases lack some keys.
    """

    JSON_KEYS: ClassVar[tuple[str, ...]] = (*_HEADER_KEYS, *_PUBLICATION_KEYS)  # in file order

    run_id: str = ""
    command: str = ""
    algorithm: str = ""
    distance: str = ""
    k: int = 0
    input_path: str = ""
    snapshot: dict[str, Any] | None = None  # the version of a Delta or Iceberg input
    where: str | None = None
    read_options: dict[str, Any] = field(default_factory=dict)
    skipped_lines: dict[str, int] = field(default_factory=dict)  # line counts by reason
    features: list[str] = field(default_factory=list)
    row_count: int = 0  # includes the skipped rows
    skipped_row_count: int = 0
    cost: float | None = None  # None in a loaded summary if the cost overflowed
    outlier_threshold: float | None = None
    outlier_row_count: int | None = None  # None without an outlier column
    center_names: list[str] | None = None  # None if the centers are sparse
    clusters: list[ClusterEntry] = field(default_factory=list)  # sorted by any group, then by id
    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)  # seconds by phase
    failed_gates: list[str] = field(default_factory=list)  # one message per failed gate

    # Set by `publish_run` when it commits the run.
    versions: dict[str, str] = field(default_factory=dict)
    output_format: str = "parquet"
    view: str | None = None
    output_table: str | None = None
    is_backfill: bool = False  # written with --no-latest
    started: str = ""  # UTC, ISO 8601
    finished: str = ""

    def to_json(self) -> dict[str, Any]:
        """Return the content of summary.json."""
        return {
            key: to_json_value(getattr(self, _FIELD_BY_KEY.get(key, key))) for key in self.JSON_KEYS
        }


@dataclass(frozen=True, kw_only=True)
class FitSummary(RunSummary):
    """The summary of `centroidal fit`."""

    JSON_KEYS = (
        *_HEADER_KEYS,
        *_INPUT_KEYS,
        *("left_out", "rows", "skipped_rows", "skipped_by_column", "cost", "iterations"),
        *("trimmed_weight", *_OUTLIER_KEYS),
        *("converged", "center_names", "clusters", "history", "drift", "settings", "scores"),
        *("groups", "choice", "route", "notes", "timings", "failed_gates"),
        *_PUBLICATION_KEYS,
    )

    command: str = "fit"
    excluded_columns: dict[str, str] = field(default_factory=dict)  # the reason, by column name
    skipped_by_column: dict[str, int] = field(default_factory=dict)
    trimmed_weight: float = 0.0  # left out of `cost`; a row count without a weight column
    iteration_count: int = 0
    converged: bool = False
    history: list[dict[str, float]] = field(default_factory=list)
    groups: list[dict[str, Any]] | None = None  # None without --group-by
    drift: Drift | None = None  # None without a warm start
    scores: dict[str, Any] = field(default_factory=dict)
    k_selection: dict[str, Any] | None = None  # None unless --k is a range or auto
    route: dict[str, str] | None = None  # `model.summary.route`: how the input was read and cached


@dataclass(frozen=True, kw_only=True)
class PredictSummary(RunSummary):
    """The summary of `centroidal predict`."""

    JSON_KEYS = (
        *_HEADER_KEYS,
        "model",
        *_INPUT_KEYS,
        *("rows", "skipped_rows", "cost", "cost_ratio", "center_names", "clusters", "notes"),
        *(*_OUTLIER_KEYS, "failed_gates", "settings", "timings"),
        *_PUBLICATION_KEYS,
    )

    command: str = "predict"
    model_path: str = ""
    cost_ratio: float | None = None  # the mean cost per unit of weight, relative to training


def parse_summary(content: Mapping[str, Any]) -> RunSummary:
    """Return the typed form of a summary.json. Unknown keys are ignored."""
    summary_class = PredictSummary if content.get("command") == "predict" else FitSummary
    keys = [key for key in summary_class.JSON_KEYS if key in content]
    return summary_class(**{_FIELD_BY_KEY.get(key, key): content[key] for key in keys})


def to_json_value(value: Any) -> Any:
    """Convert `value` recursively to JSON types. NaN and infinity become None."""
    if isinstance(value, SparseVector):
        parts = {"size": value.size, "indices": value.indices, "values": value.values}
        return to_json_value(parts)
    if isinstance(value, np.ndarray | np.generic):
        return to_json_value(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)
