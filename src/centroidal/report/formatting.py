"""Formatting of numbers, and the colors of clusters and table cells."""

import math
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from centroidal.kernels.matrix import Array

MISSING = "\N{EN DASH}"
_SECONDS_PER_UNIT = {"date": 86_400, "time": 1}


def format_number(value: Any, spread: float | None = None) -> str:
    """Format with about four digits, or enough to distinguish values `spread` apart."""
    if value is None or not math.isfinite(value):
        return MISSING
    if isinstance(value, int):
        return f"{value:,}"
    magnitude = abs(value)
    if magnitude >= (1e16 if spread else 1e10) or 0 < max(magnitude, spread or 0) < 1e-4:
        return f"{value:.4g}"
    if spread:
        decimals = 2 - math.floor(math.log10(spread))
    else:
        decimals = 3 - math.floor(math.log10(magnitude or 1))
    decimals = min(max(decimals, 0), 12)
    return f"{round(value, decimals) + 0.0:,.{decimals}f}"


def format_significant(value: Any, spread: float | None = None) -> str:
    """Format as `format_number` does, without trailing zeros."""
    text = format_number(value, spread)
    return text.rstrip("0").rstrip(".") if "." in text and "e" not in text else text


def format_percent(share: float | None) -> str:
    if share is None:
        return MISSING
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def format_score(value: float | None) -> str:
    return MISSING if value is None else f"{round(value, 3) + 0.0:.3f}"


def format_feature_value(value: float, logical_type: str, spread: float | None = None) -> str:
    """Format a number, a date, a time in UTC or a share of rows."""
    if logical_type == "share":
        return f"{value:.0%}"
    if (
        logical_type in _SECONDS_PER_UNIT and abs(value * _SECONDS_PER_UNIT[logical_type]) < 6e10
    ):  # datetime's range
        timestamp = datetime(1970, 1, 1) + timedelta(
            seconds=round(value) * _SECONDS_PER_UNIT[logical_type]
        )
        return timestamp.date().isoformat() if logical_type == "date" else timestamp.isoformat(" ")
    return format_number(value, spread)


def format_k_selection(k: int, rule: str, elbow: int | None) -> str:
    elbow_text = "" if elbow is None else f" The elbow of the cost is at k = {elbow}."
    return f"Chose k = {k}: {rule}.{elbow_text}"


TEXT_COLOR, MUTED_COLOR, ACCENT_COLOR = "#1f2933", "#7b8794", "#2f6db5"
_COLORS = (
    *("#3d7dc4", "#ee8a2b", "#3f9e63", "#d9484a", "#8e6bbf", "#27a9b8", "#d96aa8", "#9a6a4f"),
    *("#b5b02e", "#66788a", "#1f4b8f", "#f2b84b", "#1d6b55", "#9c2a45", "#b9a0e3", "#86c7ea"),
    *("#f29b94", "#8fce7a", "#5b3a8c", "#c9a27e"),
)


def get_cluster_colors(
    ids: Array, cluster_indices: Array | None = None, centers: Array | None = None
) -> Array:
    """Return each cluster's color. It follows the id, so that it is stable between runs.

    If ids collide, each cluster in `cluster_indices` takes the color whose nearest use is farthest
    from its center, shape (len(cluster_indices), 2).
    """
    color_indices = ids % len(_COLORS)
    if (
        len(np.unique(color_indices)) < len(ids)
        and cluster_indices is not None
        and centers is not None
    ):
        positions = np.nan_to_num(centers)
        positions = positions / np.maximum(np.ptp(positions, axis=0), 1e-300)
        color_distances = np.full((len(_COLORS), len(cluster_indices)), np.inf)
        for index, cluster_index in enumerate(cluster_indices):
            color_indices[cluster_index] = color_index = color_distances[:, index].argmax()
            color_distances[color_index] = np.minimum(
                color_distances[color_index], np.hypot(*(positions - positions[index]).T)
            )
    return np.take(_COLORS, color_indices)


def get_heatmap_color(deviation: float) -> str:
    """Return orange above the mean and blue below it, saturated at two standard deviations."""
    color = "238,138,43" if deviation > 0 else "61,125,196"
    return f"rgba({color},{min(abs(deviation) / 2, 1) * 0.65:.2f})"
