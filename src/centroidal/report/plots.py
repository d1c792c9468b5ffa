"""The matplotlib figures. In their SVG the browser renders the text, so no fonts are needed."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.backends.backend_svg
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from centroidal.cluster.evaluation_sample import LabeledSample
from centroidal.cluster.model import FittedModel
from centroidal.kernels.matrix import Array
from centroidal.metrics.model_selection import KSelection
from centroidal.report.formatting import (
    ACCENT_COLOR,
    MUTED_COLOR,
    TEXT_COLOR,
    format_feature_value,
    format_significant,
    get_cluster_colors,
)
from centroidal.report.projection import ScatterProjection, project_sample, select_largest_clusters

type History = Sequence[Mapping[str, Any]]

MAX_NUMBERED_CLUSTERS = 200
SCORE_TITLES = {
    "cost": "Cost",
    "silhouette": "Silhouette (higher is better)",
    "calinski_harabasz": "Calinski-Harabasz (higher is better)",
    "davies_bouldin": "Davies-Bouldin (lower is better)",
}
_MAX_TITLE_LENGTH = 40
_CENTER_LABEL_STYLE: dict[str, Any] = {
    "ha": "center",
    "va": "center_baseline",
    "weight": "bold",
    "zorder": 4,
}


def draw_scatter(axes: Axes, projection: ScatterProjection, ids: Array, colors: Array) -> None:
    marker_size, row_colors = (
        float(np.clip(90 / len(projection.rows) ** 0.4, 2.8, 7)),
        colors[projection.labels],
    )
    for color in dict.fromkeys(colors.tolist()):
        x, y = projection.rows[row_colors == color].T
        axes.plot(x, y, "o", color=color, ms=marker_size, mew=0, alpha=0.7, gid=f"rows-{color[1:]}")
    _draw_centers(
        axes, projection, ids[projection.cluster_indices], colors[projection.cluster_indices]
    )
    axes.margins(0.04)
    for axis, title, logical_type in zip(
        (axes.xaxis, axes.yaxis), projection.titles, projection.logical_types, strict=True
    ):
        truncated = title[: _MAX_TITLE_LENGTH - 1] + "\N{HORIZONTAL ELLIPSIS}"
        title = title if len(title) <= _MAX_TITLE_LENGTH else truncated
        axis.set_label_text(
            "".join(character if character.isprintable() else " " for character in title)
        )
        if projection.is_projection or not title:
            axis.set_major_locator(NullLocator())
        else:
            _format_ticks(axis, logical_type)


def _draw_centers(axes: Axes, projection: ScatterProjection, ids: Array, colors: Array) -> None:
    """Draw a labeled ring for each center that overlaps no earlier ring, and else a dot."""
    diameter = 17 if len(ids) <= 30 else 13  # in points
    extent = np.maximum(
        np.ptp(np.nan_to_num(np.vstack([projection.rows, projection.centers])), axis=0), 1e-300
    )
    positions = projection.centers / extent * axes.bbox.size * 0.9 * 72 / axes.figure.dpi
    is_labeled = np.zeros(len(ids), bool)
    for index in np.flatnonzero(np.isfinite(positions).all(axis=1))[:MAX_NUMBERED_CLUSTERS]:
        is_labeled[index] = (
            np.hypot(*(positions[is_labeled] - positions[index]).T) > 0.8 * diameter
        ).all()
    x, y = projection.centers[~is_labeled].T
    axes.scatter(x, y, 14, colors[~is_labeled].tolist(), edgecolors=TEXT_COLOR, lw=0.6, zorder=2.5)
    (x, y), edge_colors = projection.centers[is_labeled].T, colors[is_labeled].tolist()
    axes.scatter(x, y, diameter**2, "white", edgecolors=edge_colors, zorder=3, gid="centers")
    for (x, y), name in zip(projection.centers[is_labeled], map(str, ids[is_labeled]), strict=True):
        axes.text(x, y, name, size=diameter * min(0.55, 1.3 / len(name)), **_CENTER_LABEL_STYLE)


def draw_sizes(axes: Axes, ids: Array, counts: Array, colors: Array) -> None:
    shown = select_largest_clusters(counts, MAX_NUMBERED_CLUSTERS)
    left, heights = np.arange(len(shown)) - 0.42, counts[shown]
    corners = [
        (left, 0 * heights),
        (left, heights),
        (left + 0.84, heights),
        (left + 0.84, 0 * left),
    ]
    bars = list(np.transpose(corners, (2, 0, 1)))
    axes.add_collection(PolyCollection(bars, facecolors=colors[shown], linewidths=0, gid="sizes"))
    axes.set(xlim=(-0.6, len(shown) - 0.4), ylim=(0, 1.05 * heights.max()))
    tick_indices = np.arange(0, len(shown), -(-len(shown) // (12 if ids.max() < 100 else 6)))
    axes.set_xticks(tick_indices, map(str, ids[shown][tick_indices]))
    axes.grid(False, axis="x")
    _format_ticks(axes.yaxis, "count")
    axes.set_title(
        "Rows in each cluster" if len(shown) == len(ids) else "Rows in the largest clusters"
    )


def draw_convergence(axes: Axes, history: Sequence[Mapping[str, Any]], name: str) -> None:
    _draw_curve(axes, history, "pass", name)
    axes.set_title("Cost by pass" if name == "cost" else "Largest shift of a center by pass")
    if name == "shift":
        axes.update_datalim([(1, 0)])


def draw_score_curve(axes: Axes, selection: KSelection, name: str) -> None:
    _draw_curve(axes, selection.table, "k", name)
    axes.set_title(SCORE_TITLES[name])
    axes.set_xlabel("k")
    axes.axvline(selection.k, color="#ee8a2b", lw=1.5, zorder=1, label=f"chosen, k = {selection.k}")
    if name == "cost":
        if selection.elbow is not None:
            cost = next(row["cost"] for row in selection.table if row["k"] == selection.elbow)
            label = f"elbow, k = {selection.elbow}"
            axes.plot(selection.elbow, cost, "o", ms=11, mfc="none", mec=TEXT_COLOR, label=label)
        axes.legend(frameon=False, loc="upper right", labelcolor=MUTED_COLOR)


def _draw_curve(axes: Axes, table: Sequence[Mapping[str, Any]], x_key: str, name: str) -> None:
    x, y = (np.array([row[key] for row in table], float) for key in (x_key, name))
    axes.plot(x, y, "o-", color=ACCENT_COLOR, ms=4 if len(x) <= 40 else 0, gid=f"curve-{name}")
    axes.set_xlim(x[0] - 0.5, x[-1] + 0.5)
    _format_ticks(axes.xaxis, "count")
    _format_ticks(axes.yaxis, "number")


def _format_ticks(axis: Axis, logical_type: str) -> None:
    """Label the ticks with full values, so that the axis needs no offset or exponent."""
    is_temporal = logical_type in ("date", "time")
    max_ticks = 4 if is_temporal or axis.axis_name == "y" else 8  # type: ignore[attr-defined]
    is_integer = is_temporal or logical_type == "count"
    axis.set_major_locator(
        MaxNLocator(
            max_ticks, steps=[1, 2, 5, 10], integer=is_integer, min_n_ticks=1 if is_integer else 3
        )
    )

    def format_tick(value: float, _: int) -> str:
        low, high = axis.get_view_interval()
        if is_temporal:
            return format_feature_value(value, logical_type)
        if high - low >= 1e7 and value:
            return f"{value:.6g}".replace("e+0", "e").replace("e+", "e")
        return format_significant(float(value), float(high - low))

    axis.set_major_formatter(FuncFormatter(format_tick))


_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "centroidal",
    "text.parse_math": False,
    "text.usetex": False,
    "text.color": TEXT_COLOR,
    "font.size": 9,
    "axes.edgecolor": "#cbd2d9",
    "axes.labelcolor": TEXT_COLOR,
    "axes.labelsize": 10,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titley": 1.02,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eef1f4",
    "xtick.color": MUTED_COLOR,
    "ytick.color": MUTED_COLOR,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


class SvgFigure(Figure):
    """A figure that a template or a notebook can show, without pyplot."""

    def __html__(self) -> Markup:
        text = io.StringIO()
        with _apply_style():
            no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            self.savefig(text, format="svg", metadata=no_metadata)
        svg = text.getvalue()
        return Markup(svg[svg.index("<svg") :])  # matplotlib has escaped the text in it

    def _repr_html_(self) -> str:
        return f'<div class="tex2jax_ignore mathjax_ignore">{self.__html__()}</div>'


@contextmanager
def _apply_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


def plot_k_selection(selection: KSelection, figure: Figure | None = None) -> Figure:
    names = [name for name in SCORE_TITLES if any(row[name] is not None for row in selection.table)]
    grid_rows = (len(names) + 1) // 2
    with _apply_style():
        figure = figure or SvgFigure((11, 2.9 * grid_rows))
        margins = {
            "left": 0.085,
            "right": 0.99,
            "top": 1 - 0.11 / grid_rows,
            "bottom": 0.17 / grid_rows,
        }
        grid = figure.add_gridspec(grid_rows, 2, wspace=0.2, hspace=0.45, **margins)
        for index, name in enumerate(names):
            draw_score_curve(figure.add_subplot(grid[index]), selection, name)
    return figure


def _list_convergence_curves(history: History) -> list[str]:
    """Return the keys of `history` that have a curve: at least two points, not all zero."""
    names = ("cost", "shift") if len(history) > 1 else ()
    return [name for name in names if any(entry[name] for entry in history)]


def plot_convergence(history: History) -> Figure | None:
    """Plot the cost and the largest shift by pass, or return None if there is no curve."""
    if not (names := _list_convergence_curves(history)):
        return None
    with _apply_style():
        figure = SvgFigure((11, 2.6))
        grid = figure.add_gridspec(1, 2, wspace=0.2, left=0.085, right=0.99, top=0.88, bottom=0.12)
        for index, name in enumerate(names):
            draw_convergence(figure.add_subplot(grid[index]), history, name)
    return figure


def plot_summary(
    model: FittedModel,
    history: History,
    labeled_sample: LabeledSample | None,
    figure: Figure | None,
) -> Figure:
    """Plot `model.summary`. A loaded model has no sample, and gets no scatter plot."""
    projection = project_sample(labeled_sample) if labeled_sample else None
    return plot_overview(model, history, projection, assign_colors(model, projection), figure)


def assign_colors(model: FittedModel, projection: ScatterProjection | None) -> Array:
    return get_cluster_colors(
        model.ids, *((projection.cluster_indices, projection.centers) if projection else ())
    )


def plot_overview(
    model: FittedModel,
    history: History,
    projection: ScatterProjection | None,
    colors: Array,
    figure: Figure | None = None,
) -> Figure:
    """Plot the rows and centers, the cluster sizes, and any convergence curves."""
    with _apply_style():
        figure = figure or SvgFigure((11 if projection else 5, 6.2))
        if projection:
            left = (
                0.03
                if projection.is_projection
                else 0.16
                if "time" in projection.logical_types
                else 0.09
            )
            axes = figure.add_axes((left, 0.08, 0.63 - left, 0.9))
            draw_scatter(axes, projection, model.ids, colors)
        margins = {"left": 0.73 if projection else 0.22, "right": 0.99, "top": 0.95, "bottom": 0.08}
        curves = _list_convergence_curves(history)
        grid = figure.add_gridspec(1 + len(curves), 1, hspace=0.15 * (1 + len(curves)), **margins)
        draw_sizes(figure.add_subplot(grid[0]), model.ids, model.sizes, colors)
        for index, name in enumerate(curves, 1):
            draw_convergence(figure.add_subplot(grid[index]), history, name)
    return figure
