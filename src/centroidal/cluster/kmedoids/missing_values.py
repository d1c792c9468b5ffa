"""Penalties for medoid candidates with missing values, which only `gower` retains.

Gower's distance averages over the columns present in both rows, so a row with a single value is
close to every row that shares it. During medoid selection, a column that is present in a row and
missing in the candidate therefore counts as a full mismatch. Labels and the reported cost use the
unpenalized distance.
"""

import numpy as np

from centroidal.kernels.distances import Distance
from centroidal.kernels.matrix import Array, Matrix


def has_missing_values(distance: Distance, points: Matrix) -> bool:
    """Return whether `points` need the penalty under `distance`."""
    return distance.is_range_normalized and bool(np.isnan(points).any())


def penalize_all_pairs(distances: Array, candidates: Array, rows: Array) -> Array:
    """Adjust `distances` of shape (candidate_count, row_count)."""
    is_present = ~np.isnan(rows)
    missing_counts = np.isnan(candidates).astype(np.float32) @ is_present.T.astype(np.float32)
    return _add_mismatches(distances, missing_counts, is_present.sum(axis=1))


def penalize_candidates(
    distance: Distance, distances: Array, candidates: Matrix, centers: Matrix, labels: Array
) -> Array:
    """Adjust the distance between each candidate and its own center, `centers[labels]`."""
    if not has_missing_values(distance, candidates):
        return distances
    return penalize_pairs(distances, candidates, centers[labels])


def penalize_pairs(distances: Array, candidates: Array, rows: Array) -> Array:
    """Adjust the distance between each candidate and the row at the same index."""
    is_present = ~np.isnan(rows)
    missing_counts = (np.isnan(candidates) & is_present).sum(axis=1)
    return _add_mismatches(distances, missing_counts, is_present.sum(axis=1))


def _add_mismatches(distances: Array, missing_counts: Array, present_counts: Array) -> Array:
    adjusted: Array = distances + (1 - distances) * missing_counts / np.maximum(present_counts, 1)
    return adjusted
