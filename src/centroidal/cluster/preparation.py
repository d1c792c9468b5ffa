"""Preparing Arrow batches for training: packing, validation, sampling and scaling."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from centroidal.cluster import auto_scaling
from centroidal.cluster.algorithms import get_algorithm
from centroidal.cluster.iteration import InsufficientRowsError
from centroidal.cluster.limits import check_center_count
from centroidal.cluster.policy.constraints import (
    Constraints,
    WeightTotals,
    WeightTotalsAggregator,
    create_constraints,
)
from centroidal.cluster.policy.inliers import select_scaling_rows
from centroidal.cluster.sample_size import get_max_sample_rows
from centroidal.data.blocks import BlockPacker, PackedBlock, coalesce_blocks, resize_batches
from centroidal.data.categories import CategoryAggregator
from centroidal.data.dataset import BlockDataset, LocalDataset, VerifiedDataset
from centroidal.data.invalid_rows import InvalidRowCounts
from centroidal.data.preprocessing import Preprocessor
from centroidal.data.sampling import Sample, draw_sample, transform_sample
from centroidal.data.scaling import (
    CovarianceAggregator,
    fit_preprocessor,
    fit_scaler,
    fit_whitener,
    get_effective_method,
    impute_means,
    needs_moments,
)
from centroidal.data.schema import FeatureColumn, FeatureSchema
from centroidal.data.statistics import DatasetStatistics, FeatureStatistics, StatisticsAggregator
from centroidal.errors import InputError
from centroidal.kernels.distances import Distance
from centroidal.settings import Settings

log = logging.getLogger("centroidal")

_MIN_COALESCED_K = 1000
_QUARTILE_SAMPLE_SIZE = 100_000
_MIN_POLICY_SAMPLE_SIZE = 4000  # a smaller sample cannot tell outliers from small clusters


class NoValidRowsError(InputError):
    """The distance is undefined for every row after preprocessing."""


@dataclass(frozen=True)
class TrainingRequest:
    """The algorithm, settings and columns of a fit for one or more values of k."""

    algorithm: str  # a key of `ALGORITHMS`
    settings: Settings
    distance: Distance
    k_values: tuple[int, ...]  # ascending; they share the blocks, the sample and the passes
    columns: tuple[FeatureColumn, ...]
    weight_column: FeatureColumn | None = None
    # The fit of one group among many has a share of the resources, and a common schema.
    search_effort: float = 1.0  # multiplies the work budgets
    max_sample_rows: int | None = None  # limits the default sample
    feature_schema: FeatureSchema | None = None


@dataclass(frozen=True)
class PreparedDataset:
    """The read-only input of a solver."""

    request: TrainingRequest
    feature_schema: FeatureSchema
    preprocessor: Preprocessor
    dataset_statistics: DatasetStatistics
    feature_statistics: FeatureStatistics
    sample: Sample  # preprocessed, on the driver
    blocks: BlockDataset  # all rows, preprocessed
    scaling: str  # the resolved method, never "auto"
    weight_totals: WeightTotals | None = None  # of `blocks`, if `settings.has_policy`
    constraints: dict[int, Constraints] = field(default_factory=dict)  # by k, likewise

    def create_rng(self, *stream: int) -> np.random.Generator:
        """Return a generator determined by the seed and `stream`."""
        return np.random.default_rng([self.request.settings.seed % 2**64, *stream])


class _ScalingSource(NamedTuple):
    """The raw rows to which the scaler and the whitener are fitted."""

    packed: BlockDataset
    dataset_statistics: DatasetStatistics
    sample: Sample
    is_in_memory: bool  # whether `sample` has all of them

    def get_feature_statistics(self, preprocessor: Preprocessor) -> FeatureStatistics:
        return self.dataset_statistics.by_feature_count[preprocessor.feature_count]


@dataclass(frozen=True)
class _SizeCheckingPacker:
    """Fails at the first block that shows k x feature_count to exceed the limit."""

    packer: BlockPacker
    k: int

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[PackedBlock]:
        for packed in self.packer(batches):
            row_count, feature_count = packed.values.shape
            if isinstance(packed.values, np.ndarray) and row_count > 1:
                check_center_count(self.k, feature_count)
            yield packed


@contextmanager
def prepare_dataset(batches: BlockDataset, request: TrainingRequest) -> Iterator[PreparedDataset]:
    """Yield the prepared dataset. Its blocks stay persisted until the context exits."""
    settings = request.settings
    k = request.k_values[-1]
    schema = request.feature_schema or fit_schema(batches, request)
    packer = _SizeCheckingPacker(BlockPacker(schema, request.weight_column), k)
    with batches.map_partitions(packer).persist_blocks() as persisted:
        packed = VerifiedDataset(persisted, "fit")
        aggregator = StatisticsAggregator(settings.seed, needs_moments(settings, request.distance))
        dataset_statistics = packed.aggregate_blocks([aggregator], "read and pack")[0]
        statistics = _validate_statistics(dataset_statistics, schema, request)
        preprocessor = fit_preprocessor(schema, statistics, request.distance, settings)
        check_center_count(k, preprocessor.encoded_feature_count)
        log.info(
            "Read %s rows, %s features",
            f"{dataset_statistics.row_count:,}",
            f"{statistics.feature_count:,}",
        )
        algorithm = get_algorithm(request.algorithm)
        sample_size = algorithm.compute_sample_size(settings, k, statistics, preprocessor)
        max_sample_rows = max(request.max_sample_rows or sys.maxsize, 2 * k)
        if settings.sample_size is None:
            sample_size = min(sample_size, max_sample_rows)
        sample = draw_sample(packed, dataset_statistics, statistics, sample_size, settings.seed)
        is_in_memory = sample.is_complete and statistics.weighted_row_count == statistics.row_count
        if settings.has_size_limits and request.weight_column:  # the sample merges their weights
            is_in_memory &= len(sample.rows) == statistics.row_count
        if settings.has_constraints:
            min_size = _QUARTILE_SAMPLE_SIZE if settings.sample_size is None else 0
            min_size = max(min(min_size, max_sample_rows), _MIN_POLICY_SAMPLE_SIZE)
            sample = _enlarge_sample(
                packed, dataset_statistics, preprocessor, sample, min_size, settings.seed
            )
        if sample.is_complete and len(sample.rows) < k - settings.fixed_count:
            raise InsufficientRowsError(k, len(sample.rows) + settings.fixed_count)
        source = _ScalingSource(packed, dataset_statistics, sample, is_in_memory)
        if settings.trim and _has_fitted_statistics(request, schema):
            source = _trim_scaling_source(source, request, schema, preprocessor)
            if preprocessor.fill_values is not None:
                trimmed_statistics = source.get_feature_statistics(preprocessor)
                preprocessor = impute_means(preprocessor, schema, trimmed_statistics)
        scaling, preprocessor = _fit_scaling(source, request, schema, preprocessor)
        preprocessor = _fit_whitening(source, preprocessor)
        sample, blocks = _transform_rows(request, packed, sample, preprocessor, is_in_memory)
        dataset = PreparedDataset(
            request, schema, preprocessor, dataset_statistics, statistics, sample, blocks, scaling
        )
        yield _add_constraints(dataset, packed) if settings.has_policy else dataset


def check_skipped_rows(invalid_rows: InvalidRowCounts, row_count: int, settings: Settings) -> None:
    """Raise `InputError` if the invalid rows violate `missing` or `maxSkipped`."""
    if settings.missing == "error":
        invalid_rows.raise_if_invalid()
    if invalid_rows.skipped_row_count > settings.max_skipped * row_count:
        impute_hint = "" if settings.missing == "impute" else " set missing (--missing) to impute,"
        raise InputError(
            f"{invalid_rows.skipped_row_count:,} of {row_count:,} rows have invalid values:"
            f" {invalid_rows}."
            f" Fix or exclude those columns,{impute_hint} or raise maxSkipped (--max-skipped) from"
            f" {settings.max_skipped:g}."
        )


def fit_schema(batches: BlockDataset, request: TrainingRequest) -> FeatureSchema:
    """Return the schema, with the types and categories of text columns resolved in one pass."""
    distance = request.distance
    schema = FeatureSchema.from_settings(request.columns, request.settings, distance)
    aggregator = CategoryAggregator(BlockPacker(schema, request.weight_column), distance)
    if aggregator.columns:
        resized = batches.map_partitions(resize_batches)
        schema = aggregator.resolve_schema(
            resized.aggregate_blocks([aggregator], "read text columns")[0]
        )
    is_encoded = schema.has_categories and not distance.compares_categories
    # "auto" scales only under distances that accept every row.
    is_scaled = request.settings.scaling not in ("auto", "none")
    return schema if is_encoded or is_scaled else replace(schema, domain=distance)


def _validate_statistics(
    dataset_statistics: DatasetStatistics, schema: FeatureSchema, request: TrainingRequest
) -> FeatureStatistics:
    """Check the row counts, and return the statistics for the most frequent feature count."""
    k = request.k_values[-1]
    if dataset_statistics.row_count == 0:
        raise InputError(f"The data has 0 rows, and k={k:,} needs at least {k:,}.")
    dataset_statistics.invalid_weights.raise_if_invalid_weights()
    statistics = dataset_statistics.select_majority_feature_count(schema.label)
    check_skipped_rows(
        dataset_statistics.invalid_rows, dataset_statistics.row_count, request.settings
    )
    if statistics is None or statistics.weighted_row_count == 0:
        raise InsufficientRowsError(k, 0)
    return statistics


def _enlarge_sample(
    packed: BlockDataset,
    dataset_statistics: DatasetStatistics,
    preprocessor: Preprocessor,
    sample: Sample,
    min_size: int,
    seed: int,
) -> Sample:
    """Draw a larger sample if a small `sampleSize` would degrade the statistics."""
    statistics = dataset_statistics.by_feature_count[preprocessor.feature_count]
    size = min(min_size, get_max_sample_rows(statistics, preprocessor))
    if sample.is_complete or len(sample.rows) >= 0.9 * size:
        return sample
    return draw_sample(packed, dataset_statistics, statistics, size, seed)


def _has_fitted_statistics(request: TrainingRequest, schema: FeatureSchema) -> bool:
    """Return whether the preprocessing may depend on the values of the rows."""
    choice = auto_scaling.choose_from_settings(request.settings, request.distance, schema.is_vector)
    is_scaled = choice is None or get_effective_method(choice.method, request.distance) != "none"
    return is_scaled or request.settings.missing == "impute"


def _trim_scaling_source(
    source: _ScalingSource,
    request: TrainingRequest,
    schema: FeatureSchema,
    preprocessor: Preprocessor,
) -> _ScalingSource:
    """Return the sampled rows that trimming is expected to keep, in place of all rows."""
    settings = request.settings
    sample = select_scaling_rows(
        source.sample, schema, preprocessor, request.k_values[-1], settings.trim, settings.seed
    )
    packed = LocalDataset([PackedBlock(sample.rows.values, sample.rows.weights)])
    [statistics] = packed.aggregate_blocks(
        [StatisticsAggregator(settings.seed, needs_moments(settings, request.distance))]
    )
    return _ScalingSource(packed, statistics, replace(sample, is_complete=True), is_in_memory=True)


def _fit_scaling(
    source: _ScalingSource,
    request: TrainingRequest,
    schema: FeatureSchema,
    preprocessor: Preprocessor,
) -> tuple[str, Preprocessor]:
    """Return the resolved scaling method, and `preprocessor` with that scaling."""
    settings = request.settings
    packed, dataset_statistics, sample, _ = source
    statistics = source.get_feature_statistics(preprocessor)

    def get_sample(min_size: int) -> Sample:
        return _enlarge_sample(
            packed, dataset_statistics, preprocessor, sample, min_size, settings.seed
        )

    choice = auto_scaling.choose_from_settings(settings, request.distance, schema.is_vector)
    if choice is None:
        rng = np.random.default_rng(settings.seed % 2**64)
        pilot_sample = get_sample(auto_scaling.PILOT_ROWS)
        choice = auto_scaling.choose_from_sample(
            pilot_sample, schema, preprocessor, request.k_values, rng
        )
    log.info("Scaling: %s (%s)", *choice)
    method = get_effective_method(choice.method, request.distance)
    if method != "none":
        rows = (get_sample(_QUARTILE_SAMPLE_SIZE) if method == "robust" else sample).rows
        preprocessor = fit_scaler(
            preprocessor,
            schema,
            statistics,
            method,
            rows,
            lambda aggregator: packed.aggregate_blocks([aggregator], "scaling")[0],
        )
    return choice.method, preprocessor


def _fit_whitening(source: _ScalingSource, preprocessor: Preprocessor) -> Preprocessor:
    """Return `preprocessor` with a whitener, if its distance needs one."""
    if not preprocessor.distance.requires_whitening:
        return preprocessor
    scaled: BlockDataset = (
        LocalDataset.from_block(preprocessor.transform_block(source.sample.rows))
        if source.is_in_memory
        else source.packed.map_partitions(preprocessor.transform_blocks)
    )
    aggregator = CovarianceAggregator(preprocessor.encoded_feature_count)
    return fit_whitener(preprocessor, scaled.aggregate_blocks([aggregator], "covariance")[0])


def _transform_rows(
    request: TrainingRequest,
    packed: BlockDataset,
    sample: Sample,
    preprocessor: Preprocessor,
    is_in_memory: bool,
) -> tuple[Sample, BlockDataset]:
    """Return the sample and the blocks under `preprocessor`."""
    distance = preprocessor.distance
    settings = request.settings
    # Plain k-means does no arithmetic on the points except in kernels, which compute in float64.
    keeps_float32 = not (get_algorithm(request.algorithm).has_medoids or settings.has_policy)
    sample = transform_sample(sample, preprocessor, keeps_float32)
    if len(sample.rows) == 0:
        raise NoValidRowsError(
            f"After scaling, imputing and encoding, every row is"
            f" {distance.invalid_row_description}, for which"
            f" {distance.name} is undefined. Choose another distance or other columns."
        )
    if is_in_memory:
        return sample, LocalDataset.from_block(sample.rows)
    transform = partial(preprocessor.transform_blocks, keeps_float32=keeps_float32)
    blocks = packed.map_partitions(transform)
    if settings.k >= _MIN_COALESCED_K:
        blocks = blocks.map_partitions(coalesce_blocks)
    return sample, blocks


def _add_constraints(dataset: PreparedDataset, packed: BlockDataset) -> PreparedDataset:
    """Return `dataset` with the constraints of each k. A sweep drops a k that cannot meet them."""
    request = dataset.request
    is_weighted = request.weight_column is not None
    if is_weighted or request.distance.get_valid_mask:
        blocks = packed.map_partitions(dataset.preprocessor.transform_blocks)
        [totals] = blocks.aggregate_blocks([WeightTotalsAggregator()], "sum the weights")
    else:
        row_counts = np.array([float(dataset.feature_statistics.row_count)])
        totals = WeightTotals().add(row_counts, row_counts)
    constraints = create_constraints(request.settings, request.k_values, totals, is_weighted)
    request = replace(request, k_values=tuple(constraints))
    return replace(dataset, request=request, weight_totals=totals, constraints=constraints)
