"""The validated requests of the commands. Imports no third-party package."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from centroidal.errors import InputError
from centroidal.job.variables import substitute_sql_variables, substitute_variables
from centroidal.settings import SEARCH_INIT_MODES, SETTINGS

type Flags = Mapping[str, Any]  # parsed flag values by parameter name

# The defaults in which the command line differs from the estimators.
COLUMN_DEFAULTS = {"prediction_col": "cluster", "distance_col": "distance"}
READ_FLAGS = ("format", "sep", "header", "encoding", "decimal", "sheet", "date_format")
VIEW_FORMATS = ("parquet", "orc")
NEIGHBORS_COLUMN = "neighbors"  # added by --neighbors
OUTLIER_COLUMN = "outlier"  # added by --trim and --contamination
NO_FIXED_CENTERS = "none"  # the value of --fixed-centers that frees the inherited ones
_PATH_SETTINGS = ("initial_centers", "initial_model", "fixed_centers")
_RUN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._=+-]{0,199}")
_STORED_RUN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._=+-]*")  # --force appends to an id


@dataclass(frozen=True)
class KRange:
    """The values of k to select from."""

    candidates: range | None  # None for `--k auto`


@dataclass(frozen=True)
class Source:
    """The input of a job."""

    path: str
    where: str | None
    read_options: dict[str, Any]  # the fields of ReadOptions that were set explicitly

    @classmethod
    def from_flags(cls, flags: Flags) -> Source:
        """Validate `flags` and substitute their variables."""
        names = (*READ_FLAGS, "options")
        where = flags["where"]
        return cls(
            path=_parse_path(flags, "input", "INPUT"),
            where=None if where is None else substitute_sql_variables(where, flags["var"]),
            read_options={name: flags[name] for name in names if flags[name] is not None},
        )


@dataclass(frozen=True)
class Destination:
    """Where and how a run is published."""

    output_directory: str
    output_format: str
    run_id: str | None
    force: bool
    update_latest: bool
    keep_count: int | None
    view: str | None
    escape_formulas: bool = True
    output_table: str | None = None

    @classmethod
    def from_flags(cls, flags: Flags) -> Destination:
        """Validate `flags` and substitute their variables."""
        run_id = (
            None if flags["run_id"] is None else substitute_variables(flags["run_id"], flags["var"])
        )
        if run_id is not None and not _RUN_ID.fullmatch(run_id):
            raise InputError(
                f"The run id {run_id!r} is not a valid directory name. Use up to 200 letters,"
                " digits and . _ = + -, starting with a letter or digit."
            )
        for name, flag in (("view", "--view"), ("output_table", "--output-table")):
            if flags[name] is not None and flags["output_format"] not in VIEW_FORMATS:
                raise InputError(
                    f"{flag} requires typed files. Use --output-format parquet or orc."
                )
        output_directory = _parse_path(flags, "output", "--output")
        if output_directory.startswith("table:"):
            raise InputError(
                f"--output takes a directory, got {output_directory!r}. Set --output DIR, and"
                " --output-table NAME for a Delta or Iceberg table or else --view NAME."
            )
        return cls(
            output_directory=output_directory,
            escape_formulas=flags["escape_formulas"],
            output_format=flags["output_format"],
            run_id=run_id,
            force=flags["force"],
            update_latest=flags["latest"],
            keep_count=flags["keep"],
            view=flags["view"],
            output_table=flags["output_table"],
        )


@dataclass(frozen=True)
class FitGates:
    """The thresholds that a fit must meet to be published in LATEST."""

    max_reassigned: float | None = None
    min_cluster_size: int | None = None

    def __post_init__(self) -> None:
        if self.max_reassigned is not None and not 0 <= self.max_reassigned <= 1:
            raise InputError(
                f"--max-reassigned must be between 0 and 1, got {self.max_reassigned}."
            )


@dataclass(frozen=True)
class FitRequest:
    """The arguments of `centroidal fit`."""

    source: Source
    destination: Destination
    algorithm: str | None
    features: str | None
    exclude: str | None
    settings: dict[str, Any]  # only the explicit settings, by field name in Settings
    fresh: bool
    gates: FitGates
    k_range: KRange | None = None  # if set, `settings` has no k
    label_col: str | None = None
    write_report: bool = True

    @classmethod
    def from_flags(cls, flags: Flags) -> FitRequest:
        """Validate `flags` and substitute their variables."""
        k_range = flags["k"] if isinstance(flags["k"], KRange) else None
        settings = _parse_explicit_settings({**flags, "k": None} if k_range else flags)
        for field in _PATH_SETTINGS:
            if field in settings:
                settings[field] = _parse_path(flags, field, str(SETTINGS[field].flag))
        if "initial_model" in settings and (
            flags["fresh"] or has_explicit_initialization(settings)
        ):
            raise InputError(
                "--warm-start cannot be combined with --fresh, --init or --init-centers."
            )
        return cls(
            source=Source.from_flags(flags),
            destination=Destination.from_flags(flags),
            settings=settings,
            gates=FitGates(flags["max_reassigned"], flags["min_cluster_size"]),
            algorithm=flags["algorithm"],
            features=_join_names(flags["features"]),
            exclude=_join_names(flags["exclude"]),
            fresh=flags["fresh"],
            k_range=k_range,
            label_col=flags["label_col"],
            write_report=flags["report"],
        )


@dataclass(frozen=True)
class PredictRequest:
    """The arguments of `centroidal predict`."""

    model_path: str
    source: Source
    destination: Destination
    settings: dict[str, Any]
    max_cost_ratio: float | None = None

    def __post_init__(self) -> None:
        if self.max_cost_ratio is not None and not self.max_cost_ratio > 0:
            raise InputError(f"--max-cost-ratio must be positive, got {self.max_cost_ratio}.")

    @classmethod
    def from_flags(cls, flags: Flags) -> PredictRequest:
        """Validate `flags` and substitute their variables."""
        return cls(
            model_path=_parse_path(flags, "model", "MODEL"),
            source=Source.from_flags(flags),
            destination=Destination.from_flags(flags),
            settings=_parse_explicit_settings(flags),
            max_cost_ratio=flags["max_cost_ratio"],
        )


@dataclass(frozen=True)
class ExportRequest:
    """The arguments of `centroidal export`."""

    model_path: str
    dialect: str

    @classmethod
    def from_flags(cls, flags: Flags) -> ExportRequest:
        """Validate `flags`."""
        return cls(_parse_path({**flags, "var": {}}, "model", "MODEL"), flags["sql"])


@dataclass(frozen=True)
class RunsRequest:
    """The arguments of `centroidal runs`."""

    output_directory: str

    @classmethod
    def from_flags(cls, flags: Flags) -> RunsRequest:
        """Validate `flags` and substitute their variables."""
        return cls(_parse_path(flags, "directory", "DIR"))


@dataclass(frozen=True)
class PromoteRequest:
    """The arguments of `centroidal promote`."""

    output_directory: str
    run_id: str
    view: str | None = None  # None for the one that the runs recorded; likewise `output_table`
    output_table: str | None = None

    @classmethod
    def from_flags(cls, flags: Flags) -> PromoteRequest:
        """Validate `flags` and substitute their variables."""
        run_id = substitute_variables(flags["run"], flags["var"])
        if not _STORED_RUN_ID.fullmatch(run_id):
            raise InputError(f"{run_id!r} is not a run id. List the ids with `centroidal runs`.")
        directory = _parse_path(flags, "directory", "DIR")
        return cls(directory, run_id, flags["view"], flags["output_table"])


def add_neighbors_column(
    settings: Mapping[str, Any], explicit: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `settings` with a name for the column that an `explicit` --neighbors asks for."""
    is_unnamed = "num_neighbors" in explicit and not settings.get("neighbors_col")
    return {**settings, **({"neighbors_col": NEIGHBORS_COLUMN} if is_unnamed else {})}


def has_explicit_initialization(settings: Mapping[str, Any]) -> bool:
    """Return whether `settings` select initial centers or an init mode other than the search."""
    is_search_mode = settings.get("init_mode", "auto") in SEARCH_INIT_MODES
    return "initial_centers" in settings or not is_search_mode


def _parse_explicit_settings(flags: Flags) -> dict[str, Any]:
    settings = {field: flags[field] for field in SETTINGS if flags.get(field) is not None}
    for field, value in settings.items():
        if SETTINGS[field].value_type is list and isinstance(value, str):
            settings[field] = value.split(",")
    return {field: SETTINGS[field].validate_value(value) for field, value in settings.items()}


def _join_names(names: str | list[str] | None) -> str | None:
    return ",".join(names) if isinstance(names, list) else names


def _parse_path(flags: Flags, name: str, label: str) -> str:
    path = substitute_variables(flags[name], flags["var"])
    if not path.strip():
        raise InputError(f"{label} is empty; expected a path.")
    return os.path.expanduser(path)  # no shell expands the paths of a config file
