"""A fit's summary and a choice of k as tables, for a notebook or a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

lazy import pandas as pd

from centroidal.cluster.model import FittedModel
from centroidal.kernels.matrix import to_dense
from centroidal.metrics.model_selection import KSelection
from centroidal.report.formatting import format_k_selection, format_number, format_score
from centroidal.report.projection import select_largest_clusters
from centroidal.report.templating import load_template

_MAX_CLUSTERS = 30
_MAX_FEATURES = 10


def render_summary_html(model: FittedModel, summary: Mapping[str, Any]) -> str:
    """Render `summary`, which has the keys of a saved model's summary, with the centers."""
    indices = select_largest_clusters(model.sizes, _MAX_CLUSTERS).tolist()
    names, centers = _get_displayed_centers(model, indices)
    return load_template("summary.html").render(
        summary=summary,
        ids=model.ids.tolist(),
        medoid_ids=None if model.medoid_ids is None else model.medoid_ids.to_pylist(),
        names=names,
        centers=dict(zip(indices, centers, strict=True)),
        is_truncated=len(indices) < summary["k"] or len(names) < model.center_values.shape[1],
    )


def render_groups_html(groups: Sequence[Any], summary: Mapping[str, Any]) -> str:
    """Render the totals of a grouped model's saved `summary`, and those of its first groups."""
    names = ["null" if group is None else str(group) for group in groups[:_MAX_CLUSTERS]]
    return load_template("groups_summary.html").render(
        rows=[("All groups", summary), *zip(names, summary["groups"], strict=False)],
        is_truncated=len(names) < len(groups),
        notes=summary["notes"],
    )


def render_k_selection_html(selection: KSelection) -> str:
    return load_template("k_selection.html").render(selection=selection)


def format_k_selection_text(selection: KSelection) -> str:
    formatters = dict.fromkeys(("k", "cost", "calinski_harabasz"), format_number)
    rows = [
        {name: formatters.get(name, format_score)(value) for name, value in row.items()}
        for row in selection.table
    ]
    table = pd.DataFrame(rows).to_string(index=False)
    conclusion = format_k_selection(selection.k, selection.rule, selection.elbow)
    return "\n".join([table, conclusion, *selection.notes])


def _get_displayed_centers(
    model: FittedModel, indices: list[int]
) -> tuple[list[str], list[list[Any]]]:
    if model.preprocessor.is_sparse_input:
        return [], [[] for _ in indices]
    if model.feature_schema.has_categories:
        rows = model.get_center_rows()
        centers = [rows[index][:_MAX_FEATURES] for index in indices]
    else:
        centers = to_dense(model.center_values[indices, :_MAX_FEATURES]).tolist()
    return model.get_feature_names()[:_MAX_FEATURES], centers
