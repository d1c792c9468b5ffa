"""The result of a command on standard output: tables and totals, or JSON."""

import io
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from centroidal.job.cli.console import escape_control_characters
from centroidal.job.redaction import SecretRedactor
from centroidal.job.run_listing import RunListing
from centroidal.job.run_store.runs import Run, format_summary
from centroidal.job.summary import Drift, FitSummary, PredictSummary, RunSummary
from centroidal.report.formatting import format_k_selection, format_number, format_score

_MAX_DISPLAYED_CLUSTERS = 30
_MAX_DISPLAYED_FEATURES = 6
_MAX_CELL_WIDTH = 24
_SCORE_TITLES = {
    "silhouette": "silhouette",
    "adjusted_rand": "adjusted Rand",
    "normalized_mutual_info": "normalized mutual information",
}


def print_result(run: Run, as_json: bool, redactor: SecretRedactor) -> None:
    """Print the run's clusters and totals or, with `as_json`, its summary.json."""
    if as_json:
        sys.stdout.write(format_summary(run.summary_json))
        return
    console = _create_console()
    summary = run.summary
    if isinstance(summary, FitSummary) and summary.k_selection:
        console.print(_build_k_selection_table(summary.k_selection), "")
    console.print(_build_cluster_table(summary))
    for line in ("", *_format_totals(summary), f"Run: {redactor.redact(str(run.directory))}"):
        console.out(escape_control_characters(line), highlight=False)


def print_runs(listing: RunListing, as_json: bool) -> None:
    """Print the runs as a table or, with `as_json`, as a JSON array."""
    if as_json:
        print(json.dumps(listing.entries, indent=2))
        return
    table = _create_table(["run", "finished (UTC)", "status", "k", "cost", "rows", ""])
    table.columns[0].overflow = "fold"  # an id is never truncated
    for entry in listing.entries:
        table.add_row(
            Text(escape_control_characters(entry["run_id"])),
            _format_cell(entry["finished"][:19].replace("T", " ")),
            entry["status"],
            _format_cell(entry["k"]),
            _format_cell(entry["cost"]),
            f"{entry['rows']:,}",
            "LATEST" if entry["latest"] else "",
        )
    _create_console().print(table)


def _create_console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may be unable to encode a name
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(width=None if sys.stdout.isatty() else 250)


def _build_k_selection_table(k_selection: Mapping[str, Any]) -> Table:
    table = _create_table(["k", "cost", "silhouette", "Calinski-Harabasz", "Davies-Bouldin"])
    for row in k_selection["table"]:
        table.add_row(
            str(row["k"]),
            format_number(row["cost"]),
            format_score(row["silhouette"]),
            format_number(row["calinski_harabasz"]),
            format_score(row["davies_bouldin"]),
            style="bold" if row["k"] == k_selection["k"] else None,
        )
    return table


def _build_cluster_table(summary: RunSummary) -> Table:
    clusters: Sequence[Mapping[str, Any]] = summary.clusters
    optional_keys = [
        key for key in ("weight", "outliers", "fixed", "medoid_id") if key in clusters[0]
    ]
    group_keys = [key for key in ("group",) if key in clusters[0]]
    has_centers = clusters[0]["center"] is not None
    feature_names = (summary.center_names or [])[: _MAX_DISPLAYED_FEATURES * has_centers]
    table = _create_table([*group_keys, "cluster", "size", *optional_keys, *feature_names])
    for cluster in clusters[:_MAX_DISPLAYED_CLUSTERS]:
        center = cluster["center"][: len(feature_names)] if feature_names else []
        values = [cluster["id"], f"{cluster['size']:,}", *(cluster[key] for key in optional_keys)]
        groups = ["null" if cluster[key] is None else str(cluster[key]) for key in group_keys]
        table.add_row(*map(_format_cell, [*groups, *values, *center]))
    return table


def _create_table(headers: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for header in headers:
        table.add_column(_format_cell(header), justify="right")
    return table


def _format_cell(value: Any) -> Text:
    if isinstance(value, float):
        value = f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    text = Text(" ".join(escape_control_characters("" if value is None else str(value)).split()))
    text.truncate(_MAX_CELL_WIDTH, overflow="ellipsis")
    return text


def _format_totals(summary: RunSummary) -> list[str]:
    lines = []
    feature_count = len(summary.center_names or [])
    if len(summary.clusters) > _MAX_DISPLAYED_CLUSTERS or feature_count > _MAX_DISPLAYED_FEATURES:
        lines.append("The table is truncated; summary.json has every cluster.")
    cost = "exceeds the float64 range" if summary.cost is None else f"{summary.cost:.8g}"
    totals = f"{summary.row_count:,} rows, {summary.skipped_row_count:,} skipped; cost {cost}"
    if isinstance(summary, FitSummary):
        passes = f"{summary.iteration_count} pass{'' if summary.iteration_count == 1 else 'es'}"
        state = "converged" if summary.converged else "not converged"
        lines += [f"{totals}; {state} after {passes}.", *_format_scores(summary)]
        if summary.drift:
            lines += _format_drift(summary.drift)
    elif isinstance(summary, PredictSummary):
        ratio = "unknown or infinite" if summary.cost_ratio is None else f"{summary.cost_ratio:.4g}"
        lines += [f"{totals}.", f"cost_ratio (mean cost per row, relative to training): {ratio}."]
    if summary.outlier_row_count is not None:
        threshold = summary.outlier_threshold
        distance = "their group's threshold" if threshold is None else f"{threshold:.6g}"
        lines.append(
            f"Outliers: {summary.outlier_row_count:,}, farther than {distance} from their center."
        )
    return lines


def _format_scores(summary: FitSummary) -> list[str]:
    scores = [
        f"{title} {format_score(summary.scores[key])}"
        for key, title in _SCORE_TITLES.items()
        if key in summary.scores
    ]
    lines = [f"Scores: {', '.join(scores)}."] if scores else []
    if selection := summary.k_selection:
        lines.append(format_k_selection(selection["k"], selection["rule"], selection["elbow"]))
        lines += selection["notes"]
    return lines


def _format_drift(drift: Drift) -> list[str]:
    changes = [f"the two models label {drift['reassigned']:.1%} of the same rows differently"]
    for label, ids in (("new", drift["new_ids"]), ("retired", drift["retired_ids"])):
        if ids and "new_groups" in drift:
            changes.append(f"{len(ids):,} {label} clusters")
        elif ids:
            changes.append(f"{label} ids {', '.join(map(str, ids))}")
    for label, groups in (
        ("new", drift.get("new_groups")),
        ("retired", drift.get("retired_groups")),
    ):
        if groups:
            changes.append(f"{len(groups):,} {label} group{'s' if len(groups) > 1 else ''}")
    lines = [f"Since the previous model: {'; '.join(changes)}."]
    if migration := drift.get("migration"):
        counts = [f"{migration[key]:,} {key}" for key in ("stayed", "moved", "arrived", "departed")]
        scope = f"By {migration['id_col']}, since the run {migration['run_id']}"
        lines.append(f"{scope}: {', '.join(counts)}.")
    return lines
