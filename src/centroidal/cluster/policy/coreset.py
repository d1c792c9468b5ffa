"""A small weighted summary of the sample, on which constrained solutions can be compared.

Under size limits, the error in the weights of a plain subsample would decide which group of rows
gets one more center.
"""

from dataclasses import replace

import numpy as np

from centroidal.cluster.initialization import KMeansPlusPlusSampler
from centroidal.cluster.kmeans.split_merge import WeightedCentroids
from centroidal.cluster.preparation import PreparedDataset
from centroidal.data.blocks import Block
from centroidal.kernels.matrix import Matrix, is_sparse


def create_coreset(
    dataset: PreparedDataset, centers: Matrix, size: int, is_squared: bool, rng: np.random.Generator
) -> Block:
    """Return at most `size` rows that represent the dataset's sample.

    They are drawn systematically by their nearest of `centers` and their distance to it. For a
    squared cost, each is then replaced by the mean of the rows nearest to it, which changes the
    cost of those rows by a constant, so half as many suffice.
    """
    rows = dataset.sample.rows
    if len(rows) <= size:
        return rows
    uses_means = is_squared and not (dataset.request.settings.trim or is_sparse(rows.points))
    size //= 2 if uses_means else 1
    sampler = KMeansPlusPlusSampler(rows, dataset.preprocessor.distance)
    labels, reduced_distances = sampler.find_nearest(centers)
    order = np.lexsort((reduced_distances, labels))
    cumulative = rows.weights[order].cumsum()
    step = cumulative[-1] / size
    drawn = cumulative[:-1].searchsorted((np.arange(size) + rng.random()) * step)
    indices, counts = np.unique(order[drawn], return_counts=True)
    coreset = replace(rows[indices], weights=counts * step, counts=counts * 1.0)
    if not uses_means:
        return coreset
    labels, _ = sampler.find_nearest(coreset.points)
    centroids = WeightedCentroids.from_labels(rows, labels, len(coreset))
    return replace(coreset, points=centroids.means, weights=centroids.weights)
