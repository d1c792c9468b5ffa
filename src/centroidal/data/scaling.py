"""Fitting a `Preprocessor`: encoding, imputation, scaling and whitening."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from centroidal.data.blocks import Block, PackedBlock
from centroidal.data.preprocessing import Preprocessor, apply_signed_log
from centroidal.data.schema import FeatureSchema
from centroidal.data.statistics import FeatureStatistics, compute_quartiles
from centroidal.errors import InputError
from centroidal.kernels.distances import MAX_DENSIFIED_SPARSE_FEATURES, Distance
from centroidal.kernels.matrix import (
    Array,
    broadcast_by_column,
    get_stored_values,
    replace_stored_values,
    to_dense,
)
from centroidal.kernels.summation import ColumnMoments, CompensatedSums, add_outer_products
from centroidal.settings import Settings

MAX_WHITENED_FEATURES = 2048
_ROUNDING_TOLERANCE = {4: 2.0**-22, 8: 2.0**-48}  # relative: 2 float32 or 16 float64 epsilons


def needs_moments(settings: Settings, distance: Distance) -> bool:
    """Return whether the first pass must compute moments. "auto" computes them on demand."""
    is_requested = settings.scaling not in ("auto", "none") or settings.missing == "impute"
    return (
        is_requested
        or distance.is_range_normalized
        or distance.requires_whitening
        or settings.init_mode == "range"
    )


def check_feature_count(distance: Distance, feature_count: int, is_sparse: bool) -> None:
    """Raise InputError if `distance` does not support `feature_count` features."""
    if distance.feature_count not in (None, feature_count):
        raise InputError(
            f"{distance.name} takes {distance.feature_count} features, latitude then"
            " longitude, but the"
            f" rows have {feature_count}. Select the two with inputCols (--features)."
        )
    if is_sparse and not distance.keeps_sparsity and feature_count > MAX_DENSIFIED_SPARSE_FEATURES:
        raise InputError(
            f"{distance.name} needs dense rows, so it accepts sparse input of up to"
            f" {MAX_DENSIFIED_SPARSE_FEATURES:,} features, but the input has {feature_count:,}."
            " Use euclidean or cosine, or fewer features."
        )
    if distance.requires_whitening and feature_count > MAX_WHITENED_FEATURES:
        raise InputError(
            f"{distance.name} needs a covariance matrix, so it accepts up to"
            f" {MAX_WHITENED_FEATURES:,} features, but the rows have {feature_count:,}."
            " Use standard scaling, or fewer features."
        )


def fit_preprocessor(
    feature_schema: FeatureSchema,
    feature_statistics: FeatureStatistics,
    distance: Distance,
    settings: Settings,
) -> Preprocessor:
    """Return a preprocessor with encoding and imputation, but no scaling yet."""
    preprocessor = Preprocessor(
        distance, feature_statistics.feature_count, feature_statistics.is_sparse
    )
    is_categorical = feature_schema.categorical_mask
    if feature_statistics.is_sparse and distance.keeps_sparsity:
        preprocessor = replace(preprocessor, used_columns=feature_statistics.get_used_columns())
    elif is_categorical.any() and not distance.compares_categories:
        category_counts = [len(column.categories) for column in feature_schema.columns]
        preprocessor = replace(
            preprocessor, category_counts=np.where(is_categorical, category_counts, -1)
        )
    check_feature_count(
        distance,
        preprocessor.encoded_feature_count if preprocessor.used_columns is None else 0,
        feature_statistics.is_sparse,
    )
    if settings.missing == "impute":
        return impute_means(preprocessor, feature_schema, feature_statistics)
    return preprocessor


def impute_means(
    preprocessor: Preprocessor, feature_schema: FeatureSchema, feature_statistics: FeatureStatistics
) -> Preprocessor:
    """Return `preprocessor` with each column's mean, or most frequent category, for NaN."""
    assert feature_statistics.moments is not None
    means, _ = feature_statistics.moments.compute_mean_and_variance()
    mode_indices = [column.mode_index for column in feature_schema.columns]
    fill_values = np.where(feature_schema.categorical_mask, mode_indices, means)
    if preprocessor.used_columns is not None:
        fill_values = np.append(fill_values[preprocessor.used_columns], 0)
    return replace(preprocessor, fill_values=fill_values)


def get_effective_method(scaling: str, distance: Distance) -> str:
    """Return the scaling to apply. Gower scales by range, and whitening cancels linear scaling."""
    if distance.is_range_normalized:
        return "minmax"
    return "standard" if distance.requires_whitening and scaling != "log" else scaling


def is_rounding_error(low: Array, high: Array, itemsize: int) -> Array:
    """Return whether `low` and `high`, floats of `itemsize` bytes, differ only by rounding."""
    is_close: Array = high - low <= _ROUNDING_TOLERANCE[itemsize] * np.maximum(-low, high)
    return is_close


def fit_scaler(
    preprocessor: Preprocessor,
    feature_schema: FeatureSchema,
    feature_statistics: FeatureStatistics,
    method: str,
    sample: Block,
    aggregate: Callable[[MomentsAggregator], ColumnMoments],
) -> Preprocessor:
    """Return `preprocessor` with scaling by `method`, which is neither "auto" nor "none".

    The quartiles of "robust" come from `sample`. All other statistics come from all rows:
    `aggregate` runs a full pass.
    """
    moments = feature_statistics.moments or aggregate(MomentsAggregator(preprocessor.feature_count))
    mean, variance = moments.compute_mean_and_variance()
    minimum, maximum = moments.get_bounds()
    is_constant = is_rounding_error(minimum, maximum, feature_statistics.itemsize)
    is_categorical = feature_schema.categorical_mask
    shift = mean
    scale = np.sqrt(variance)
    if method == "minmax":
        shift = minimum
        scale = maximum - minimum
    elif method == "robust":
        first_quartile, shift, third_quartile = compute_quartiles(sample, mean)
        scale = np.where(
            is_rounding_error(first_quartile, third_quartile, feature_statistics.itemsize),
            scale,
            third_quartile - first_quartile,
        )
    elif method == "log":
        shift, variance = aggregate(
            MomentsAggregator(preprocessor.feature_count, log_fill=mean)
        ).compute_mean_and_variance()
        scale = np.sqrt(variance)
        is_numeric = np.broadcast_to(~is_categorical, preprocessor.feature_count)
        preprocessor = replace(
            preprocessor, log_mask=expand_feature_values(preprocessor, is_numeric, 0).astype(bool)
        )
    # Dividing by the magnitude keeps the rounding error of a large constant negligible too.
    scale = np.where(is_constant & (minimum < maximum), np.maximum(np.abs(shift), 1), scale)
    scale = expand_feature_values(
        preprocessor, np.where(is_categorical | (scale == 0), 1.0, scale), 1.0
    )
    if preprocessor.is_sparse_input and not (
        preprocessor.distance.requires_whitening or preprocessor.distance.is_range_normalized
    ):
        return replace(preprocessor, scale=scale)
    return replace(
        preprocessor,
        scale=scale,
        shift=expand_feature_values(preprocessor, np.where(is_categorical, 0, shift), 0.0),
    )


@dataclass(frozen=True)
class MomentsAggregator:
    """An `Aggregator` of the moments of raw values or, with `log_fill`, of their signed logs."""

    feature_count: int
    log_fill: Array | None = None  # replaces NaN before the logarithm is taken

    @property
    def nbytes(self) -> int:
        return 72 * self.feature_count

    def start(self) -> ColumnMoments:
        return ColumnMoments(self.feature_count)

    def add(self, moments: ColumnMoments, packed: PackedBlock) -> None:
        values = packed.values
        if values.shape[1] != self.feature_count:
            return
        if self.log_fill is not None:
            stored_values = get_stored_values(values)
            stored_values = np.where(
                np.isnan(stored_values), broadcast_by_column(values, self.log_fill), stored_values
            )
            values = replace_stored_values(values, apply_signed_log(stored_values))
        moments.add(values, packed.to_block().weights)


def expand_feature_values(preprocessor: Preprocessor, values: Array, default: float) -> Array:
    """Map one value per raw column to one per encoded column. Added columns get `default`."""
    if preprocessor.used_columns is not None:
        return np.append(values[preprocessor.used_columns], default)
    if preprocessor.category_counts is None:
        return values
    return np.repeat(
        np.where(preprocessor.category_counts < 0, values, default),
        np.abs(preprocessor.category_counts),
    )


@dataclass(frozen=True)
class CovarianceAggregator:
    """An `Aggregator` of the weighted Gram matrix of the points, with a leading column of ones."""

    feature_count: int

    @property
    def nbytes(self) -> int:
        return 16 * (self.feature_count + 1) ** 2

    def start(self) -> CompensatedSums:
        return CompensatedSums(self.feature_count + 1, self.feature_count + 1)

    def add(self, sums: CompensatedSums, block: Block) -> None:
        points = np.column_stack([np.ones(len(block)), to_dense(block.points)])
        add_outer_products(points, block.weights, sums.highs, sums.lows)


def fit_whitener(preprocessor: Preprocessor, products: CompensatedSums) -> Preprocessor:
    """Return `preprocessor` with whitening, so that Euclidean distance is Mahalanobis distance.

    `products` is the result of `CovarianceAggregator`. The points are already standardized, so the
    eigenvalue threshold is independent of units. Directions below it are dropped, as in a
    pseudo-inverse.
    """
    sums = products.get_totals()
    weight = sums[0, 0]
    mean = sums[1:, 0] / weight
    covariance = sums[1:, 1:] / weight - np.outer(mean, mean)
    variances, eigenvectors = np.linalg.eigh(
        covariance * (weight / (weight - 1) if weight >= 2 else 1)
    )
    is_significant = variances > 1e-12 * max(variances[-1], 1e-300)
    whitener = (
        eigenvectors[:, is_significant] / np.sqrt(variances[is_significant])
        if is_significant.any()
        else np.zeros((len(mean), 1))
    )
    assert preprocessor.shift is not None
    assert preprocessor.scale is not None
    return replace(
        preprocessor, shift=preprocessor.shift + mean * preprocessor.scale, whitener=whitener
    )
