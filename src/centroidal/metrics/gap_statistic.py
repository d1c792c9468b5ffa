"""A test for cluster structure, after the gap statistic of Tibshirani, Walther and Hastie.

k-means partitions any data into k clusters, so the test compares its fit on the rows with its fit
on reference data: uniform in a box, with exactly the covariance of the rows. That has a lower
k-means cost than a Gaussian with the same covariance, so rows that beat it beat both.
"""

from collections.abc import Iterable

import numpy as np

from centroidal.cluster.evaluation_sample import LabeledSample
from centroidal.cluster.kmeans.local_search import LocalSearch
from centroidal.data.blocks import Block
from centroidal.data.preprocessing import Preprocessor
from centroidal.kernels.blas import limit_blas_threads
from centroidal.kernels.distances import DISTANCES, normalize_rows
from centroidal.kernels.matrix import Array, as_contiguous_array, stack_rows
from centroidal.metrics.mds import LandmarkMDS

_MIN_ROW_COUNT = 10
_DEFAULT_SAMPLE_SIZE = 1000
_MAX_SAMPLE_SIZE = 2000
_DEFAULT_DIMENSION_COUNT = 20
_MAX_DIMENSION_COUNT = 64
# Each stage has a number of reference draws, and the gaps, in standard deviations of the reference,
# below which there is no structure and above which there is. A few draws decide most cases,
# although they estimate the deviation only roughly.
_STAGES = ((6, 1.5, 12.0), (24, 3.5, 3.5))
_MIN_GAP = 0.02  # a smaller relative difference is ignored, however significant it is


def detect_cluster_structure(labeled: LabeledSample, k_values: Iterable[int]) -> bool | None:
    """Return whether the gap is significant at any of `k_values`; None with too few rows."""
    k_values = list(k_values)
    with limit_blas_threads():
        sample = _GapStatisticSample(labeled, max(k_values))
        row_count = len(sample.weights)
        k_values = [k for k in dict.fromkeys(min(k, row_count // 3) for k in k_values) if k > 1]
        if row_count < _MIN_ROW_COUNT or not k_values:
            return None
        return any(_is_gap_significant(sample, k) for k in k_values)


def _is_gap_significant(sample: _GapStatisticSample, k: int) -> bool:
    observed = sample.compute_log_dispersions(sample.points, k)
    references: list[Array] = []
    for draw_count, lower_threshold, upper_threshold in _STAGES:
        references += [
            sample.compute_log_dispersions(sample.draw_reference(), k) for _ in range(draw_count)
        ]
        gap_statistics = np.mean(references, axis=0) - observed - _MIN_GAP
        deviations = np.std(references, axis=0, ddof=1)
        if (gap_statistics > upper_threshold * deviations).any():
            return True
        if (gap_statistics < lower_threshold * deviations).all():
            break
    return False


class _GapStatisticSample:
    """A subsample embedded by MDS, so that one test serves every distance and feature count."""

    def __init__(self, labeled: LabeledSample, k: int) -> None:
        sample = labeled.evaluation_sample
        model = labeled.fitted_model
        size = int(np.clip(10 * k, _DEFAULT_SAMPLE_SIZE, _MAX_SAMPLE_SIZE))
        subsample = sample.draw_priority_sample(size)
        # A small distant cluster is structure too: if it has no sampled row, its center is used.
        unsampled = np.setdiff1d(np.arange(labeled.k), labeled.labels[subsample.source_indices])
        unsampled = unsampled[:_DEFAULT_SAMPLE_SIZE]
        landmarks = stack_rows([subsample.points, model.centers[unsampled]])
        weights = np.append(subsample.rows.weights, labeled.weights[unsampled])
        self.weights = weights / weights.mean()
        dimension_count = int(np.clip(k, _DEFAULT_DIMENSION_COUNT, _MAX_DIMENSION_COUNT))
        mds = LandmarkMDS(model, landmarks, dimension_count)
        mean = np.average(mds.coordinates, axis=0, weights=weights)
        self.points = mds.coordinates - mean
        self._sqrt_weights = np.sqrt(self.weights)[:, None]
        _, self._singular_values, self._axes = np.linalg.svd(
            self.points * self._sqrt_weights, full_matrices=False
        )
        self._rng = sample.create_rng()
        self._sphere_center: Array | None = None
        if (
            sample.preprocessor.distance.center_type == "unit"
        ):  # the reference must be on the sphere too
            origin = mds.transform_points(0 * landmarks[:1]) - mean
            if np.allclose(np.linalg.norm(self.points - origin, axis=1), 1):
                self._sphere_center = origin

    def draw_reference(self) -> Array:
        """Return uniform random points with the weighted covariance of `points`."""
        uniform = self._rng.random(self.points.shape)
        uniform -= np.average(uniform, axis=0, weights=self.weights)
        whitened = np.linalg.qr(uniform * self._sqrt_weights)[0] / self._sqrt_weights
        points: Array = whitened * self._singular_values @ self._axes
        if self._sphere_center is not None:
            points = normalize_rows(points - self._sphere_center)
        return points

    def compute_log_dispersions(self, points: Array, k: int) -> Array:
        """Run k-means, and return the logarithms of two measures of dispersion.

        They are the cost, and the mean ratio of the distances to the two nearest centers. The
        second detects a small cluster next to a large one.
        """
        points = as_contiguous_array(points)
        distance = DISTANCES["euclidean"]
        block = Block(points, points, self.weights, self.weights)
        preprocessor = Preprocessor(distance, points.shape[1])
        search = LocalSearch(block, preprocessor, k, self._rng, is_full_dataset=True)
        solution = search.create_solution()
        nearest, second = np.partition(distance.compute_distances(points, solution.centers), 1)[
            :, :2
        ].T
        ratio = np.average(nearest / np.maximum(second, 1e-300), weights=self.weights)
        return np.log(np.maximum([solution.cost, ratio], 1e-300))
