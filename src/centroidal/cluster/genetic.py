"""A genetic search that recombines pairs of solutions within a work budget."""

from typing import Protocol

import numpy as np

_MAX_TRIALS = 300


class Individual(Protocol):
    """A member of the population."""

    @property
    def cost(self) -> float:
        """The objective to minimize."""


class GeneticOperators[S: Individual](Protocol):
    """The algorithm-specific steps of the search."""

    work: float  # estimated nanoseconds; counted instead of timed, so that results are reproducible
    rng: np.random.Generator

    def create_solution(self) -> S:
        """Return a locally optimized solution from a random initialization."""

    def recombine_solutions(self, first_parent: S, second_parent: S) -> S:
        """Concatenate the centers of two solutions, reduce them to k, and optimize the result."""


def run_genetic_search[S: Individual](
    operators: GeneticOperators[S], initial_solution: S, budget: float
) -> S:
    """Return the best solution found before `operators.work` exceeds `budget`.

    The work counted so far must be that of `initial_solution`: it determines the population size.
    """
    expected_trials = min(_MAX_TRIALS, int(budget / max(operators.work, 1)))
    population_size = max(2, min(12, round(expected_trials**0.5)))
    population = [initial_solution]
    repeat_count = 0
    for trial in range(1, _MAX_TRIALS if expected_trials > 1 else 0):
        best_cost = population[0].cost
        if operators.work > budget or best_cost == 0 or repeat_count >= 2 + expected_trials // 16:
            break
        if trial < population_size or len(population) == 1:
            child = operators.create_solution()
        else:
            first, second = operators.rng.choice(len(population), 2, replace=False)
            child = operators.recombine_solutions(population[first], population[second])
        # Reaching the best cost repeatedly indicates that the search has converged.
        repeat_count = 0 if child.cost < best_cost * (1 - 1e-5) else repeat_count
        repeat_count += abs(child.cost - best_cost) <= 1e-5 * best_cost
        if all(abs(child.cost - other.cost) > 1e-9 * best_cost for other in population):
            population = sorted([*population, child], key=lambda solution: solution.cost)
            population = population[:population_size]
    return population[0]
