"""Internal scores: silhouette, Calinski-Harabasz and Davies-Bouldin."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from centroidal.cluster.evaluation_sample import EvaluationSample, LabeledSample
from centroidal.data.dataset import LocalDataset
from centroidal.kernels.blas import limit_blas_threads
from centroidal.kernels.distances import Distance
from centroidal.kernels.matrix import (
    Array,
    Matrix,
    get_stored_values,
    is_sparse,
    reduce_rows,
    to_dense,
)

Scores = dict[str, Any]

_PAIRS_PER_CHUNK = 1 << 19
_MAX_DIRECT_FEATURE_COUNT = 24  # above this, a matrix product is faster than subtraction
_CANCELLATION_THRESHOLD = 1e-10  # of the squared norm; a smaller distance has lost too many digits
# In the units of `estimate_pair_work`. An exact silhouette justifies more work than an estimate.
_EXACT_WORK_BUDGET = 1.0e10
_SAMPLED_WORK_BUDGET = 2.5e9
_MIN_QUERY_COUNT = 100
_MAX_QUERY_COUNT = 4000


class ChunkedPairwiseDistances:
    """Computes reduced distances from fixed points; by a matrix product for wide Euclidean ones."""

    def __init__(self, distance: Distance, points: Matrix) -> None:
        self.distance = distance
        self.points = points
        self._use_gemm = distance.is_euclidean and points.shape[1] > _MAX_DIRECT_FEATURE_COUNT
        if self._use_gemm:
            subset = points[:: 1 + points.shape[0] // 9]
            self._origin = None if is_sparse(points) else np.median(subset, axis=0)
            self._centered_points, self._squared_norms = self._center_rows(points)

    @property
    def work_per_query(self) -> float:
        """The estimated work for the distances to one other point."""
        return float(self.points.shape[0] * estimate_pair_work(self.distance, self.points))

    def compute_distances_to(self, queries: Matrix) -> Array:
        """Return reduced distances, shape (point_count, query_count).

        The error is small relative to the largest distance. Only `map_chunks` keeps small
        distances exact.
        """
        if not self._use_gemm:
            return self.distance.compute_reduced_distances(self.points, to_dense(queries))
        return self._compute_by_gemm(*self._center_rows(queries))

    def map_chunks[T](self, function: Callable[[Array, Array], T], indices: Array) -> list[T]:
        """Call `function(chunk, reduced_distances)` for chunks of `indices`, on all cores.

        The distances, shape (point_count, chunk_size), are to the points at the chunk's indices.
        """
        size = int(np.clip(_PAIRS_PER_CHUNK // self.points.shape[0], 16, 256))
        size = max(size, 128) if self._use_gemm else size
        chunks = [indices[start : start + size] for start in range(0, len(indices), size)]
        return LocalDataset([]).map_items(
            lambda chunk: function(chunk, self._compute_chunk(chunk)), chunks
        )

    def _compute_chunk(self, indices: Array) -> Array:
        queries = self.points[indices]
        self_pairs = (indices, np.arange(len(indices)))
        if self._use_gemm:
            reduced_distances = self._compute_by_gemm(
                self._centered_points[indices], self._squared_norms[indices]
            )
            reduced_distances[self_pairs] = np.inf
            thresholds = _CANCELLATION_THRESHOLD * self._squared_norms
            inexact = np.flatnonzero(reduced_distances.min(axis=1) < thresholds)
            if len(inexact):
                reduced_distances[inexact] = self.distance.compute_reduced_distances(
                    self.points[inexact], queries
                )
        else:
            reduced_distances = self.compute_distances_to(queries)
        reduced_distances[self_pairs] = 0
        return reduced_distances

    def _compute_by_gemm(self, centered_queries: Matrix, squared_norms: Array) -> Array:
        squared_distances = to_dense(self._centered_points @ centered_queries.T)
        squared_distances *= -2
        squared_distances += self._squared_norms[:, None]
        squared_distances += squared_norms
        return squared_distances

    def _center_rows(self, rows: Matrix) -> tuple[Matrix, Array]:
        centered = rows if self._origin is None else to_dense(rows) - self._origin
        return centered, compute_row_squared_norms(centered)


def estimate_pair_work(distance: Distance, points: Matrix) -> float:
    """Return the work for one distance between `points`, in units of about one addition."""
    row_count, feature_count = points.shape
    if is_sparse(points):
        column_densities = np.bincount(points.indices) / row_count
        return float(50 + 10 * column_densities @ column_densities)
    if distance.is_euclidean and feature_count > _MAX_DIRECT_FEATURE_COUNT:
        return float(30 + feature_count / 6)
    return float(15 + feature_count * distance.relative_pair_cost)


def compute_row_squared_norms(rows: Matrix) -> Array:
    """Return the squared Euclidean norm of each dense or sparse row."""
    if is_sparse(rows):
        return reduce_rows(np.add, rows, get_stored_values(rows) ** 2)
    squared_norms: Array = np.einsum("ij,ij->i", rows, rows)
    return squared_norms


def create_undefined_scores(k: int) -> Scores:
    """Return every internal score of `k` clusters as None."""
    names = ("silhouette", "silhouette_error", "silhouette_rows", "silhouette_exact")
    variance_scores = {"calinski_harabasz": None, "davies_bouldin": None}
    return dict.fromkeys(names) | variance_scores | {"silhouette_by_cluster": [None] * k}


def compute_internal_scores(labeled_samples: Sequence[LabeledSample]) -> list[Scores]:
    """Score labelings of one evaluation sample, computing its pairwise distances only once."""
    with limit_blas_threads():
        return _score_labelings(labeled_samples)


def score_separate_samples(labeled_samples: Sequence[LabeledSample]) -> list[Scores]:
    """Score labelings that each have their own evaluation sample."""
    with limit_blas_threads():  # entering it takes longer than scoring a small sample
        return [_score_labelings([labeled])[0] for labeled in labeled_samples]


def _score_labelings(labeled_samples: Sequence[LabeledSample]) -> list[Scores]:
    scorable = [
        labeled
        for labeled in labeled_samples
        if 1 < _get_nonempty_clusters(labeled).size < labeled.evaluation_sample.observation_count
    ]
    scores = {
        id(labeled): silhouette | _compute_variance_scores(labeled)
        for labeled, silhouette in zip(scorable, _compute_silhouettes(scorable), strict=True)
    }
    return [
        create_undefined_scores(labeled.k) | scores.get(id(labeled), {})
        for labeled in labeled_samples
    ]


def _get_nonempty_clusters(labeled: LabeledSample) -> Array:
    return np.flatnonzero(labeled.weights > 0)


def _compute_query_count(
    pairwise: ChunkedPairwiseDistances, k: int, allow_exact: bool = True
) -> int:
    """Return how many points fit the work budget, if each is also compared with `k` clusters."""
    point_count = int(pairwise.points.shape[0])
    work_per_query = pairwise.work_per_query + 60 * k
    if allow_exact and point_count * work_per_query <= _EXACT_WORK_BUDGET:
        return point_count
    return int(np.clip(_SAMPLED_WORK_BUDGET / work_per_query, _MIN_QUERY_COUNT, _MAX_QUERY_COUNT))


def _compute_silhouettes(labeled_samples: Sequence[LabeledSample]) -> list[Scores]:
    """Compare a subsample of query rows with every row of the evaluation sample."""
    if not labeled_samples:
        return []
    sample = labeled_samples[0].evaluation_sample
    distance = sample.preprocessor.distance
    pairwise = ChunkedPairwiseDistances(distance, sample.points)
    k_values = [labeled.k for labeled in labeled_samples]
    query_count = _compute_query_count(pairwise, max(k_values), sample.is_complete)
    queries = sample.draw_priority_sample(query_count)
    memberships = sparse.csc_array(
        sparse.vstack([labeled.membership_matrix for labeled in labeled_samples])
    )
    split_indices = np.cumsum(k_values)[:-1]

    def compute_chunk_widths(indices: Array, reduced_distances: Array) -> list[Array]:
        if distance.from_reduced is np.sqrt:  # in place: allocation costs more than the roots
            distances = np.sqrt(reduced_distances, out=reduced_distances)
        else:
            distances = distance.from_reduced(reduced_distances)
        distance_sums = np.split(memberships @ distances, split_indices)
        return [
            _compute_silhouette_widths(labeled, sums, indices)
            for labeled, sums in zip(labeled_samples, distance_sums, strict=True)
        ]

    all_widths = np.hstack(pairwise.map_chunks(compute_chunk_widths, queries.source_indices))
    return [
        _summarize_silhouette(labeled, widths, queries)
        for labeled, widths in zip(labeled_samples, all_widths, strict=True)
    ]


def _compute_silhouette_widths(
    labeled: LabeledSample, distance_sums: Array, indices: Array
) -> Array:
    """Return Rousseeuw's (b - a) / max(a, b) for the rows at `indices`.

    `distance_sums`, shape (k, query_count), has each row's total distance to each cluster. A row's
    duplicates are neighbors at distance 0. If the sample has no other row of a cluster, the
    distance to its center is used.
    """
    sample = labeled.evaluation_sample
    sample_weights = labeled.sample_weights
    labels = labeled.labels[indices]
    own_cluster = (labels, np.arange(len(indices)))
    weights = sample.rows.weights[indices]
    self_weights = np.minimum(1, weights / sample.rows.counts[indices])
    duplicate_weights = np.maximum(sample.original_weights[indices] - self_weights, 0)
    neighbor_weights = sample_weights[labels] - weights + duplicate_weights
    center_distances = labeled.assignments[1][indices]
    intra_distances = np.divide(
        distance_sums[own_cluster], neighbor_weights, center_distances, where=neighbor_weights > 0
    )
    mean_distances = distance_sums / np.where(sample_weights > 0, sample_weights, 1)[:, None]
    mean_distances[sample_weights == 0] = np.inf
    if len(unsampled := np.flatnonzero((sample_weights == 0) & (labeled.weights > 0))):
        centers = labeled.fitted_model.centers[unsampled]
        distance = sample.preprocessor.distance
        mean_distances[unsampled] = distance.compute_distances(sample.points[indices], centers).T
    mean_distances[own_cluster] = np.inf
    inter_distances = mean_distances.min(axis=0)
    cluster_sizes = labeled.cluster_statistics.sizes[labeled.center_order[labels]]
    is_singleton = (neighbor_weights <= 0) & (sample.is_complete | (cluster_sizes < 2))
    numerators = np.where(is_singleton, 0, inter_distances - intra_distances)
    denominators = np.maximum(intra_distances, inter_distances)
    widths: Array = numerators / np.where(denominators > 0, denominators, 1)
    return widths


def _summarize_silhouette(
    labeled: LabeledSample, widths: Array, queries: EvaluationSample
) -> Scores:
    """Return the weighted mean of `widths`, its standard error, and the mean per cluster."""
    weights = queries.rows.weights / queries.rows.weights.sum()
    labels = labeled.labels[queries.source_indices]
    mean = float(weights @ widths)
    # The Horvitz-Thompson variance, to which a row with inclusion probability 1 adds nothing.
    inclusion_probabilities = np.minimum(queries.original_weights / queries.rows.weights, 1)
    variance = (weights**2 * (1 - inclusion_probabilities)) @ (widths - mean) ** 2
    if not labeled.evaluation_sample.is_complete:  # the reference rows are a sample too
        variance *= 1 + len(queries) / len(labeled.evaluation_sample)
    cluster_sums = np.bincount(labels, weights * widths, labeled.k)
    cluster_weights = np.bincount(labels, weights, labeled.k)
    return {
        "silhouette": mean,
        "silhouette_error": float(np.sqrt(variance)),
        "silhouette_rows": round(queries.rows.counts.sum())
        if queries.is_complete
        else len(queries),
        "silhouette_exact": queries.is_complete,
        "silhouette_by_cluster": [
            float(total / weight) if weight else None
            for total, weight in zip(cluster_sums, cluster_weights, strict=True)
        ],
    }


def _compute_variance_scores(labeled: LabeledSample) -> Scores:
    """Return Calinski-Harabasz and Davies-Bouldin.

    Both are defined by Euclidean distances to the cluster means, so distances to centers that are
    not means, such as medoids, are corrected.
    """
    distance = labeled.evaluation_sample.preprocessor.distance
    if distance.center_type != "mean":
        return {}
    statistics = labeled.cluster_statistics
    clusters = _get_nonempty_clusters(labeled)
    statistics_indices = labeled.center_order[clusters]
    weights = labeled.weights[clusters]
    means = _estimate_cluster_means(labeled)
    radius_corrections = _compute_radius_corrections(labeled, means)[clusters]
    radii = statistics.distances[statistics_indices] / weights + radius_corrections
    squared_offsets = compute_row_squared_norms(means - labeled.fitted_model.centers)[clusters]
    means = means if len(clusters) == labeled.k else means[clusters]
    within = statistics.squared_distances[statistics_indices].sum() - weights @ squared_offsets
    centered_means = means - means[0]  # avoids cancellation if the data has a large offset
    centered_means -= weights @ centered_means / weights.sum()
    between = weights @ compute_row_squared_norms(centered_means)
    dof_ratio = (labeled.evaluation_sample.observation_count - len(clusters)) / (len(clusters) - 1)
    has_variance = within > 1e-12 * statistics.squared_distances.sum()
    pairwise = ChunkedPairwiseDistances(distance, centered_means)
    return {
        "calinski_harabasz": float(dof_ratio * between / within) if has_variance else None,
        "davies_bouldin": _compute_davies_bouldin(pairwise, radii),
    }


def _estimate_cluster_means(labeled: LabeledSample) -> Array:
    """Return exact means if the last pass summed the rows, and otherwise the best estimate."""
    model = labeled.fitted_model
    if labeled.cluster_statistics.sums:
        means: Array = labeled.cluster_statistics.compute_means()[labeled.center_order]
        return means
    if model.medoids is None and not labeled.evaluation_sample.is_complete:
        return to_dense(model.centers)
    means = to_dense(labeled.compute_cluster_means(labeled.evaluation_sample.points))
    unsampled = np.flatnonzero(labeled.sample_weights == 0)
    means[unsampled] = to_dense(model.centers[unsampled])
    return means


def _compute_radius_corrections(labeled: LabeledSample, means: Array) -> Array:
    """Return each cluster's average distance to its mean minus that to its center."""
    sample = labeled.evaluation_sample
    labels, center_distances = labeled.assignments
    distance = sample.preprocessor.distance
    compute_distances = distance.create_grouped_distance_function(means, labeled.k)
    mean_distances = np.sqrt(compute_distances(sample.points, labels)[:, 0])
    corrections: Array = labeled.compute_cluster_means(mean_distances - center_distances)
    return corrections


def _compute_davies_bouldin(pairwise: ChunkedPairwiseDistances, radii: Array) -> float:
    """Return the index; with many thousands of clusters, averaged over an evenly spaced subset."""
    k = len(radii)
    clusters = np.arange(0, k, -(-k // _compute_query_count(pairwise, k)))

    def compute_max_ratios(indices: Array, squared_distances: Array) -> Array:
        squared_distances[squared_distances == 0] = np.inf
        ratios: Array = ((radii[:, None] + radii[indices]) / np.sqrt(squared_distances)).max(axis=0)
        return ratios

    return max(0.0, float(np.concatenate(pairwise.map_chunks(compute_max_ratios, clusters)).mean()))
