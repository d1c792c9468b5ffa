"""The training loop. All unfinished runs share each pass over the data."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from centroidal.cluster.assignment import ClusterStatistics
from centroidal.data.blocks import Block
from centroidal.data.dataset import Aggregator, BlockDataset
from centroidal.errors import InputError
from centroidal.kernels.distances import Distance
from centroidal.kernels.matrix import Array, Matrix

log = logging.getLogger("centroidal")

FARTHEST_ROW_COUNT = 256  # collected by each full pass


class InsufficientRowsError(InputError):
    """The data has fewer than k distinct usable rows."""

    def __init__(self, k: int, distinct_count: int) -> None:
        super().__init__(
            f"k={k:,} needs at least {k:,} distinct usable rows, and the data has"
            f" {distinct_count:,}. Lower k, or provide more rows."
        )
        self.distinct_count = distinct_count

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, self.args


@dataclass(frozen=True)
class Solution:
    """Centers, with the statistics and cost of a pass that used exactly these centers."""

    centers: Matrix
    statistics: ClusterStatistics
    cost: float
    medoids: Block | None = None


@dataclass(frozen=True)
class CenterConstraints:
    """Which centers an optimizer must leave in place.

    Attributes:
        fixed_count: The number of leading centers that never move.
        has_size_limits: Whether size limits assign the rows. They give each movable center some
            rows, so a cluster without weight has only trimmed ones, and is not relocated.
    """

    fixed_count: int = 0
    has_size_limits: bool = False

    def find_pinned(self, weights: Array) -> Array:
        """Return a mask of the centers that stay in place, given the clusters' `weights`."""
        is_fixed = np.arange(len(weights)) < self.fixed_count
        return is_fixed | (weights == 0) if self.has_size_limits else is_fixed

    def find_empty(self, weights: Array) -> Array:
        """Return the indices of the clusters that need relocation."""
        return np.flatnonzero((weights == 0) & ~self.find_pinned(weights))


UNCONSTRAINED = CenterConstraints()


class IterativeOptimizer(ABC):
    """One run from one initialization.

    The caller alternates `create_aggregator`, a pass over the data, and `update_state`.
    """

    def __init__(self) -> None:
        self.history: list[dict[str, float]] = []
        self.converged = False
        self.is_finished = False
        self._solution: Solution | None = None

    @property
    def has_solution(self) -> bool:
        """Whether a pass has evaluated a set of centers with no empty cluster."""
        return self._solution is not None

    @property
    def solution(self) -> Solution:
        """The current solution. Requires `has_solution`."""
        assert self._solution is not None
        return self._solution

    @abstractmethod
    def create_aggregator(self) -> Aggregator[Any]:
        """Return the aggregator for the next pass."""

    @abstractmethod
    def update_state(self, statistics: Any) -> None:
        """Advance the run with the result of that aggregator."""

    def _record_pass(self, cost: float, shift: float) -> None:
        self.history.append({"pass": len(self.history) + 1, "cost": cost, "shift": shift})


def select_best_run(*runs: IterativeOptimizer) -> IterativeOptimizer:
    """Return the run with the lowest cost; the first one on a tie."""
    return min(runs, key=lambda run: run.solution.cost)


def select_relocation_rows(
    statistics: ClusterStatistics, distance: Distance, empty_clusters: Array
) -> tuple[Array, Block]:
    """Return some of `empty_clusters`, and equally many farthest rows as their new centers.

    Each relocation lowers the cost, so relocation terminates. If every row coincides with its
    center, the data has too few distinct rows, and `InsufficientRowsError` is raised.
    """
    k = len(statistics.weights)
    assert statistics.farthest_rows is not None
    farthest = statistics.farthest_rows.get_entries()
    count = 0 if farthest is None else int((farthest.scores > distance.resolution).sum())
    if farthest is None or count == 0:
        raise InsufficientRowsError(k, k - len(empty_clusters))
    count = min(count, len(empty_clusters))
    return empty_clusters[:count], farthest.rows[np.arange(count)]


def run_to_completion(blocks: BlockDataset, runs: Sequence[IterativeOptimizer]) -> int:
    """Finish `runs` without logging, and return the number of passes."""
    pass_count = 0
    while active_runs := [run for run in runs if not run.is_finished]:
        _run_shared_pass(blocks, active_runs, "search")
        pass_count += 1
    return pass_count


class IterationDriver:
    """Runs, counts and logs the full passes of one fit."""

    def __init__(self, blocks: BlockDataset, max_iter: int) -> None:
        self.blocks = blocks
        self.max_iter = max_iter
        self.pass_count = 0
        self.run_name = ""  # logged with each pass, if a fit has several kinds of run

    def run_pass(self, runs: Sequence[IterativeOptimizer]) -> None:
        """Advance every unfinished run by one shared pass."""
        active_runs = [run for run in runs if not run.is_finished]
        self.pass_count += 1
        previous_length = len(active_runs[0].history)
        _run_shared_pass(self.blocks, active_runs, f"pass {self.pass_count}")
        history = active_runs[0].history
        if len(active_runs) > 1:
            message = f"{len(active_runs)} sets of centers"
        elif len(history) > previous_length:
            message = "cost {cost:.8g}, largest shift {shift:.3g}".format(**history[-1])
        else:
            message = "evaluated the centers"
        max_passes = max(self.max_iter, self.pass_count)
        progress = {"pass_number": self.pass_count, "max_passes": max_passes}
        run_name = f" ({self.run_name})" if self.run_name else ""
        log.info("Pass %d%s: %s", self.pass_count, run_name, message, extra=progress)

    def evaluate_runs(self, runs: Sequence[IterativeOptimizer]) -> None:
        """Advance each run until it has its first solution."""
        while pending_runs := [run for run in runs if not run.has_solution]:
            self.run_pass(pending_runs)

    def finish_runs(self, runs: Sequence[IterativeOptimizer]) -> None:
        """Advance each run until it is finished."""
        while not all(run.is_finished for run in runs):
            self.run_pass(runs)


def _run_shared_pass(blocks: BlockDataset, runs: Sequence[IterativeOptimizer], label: str) -> None:
    results = blocks.aggregate_blocks([run.create_aggregator() for run in runs], label)
    for run, statistics in zip(runs, results, strict=True):
        run.update_state(statistics)
