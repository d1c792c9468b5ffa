"""Cluster ids: by descending size in a first fit, and inherited after a warm start."""

import numpy as np

from centroidal.cluster.model import FittedModel
from centroidal.kernels.distances import Distance
from centroidal.kernels.matrix import Array, Matrix, argsort_rows, to_dense
from centroidal.kernels.nearest import NearestCenterIndex


def assign_ids_by_size(sizes: Array, tie_break_keys: Matrix) -> Array:
    """Return each cluster's rank by descending size, then by its row of `tie_break_keys`."""
    key_order = argsort_rows(tie_break_keys)
    return np.argsort(key_order[np.argsort(-sizes[key_order], kind="stable")])


def match_cluster_ids(
    ids: Array, centers: Matrix, old_model: FittedModel, old_centers: Array, distance: Distance
) -> Array:
    """Return an old id for each matched center, and new ids in the order of `ids` for the rest.

    Mutual nearest centers match first. Then an unmatched old and an unmatched new center match
    if either is the other's nearest, closest pair first.

    A minimum-cost matching would let one vanished cluster shift the ids of all the others.
    """
    centers = to_dense(centers)
    nearest_old, new_distances = _find_nearest(centers, old_centers, distance)
    nearest_new, old_distances = _find_nearest(old_centers, centers, distance)
    new_indices = np.concatenate([np.arange(len(centers)), nearest_new])
    old_indices = np.concatenate([nearest_old, np.arange(len(old_centers))])
    is_one_way = (nearest_old[new_indices] != old_indices) | (
        nearest_new[old_indices] != new_indices
    )
    reduced_distances = np.concatenate([new_distances, old_distances])
    matched_ids = np.full(len(ids), -1)
    is_matched = np.zeros(len(old_centers), bool)
    for pair in np.lexsort((ids[new_indices], old_indices, reduced_distances, is_one_way)):
        new_index, old_index = new_indices[pair], old_indices[pair]
        if matched_ids[new_index] < 0 and not is_matched[old_index]:
            matched_ids[new_index] = old_model.ids[old_index]
            is_matched[old_index] = True
    if old_model.offsets is not None:  # size limits can give several clusters the same center
        old_originals, _ = _find_nearest(old_centers, old_centers, distance)
        for new_index in np.flatnonzero(matched_ids < 0):
            copies = np.flatnonzero((old_originals == nearest_old[new_index]) & ~is_matched)
            if len(copies):
                matched_ids[new_index] = old_model.ids[copies[0]]
                is_matched[copies[0]] = True
    unmatched = np.flatnonzero(matched_ids < 0)
    new_ids = old_model.next_id + np.arange(len(unmatched))
    matched_ids[unmatched[np.argsort(ids[unmatched])]] = new_ids
    return matched_ids


def _find_nearest(points: Array, centers: Array, distance: Distance) -> tuple[Array, Array]:
    """Return labels and reduced distances, with ties broken by the centers' coordinates."""
    return NearestCenterIndex(distance, centers, centers).find_nearest(points)
