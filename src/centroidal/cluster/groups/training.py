"""Fitting one model per group with the ordinary training code."""

import logging
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from centroidal.cluster import warm_start
from centroidal.cluster.auto_scaling import choose_from_settings
from centroidal.cluster.diagnostics import format_skipped_rows_warning
from centroidal.cluster.groups.drift import combine_drifts
from centroidal.cluster.groups.model import GroupedModel, get_auto_scaling, shift_ids
from centroidal.cluster.groups.partitioning import (
    MAX_SHARED_GROUP_COUNT,
    GroupCounter,
    GroupedDataset,
    Shuffler,
)
from centroidal.cluster.iteration import InsufficientRowsError
from centroidal.cluster.limits import MAX_CENTER_VALUES
from centroidal.cluster.model import FittedModel
from centroidal.cluster.preparation import (
    NoValidRowsError,
    TrainingRequest,
    check_skipped_rows,
    fit_schema,
    prepare_dataset,
)
from centroidal.cluster.training import FitResult, fit_prepared
from centroidal.data.dataset import BlockDataset
from centroidal.data.groups import GroupColumn, GroupKey
from centroidal.data.invalid_rows import InvalidRowCounts
from centroidal.data.vectors import extract_matrices
from centroidal.errors import InputError
from centroidal.kernels.matrix import get_stored_values

log = logging.getLogger("centroidal")

_TOTAL_SEARCH_EFFORT = 4.0  # that all groups share, in units of an ungrouped fit's search
_MIN_SEARCH_EFFORT = 0.02
_LARGE_GROUP_SAMPLE_BYTES = 256 << 20  # on the driver, for all groups that share their passes
# The driver keeps a sample of each group for its scores. These limits are for all groups together.
_EVALUATION_ROW_COUNT = 200_000
_EVALUATION_VALUE_COUNT = 1 << 23
_MIN_EVALUATION_ROW_COUNT = 16  # per group


@dataclass(frozen=True)
class GroupedFitResult:
    """A grouped model and the record of its training. `results` is in the order of its keys."""

    fitted_model: GroupedModel
    results: list[FitResult]
    row_count: int
    invalid_rows: InvalidRowCounts
    warnings: list[str]
    timings: dict[str, float]  # seconds
    drift: dict[str, Any] | None

    @property
    def scaling(self) -> str:
        """The scaling of all groups, or "auto" if that resolved to different methods."""
        methods = {result.scaling for result in self.results}
        return methods.pop() if len(methods) == 1 else "auto"


def fit_groups(
    batches: BlockDataset,
    shuffler: Shuffler,
    request: TrainingRequest,
    group_column: GroupColumn,
    previous_model: GroupedModel | None = None,
) -> GroupedFitResult:
    """Fit a model to each group of `batches`, whose "group" column holds `group_column`.

    A group of `previous_model` provides the warm start and the cluster ids of the same group.
    """
    if previous_model:  # fail on mismatched features before reading the data
        warm_start.match_feature_indices(previous_model.feature_schema, request.columns)
    start_time = time.perf_counter()
    dataset = _count_groups(batches, shuffler, request, group_column)
    schema = fit_schema(batches, request)
    load_seconds = time.perf_counter() - start_time
    fitter = _create_fitter(
        dataset, replace(request, feature_schema=schema), group_column, previous_model
    )
    results = {
        key: result
        for key, result in zip(
            dataset.keys, dataset.map_groups(fitter, "fit the groups"), strict=True
        )
        if result is not None
    }
    row_counts = dataset.counts.row_counts
    if any(result.row_count != row_counts[key] for key, result in results.items()):
        raise dataset.create_changed_input_error()
    invalid_rows = _count_invalid_rows(results, row_counts, group_column)
    check_skipped_rows(invalid_rows, row_counts.total(), request.settings)
    if not results:
        raise InsufficientRowsError(1, 0)
    retired_next_ids = previous_model.get_next_ids() if previous_model else {}
    model = GroupedModel(
        group_column,
        schema,
        tuple(results),
        tuple(replace(result.fitted_model, feature_schema=schema) for result in results.values()),
        {key: next_id for key, next_id in retired_next_ids.items() if key not in results},
    )
    group_results = [
        replace(result, fitted_model=group_model)
        for result, group_model in zip(results.values(), model.models, strict=True)
    ]
    drifts = [result.drift for result in group_results]
    return GroupedFitResult(
        model,
        group_results,
        row_counts.total(),
        invalid_rows,
        list(_generate_warnings(model, group_results, invalid_rows, row_counts, request)),
        {"load": load_seconds, "cluster": time.perf_counter() - start_time - load_seconds},
        combine_drifts(model, drifts, previous_model) if previous_model else None,
    )


def get_evaluation_row_count(group_count: int, feature_count: int) -> int:
    """Return how many rows of each group the driver may keep for the scores."""
    row_count = min(_EVALUATION_ROW_COUNT, _EVALUATION_VALUE_COUNT // feature_count)
    return max(_MIN_EVALUATION_ROW_COUNT, row_count // group_count)


def _count_groups(
    batches: BlockDataset, shuffler: Shuffler, request: TrainingRequest, group_column: GroupColumn
) -> GroupedDataset:
    """Find the groups in one pass, and check the size of the model."""
    counter = GroupCounter(group_column)
    counts = batches.aggregate_blocks([counter], "count the groups")[0]
    counter.check_group_count(counts)
    if not counts.row_counts:
        raise InputError("The data has 0 rows, so there are no groups to fit.")
    lengths = counts.vector_lengths
    feature_count = max(lengths, key=lambda length: (lengths[length], length), default=0)
    if len(lengths) > 1:  # all groups have the most frequent length
        batches = batches.map_partitions(partial(_invalidate_other_lengths, feature_count))
    keys = group_column.sort_keys(counts.row_counts)
    k = request.k_values[-1]
    value_count = sum(
        min(k, row_count) * counts.byte_counts[key] // (8 * row_count)
        for key, row_count in counts.row_counts.items()
    )
    if value_count > MAX_CENTER_VALUES:
        raise InputError(
            f"{len(keys):,} groups with k={k:,} need about {value_count:,} values for their"
            f" centers, above the limit of {MAX_CENTER_VALUES:,}. Lower k, or use fewer groups or"
            " features."
        )
    dataset = GroupedDataset(batches, shuffler, keys, counts)
    log.info(
        "Read %s rows in %s groups, of which %s are too large for one task",
        f"{counts.row_counts.total():,}",
        f"{len(keys):,}",
        f"{len(dataset.list_large_groups()):,}",
    )
    return dataset


def _invalidate_other_lengths(
    feature_count: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Replace each vector whose length is not `feature_count` with null."""
    for batch in batches:
        is_invalid = np.ones(len(batch), bool)
        for row_indices, values in extract_matrices(batch[0]):
            is_invalid[row_indices] = values.shape[1] != feature_count
        vectors = batch[0].take(pa.array(np.arange(len(batch)), mask=is_invalid))
        yield batch.set_column(0, batch.schema.names[0], vectors)


@dataclass(frozen=True)
class _GroupPlan:
    """What the fit of one group needs besides the shared request."""

    name: str
    search_effort: float
    max_sample_rows: int | None
    previous_model: FittedModel | None
    first_id: int  # nonzero for a group that returns after an absence


@dataclass(frozen=True)
class _GroupFitter:
    """The `GroupFunction` of a fit. Its result is None for a group with no usable row."""

    request: TrainingRequest
    plans: Sequence[_GroupPlan]

    def __call__(self, index: int, batches: BlockDataset) -> FitResult | None:
        plan = self.plans[index]
        request = self._create_request(plan)
        while request.k_values[0] > 0:
            try:
                with prepare_dataset(batches, request) as dataset:
                    [result] = fit_prepared(dataset, plan.previous_model)
                return self._reduce_result(result, plan)
            except NoValidRowsError:
                break
            except InsufficientRowsError as error:
                k = min(error.distinct_count, request.k_values[0] - 1)
                if k < request.settings.fixed_count:
                    break
                settings = replace(request.settings, k=k, initial_centers=None)
                if settings.scaling == "auto" and request.settings.initial_centers is not None:
                    settings = replace(settings, scaling="none")
                request = replace(request, settings=settings, k_values=(k,))
            except InputError as error:
                raise InputError(f"In the group {plan.name}: {error}") from None
        return None

    def _create_request(self, plan: _GroupPlan) -> TrainingRequest:
        settings = replace(self.request.settings, max_skipped=1.0)  # it limits all groups together
        previous_model = plan.previous_model
        is_vector = self.request.columns[0].logical_type == "vector"
        if previous_model and not choose_from_settings(settings, self.request.distance, is_vector):
            settings = replace(settings, scaling=get_auto_scaling(previous_model))
        return replace(
            self.request,
            settings=settings,
            search_effort=plan.search_effort,
            max_sample_rows=plan.max_sample_rows,
        )

    def _reduce_result(self, result: FitResult, plan: _GroupPlan) -> FitResult:
        """Return `result` with its final ids, and without the rows that the driver cannot hold."""
        sample = result.evaluation_sample
        stored_value_count = get_stored_values(sample.rows.values).size
        row_count = get_evaluation_row_count(
            len(self.plans), max(1, stored_value_count // len(sample))
        )
        return replace(
            result,
            fitted_model=shift_ids(result.fitted_model, plan.first_id),
            evaluation_sample=sample.draw_priority_sample(row_count),
            cluster_statistics=replace(result.cluster_statistics, farthest_rows=None),
        )


def _create_fitter(
    dataset: GroupedDataset,
    request: TrainingRequest,
    group_column: GroupColumn,
    previous_model: GroupedModel | None,
) -> _GroupFitter:
    """Divide the search effort by the groups' rows, and the driver's memory equally."""
    counts = dataset.counts
    total_row_count = counts.row_counts.total()
    large_groups = set(dataset.list_large_groups())
    sample_bytes = _LARGE_GROUP_SAMPLE_BYTES // np.clip(
        len(large_groups), 1, MAX_SHARED_GROUP_COUNT
    )
    plans = []
    for index, key in enumerate(dataset.keys):
        row_count = counts.row_counts[key]
        share = max(row_count / total_row_count, 1 / len(dataset.keys))
        max_sample_rows = int(sample_bytes * row_count / counts.byte_counts[key])
        plans.append(
            _GroupPlan(
                group_column.describe_group(key),
                min(1.0, max(_MIN_SEARCH_EFFORT, _TOTAL_SEARCH_EFFORT * share)),
                max_sample_rows if index in large_groups else None,
                previous_model.get_model(key) if previous_model else None,
                previous_model.retired_next_ids.get(key, 0) if previous_model else 0,
            )
        )
    return _GroupFitter(request, plans)


def _count_invalid_rows(
    results: dict[GroupKey, FitResult], row_counts: Counter[GroupKey], group_column: GroupColumn
) -> InvalidRowCounts:
    invalid_rows = InvalidRowCounts()
    for result in results.values():
        invalid_rows.merge(result.invalid_rows)
    for key in group_column.sort_keys(row_counts.keys() - results.keys()):
        example = f"the group {group_column.describe_group(key)}, which has no usable row"
        invalid_rows.record_invalid_values(group_column.name, row_counts[key], example)
        invalid_rows.skipped_row_count += row_counts[key]
    return invalid_rows


def _generate_warnings(
    model: GroupedModel,
    results: Sequence[FitResult],
    invalid_rows: InvalidRowCounts,
    row_counts: Counter[GroupKey],
    request: TrainingRequest,
) -> Iterator[str]:
    """Yield one warning of each kind, with the number of groups that it concerns."""
    if invalid_rows.skipped_row_count:
        yield format_skipped_rows_warning(invalid_rows, row_counts.total())
    k = request.k_values[-1]
    warnings_by_kind: dict[str, list[tuple[GroupKey, str]]] = {}
    for key, result in zip(model.keys, results, strict=True):
        warnings = result.warnings[1:] if result.invalid_rows.skipped_row_count else result.warnings
        if len(result.center_order) < k:
            warning = f"Fewer than k={k:,} distinct rows, so each of them is a cluster."
            warnings = [warning, *warnings]
        for warning in warnings:
            kind = re.sub(r"'.*'|[\d.,]+", "", warning)
            warnings_by_kind.setdefault(kind, []).append((key, warning))
    for occurrences in warnings_by_kind.values():
        key, warning = occurrences[0]
        yield (
            f"In {len(occurrences):,} of {len(results):,} groups, such as"
            f" {model.group_column.describe_group(key)}: {warning}"
        )
