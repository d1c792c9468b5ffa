"""The FasterPAM swap search (Schubert and Rousseeuw, 2021) on rows in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from centroidal.cluster.genetic import run_genetic_search
from centroidal.cluster.initialization import KMeansPlusPlusSampler, pad_centers, sample_weighted
from centroidal.cluster.kmedoids.missing_values import has_missing_values, penalize_all_pairs
from centroidal.data.blocks import Block
from centroidal.data.dataset import use_single_thread
from centroidal.kernels import fasterpam
from centroidal.kernels.distances import Distance
from centroidal.kernels.matrix import Array, Matrix, as_contiguous_array, is_sparse

_TILE_SIZE = 256
_MAX_UNDIVIDED_K = 1000  # for more medoids, a sample is divided into cells
_MAX_CELL_ROWS = 3000


@dataclass(frozen=True)
class MedoidSolution:
    """The indices of the medoids among the candidates, and their cost."""

    indices: Array
    cost: float


class FasterPAM:
    """A float32 distance matrix, shape (candidate_count, row_count), and the searches on it."""

    def __init__(self, distance: Distance, rows: Block, candidates: Matrix) -> None:
        self.weights = as_contiguous_array(rows.weights)
        self.distances = np.empty((candidates.shape[0], len(rows)), np.float32)
        is_penalized = has_missing_values(distance, candidates)
        is_symmetric = candidates is rows.points and not is_penalized
        tile_size = 8 * _TILE_SIZE if is_sparse(candidates) and not is_symmetric else _TILE_SIZE
        for start in range(0, len(rows), tile_size):
            tile = slice(start, start + tile_size)
            first = start if is_symmetric else 0
            reduced_distances = distance.compute_reduced_distances(
                candidates[first:], rows.points[tile]
            )
            if is_penalized:
                reduced_distances = penalize_all_pairs(
                    reduced_distances, candidates, rows.points[tile]
                )
            if distance.resolution:
                reduced_distances[reduced_distances <= distance.resolution] = 0
            self.distances[first:, tile] = np.minimum(
                distance.from_reduced(reduced_distances), 1e37
            )
            if is_symmetric:
                self.distances[tile, first:] = self.distances[first:, tile].T
        self.upper_bound = 2 * float(self.distances.max()) or 1.0
        self.work = 0.0

    def improve_medoids(self, indices: Array, rng: np.random.Generator) -> MedoidSolution:
        """Swap medoids with candidates, tried in random order, while the cost decreases."""
        indices = indices.astype(np.int64)
        candidate_order = rng.permutation(len(self.distances))
        cost, trial_count = fasterpam.run_fasterpam(
            self.distances, self.weights, indices, candidate_order, self.upper_bound
        )
        k = len(indices)
        self.work += 1e5 + trial_count * (len(self.weights) * min(1.5, 0.3 + 8 / k) + k)
        return MedoidSolution(indices, cost)

    def reduce_medoids(self, indices: Array, k: int) -> Array:
        """Return `k` of `indices`, greedily removing the medoids with the lowest removal loss."""
        indices = indices.astype(np.int64)
        self.work += 2.0 * len(self.weights) * len(indices)
        fasterpam.remove_cheapest_medoids(
            self.distances, self.weights, indices, k, self.upper_bound
        )
        return pad_centers(indices[indices >= 0], k)


class _MedoidOperators:
    """Implements `GeneticOperators` on a matrix whose candidates are its rows."""

    def __init__(self, pam: FasterPAM, k: int, rng: np.random.Generator) -> None:
        self._pam = pam
        self._k = k
        self.rng = rng
        self.work = pam.work = 0.0

    def create_solution(self) -> MedoidSolution:
        pam = self._pam
        indices: list[int] = []
        min_distances = np.full(len(pam.weights), pam.upper_bound, np.float32)
        while len(indices) < self._k:
            batch = sample_weighted(pam.weights * min_distances, -(-self._k // 16), self.rng)
            if len(batch) == 0:
                break
            for index in batch[: self._k - len(indices)]:
                if min_distances[index] > 0:
                    indices.append(index)
                    np.minimum(min_distances, pam.distances[index], out=min_distances)
        return self._improve_medoids(pad_centers(np.array(indices), self._k))

    def recombine_solutions(
        self, first_parent: MedoidSolution, second_parent: MedoidSolution
    ) -> MedoidSolution:
        sampled = sample_weighted(self._pam.weights, 2, self.rng)
        indices = np.unique(np.concatenate([first_parent.indices, second_parent.indices, sampled]))
        indices = self._pam.reduce_medoids(self.rng.permutation(indices), self._k)
        return self._improve_medoids(indices)

    def _improve_medoids(self, indices: Array) -> MedoidSolution:
        solution = self._pam.improve_medoids(indices, self.rng)
        self.work = self._pam.work
        return solution


@dataclass(frozen=True)
class SampleSolver:
    """A task that returns, for each k, the row indices of the medoids of one sample."""

    distance: Distance
    k_values: Sequence[int]
    budget: float
    row_count: int  # of a sample

    @property
    def nbytes(self) -> int:
        """The size of the largest distance matrix."""
        is_divided = self.k_values[-1] > _MAX_UNDIVIDED_K
        return 4 * (min(self.row_count, _MAX_CELL_ROWS) if is_divided else self.row_count) ** 2

    def __call__(self, item: tuple[Block, np.random.Generator]) -> list[Array]:
        rows, rng = item
        if self.k_values[-1] <= _MAX_UNDIVIDED_K or len(rows) <= _MAX_CELL_ROWS:
            return self._solve_rows(rows, self.k_values, self.budget, rng)
        # FasterPAM is quadratic in the rows, so it runs on cells. k-means++ gives each its share.
        sampler = KMeansPlusPlusSampler(rows, self.distance)
        with use_single_thread():
            seeds = [sampler.sample_indices(k, rng, round_count=16) for k in self.k_values]
        parts: list[list[Array]] = [[] for _ in seeds]
        for cell in self._divide_rows(rows.points, np.arange(len(rows))):
            counts = [int(np.isin(indices, cell).sum()) for indices in seeds]
            solutions = self._solve_rows(rows[cell], [max(1, count) for count in counts], 0.0, rng)
            for part, count, indices in zip(parts, counts, solutions, strict=True):
                part.append(cell[indices[:count]])
        return [
            pad_centers(np.concatenate(part), k)
            for part, k in zip(parts, self.k_values, strict=True)
        ]

    def _divide_rows(self, points: Matrix, indices: Array) -> Iterator[Array]:
        """Yield cells of `indices`, by halving them between two distant points recursively."""
        if len(indices) <= _MAX_CELL_ROWS:
            yield indices
            return
        cell_points = points[indices]
        distances = [np.zeros(len(indices))]
        for _ in range(3):  # each pivot is the farthest point from the previous one
            pivot = cell_points[[distances[-1].argmax()]]
            distances.append(self.distance.compute_reduced_distances(pivot, cell_points)[0])
        order = np.argsort(distances[-1] - distances[-2], kind="stable")
        for half in np.array_split(indices[order], 2):
            yield from self._divide_rows(points, half)

    def _solve_rows(
        self, rows: Block, k_values: Sequence[int], budget: float, rng: np.random.Generator
    ) -> list[Array]:
        # With similar rows adjacent, the swap kernel can skip most rows in contiguous ranges.
        pivots = rows.points[: 1 + len(rows) // 100]
        order = np.argsort(
            self.distance.compute_reduced_distances(pivots, rows.points).argmin(axis=0),
            kind="stable",
        )
        rows = rows[order]
        pam = FasterPAM(self.distance, rows, rows.points)
        medoid_indices = []
        for k in k_values:
            operators = _MedoidOperators(pam, k, rng)
            solution = run_genetic_search(operators, operators.create_solution(), budget)
            medoid_indices.append(order[solution.indices])
        return medoid_indices
