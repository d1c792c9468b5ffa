"""The constraints of a fit in units of weight, and the checks that they can be met."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from centroidal.data.blocks import Block
from centroidal.errors import InputError
from centroidal.kernels.matrix import Array
from centroidal.kernels.summation import CompensatedSums
from centroidal.settings import SETTINGS, Settings

log = logging.getLogger("centroidal")

MAX_SIZE_LIMITED_K = 1024  # the driver holds the costs of 16 rows per cluster to every center
WEIGHT_TOLERANCE = 1e-13  # of the total weight; it covers the rounding error of a sum of weights


class WeightTotals:
    """The count, sum and range of the positive row weights."""

    def __init__(self) -> None:
        self.row_count = 0
        self.minimum = math.inf
        self.maximum = 0.0
        self.is_integral = True
        self._sums = CompensatedSums(1, 1)

    @property
    def total(self) -> float:
        """The sum of the weights."""
        return float(self._sums.get_totals()[0, 0])

    @property
    def is_uniform(self) -> bool:
        """Whether all rows have the same weight."""
        return self.maximum - self.minimum <= WEIGHT_TOLERANCE * self.maximum

    @property
    def unit(self) -> float | None:
        """A value of which every weight is a multiple, if one is known."""
        if self.is_uniform:
            return self.maximum
        return 1.0 if self.is_integral else None

    def add(self, weights: Array, counts: Array) -> WeightTotals:
        """Accumulate entries that each have `counts` rows of equal weight, and return self."""
        counts = counts[weights > 0]
        weights = weights[weights > 0]
        self.row_count += round(counts.sum())
        self.minimum = float((weights / counts).min(initial=self.minimum))
        self.maximum = float((weights / counts).max(initial=self.maximum))
        self.is_integral &= bool((weights == np.rint(weights)).all())
        self._sums.add(np.ones((len(weights), 1)), np.zeros(len(weights)), weights)
        return self

    def merge(self, other: WeightTotals) -> None:
        """Accumulate the rows of `other` in place."""
        self.row_count += other.row_count
        self.minimum = min(self.minimum, other.minimum)
        self.maximum = max(self.maximum, other.maximum)
        self.is_integral &= other.is_integral
        self._sums.merge(other._sums)

    def compute_share(self, share: float) -> float:
        """Return `share` of the total weight, rounded down if the weights have a unit."""
        return _round_down(share * self.total, self.unit)


class WeightTotalsAggregator:
    """An `Aggregator` of `WeightTotals`."""

    nbytes = 0

    def start(self) -> WeightTotals:
        return WeightTotals()

    def add(self, totals: WeightTotals, block: Block) -> None:
        totals.add(block.weights, block.counts)


@dataclass(frozen=True)
class SizeLimits:
    """Bounds on the weight of each cluster.

    Attributes:
        bounds: The lower and upper bounds for whole rows, shape (2, k).
        flow_bounds: The bounds when rows may be split. They are tighter if `max_spread` is set.
        max_spread: The largest allowed difference between two clusters' weights, for `balanced`
            with unequal row weights. Equal weights need only `bounds`.
        description: The settings and their values, for messages.
    """

    bounds: Array
    flow_bounds: Array
    max_spread: float | None
    description: str


@dataclass(frozen=True)
class Constraints:
    """What an assignment of one set of rows to k centers must satisfy.

    Attributes:
        total_weight: The weight of the rows.
        row_count: The number of rows of positive weight.
        limits: The size limits, if any.
        trim_weight: The weight to leave out of the centers and the cost, or None.
        fixed_count: The number of leading centers that never move, and may have no rows.
        is_weighted: Whether equal rows can have different weights.
        is_estimate: Whether the rows are a sample, whose rows may be split between clusters.
    """

    total_weight: float
    row_count: int
    limits: SizeLimits | None = None
    trim_weight: float | None = None
    fixed_count: int = 0
    is_weighted: bool = False
    is_estimate: bool = False

    @property
    def tolerance(self) -> float:
        """The largest weight that counts as zero."""
        return WEIGHT_TOLERANCE * self.total_weight

    def scale_to_sample(self, rows: Block) -> Constraints:
        """Return the proportional constraints for a sample."""
        total_weight = float(rows.weights.sum())
        ratio = total_weight / self.total_weight
        limits = self.limits and replace(self.limits, flow_bounds=self.limits.flow_bounds * ratio)
        trim_weight = self.trim_weight and self.trim_weight * ratio
        return Constraints(
            total_weight, len(rows), limits, trim_weight, self.fixed_count, is_estimate=True
        )


def create_constraints(
    settings: Settings, k_values: Sequence[int], totals: WeightTotals, is_weighted: bool
) -> dict[int, Constraints]:
    """Return the constraints of each k that can meet them. Raise InputError if none can."""
    constraints = {}
    errors = []
    trim_weight = totals.compute_share(settings.trim) if settings.trim else None
    for k in k_values:
        try:
            check_fixed_count(settings, k)
            limits = _create_size_limits(settings, k, totals, is_weighted)
        except InputError as error:
            errors.append(error)
            continue
        constraints[k] = Constraints(
            totals.total,
            totals.row_count,
            limits if k > 1 else None,
            trim_weight,
            settings.fixed_count,
            is_weighted,
        )
    if not constraints:
        raise errors[-1]
    if errors:
        log.info(
            "Only k from %d to %d can meet the constraints.", min(constraints), max(constraints)
        )
    return constraints


def check_fixed_count(settings: Settings, k: int) -> None:
    """Raise InputError if `fixedCenters` has more than `k` rows."""
    if settings.fixed_count > k:
        raise InputError(
            f"fixedCenters (--fixed-centers) has {settings.fixed_count:,} rows, which count toward"
            f" k, but k is {k:,}. Raise k."
        )


def describe_size_limits(settings: Settings) -> str:
    """Return the size settings that are in effect, with their values."""
    values = {"size_min": settings.size_min, "size_max": settings.size_max}
    parts = [f"{SETTINGS[name].label} = {value:,.12g}" for name, value in values.items() if value]
    return " and ".join(parts + [SETTINGS["balanced"].label] * settings.balanced)


def _create_size_limits(
    settings: Settings, k: int, totals: WeightTotals, is_weighted: bool
) -> SizeLimits | None:
    if not settings.has_size_limits:
        return None
    total = totals.total
    lower = abs(_round_down(-(settings.size_min or 0), totals.unit))
    upper = _round_down(
        total if settings.size_max is None else min(settings.size_max, total), totals.unit
    )
    _check_bounds(settings, k, lower, upper, totals, is_weighted)
    max_spread = None
    if settings.balanced and totals.is_uniform:
        lower = _round_down(total / k, totals.unit)
        upper = -_round_down(-total / k, totals.unit)
    elif settings.balanced:
        max_spread = totals.maximum
    bounds = np.repeat([[lower], [upper]], k, axis=1).astype(np.float64)
    bounds[0, settings.fixed_count :] = max(lower, totals.minimum)  # no movable cluster is empty
    flow_bounds = bounds.copy()
    if max_spread is not None and max_spread <= total / k:
        flow_bounds[:] = total / k
    elif max_spread is not None:  # the heaviest row fills a cluster by itself
        flow_bounds[1] = max(max_spread, lower)
    return SizeLimits(bounds, flow_bounds, max_spread, describe_size_limits(settings))


def _check_bounds(
    settings: Settings, k: int, lower: float, upper: float, totals: WeightTotals, is_weighted: bool
) -> None:
    total = totals.total
    tolerance = WEIGHT_TOLERANCE * total

    def describe_weight(weight: float) -> str:
        return f"a weight of {weight:,.12g}" if is_weighted else f"{weight:,.12g} rows"

    if k * upper < total - tolerance:
        raise InputError(
            f"sizeMax (--size-max) is {settings.size_max:,.12g}, so k={k:,} clusters hold at most"
            f" {describe_weight(k * upper)}, but the data has {describe_weight(total)}. Raise"
            f" sizeMax to at least {-_round_down(-total / k, totals.unit):,.12g}, or raise k."
        )
    if k * lower > total + tolerance:
        raise InputError(
            f"sizeMin (--size-min) is {settings.size_min:,.12g}, so k={k:,} clusters need at least"
            f" {describe_weight(k * lower)}, but the data has {describe_weight(total)}. Lower"
            f" sizeMin to at most {_round_down(total / k, totals.unit):,.12g}, or lower k."
        )
    if totals.maximum > upper + tolerance:
        raise InputError(
            f"sizeMax (--size-max) is {settings.size_max:,.12g}, but one row has a weight of"
            f" {totals.maximum:,.12g}. Raise sizeMax, or split that row."
        )


def _round_down(weight: float, unit: float | None) -> float:
    """Round down to a multiple of `unit`. A value just below a multiple counts as that multiple."""
    if unit is None:
        return weight
    return math.floor((weight + WEIGHT_TOLERANCE * abs(weight)) / unit) * unit
