"""The registry of distance measures.

A `Distance` maps scaled rows to points, and computes a reduced distance between points: a monotonic
function of the distance that is cheaper to compute, such as the squared Euclidean distance (`rdist`
in scikit-learn).

To add a distance:

1. If it is a function of the Euclidean distance between transformed rows, as cosine is, write
   `to_points` and `from_reduced`. It then uses the fast search of `kernels.screening`.
2. Otherwise, add a `PairKernel` to `kernels.pairwise`, and pass it as `numerator`.
3. Add an entry to `_BUILTIN_DISTANCES`. Set `center_type` if it supports k-means.
4. List it in the help of `Settings.distance_measure`, and add a reference implementation to
   `tests/kernels/test_distances.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np

from centroidal.errors import InputError
from centroidal.kernels import pairwise
from centroidal.kernels.matrix import (
    Array,
    Matrix,
    as_contiguous_array,
    broadcast_by_row,
    flatten_matrix,
    get_stored_values,
    is_sparse,
    reduce_rows,
    replace_stored_values,
    to_dense,
)

EARTH_RADIUS_KM = 6371.0088
# The limit on sparse input for a distance that requires dense rows.
MAX_DENSIFIED_SPARSE_FEATURES = 10_000


def _return_unchanged(values: Any) -> Any:
    return values


@dataclass(frozen=True)
class Distance:
    """A distance measure, and the properties that the algorithms read from it.

    Attributes:
        name: The value of `distanceMeasure`, also stored in saved models.
        numerator: The kernel of the reduced distance.
        denominator: An optional kernel by which `numerator` is divided.
        zero_denominator_value: The reduced distance where `denominator` is 0.
        from_reduced: Converts reduced distances to distances.
        to_points: Converts scaled rows to the points that the kernels compare.
        to_rows: Converts k-means centers back to scaled rows.
        center_type: The k-means center: "mean"; "unit", the mean normalized to unit length;
            "inexact", the mean, although it does not minimize the cost; or None if k-means is not
            supported.
        central_statistic: The per-feature statistic near which medoid candidates are searched.
        get_valid_mask: Returns a mask of the rows on which the distance is defined. None accepts
            all rows.
        invalid_row_description: Describes a row outside that mask, for messages.
        is_scalable: Whether the `scaling` setting may be used.
        keeps_sparsity: Whether sparse rows stay sparse. Requires `is_euclidean`.
        requires_whitening: Whether rows are whitened by their covariance matrix.
        compares_categories: Whether category codes are compared directly, without one-hot encoding.
        is_range_normalized: Whether features are scaled by their range and missing values skipped.
        feature_count: The required number of features, or None for any.
        projection: How plots embed points: "metric", by this distance; "linear", by Euclidean
            distance; or "relative", by Euclidean distance after dividing by the feature means.
        relative_pair_cost: The time per feature to compute one distance, for work budgets.
        has_ordered_features: Whether each feature position has a fixed meaning, such as latitude.
    """

    name: str
    numerator: pairwise.PairKernel = pairwise.sum_squared_differences
    denominator: pairwise.PairKernel | None = None
    zero_denominator_value: float = 0.0
    from_reduced: Callable[[Array], Array] = _return_unchanged
    to_points: Callable[[Matrix], Matrix] = _return_unchanged
    to_rows: Callable[[Array], Array] = _return_unchanged
    center_type: Literal["mean", "unit", "inexact"] | None = None
    central_statistic: Literal["mean", "median", "mode"] = "mean"
    get_valid_mask: Callable[[Matrix], Array] | None = None
    invalid_row_description: str = ""
    is_scalable: bool = True
    keeps_sparsity: bool = False
    requires_whitening: bool = False
    compares_categories: bool = False
    is_range_normalized: bool = False
    feature_count: int | None = None
    projection: Literal["metric", "linear", "relative"] = "metric"
    relative_pair_cost: float = 1.5
    has_ordered_features: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle by name: a pickled kernel would lose its compiled code.
        return get_distance, (self.name,)

    @property
    def is_euclidean(self) -> bool:
        """Whether the reduced distance is the squared Euclidean distance between points."""
        return self.numerator is pairwise.sum_squared_differences and self.denominator is None

    @property
    def resolution(self) -> float:
        """The largest reduced distance that counts as zero.

        Parallel rows can differ in the last bit after normalization to unit length.
        """
        return 1e-28 if self.center_type == "unit" else 0.0

    def compute_squared_distances(self, reduced_distances: Array) -> Array:
        """Return squared distances. On the unit sphere, these are squared chord lengths."""
        return reduced_distances if self.is_euclidean else self.from_reduced(reduced_distances) ** 2

    def supports_rows(self, rows: Matrix) -> bool:
        """Return whether the distance supports the feature count and sparsity of `rows`."""
        is_too_large_to_densify = (
            is_sparse(rows)
            and not self.keeps_sparsity
            and rows.shape[1] > MAX_DENSIFIED_SPARSE_FEATURES
        )
        return self.feature_count in (None, rows.shape[1]) and not is_too_large_to_densify

    def compute_reduced_distances(self, rows: Matrix, others: Matrix) -> Array:
        """Return all pairwise reduced distances, shape (len(rows), len(others))."""
        return self.create_grouped_distance_function(others, 1)(
            rows, np.zeros(rows.shape[0], np.int32)
        )

    def compute_distances(self, rows: Matrix, others: Matrix) -> Array:
        """Return all pairwise distances, shape (len(rows), len(others))."""
        return self.from_reduced(self.compute_reduced_distances(rows, others))

    def compute_paired_reduced_distances(self, rows: Matrix, others: Matrix) -> Array:
        """Return the reduced distance from `rows[i]` to `others[i]`, shape (len(rows),)."""
        return self.create_grouped_distance_function(others, rows.shape[0])(
            rows, np.arange(rows.shape[0])
        )[:, 0]

    def create_grouped_distance_function(
        self, others: Matrix, group_count: int
    ) -> Callable[[Matrix, Array], Array]:
        """Split `others` into `group_count` equal groups, and return a function of (rows, labels).

        The function returns the reduced distances from `rows[i]` to the members of group
        `labels[i]`, shape (len(rows), group_size).
        """
        group_size = others.shape[0] // group_count
        feature_count = others.shape[1]
        if is_sparse(others):
            packed: Any = flatten_matrix(others)
        else:
            packed = as_contiguous_array(
                others.reshape(group_count, group_size, feature_count).transpose(0, 2, 1)
            )

        get_squared_norms = cache(lambda: pairwise.compute_squared_norms(others))

        def compute_group_distances(rows: Matrix, labels: Array) -> Array:
            out = np.empty((rows.shape[0], group_size))
            labels = as_contiguous_array(labels, np.int32)
            if is_sparse(others):
                pairwise.compute_sparse_to_sparse_distances(
                    flatten_matrix(rows), packed, labels, np.zeros(feature_count), out
                )
                return out
            if is_sparse(rows):
                pairwise.compute_sparse_to_dense_distances(
                    flatten_matrix(rows), others, get_squared_norms(), labels, out
                )
                return out
            self.numerator(to_dense(rows), packed, labels, out)
            if self.denominator is not None:
                denominators = np.empty_like(out)
                self.denominator(to_dense(rows), packed, labels, denominators)
                np.divide(out, denominators, out=out, where=denominators > 0)
                out[denominators == 0] = self.zero_denominator_value
            return out

        return compute_group_distances


def normalize_rows(rows: Matrix) -> Matrix:
    """Scale each row to unit norm. A zero row stays zero."""
    # Dividing by the largest magnitude first prevents overflow, and makes rows that are exact
    # multiples of each other bit-identical.
    max_magnitudes = reduce_rows(np.maximum, rows, np.abs(get_stored_values(rows)))
    values = get_stored_values(rows) / broadcast_by_row(
        rows, np.where(max_magnitudes > 0, max_magnitudes, 1.0)
    )
    norms = np.sqrt(reduce_rows(np.add, rows, values * values))
    values /= broadcast_by_row(rows, np.maximum(norms, 1.0))
    return replace_stored_values(rows, values)


def _is_nonzero(rows: Matrix) -> Array:
    return reduce_rows(np.logical_or, rows, get_stored_values(rows) != 0)


def _is_nonconstant(rows: Matrix) -> Array:
    return np.asarray(to_dense(rows.max(axis=1)) != to_dense(rows.min(axis=1))).ravel()


def _is_nonnegative(rows: Matrix) -> Array:
    return ~reduce_rows(np.logical_or, rows, get_stored_values(rows) < 0)


def _has_observed_value(rows: Matrix) -> Array:
    missing_counts = reduce_rows(np.add, rows, np.isnan(get_stored_values(rows)).astype(np.int32))
    return np.asarray(missing_counts < rows.shape[1])


def _is_valid_coordinate(rows: Matrix) -> Array:
    return ~_is_nonzero(np.abs(to_dense(rows)) > (90, 360))


def _convert_to_unit_vectors(rows: Array) -> Array:
    from scipy.special import cosdg, sindg  # exact at the poles and antimeridian

    latitude, longitude = rows.T
    cos_latitude = cosdg(latitude)
    return np.column_stack(
        [cos_latitude * cosdg(longitude), cos_latitude * sindg(longitude), sindg(latitude)]
    )


def _convert_to_coordinates(points: Array) -> Array:
    x, y, z = points.T
    return np.column_stack(
        [np.degrees(np.arctan2(z, np.hypot(x, y))), np.degrees(np.arctan2(y, x))]
    )


def _convert_to_cosine_distance(reduced_distances: Array) -> Array:
    """Return 1 - cos(a, b), which is |a - b|^2 / 2 for unit vectors."""
    return reduced_distances / 2


def _convert_to_kilometers(reduced_distances: Array) -> Array:
    """Return great-circle distances from squared chord lengths on the unit sphere."""
    return 2 * EARTH_RADIUS_KM * np.arcsin(np.minimum(np.sqrt(reduced_distances) / 2, 1))


_BUILTIN_DISTANCES = [
    Distance("euclidean", from_reduced=np.sqrt, center_type="mean", keeps_sparsity=True),
    Distance("mahalanobis", from_reduced=np.sqrt, center_type="mean", requires_whitening=True),
    Distance(
        "cosine",
        from_reduced=_convert_to_cosine_distance,
        to_points=normalize_rows,
        center_type="unit",
        get_valid_mask=_is_nonzero,
        invalid_row_description="a zero vector",
        keeps_sparsity=True,
    ),
    Distance(
        "pearson",
        from_reduced=_convert_to_cosine_distance,
        to_points=lambda rows: normalize_rows(rows - rows.mean(axis=1, keepdims=True)),
        center_type="unit",
        get_valid_mask=_is_nonconstant,
        invalid_row_description="a constant row",
    ),
    Distance(
        "haversine",
        from_reduced=_convert_to_kilometers,
        to_points=_convert_to_unit_vectors,
        to_rows=_convert_to_coordinates,
        center_type="unit",
        get_valid_mask=_is_valid_coordinate,
        invalid_row_description="not a latitude and longitude",
        is_scalable=False,
        feature_count=2,
        has_ordered_features=True,
    ),
    Distance(
        "clark",
        numerator=pairwise.sum_relative_squared_differences,
        from_reduced=np.sqrt,
        center_type="inexact",
        get_valid_mask=_is_nonnegative,
        invalid_row_description="a row with a negative value",
        projection="relative",
        relative_pair_cost=4.0,
        is_scalable=False,
    ),
    Distance(
        "tanimoto",
        denominator=pairwise.sum_unions,
        relative_pair_cost=4.0,
        to_points=lambda rows: (rows != 0).astype(np.float64),
        center_type="inexact",
        is_scalable=False,
    ),
    Distance(
        "manhattan",
        numerator=pairwise.sum_absolute_differences,
        central_statistic="median",
        projection="linear",
    ),
    Distance(
        "hamming",
        numerator=pairwise.count_mismatches,
        denominator=pairwise.count_shared_features,
        relative_pair_cost=4.0,
        central_statistic="mode",
        is_scalable=False,
        compares_categories=True,
    ),
    # Category codes are integers, so a difference capped at 1 indicates a mismatch.
    Distance(
        "gower",
        numerator=pairwise.sum_capped_differences,
        denominator=pairwise.count_shared_features,
        relative_pair_cost=4.0,
        zero_denominator_value=1.0,
        central_statistic="median",
        get_valid_mask=_has_observed_value,
        invalid_row_description="a row with no values",
        is_scalable=False,
        compares_categories=True,
        is_range_normalized=True,
    ),
]
DISTANCES = {distance.name: distance for distance in _BUILTIN_DISTANCES}
DISTANCES["jaccard"] = DISTANCES["tanimoto"]


def get_distance(name: str) -> Distance:
    """Return the distance registered as `name`, or raise InputError."""
    if name not in DISTANCES:
        raise InputError(
            f"Unknown distanceMeasure (--distance) {name!r}. Choose from: {', '.join(DISTANCES)}."
        )
    return DISTANCES[name]
