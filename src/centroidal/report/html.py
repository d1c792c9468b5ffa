"""report.html: one file with no scripts and no external resources."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from centroidal.cluster.evaluation_sample import LabeledSample
from centroidal.kernels.matrix import Array
from centroidal.metrics.model_selection import KSelection
from centroidal.report.plots import assign_colors, plot_convergence, plot_k_selection, plot_overview
from centroidal.report.profiles import ClusterProfiles, ExampleRows
from centroidal.report.projection import ScatterProjection, project_sample, select_largest_clusters
from centroidal.report.templating import load_template

_MAX_CLUSTERS = 250  # tables show the largest clusters
_MAX_FEATURES = 12
_MAX_LABELS = 4
_MAX_MIGRATION_CLUSTERS = 24  # rows and columns of the matrix

_TEMPLATE = load_template("report.html")  # on import, which overlaps with the start of Spark


def render_report(summary: Mapping[str, Any], labeled_sample: LabeledSample) -> str:
    """Return the page for a run, given the content of its summary.json."""
    model = labeled_sample.fitted_model
    projection = project_sample(labeled_sample)
    profiles = ClusterProfiles(labeled_sample)
    examples = ExampleRows(labeled_sample, profiles)
    colors = assign_colors(model, projection)
    cluster_indices = select_largest_clusters(model.sizes, _MAX_CLUSTERS)
    selection = KSelection(**summary["choice"]) if summary["choice"] else None
    features = profiles.ranked_features[:_MAX_FEATURES]
    is_complete = labeled_sample.evaluation_sample.is_complete
    return _TEMPLATE.render(
        run=summary,
        ids=model.ids.tolist(),
        sizes=model.sizes.tolist(),
        has_medoids=model.medoids is not None,
        colors=colors.tolist(),
        cluster_indices=cluster_indices.tolist(),
        overview=plot_overview(model, (), projection, colors),
        convergence=plot_convergence(summary["history"]),
        caption=projection.caption,
        axis_descriptions=_describe_axes(projection, profiles),
        profiles=profiles,
        features=features if len(features) < len(profiles.features) else sorted(features),
        is_estimate=not (
            is_complete
            or (
                model.is_cost_squared
                and model.preprocessor.log_mask is None
                and model.is_fixed is None
            )
        ),
        is_sample=not is_complete,
        examples=examples,
        typical_rows=examples.find_typical_rows(
            cluster_indices, 3 if len(cluster_indices) <= 8 else 1
        ),
        selection=selection,
        score_curves=selection and plot_k_selection(selection),
        weights=_get_cluster_values(summary, "weight"),
        outlier_counts=_get_cluster_values(summary, "outliers"),
        is_fixed=_get_cluster_values(summary, "fixed"),
        migration=_build_migration_matrix((summary["drift"] or {}).get("migration")),
        labels=_find_most_frequent_labels(summary["scores"], cluster_indices),
    )


def _get_cluster_values(summary: Mapping[str, Any], key: str) -> dict[int, Any]:
    """Return each cluster's value of an optional `key` by id; empty if the run has none."""
    clusters = summary.get("clusters", [])
    return {cluster["id"]: cluster[key] for cluster in clusters if key in cluster}


def _build_migration_matrix(migration: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return the labels of the rows (earlier clusters) and columns (new ones), and the counts."""
    if not migration:
        return None
    cells = [*migration["transitions"], *migration["arrivals"], *migration["departures"]]
    rows = _label_axis(cells, "from", "Arrived")
    columns = _label_axis(cells, "to", "Departed")
    counts: Counter[tuple[str, str]] = Counter()
    for cell in cells:
        row, column = cell.get("from", "Arrived"), cell.get("to", "Departed")
        counts[rows[row], columns[column]] += cell["count"]
    return {
        "rows": list(dict.fromkeys(rows.values())),
        "columns": list(dict.fromkeys(columns.values())),
        "counts": counts,
    }


def _label_axis(cells: list[Any], key: str, absent_label: str) -> dict[Any, str]:
    """Map each cluster to its label, in display order. The smallest clusters share one label."""
    totals: Counter[Any] = Counter()
    for cell in cells:
        totals[cell.get(key, absent_label)] += cell["count"]
    ids = [cluster for cluster, _ in totals.most_common() if isinstance(cluster, int)]
    labels: dict[Any, str] = {
        cluster: str(cluster) for cluster in sorted(ids[:_MAX_MIGRATION_CLUSTERS])
    }
    labels |= dict.fromkeys(ids[_MAX_MIGRATION_CLUSTERS:], "Others")
    special = {None: "Skipped", absent_label: absent_label}
    return labels | {cluster: label for cluster, label in special.items() if cluster in totals}


def _describe_axes(
    projection: ScatterProjection, profiles: ClusterProfiles
) -> dict[str, list[str]]:
    """Return the features that correlate with each axis of a projection."""
    axes = (
        zip(("To the right", "Upward"), projection.rows.T, strict=True)
        if projection.is_projection
        else ()
    )
    return {
        direction: profiles.describe_axis(projection.values, coordinates)
        for direction, coordinates in axes
    }


def _find_most_frequent_labels(
    scores: Mapping[str, Any], cluster_indices: Array
) -> dict[int, list[int]]:
    """Return, for each cluster index, the indices of its most frequent known labels."""
    counts = np.array(scores.get("contingency", {}).get("counts", []))
    if not counts.size:
        return {}
    order = np.argsort(-counts[:, cluster_indices], axis=0, kind="stable")[:_MAX_LABELS]
    return dict(zip(cluster_indices.tolist(), order.T.tolist(), strict=True))
