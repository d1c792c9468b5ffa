"""Blocks of rows: `PackedBlock` as cached between passes, and `Block` as algorithms read it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from centroidal.data.invalid_rows import InvalidRowCounts
from centroidal.data.schema import MAX_ABSOLUTE_VALUE, FeatureColumn, FeatureSchema
from centroidal.kernels.matrix import (
    Array,
    Matrix,
    as_contiguous_array,
    get_stored_values,
    is_sparse,
    stack_rows,
)

# The target size of a block. Larger cached blocks can exhaust a small JVM heap, and smaller ones
# add overhead.
BLOCK_BYTES = 1 << 20
_COALESCED_BYTES = 16 << 20  # the allocator reuses arrays of this size, without page faults

# glibc returns the freed temporary arrays of each block to the operating system, and the page
# faults of the next block then cost more than its arithmetic. Freeing one larger allocation raises
# that threshold to twice its size (M_MMAP_THRESHOLD in mallopt(3)).
np.empty(30 << 20, np.uint8)


@dataclass(frozen=True)
class Block:
    """A block of rows in memory.

    Attributes:
        values: The raw feature values, shape (row_count, feature_count).
        points: The rows on which distances are computed. The same object as `values` until a
            `Preprocessor` transforms the block.
        weights: The weight of each row.
        counts: The number of input rows that each row represents.
        ids: The values of `idCol`, if set.
        positions: The position of each row in the input. Read only for initMode "first".
    """

    values: Matrix
    points: Matrix
    weights: Array
    counts: Array
    ids: pa.Array | None = None
    positions: Array | None = None

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, row_indices: Array | slice) -> Block:
        values = self.values[row_indices]
        ids = self.ids
        if ids is not None:
            ids = ids[row_indices] if isinstance(row_indices, slice) else ids.take(row_indices)
        points = values if self.points is self.values else self.points[row_indices]
        positions = None if self.positions is None else self.positions[row_indices]
        return Block(
            values, points, self.weights[row_indices], self.counts[row_indices], ids, positions
        )

    @staticmethod
    def concatenate(blocks: Sequence[Block]) -> Block:
        """Concatenate one or more blocks in order."""
        first_block = blocks[0]
        if len(blocks) == 1:
            return first_block
        points = stack_rows([block.points for block in blocks])
        is_untransformed = all(block.points is block.values for block in blocks)
        positions = [block.positions for block in blocks if block.positions is not None]
        return Block(
            points if is_untransformed else stack_rows([block.values for block in blocks]),
            points,
            np.concatenate([block.weights for block in blocks]),
            np.concatenate([block.counts for block in blocks]),
            None if first_block.ids is None else pa.concat_arrays([block.ids for block in blocks]),
            np.concatenate(positions) if positions else None,
        )


@dataclass(frozen=True)
class PackedBlock:
    """The valid rows of one feature count, in their input precision, and counts of invalid rows.

    `checksum` covers the values and weights, and is additive over rows modulo 2**64.
    """

    values: Matrix
    weights: Array | None = None
    ids: pa.Array | None = None
    positions: Array | None = None
    invalid_rows: InvalidRowCounts = field(default_factory=InvalidRowCounts)
    invalid_weights: InvalidRowCounts = field(default_factory=InvalidRowCounts)
    checksum: int = 0

    def to_block(self) -> Block:
        """Return the rows as an untransformed `Block`, with unit weights by default."""
        ones = np.ones(self.values.shape[0])
        weights = ones if self.weights is None else self.weights
        return Block(self.values, self.values, weights, ones, self.ids, self.positions)


@dataclass(frozen=True)
class BlockPacker:
    """A `PartitionTransform` from Arrow batches to `PackedBlock`s.

    A batch has the feature columns first, then any of "weight", "id" and "position".
    """

    feature_schema: FeatureSchema
    weight_column: FeatureColumn | None = None

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[PackedBlock]:
        for batch in resize_batches(batches):
            row_groups, invalid_rows = self.feature_schema.read_arrays(
                batch.columns[: len(self.feature_schema.columns)]
            )
            weights, invalid_weights = self.read_weights(batch)
            ids = batch["id"] if "id" in batch.schema.names else None
            positions = batch["position"] if "position" in batch.schema.names else None
            for row_indices, values in row_groups or [(np.arange(0), np.empty((0, 0)))]:
                values = values if is_sparse(values) else as_contiguous_array(values, values.dtype)
                row_weights = None if weights is None else weights[row_indices]
                yield PackedBlock(
                    values,
                    row_weights,
                    None if ids is None else ids.take(row_indices),
                    None if positions is None else np.asarray(positions)[row_indices],
                    invalid_rows,
                    invalid_weights,
                    _sum_bits(get_stored_values(values)) + _sum_bits(row_weights),
                )
                invalid_rows = InvalidRowCounts()
                invalid_weights = InvalidRowCounts()

    def read_weights(self, batch: pa.RecordBatch) -> tuple[Array | None, InvalidRowCounts]:
        """Return the weights (None if unweighted), with invalid ones set to 0, and their count."""
        invalid_weights = InvalidRowCounts()
        if self.weight_column is None:
            return None, invalid_weights
        values = batch["weight"]
        weights = as_contiguous_array(
            self.weight_column.parse_values(values, self.feature_schema.null_values)
        )
        is_invalid = ~((weights >= 0) & (weights <= MAX_ABSOLUTE_VALUE))
        if is_invalid.any():
            example = values[is_invalid.argmax()].as_py()
            invalid_weights.record_invalid_values(
                self.weight_column.name,
                int(is_invalid.sum()),
                "null" if example is None else example,
            )
        return np.where(is_invalid, 0.0, weights), invalid_weights


def _sum_bits(values: Array | None) -> int:
    """Return the sum of the values' bit patterns, modulo 2**64."""
    return 0 if values is None else int(values.view(f"u{values.itemsize}").sum(dtype=np.uint64))


def coalesce_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Concatenate consecutive blocks, for passes that have a high fixed cost per block."""
    group: list[Block] = []
    group_bytes = 0
    for block in filter(len, blocks):
        block_bytes = get_stored_values(block.points).nbytes
        if group and group_bytes + block_bytes > _COALESCED_BYTES:
            yield Block.concatenate(group)
            group = []
            group_bytes = 0
        group.append(block)
        group_bytes += block_bytes
    if group:
        yield Block.concatenate(group)


def resize_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Split and concatenate `batches` into batches of about BLOCK_BYTES."""
    pending_batches: list[pa.RecordBatch] = []
    pending_bytes = 0
    for batch in batches:
        nbytes = batch.nbytes
        if nbytes >= BLOCK_BYTES // 2:
            slice_row_count = -(-len(batch) // max(1, round(nbytes / BLOCK_BYTES)))
            yield from (
                batch.slice(start, slice_row_count)
                for start in range(0, len(batch), slice_row_count)
            )
            continue
        if pending_batches and (
            pending_bytes + nbytes > BLOCK_BYTES or batch.schema != pending_batches[0].schema
        ):
            yield from _concatenate_batches(pending_batches)
            pending_batches = []
            pending_bytes = 0
        pending_batches.append(batch)
        pending_bytes += nbytes
    yield from _concatenate_batches(pending_batches) if pending_batches else ()


def _concatenate_batches(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return filter(len, pa.Table.from_batches(batches).combine_chunks().to_batches())
