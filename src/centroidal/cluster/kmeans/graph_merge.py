"""Merging many centroids by Ward's criterion, on the graph of their nearest neighbors."""

import heapq
from dataclasses import dataclass

import numpy as np

from centroidal.cluster.kmeans.split_merge import WeightedCentroids
from centroidal.data.dataset import BlockDataset
from centroidal.kernels.distances import DISTANCES
from centroidal.kernels.matrix import Array
from centroidal.kernels.nearest import NearestCenterIndex

_NEIGHBOR_COUNT = 4  # a connected component has at least one centroid more than this
_MIN_TASK_CENTROIDS = 1024
_MAX_TASK_COUNT = 256


@dataclass(frozen=True)
class _NeighborSearch:
    """A task that finds the neighbors of a slice of the index's own centers."""

    index: NearestCenterIndex
    count: int

    def __call__(self, batch: slice) -> tuple[Array, Array]:
        return self.index.find_neighbors(self.index.centers[batch], self.count)


def merge_nearest_centroids(centroids: WeightedCentroids, k: int, dataset: BlockDataset) -> Array:
    """Merge the cheapest pair of neighbors until `k` means remain. `centroids` is overwritten."""
    means = centroids.means
    weights = centroids.weights
    if len(means) <= k:
        return means
    heap = _list_edges(centroids, dataset)
    heapq.heapify(heap)
    parents = list(range(len(means)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    is_root = np.ones(len(means), bool)
    for _ in range(len(means) - k):
        while heap:
            _, first, second = heapq.heappop(heap)
            target, source = find_root(first), find_root(second)
            if target == source:
                continue
            difference = means[source] - means[target]
            source_share = weights[source] / (weights[target] + weights[source])
            cost = float((difference * difference).sum() * weights[target] * source_share)
            if heap and cost > heap[0][0]:  # an earlier merge has raised the cost
                heapq.heappush(heap, (cost, target, source))
                continue
            means[target] += source_share * difference
            weights[target] += weights[source]
            parents[source] = target
            is_root[source] = False
            break
    return means[np.flatnonzero(is_root)[:k]]


def _list_edges(
    centroids: WeightedCentroids, dataset: BlockDataset
) -> list[tuple[float, int, int]]:
    """Return (Ward's cost, index, index) for each centroid and each of its neighbors."""
    count = len(centroids.means)
    index = NearestCenterIndex(DISTANCES["euclidean"], centroids.means)
    batch_size = max(_MIN_TASK_CENTROIDS, -(-count // _MAX_TASK_COUNT))
    batches = [slice(start, start + batch_size) for start in range(0, count, batch_size)]
    search = _NeighborSearch(index, min(_NEIGHBOR_COUNT + 1, count))
    results = dataset.map_items(search, batches, "find neighboring centers")
    neighbors, distances = map(np.concatenate, zip(*results, strict=True))
    sources = np.broadcast_to(np.arange(count)[:, None], neighbors.shape)
    costs = distances / (1 / centroids.weights[sources] + 1 / centroids.weights[neighbors])
    is_edge = sources != neighbors
    return list(zip(*(part[is_edge].tolist() for part in (costs, sources, neighbors)), strict=True))
