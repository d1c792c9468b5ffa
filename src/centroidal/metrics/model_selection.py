"""Selecting k from the models of a sweep."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from centroidal.cluster.evaluation_sample import LabeledSample
from centroidal.metrics.gap_statistic import detect_cluster_structure
from centroidal.metrics.internal import Scores, compute_internal_scores

_TABLE_SCORES = ("silhouette", "silhouette_error", "calinski_harabasz", "davies_bouldin")
# Kaufman and Rousseeuw's thresholds for a reasonable and for a strong structure.
_REASONABLE_SILHOUETTE = 0.5
_STRONG_SILHOUETTE = 0.7
_MIN_GAIN_RATIO = 3  # of the cost's decrease before a peak to its decrease after it
_MIN_MEAN_CLUSTER_SIZE = 5  # smaller clusters form peaks by chance


@dataclass(frozen=True)
class KSelection:
    """The selected k, and the evidence for it."""

    table: list[dict[str, Any]]  # a row per k, with k, the cost and the scores
    k: int
    rule: str
    elbow: int | None
    has_structure: bool | None  # None if there are too few rows to test
    notes: list[str]


def select_k(labeled_samples: Sequence[LabeledSample]) -> tuple[KSelection, list[Scores]]:
    """Return the selection and each k's scores, given labelings of one sample by ascending k."""
    all_scores = compute_internal_scores(labeled_samples)
    k_values = [labeled.k for labeled in labeled_samples]
    costs = [
        labeled.cluster_statistics.compute_cost(labeled.fitted_model.is_cost_squared)
        for labeled in labeled_samples
    ]
    table = [
        {"k": k, "cost": cost} | {name: scores[name] for name in _TABLE_SCORES}
        for k, cost, scores in zip(k_values, costs, all_scores, strict=True)
    ]
    silhouettes = [
        -np.inf if scores["silhouette"] is None else scores["silhouette"] for scores in all_scores
    ]
    elbow = find_elbow(k_values, costs)
    best_index = int(np.argmax(silhouettes))
    rule = "the highest silhouette"
    max_k = labeled_samples[0].evaluation_sample.observation_count / _MIN_MEAN_CLUSTER_SIZE
    for index in range(best_index + 1, len(k_values)):
        if k_values[index] <= max_k and _is_distinct_peak(k_values, silhouettes, costs, index):
            best_index = index
            rule = "the last distinct peak of the silhouette"
    k = k_values[best_index]
    has_structure: bool | None = None
    if silhouettes[best_index] == -np.inf:
        rule = "the smallest, since none has a silhouette"
    elif costs[best_index] == 0:  # every cluster consists of duplicates of one row
        has_structure = True
    else:
        tested_k_values = [k, elbow or k, k_values[-1]]
        has_structure = detect_cluster_structure(labeled_samples[best_index], tested_k_values)
    if has_structure is False and k_values[0] == 1:
        k = 1
        rule = "no cluster structure"
    notes = list(_generate_notes(table, k, has_structure))
    return KSelection(table, k, rule, elbow, has_structure, notes), all_scores


def find_elbow(k_values: Sequence[int], costs: Sequence[float]) -> int | None:
    """Return the k whose cost is farthest below the chord of the curve, on log-log axes.

    On those axes, the cost of data without clusters is nearly linear.
    """
    if len(k_values) < 3:
        return None
    if costs[-1] == 0:
        return k_values[list(costs).index(0)]
    log_k = np.log(k_values)
    log_costs = np.log(costs)
    depths = np.interp(log_k, log_k[[0, -1]], log_costs[[0, -1]]) - log_costs
    return k_values[int(depths.argmax())] if depths.max() > 1e-9 else None


def _is_distinct_peak(
    k_values: Sequence[int], silhouettes: Sequence[float], costs: Sequence[float], index: int
) -> bool:
    """Return whether the silhouette has a high local maximum at `index`, where the cost flattens.

    One distant cluster or row gives k=2 a silhouette near 1, whatever clusters the other rows form.
    """
    silhouette = silhouettes[index]
    if silhouette <= silhouettes[index - 1]:
        return False
    if index == len(k_values) - 1:  # no later cost to compare with
        return silhouette >= _STRONG_SILHOUETTE and costs[index] <= costs[index - 1] / 2
    window = slice(index - 1, index + 2)
    gain_before, gain_after = -np.diff(costs[window]) / np.diff(k_values[window])
    is_peak = silhouette >= max(_REASONABLE_SILHOUETTE, silhouettes[index + 1])
    return is_peak and bool(gain_before >= _MIN_GAIN_RATIO * gain_after)


def _generate_notes(
    table: list[dict[str, Any]], k: int, has_structure: bool | None
) -> Iterator[str]:
    first, last = table[0], table[-1]
    if has_structure is False:
        yield (
            f"No cluster structure was found for k from {first['k']} to {last['k']}: k-means fits"
            " the rows no better than uniform noise with the same covariance. The clusters"
            " partition a single distribution, and are not natural groups."
        )
    elif has_structure is None:
        yield "There are too few distinct rows or clusters to test for cluster structure."
    elif k == last["k"] > first["k"] and last["cost"] > 0:
        yield f"The best k is the largest that was tried, {k}. A larger k may be better."
