"""Finding the rows of a sample that trimming will keep, before there are centers to measure by."""

from dataclasses import replace

import numpy as np

from centroidal.cluster.initialization import KMeansPlusPlusSampler
from centroidal.cluster.kmeans.local_search import LocalSearch
from centroidal.data.blocks import Block
from centroidal.data.preprocessing import Preprocessor
from centroidal.data.sampling import Sample
from centroidal.data.schema import FeatureSchema
from centroidal.data.statistics import compute_quartiles
from centroidal.kernels.distances import DISTANCES, Distance
from centroidal.kernels.matrix import Array, to_dense

_LANDMARKS_PER_CLUSTER = 8
_LANDMARK_COUNT_RANGE = (256, 2048)
# These two limits bound the work of the pilot fit.
_PILOT_ROWS = 4000
_MAX_PILOT_K = 256


def trim_weights(weights: Array, scores: Array, share: float) -> Array:
    """Return `weights` without the rows of highest score that fit within `share` of the total."""
    order = np.argsort(-scores, kind="stable")
    kept = weights.copy()
    kept[order[weights[order].cumsum() <= (share + 1e-12) * weights.sum()]] = 0
    return kept


def find_inliers(sample: Sample, distance: Distance, k: int, share: float, seed: int) -> Array:
    """Return the indices of the rows that remain after removing the most isolated `share`.

    Random rows serve as landmarks. A landmark's isolation is the radius that holds more weight than
    a group of outliers can have, but less than a cluster. After the most isolated landmarks are
    dropped, a row's isolation is its distance to the nearest remaining one.
    """
    count = int(np.clip(_LANDMARKS_PER_CLUSTER * k, *_LANDMARK_COUNT_RANGE))
    landmarks = sample.draw_priority_sample(count, np.random.default_rng([seed % 2**64, k]))
    distances = distance.compute_reduced_distances(landmarks.points, landmarks.points)
    order = np.argsort(distances, axis=1, kind="stable")
    shares = landmarks.weights[order].cumsum(axis=1) / landmarks.weights.sum()
    ranks = np.maximum((shares <= min(1.5 * share, 0.5 / k)).sum(axis=1), 2)
    radii = np.sort(distances, axis=1)[np.arange(len(ranks)), np.minimum(ranks, len(ranks) - 1)]
    dropped_share = min(2 * share + 4 / count, (1 + share) / 2)
    if len(landmarks) == len(sample.rows):
        return np.flatnonzero(trim_weights(landmarks.weights, radii, share))
    dense = np.flatnonzero(trim_weights(landmarks.weights, radii, dropped_share))
    return find_nearest_share(sample.rows, distance, landmarks.points[dense], share)


def find_nearest_share(rows: Block, distance: Distance, centers: Array, share: float) -> Array:
    """Return the indices of the rows that remain after removing the farthest `share`."""
    _, reduced_distances = KMeansPlusPlusSampler(rows, distance).find_nearest(centers)
    return np.flatnonzero(trim_weights(rows.weights, reduced_distances, share))


def select_scaling_rows(
    sample: Sample,
    schema: FeatureSchema,
    preprocessor: Preprocessor,
    k: int,
    share: float,
    seed: int,
) -> Sample:
    """Return the raw rows of `sample` that a trimmed pilot fit keeps.

    The pilot fit is k-means on the numeric columns, divided by their interquartile ranges, which
    the outliers cannot inflate.
    """
    if schema.categorical_mask.all():
        return sample
    rng = np.random.default_rng([seed % 2**64, k])
    if preprocessor.keeps_sparsity:
        points = preprocessor.encode_rows(sample.rows.values)
    else:
        is_numeric = np.broadcast_to(~schema.categorical_mask, preprocessor.feature_count)
        points = np.ascontiguousarray(to_dense(sample.rows.values)[:, is_numeric])
        numeric = replace(sample, rows=replace(sample.rows, values=points, points=points))
        points = _scale_robustly(points, numeric.draw_priority_sample(_PILOT_ROWS, rng))
    pilot = replace(sample, rows=replace(sample.rows, points=points))
    distance = DISTANCES["euclidean"]
    k = min(k, _MAX_PILOT_K)
    subsample = Sample.from_rows(pilot.draw_priority_sample(_PILOT_ROWS, rng))
    inliers = subsample.rows[find_inliers(subsample, distance, k, share, seed)]
    search = LocalSearch(inliers, Preprocessor(distance, points.shape[1]), k, rng, False)
    return sample[find_nearest_share(pilot.rows, distance, search.find_best_centers(0), share)]


def _scale_robustly(values: Array, sample_rows: Block) -> Array:
    """Return `values` minus the medians over the interquartile ranges, with 0 for NaN."""
    observed = np.ma.masked_invalid(sample_rows.values)
    low, medians, high = compute_quartiles(sample_rows, np.ma.median(observed, axis=0).filled(0))
    # A column that is mostly one value gets the median of its nonzero deviations.
    deviations = np.ma.median(np.ma.masked_equal(abs(observed - medians), 0), axis=0).filled(1)
    scaled = (values - medians) / np.where(high > low, high - low, deviations)
    return np.asarray(np.nan_to_num(scaled).clip(-1e100, 1e100))
