"""Landmark multidimensional scaling: low-dimensional coordinates under any distance."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy.linalg

from centroidal.cluster.model import FittedModel
from centroidal.kernels.distances import DISTANCES, Distance
from centroidal.kernels.matrix import Array, Matrix
from centroidal.metrics.internal import ChunkedPairwiseDistances


class LandmarkMDS:
    """Classical MDS of `landmarks`, which for Euclidean distances equals PCA.

    Other points are embedded by their distances to the landmarks. There are fewer axes than
    `dimension_count` if the landmarks span fewer.

    Attributes:
        coordinates: The embedded landmarks, shape (landmark_count, axis_count).
        explained_variance_ratio: The fraction of the landmarks' variance on each axis.
    """

    def __init__(self, model: FittedModel, landmarks: Matrix, dimension_count: int) -> None:
        distance, self._preprocess = _select_embedding_space(model, landmarks)
        self._pairwise = ChunkedPairwiseDistances(distance, self._preprocess(landmarks))
        count = landmarks.shape[0]
        chunks = self._pairwise.map_chunks(
            lambda _, reduced_distances: distance.compute_squared_distances(reduced_distances),
            np.arange(count),
        )
        squared_distances = np.hstack(chunks)
        self._row_means = means = squared_distances.mean(axis=1)
        gram_matrix = (means[:, None] + means - means.mean() - squared_distances) / 2
        index_range = (max(0, count - dimension_count), count - 1)
        eigenvalues, eigenvectors = scipy.linalg.eigh(gram_matrix, subset_by_index=index_range)
        positive = np.flatnonzero(eigenvalues > 1e-13 * eigenvalues.max(initial=0))[::-1]
        singular_values = np.sqrt(eigenvalues[positive])
        eigenvectors = eigenvectors[:, positive]
        # Fix each sign so that the skewness is positive.
        eigenvectors *= np.where((eigenvectors**3).sum(axis=0) < 0, -1, 1)
        self._projection = eigenvectors / singular_values
        self.coordinates: Array = eigenvectors * singular_values
        self.explained_variance_ratio: Array = eigenvalues[positive] / np.trace(gram_matrix)

    def transform_points(self, points: Matrix) -> Array:
        """Return the coordinates of preprocessed `points`, shape (row_count, axis_count)."""
        reduced_distances = self._pairwise.compute_distances_to(self._preprocess(points))
        squared_distances = self._pairwise.distance.compute_squared_distances(reduced_distances)
        coordinates: Array = (self._row_means - squared_distances.T) @ self._projection / 2
        return coordinates


def _select_embedding_space(
    model: FittedModel, landmarks: Matrix
) -> tuple[Distance, Callable[[Matrix], Matrix]]:
    """Return the distance to preserve, and the function to apply to the points first.

    Numeric features are projected linearly if possible: MDS under another distance would curve
    data that lies in a plane.
    """
    preprocessor = model.preprocessor
    distance = preprocessor.distance
    euclidean = DISTANCES["euclidean"]
    if distance.requires_whitening:  # whitened rows have no principal axes
        linear = replace(preprocessor, log_mask=None)
        return euclidean, lambda points: linear.inverse_transform(points) / preprocessor.scale
    if distance.projection == "linear":
        return euclidean, lambda points: points
    if distance.projection == "relative" or (
        distance.is_range_normalized and not model.feature_schema.has_categories
    ):
        means = np.nansum(landmarks, axis=0) / np.maximum((~np.isnan(landmarks)).sum(axis=0), 1)
        scale = 1.0 if distance.is_range_normalized else np.where(means > 0, means, 1)
        return euclidean, lambda points: np.where(np.isnan(points), means, points) / scale
    return distance, lambda points: points
