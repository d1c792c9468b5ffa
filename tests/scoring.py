"""Helpers that score fits and select k without Spark."""

from centroidal.cluster.evaluation_sample import LabeledSample
from centroidal.cluster.training import FitResult
from centroidal.metrics.internal import compute_internal_scores
from centroidal.metrics.model_selection import KSelection, select_k
from tests import fits


def create_labeled_sample(result: FitResult) -> LabeledSample:
    """Return the evaluation sample of `result`, labeled by its model."""
    return LabeledSample(
        result.evaluation_sample,
        result.fitted_model,
        result.cluster_statistics,
        result.center_order,
    )


def compute_scores(result: FitResult):
    """Return the internal scores of `result`."""
    return compute_internal_scores([create_labeled_sample(result)])[0]


def run_k_selection(rows, k_values, **options) -> KSelection:
    """Fit each of `k_values`, and select one."""
    results = fits.fit_k_values(rows, list(k_values), **options)
    return select_k([create_labeled_sample(result) for result in results])[0]
