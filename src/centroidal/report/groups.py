"""report.html of a fit with `--group-by`: a table of the groups, and the clusters of each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from centroidal.cluster.algorithms import get_algorithm
from centroidal.cluster.evaluation_sample import LabeledSample
from centroidal.report.plots import assign_colors, plot_overview
from centroidal.report.projection import project_sample
from centroidal.report.templating import load_template

_MAX_GROUPS = 250  # tables show the largest groups
_MAX_CLUSTERS = 50  # per group
_MAX_FEATURES = 12
_MAX_PLOTS = 6


def render_grouped_report(
    summary: Mapping[str, Any], labeled_samples: Sequence[LabeledSample]
) -> str:
    """Return the page for a run, given its summary.json and the sample of each of its `groups`."""
    groups = summary["groups"]
    clusters_by_group = defaultdict(list)
    for cluster in summary["clusters"]:
        clusters_by_group[cluster["group"]].append(cluster)
    changes = {
        (item["group"], item["id"]): item for item in (summary["drift"] or {}).get("clusters", ())
    }
    largest = sorted(range(len(groups)), key=lambda index: -groups[index]["rows"])[:_MAX_GROUPS]
    return load_template("grouped_report.html").render(
        run=summary,
        method=get_algorithm(summary["algorithm"]).display_name,
        groups=[
            groups[index]
            | {
                "clusters": clusters_by_group[groups[index]["group"]][:_MAX_CLUSTERS],
                "plot": _plot_group(labeled_samples[index])
                if index in largest[:_MAX_PLOTS]
                else None,
            }
            for index in sorted(largest)
        ],
        feature_names=(summary["center_names"] or [])[:_MAX_FEATURES],
        changes=changes,
    )


def _plot_group(labeled_sample: LabeledSample) -> tuple[Any, str]:
    """Return the overview figure and its caption."""
    model = labeled_sample.fitted_model
    projection = project_sample(labeled_sample)
    return plot_overview(
        model, (), projection, assign_colors(model, projection)
    ), projection.caption
