"""Quality gates: conditions that a complete run must meet to be published in LATEST."""

import logging

from centroidal.job.config import FitGates
from centroidal.job.summary import FitSummary

log = logging.getLogger(__name__)


def check_fit_gates(gates: FitGates, summary: FitSummary, reset_reason: str | None) -> list[str]:
    """Return one message per gate that the fit fails.

    `reset_reason` explains why the published run is not comparable. It is None after --fresh.
    """
    failures = []
    if gates.min_cluster_size is not None:
        smallest = min(summary.clusters, key=lambda cluster: cluster["size"])
        if smallest["size"] < gates.min_cluster_size:
            group = f" of the group {smallest['group']!r}" if "group" in smallest else ""
            failures.append(
                f"Cluster {smallest['id']}{group} has {smallest['size']:,} rows, and"
                f" --min-cluster-size is {gates.min_cluster_size:,}."
            )
    if gates.max_reassigned is None:
        return failures
    if summary.drift is not None:
        if (fraction := summary.drift["reassigned"]) > gates.max_reassigned:
            failures.append(
                f"The previous and the new model label {100 * fraction:.4g}% of the same rows"
                f" differently, and --max-reassigned is {gates.max_reassigned:g}."
            )
    elif reset_reason is not None:
        failures.append(
            f"--max-reassigned cannot be evaluated, since {reset_reason}. Set --fresh to publish"
            " without comparing the models."
        )
    else:
        log.warning("--max-reassigned is ignored: there is no previous model to compare with.")
    return failures


def check_cost_ratio(max_cost_ratio: float | None, cost_ratio: float | None) -> list[str]:
    """Return the failure message of `predict`'s gate as a list, which is empty if it passes."""
    if max_cost_ratio is None:
        return []
    if cost_ratio is None:
        return [
            "--max-cost-ratio cannot be evaluated: no row with a positive weight has a cluster, or"
            " the model does not store its training weight (refit it)."
        ]
    if cost_ratio <= max_cost_ratio:
        return []
    return [
        f"The mean cost per row is {cost_ratio:.4g} times that of training, and --max-cost-ratio"
        f" is {max_cost_ratio:g}."
    ]
