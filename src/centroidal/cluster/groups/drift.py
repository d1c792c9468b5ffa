"""The drift of a grouped model, combined from the drift of each group."""

from collections.abc import Sequence
from typing import Any

from centroidal.cluster.groups.model import GroupedModel


def combine_drifts(
    model: GroupedModel, drifts: Sequence[dict[str, Any] | None], previous_model: GroupedModel
) -> dict[str, Any]:
    """Return the drift of `model`, given that of each of its groups, or None for a new group.

    Every row of a new group counts as reassigned, because `previous_model` gives it no cluster.
    """
    combined: dict[str, Any] = {"clusters": [], "new_ids": [], "retired_ids": []}
    combined |= {"new_groups": [], "retired_groups": []}
    reassigned_count = 0.0
    for key, group_model, drift in zip(model.keys, model.models, drifts, strict=True):
        group = model.group_column.to_json_value(key)
        if drift is None:
            combined["new_groups"].append(group)
            drift = _describe_new_group(group_model.ids.tolist(), group_model.sizes.tolist())
        combined["clusters"] += [{"group": group} | cluster for cluster in drift["clusters"]]
        for name in ("new_ids", "retired_ids"):
            combined[name] += [{"group": group, "id": cluster_id} for cluster_id in drift[name]]
        reassigned_count += drift["reassigned"] * int(group_model.sizes.sum())
    for key, group_model in zip(previous_model.keys, previous_model.models, strict=True):
        if model.get_model(key) is None:
            group = previous_model.group_column.to_json_value(key)
            combined["retired_groups"].append(group)
            combined["retired_ids"] += [
                {"group": group, "id": cluster_id} for cluster_id in group_model.ids.tolist()
            ]
    row_count = sum(int(group_model.sizes.sum()) for group_model in model.models)
    return combined | {
        "reassigned": reassigned_count / row_count,
        "kept_warm_start": all(drift and drift["kept_warm_start"] for drift in drifts),
    }


def _describe_new_group(ids: list[int], sizes: list[int]) -> dict[str, Any]:
    clusters = [
        {"id": cluster_id, "move": None, "size": size, "previous_size": None, "size_change": None}
        for cluster_id, size in zip(ids, sizes, strict=True)
    ]
    return {"clusters": clusters, "new_ids": ids, "retired_ids": [], "reassigned": 1.0}
