"""The steps of a constrained fit that differ between k-means and k-medoids.

Centers are passed as a `Block`, because a medoid also has raw values and an id.
"""

from dataclasses import replace
from typing import Protocol

import numpy as np
import pyarrow as pa
from scipy import sparse

from centroidal.cluster.iteration import (
    CenterConstraints,
    IterativeOptimizer,
    Solution,
    run_to_completion,
)
from centroidal.cluster.kmeans.lloyd import Lloyd, LloydOptions
from centroidal.cluster.kmeans.local_search import LocalSearch
from centroidal.cluster.kmedoids.clara import KMedoidsSolver
from centroidal.cluster.kmedoids.refinement import MedoidRefinement
from centroidal.cluster.preparation import PreparedDataset
from centroidal.cluster.warm_start import read_centers
from centroidal.data.blocks import Block
from centroidal.data.dataset import LocalDataset
from centroidal.data.sampling import Sample
from centroidal.errors import InputError
from centroidal.kernels.matrix import Array, Matrix, is_sparse, to_dense
from centroidal.kernels.nearest import NearestCenterIndex
from centroidal.settings import SETTINGS


class AlgorithmSteps(Protocol):
    """What `PolicySolver` needs from an algorithm."""

    relative_pass_work: float  # of one pass on a sample, for work budgets

    def read_fixed_centers(self) -> Block:
        """Return `fixedCenters`."""

    def convert_points(self, points: Array) -> Block:
        """Return the centers at, or for medoids nearest to, `points`."""

    def convert_rows(self, rows: Block) -> Block:
        """Return sampled rows as centers."""

    def search_centers(
        self, sample: Sample, k: int, rng: np.random.Generator, budget: float
    ) -> Block:
        """Return k good centers for `sample` without constraints."""

    def create_optimizer(
        self, centers: Block, constraints: CenterConstraints, options: LloydOptions
    ) -> IterativeOptimizer:
        """Return the algorithm's iteration from `centers`."""


def get_solution_centers(solution: Solution) -> Block:
    """Return the centers of `solution`."""
    return solution.medoids or _wrap_points(solution.centers)


class KMeansSteps:
    """Implements `AlgorithmSteps` for k-means."""

    relative_pass_work = 1.0

    def __init__(self, dataset: PreparedDataset) -> None:
        self._dataset = dataset

    def read_fixed_centers(self) -> Block:
        _, encoded = read_fixed_centers(self._dataset)
        return _wrap_points(self._dataset.preprocessor.transform_centers(encoded))

    def convert_points(self, points: Array) -> Block:
        return _wrap_points(points)

    def convert_rows(self, rows: Block) -> Block:
        return _wrap_points(rows.points)

    def search_centers(
        self, sample: Sample, k: int, rng: np.random.Generator, budget: float
    ) -> Block:
        search = LocalSearch(sample.rows, self._dataset.preprocessor, k, rng, sample.is_complete)
        return _wrap_points(search.find_best_centers(budget))

    def create_optimizer(
        self, centers: Block, constraints: CenterConstraints, options: LloydOptions
    ) -> IterativeOptimizer:
        return Lloyd(centers.points, self._dataset.preprocessor, options, constraints)


class KMedoidsSteps:
    """Implements `AlgorithmSteps` for k-medoids. A fixed medoid need not be a row of the data."""

    relative_pass_work = 3.0

    def __init__(self, dataset: PreparedDataset) -> None:
        self._dataset = dataset

    def read_fixed_centers(self) -> Block:
        preprocessor = self._dataset.preprocessor
        rows = self._dataset.sample.rows
        values, _ = read_fixed_centers(self._dataset)
        if values.shape[1] != preprocessor.feature_count:
            raise InputError(
                f"Each of {SETTINGS['fixed_centers'].label} needs {preprocessor.feature_count}"
                f" values under k-medoids, one for each feature, and they have {values.shape[1]}."
            )
        values = sparse.csr_array(values) if is_sparse(rows.values) else to_dense(values)
        count = values.shape[0]
        return Block(
            values,
            preprocessor.transform_rows(values)[0],
            np.ones(count),
            np.ones(count),
            None if rows.ids is None else pa.nulls(count, rows.ids.type),
            None if rows.positions is None else np.zeros(count, rows.positions.dtype),
        )

    def convert_points(self, points: Array) -> Block:
        rows = KMedoidsSolver(self._dataset).find_nearest_rows(points)
        # Size limits can give several clusters one medoid, of which only the first has rows.
        index = NearestCenterIndex(self._dataset.preprocessor.distance, rows.points)
        return rows[index.find_nearest(points)[0]]

    def convert_rows(self, rows: Block) -> Block:
        return rows

    def search_centers(
        self, sample: Sample, k: int, rng: np.random.Generator, budget: float
    ) -> Block:
        request = self._dataset.request
        settings = replace(request.settings, restarts=1, seed=int(rng.integers(2**63)))
        settings = replace(settings, max_iter=min(settings.max_iter, 3))
        if not budget:
            settings = replace(settings, num_samples=1)
            sample = replace(sample, is_complete=False)
        blocks = LocalDataset.from_block(sample.rows)
        request = replace(request, settings=settings)
        dataset = replace(self._dataset, request=request, sample=sample, blocks=blocks)
        [[run]] = KMedoidsSolver(dataset).create_search_runs([k])
        run_to_completion(blocks, [run])
        return get_solution_centers(run.solution)

    def create_optimizer(
        self, centers: Block, constraints: CenterConstraints, options: LloydOptions
    ) -> IterativeOptimizer:
        request = self._dataset.request
        settings = replace(
            request.settings,
            max_iter=options.max_iter,
            tol=options.tol,
            shift_threshold=options.shift_threshold,
        )
        dataset = replace(self._dataset, request=replace(request, settings=settings))
        return MedoidRefinement(centers, dataset, constraints=constraints)


def read_fixed_centers(dataset: PreparedDataset) -> tuple[Matrix, Matrix]:
    """Return `fixedCenters` as parsed, and one-hot encoded."""
    rows = dataset.request.settings.fixed_centers
    return read_centers(rows, dataset.feature_schema, dataset.preprocessor, "fixed_centers")


def _wrap_points(points: Matrix) -> Block:
    points = to_dense(points)
    return Block(points, points, np.ones(len(points)), np.ones(len(points)))
