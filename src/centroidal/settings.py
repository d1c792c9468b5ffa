"""The settings of a fit, defined once for the estimators, the command line and the config file."""

import math
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from centroidal.errors import InputError

DEFAULT_K_CANDIDATES = range(2, 21)  # the values of k that a sweep tries by default
SEARCH_INIT_MODES = ("auto", "k-means||")  # the values of initMode that run the full search
DEFAULT_CONTAMINATION = 0.01
# A rerun inherits these together: setting any one of them replaces all three.
SIZE_LIMIT_FIELDS = ("size_min", "size_max", "balanced")
MAX_K_CANDIDATES = 100  # per sweep


@dataclass(frozen=True)
class Setting:
    """One setting: `field` on `Settings`, `name` on the estimators, `flag` on the command line."""

    field: str
    default: Any
    # int, float, bool, str, list (of str), or object if the estimator validates the value
    value_type: type
    help: str
    flag: str | None = None
    choices: tuple[str, ...] = ()
    minimum: float = -math.inf
    maximum: float = math.inf
    excludes_maximum: bool = False

    @property
    def name(self) -> str:
        """The Param name, in camel case."""
        first_word, *other_words = self.field.split("_")
        return first_word + "".join(word.title() for word in other_words)

    @property
    def label(self) -> str:
        """The Param name and the flag, for error messages."""
        return f"{self.name} ({self.flag})" if self.flag else self.name

    def validate_value(self, value: Any) -> Any:
        """Return `value` as a built-in Python type, or raise InputError if it is invalid."""
        if self.value_type is object or (value is None and self.default is None):
            return value
        if self.value_type is list:
            if isinstance(value, str) or not all(isinstance(item, str) for item in value):
                raise InputError(f"{self.label} must be a list of strings, got {value!r}.")
            return list(value)
        if self.value_type is bool:
            if not isinstance(value, bool):
                raise InputError(f"{self.label} must be true or false, got {value!r}.")
            return value
        if self.value_type is str:
            if not isinstance(value, str) or (self.choices and value not in self.choices):
                expected = f"one of {', '.join(self.choices)}" if self.choices else "a string"
                raise InputError(f"{self.label} must be {expected}, got {value!r}.")
            return value
        return self._check_number(value)

    def _check_number(self, value: Any) -> Any:
        is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
        if not is_number or (
            self.value_type is int and not (isinstance(value, Integral) or value % 1 == 0)
        ):
            expected = "an integer" if self.value_type is int else "a number"
            raise InputError(f"{self.label} must be {expected}, got {value!r}.")
        is_excluded = self.excludes_maximum and value == self.maximum
        if is_excluded or not self.minimum <= value <= self.maximum:
            relation = "less than" if self.excludes_maximum else "at most"
            upper_bound = f" and {relation} {self.maximum:g}" if math.isfinite(self.maximum) else ""
            raise InputError(
                f"{self.label} must be at least {self.minimum:g}{upper_bound}, got {value}."
            )
        return self.value_type(value)


def _define_setting(
    default: Any,
    value_type: type,
    help: str,
    flag: str | None = None,
    *,
    choices: tuple[str, ...] = (),
    minimum: float = -math.inf,
    maximum: float = math.inf,
    excludes_maximum: bool = False,
) -> Any:
    """Return a dataclass field that carries its `Setting`. `SETTINGS` fills in the field name."""
    setting = Setting(
        "", default, value_type, help, flag, choices, minimum, maximum, excludes_maximum
    )
    return field(default=default, metadata={"setting": setting})


@dataclass(frozen=True)
class Settings:
    """The validated values of all settings."""

    k: int = _define_setting(2, int, "The number of clusters.", "--k", minimum=1)
    features_col: str = _define_setting(
        "features", str, "The features column: a Vector or an array of numbers."
    )
    input_cols: list[str] | None = _define_setting(
        None, list, "Scalar feature columns, used instead of featuresCol."
    )
    categorical_cols: list[str] | None = _define_setting(
        None, list, "Feature columns to treat as categorical, regardless of type.", "--categorical"
    )
    weight_col: str | None = _define_setting(
        None, str, "The column of row weights.", "--weight-col"
    )
    id_col: str | None = _define_setting(
        None, str, "The column that identifies medoids and example rows.", "--id-col"
    )
    prediction_col: str = _define_setting(
        "prediction", str, "The output column of cluster ids.", "--prediction-col"
    )
    distance_col: str | None = _define_setting(
        None, str, "The output column of distances to the assigned center.", "--distance-col"
    )
    distance_measure: str = _define_setting(
        "euclidean",
        str,
        "The distance measure: euclidean, cosine, pearson, mahalanobis, haversine, clark, tanimoto"
        " or jaccard. k-medoids also supports manhattan, hamming and gower.",
        "--distance",
    )
    scaling: str = _define_setting(
        "auto",
        str,
        "How to scale numeric features. The model stores the scaler. auto selects standard if"
        " differences in units would dominate the distance, and none otherwise.",
        "--scaling",
        choices=("auto", "none", "standard", "minmax", "robust", "log"),
    )
    missing: str = _define_setting(
        "skip",
        str,
        "How to handle a row with a missing or unparsable value.",
        "--missing",
        choices=("skip", "impute", "error"),
    )
    max_skipped: float = _define_setting(
        0.5,
        float,
        "The maximum fraction of rows that a fit may skip before it fails.",
        "--max-skipped",
        minimum=0,
        maximum=1,
    )
    null_values: list[str] | None = _define_setting(
        None, list, "Additional values to treat as missing, such as -999.", "--null-values"
    )
    init_mode: str = _define_setting(
        "auto",
        str,
        "The initialization method. auto and k-means|| search a sample for the best initial"
        " centers. With any other method, k-means runs the standard Lloyd algorithm.",
        "--init",
        choices=(*SEARCH_INIT_MODES, "k-means++", "random", "range", "first"),
    )
    initial_centers: Any = _define_setting(
        None, object, "The initial centers. Cluster ids follow their order.", "--init-centers"
    )
    initial_model: Any = _define_setting(
        None,
        object,
        "A previous model to warm-start from. Its cluster ids are preserved.",
        "--warm-start",
    )
    restarts: int = _define_setting(
        1,
        int,
        "The number of independent runs. The run with the lowest cost on all rows is kept.",
        "--restarts",
        minimum=1,
    )
    max_iter: int = _define_setting(
        100, int, "The maximum number of iterations over all rows.", "--max-iter", minimum=0
    )
    tol: float = _define_setting(
        1e-4,
        float,
        "The convergence tolerance. k-means stops when the mean squared shift of the centers is at"
        " most this fraction of the rows' mean squared distance. k-medoids stops when swaps reduce"
        " the cost by at most this fraction.",
        "--tol",
        minimum=0,
    )
    shift_threshold: float | None = _define_setting(
        None,
        float,
        "Stop when no center moves farther than this distance, in scaled units. Overrides tol.",
        "--shift-threshold",
        minimum=0,
    )
    sample_size: int | None = _define_setting(
        None,
        int,
        "For k-means, the number of rows sampled to the driver for initialization. For k-medoids,"
        " the number of rows in each CLARA sample.",
        "--sample-size",
        minimum=1,
    )
    num_samples: int = _define_setting(
        5, int, "The number of CLARA samples (k-medoids only).", "--num-samples", minimum=1
    )
    seed: int = _define_setting(0, int, "The random seed.", "--seed")
    size_min: float | None = _define_setting(
        None,
        float,
        "The minimum number of rows in each cluster, or its minimum weight with a weight column.",
        "--size-min",
        minimum=0,
    )
    size_max: float | None = _define_setting(
        None,
        float,
        "The maximum number of rows in each cluster, or its maximum weight with a weight column.",
        "--size-max",
        minimum=0,
    )
    balanced: bool = _define_setting(
        False,
        bool,
        "Make the cluster sizes differ by at most one row, or their weights by at most the largest"
        " row weight.",
        "--balanced",
    )
    fixed_centers: Any = _define_setting(
        None, object, "Centers that count toward k and never move.", "--fixed-centers"
    )
    trim: float = _define_setting(
        0.0,
        float,
        "The fraction of the rows (by weight), farthest from their centers, to leave out of"
        " seeding, scaling, the centers and the cost.",
        "--trim",
        minimum=0,
        maximum=1,
        excludes_maximum=True,
    )
    outlier_col: str | None = _define_setting(
        None,
        str,
        "The output column that flags rows beyond the outlier threshold.",
        "--outlier-col",
    )
    contamination: float | None = _define_setting(
        None,
        float,
        "The fraction of the training rows (by weight) beyond the outlier threshold. By default"
        f" trim, or else {DEFAULT_CONTAMINATION}.",
        "--contamination",
        minimum=0,
        maximum=1,
        excludes_maximum=True,
    )
    group_col: str | None = _define_setting(
        None, str, "The column whose every value gets its own clustering.", "--group-by"
    )
    neighbors_col: str | None = _define_setting(
        None,
        str,
        "The output column of the nearest centers, as an array of (cluster, distance).",
        "--neighbors-col",
    )
    num_neighbors: int = _define_setting(
        2, int, "The number of nearest centers to list for each row.", "--neighbors", minimum=1
    )

    @property
    def has_size_limits(self) -> bool:
        """Whether any setting limits the cluster sizes."""
        return bool(self.balanced or self.size_min or self.size_max is not None)

    @property
    def fixed_count(self) -> int:
        """The number of fixed centers."""
        return 0 if self.fixed_centers is None else len(self.fixed_centers)

    @property
    def has_constraints(self) -> bool:
        """Whether an assignment policy changes the clusters."""
        return bool(self.has_size_limits or self.fixed_count or self.trim)

    @property
    def outlier_share(self) -> float | None:
        """The share of the weight beyond the outlier threshold, or None if none is needed."""
        if self.contamination is not None:
            return self.contamination
        return self.trim or (DEFAULT_CONTAMINATION if self.outlier_col else None)

    @property
    def has_policy(self) -> bool:
        """Whether the fit has constraints or an outlier threshold."""
        return self.has_constraints or self.outlier_share is not None


SETTINGS: dict[str, Setting] = {
    item.name: replace(item.metadata["setting"], field=item.name) for item in fields(Settings)
}
"""The settings by field name, such as `max_iter`."""

PARAMS: dict[str, Setting] = {setting.name: setting for setting in SETTINGS.values()}
"""The settings by Param name, such as `maxIter`."""
