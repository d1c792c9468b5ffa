"""The sample that a fit retains for scores and reports. Derived values are computed lazily."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from centroidal.cluster.assignment import ClusterStatistics
from centroidal.cluster.model import FittedModel
from centroidal.data.blocks import Block
from centroidal.data.preprocessing import Preprocessor
from centroidal.data.sampling import Sample, estimate_row_bytes
from centroidal.data.statistics import FeatureStatistics
from centroidal.kernels.matrix import Array, Matrix

_DEFAULT_ROW_COUNT = 10_000
_MAX_ROW_COUNT = 50_000
_ROWS_PER_CLUSTER = 200  # with fewer, the minimum over many noisy mean distances is biased low
_MAX_VALUE_COUNT = 1 << 23


def compute_evaluation_sample_size(
    k: int, statistics: FeatureStatistics, preprocessor: Preprocessor
) -> int:
    """Return the row count of the evaluation sample for `k` clusters."""
    values_per_row = (
        estimate_row_bytes(statistics) / 8
        if preprocessor.keeps_sparsity
        else preprocessor.encoded_feature_count
    )
    target_size = min(max(_DEFAULT_ROW_COUNT, _ROWS_PER_CLUSTER * k), _MAX_ROW_COUNT)
    return max(min(target_size, int(_MAX_VALUE_COUNT / values_per_row)), 100)


@dataclass(frozen=True)
class EvaluationSample:
    """Distinct raw rows, with weights scaled up to represent the full dataset."""

    sample: Sample
    original_weights: Array  # each row's weight in the dataset; 0 where it is unknown
    preprocessor: Preprocessor
    observation_count: float  # in the full dataset; a weight above 1 counts as duplicate rows
    seed: int

    @staticmethod
    def from_sample(
        sample: Sample, statistics: FeatureStatistics, preprocessor: Preprocessor, k: int, seed: int
    ) -> EvaluationSample:
        """Subsample a training sample to the size that `k` clusters require."""
        raw_sample = replace(sample, rows=replace(sample.rows, points=sample.rows.values))
        original_weights = raw_sample.rows.weights * raw_sample.is_certain
        observation_count = max(statistics.total_weight, statistics.weighted_row_count)
        size = compute_evaluation_sample_size(k, statistics, preprocessor)
        return EvaluationSample(
            raw_sample, original_weights, preprocessor, observation_count, seed
        ).draw_priority_sample(size)

    def __len__(self) -> int:
        return len(self.original_weights)

    @property
    def rows(self) -> Block:
        """The raw rows and their scaled weights."""
        return self.sample.rows

    @property
    def is_complete(self) -> bool:
        """Whether the sample contains every distinct row of the dataset."""
        return self.sample.is_complete

    @cached_property
    def points(self) -> Matrix:
        """The preprocessed rows."""
        return self.preprocessor.transform_rows(self.rows.values)[0]

    @cached_property
    def source_indices(self) -> Array:
        """The index of each row in the sample that this one was drawn from."""
        assert self.rows.positions is not None
        return self.rows.positions

    def create_rng(self, *stream: int) -> np.random.Generator:
        """Return a generator determined by the seed, the sample size and `stream`."""
        return np.random.default_rng([self.seed % 2**64, len(self), *stream])

    def draw_priority_sample(self, size: int) -> EvaluationSample:
        """Return a deterministic subsample of at most `size` rows."""
        indexed = replace(self.sample, rows=replace(self.rows, positions=np.arange(len(self))))
        rows = indexed.draw_priority_sample(size, self.create_rng(size))
        indices = np.asarray(rows.positions)
        is_certain = self.sample.is_certain[indices] & (rows.weights == self.rows.weights[indices])
        is_complete = self.is_complete and size >= len(self)
        sample = Sample(rows, self.sample.keys[indices], is_certain, is_complete)
        return replace(self, sample=sample, original_weights=self.original_weights[indices])


@dataclass(frozen=True)
class LabeledSample:
    """An evaluation sample labeled by one model, with the statistics of a pass over all rows."""

    evaluation_sample: EvaluationSample
    fitted_model: FittedModel
    cluster_statistics: ClusterStatistics
    center_order: Array  # for each center of the model, its index in `cluster_statistics`

    @property
    def k(self) -> int:
        """The number of clusters."""
        return len(self.center_order)

    @cached_property
    def assignments(self) -> tuple[Array, Array]:
        """The index of each row's nearest center, and the distance to it."""
        sample = self.evaluation_sample
        labels, reduced_distances = self.fitted_model.center_index.find_nearest(sample.points)
        return labels, sample.preprocessor.distance.from_reduced(reduced_distances)

    @property
    def labels(self) -> Array:
        """The index of each row's nearest center, shape (row_count,)."""
        return self.assignments[0]

    @cached_property
    def weights(self) -> Array:
        """The weight of each cluster in the full dataset, shape (k,)."""
        weights: Array = self.cluster_statistics.weights[self.center_order]
        return weights

    @cached_property
    def membership_matrix(self) -> Matrix:
        """A sparse matrix of shape (k, row_count) with each row's weight at its label."""
        row_count = len(self.evaluation_sample)
        csc_arrays = (self.evaluation_sample.rows.weights, self.labels, np.arange(row_count + 1))
        return sparse.csc_array(csc_arrays, shape=(self.k, row_count))

    @cached_property
    def sample_weights(self) -> Array:
        """The weight of each cluster in the sample, shape (k,). It can be 0 for a small cluster."""
        return np.bincount(self.labels, self.evaluation_sample.rows.weights, self.k)

    def compute_cluster_means(self, values: Matrix) -> Matrix:
        """Return each cluster's weighted mean of per-row `values`; 0 if it has no sampled rows."""
        inverse_weights = 1 / np.where(self.sample_weights > 0, self.sample_weights, 1)
        return sparse.csr_array(sparse.diags(inverse_weights) @ self.membership_matrix) @ values
