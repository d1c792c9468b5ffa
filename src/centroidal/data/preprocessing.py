"""The transformation from raw feature values to points, and its inverse."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from centroidal.data.blocks import Block, PackedBlock
from centroidal.kernels import pairwise
from centroidal.kernels.distances import Distance
from centroidal.kernels.matrix import (
    Array,
    Matrix,
    as_contiguous_array,
    broadcast_by_column,
    get_stored_values,
    replace_stored_values,
    to_dense,
)

_CHUNK_VALUES = 1 << 19  # encoded values per chunk


def apply_signed_log(values: Array) -> Array:
    """Return sign(x) log(1 + |x|)."""
    logarithms: Array = np.copysign(np.log1p(np.abs(values, dtype=np.float64)), values)
    return logarithms


@dataclass(frozen=True)
class Preprocessor:
    """A fitted transformation: encode (impute, one-hot encode), scale, map to points, whiten.

    Attributes:
        distance: The distance whose `to_points` is applied.
        feature_count: The number of raw features.
        is_sparse_input: Whether the training rows were sparse.
        used_columns: If the points stay sparse, the raw columns that were nonzero in training. One
            extra column follows them, with the norm of a row's values in all other columns.
            Distances depend on those values only through that norm.
        fill_values: The replacement for NaN, per raw (or used) column.
        category_counts: Per raw column, the number of one-hot columns, or -1 if numeric.
        log_mask: The encoded columns to which `apply_signed_log` is applied before scaling.
        shift: Subtracted from the encoded columns.
        scale: Divides the encoded columns after the shift.
        whitener: The whitening matrix, shape (encoded_feature_count, rank).
    """

    distance: Distance
    feature_count: int
    is_sparse_input: bool = False
    used_columns: Array | None = None
    fill_values: Array | None = None
    category_counts: Array | None = None
    log_mask: Array | None = None
    shift: Array | None = None
    scale: Array | None = None
    whitener: Array | None = None

    def __getstate__(self) -> dict[str, object]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def is_equivalent(self, other: Preprocessor) -> bool:
        """Return whether all fields equal those of `other`."""
        state = self.__getstate__()
        other_state = other.__getstate__()
        return all(
            np.array_equal(np.array(state[name]), np.array(other_state[name])) for name in state
        )

    @property
    def keeps_sparsity(self) -> bool:
        """Whether the points are sparse."""
        return self.used_columns is not None

    @property
    def encoded_feature_count(self) -> int:
        """The number of columns after encoding."""
        if self.used_columns is not None:
            return len(self.used_columns) + 1
        return (
            self.feature_count
            if self.category_counts is None
            else int(np.abs(self.category_counts).sum())
        )

    def transform_blocks(
        self, packed_blocks: Iterable[PackedBlock], keeps_float32: bool = False
    ) -> Iterator[Block]:
        """Yield transformed blocks, omitting invalid rows and other feature counts."""
        for packed in packed_blocks:
            if packed.values.shape[1] == self.feature_count:
                block = packed.to_block()
                chunks = self.split_into_chunks(len(block))
                for chunk in chunks:
                    rows = block if len(chunks) == 1 else block[chunk]
                    yield self.transform_block(rows, keeps_float32)

    def split_into_chunks(self, row_count: int) -> list[slice]:
        """Split `row_count` rows into slices whose encoded size is bounded."""
        chunk_size = max(
            1,
            row_count
            if self.keeps_sparsity
            else _CHUNK_VALUES // max(self.encoded_feature_count, 1),
        )
        return [slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)]

    def transform_block(self, block: Block, keeps_float32: bool = False) -> Block:
        """Return `block` with its points, without the rows on which the distance is undefined."""
        points, valid_indices = self.transform_rows(block.values, keeps_float32)
        block = replace(block, points=points)
        return block if valid_indices is None else block[valid_indices]

    def transform_rows(
        self, values: Matrix, keeps_float32: bool = False
    ) -> tuple[Matrix, Array | None]:
        """Return the points of all rows, and the valid rows' indices (None if all are valid).

        The points are float64, unless `keeps_float32` is set and they equal float32 `values`.
        Center indexes and sums give the same result for both types.
        """
        if keeps_float32 and self._is_identity:
            return to_dense(values, keeps_float32), None
        rows = self._apply_scaling(self.encode_rows(values))
        is_valid = self.distance.get_valid_mask(rows) if self.distance.get_valid_mask else None
        points = self._apply_whitening(self.distance.to_points(rows))
        return points, None if is_valid is None or is_valid.all() else np.flatnonzero(is_valid)

    def transform_centers(self, encoded: Matrix) -> Array:
        """Convert centers in input units, shape (k, encoded_feature_count), to points."""
        rows = self._apply_scaling(to_dense(encoded))
        # An inexact center is already a mean of points: its fractions must not be binarized.
        is_mean = self.distance.center_type == "inexact"
        return to_dense(self._apply_whitening(rows if is_mean else self.distance.to_points(rows)))

    def inverse_transform(self, centers: Array) -> Matrix:
        """Return k-means centers in input units. One-hot columns hold category fractions."""
        if self.whitener is not None:
            centers = centers @ self._inverse_whitener
        rows = self.distance.to_rows(centers)
        rows = rows if self.scale is None else rows * self.scale
        rows = rows if self.shift is None else rows + self.shift
        if self.log_mask is not None:
            rows = np.where(self.log_mask, np.copysign(np.expm1(np.abs(rows)), rows), rows)
        if self.used_columns is None:
            return rows
        compact_rows = sparse.csr_array(rows[:, :-1])
        csr_arrays = (
            compact_rows.data,
            self.used_columns[compact_rows.indices],
            compact_rows.indptr,
        )
        return sparse.csr_array(csr_arrays, shape=(len(rows), self.feature_count))

    def compute_sort_keys(self, centers: Matrix, values: Matrix | None = None) -> Matrix:
        """Return the rows by which centers sort to break ties: in input units, unless sparse."""
        if self.keeps_sparsity:
            return centers
        return self.inverse_transform(centers) if values is None else values

    def encode_rows(self, values: Matrix) -> Matrix:
        """Return raw `values` imputed and one-hot encoded, shape (n, encoded_feature_count)."""
        rows = to_dense(values) if self.used_columns is None else self._compact_columns(values)
        if self.fill_values is not None:
            stored_values = get_stored_values(rows)
            rows = replace_stored_values(
                rows,
                np.where(
                    np.isnan(stored_values),
                    broadcast_by_column(rows, self.fill_values),
                    stored_values,
                ),
            )
        if self.category_counts is None:
            return rows
        encoded = np.zeros((len(rows), self.encoded_feature_count))
        column_offsets = np.cumsum(np.abs(self.category_counts)) - np.abs(self.category_counts)
        is_numeric = self.category_counts < 0
        encoded[:, column_offsets[is_numeric]] = rows[:, is_numeric]
        for column in np.flatnonzero(~is_numeric):
            known_rows = np.flatnonzero(rows[:, column] >= 0)
            encoded[known_rows, column_offsets[column] + rows[known_rows, column].astype(int)] = 1.0
        return encoded

    def _compact_columns(self, values: Matrix) -> Matrix:
        """Keep the used columns, and append the norm of the values in all others."""
        values = sparse.csr_array(values)
        residual_column = self.encoded_feature_count - 1
        columns = residual_column - self._offsets_from_end[values.indices]
        data = as_contiguous_array(values.data)
        shape = (values.shape[0], residual_column + 1)
        is_unused = columns == residual_column
        if not is_unused.any():
            return sparse.csr_array((data, columns, values.indptr), shape=shape)
        data = np.where(is_unused, np.nan_to_num(data) ** 2, data)
        rows = sparse.csr_array((data, columns, values.indptr.copy()), shape=shape)
        rows.sum_duplicates()
        np.sqrt(rows.data, out=rows.data, where=rows.indices == residual_column)
        return rows

    def _apply_scaling(self, rows: Matrix) -> Matrix:
        if self.scale is None:
            return rows
        stored_values = get_stored_values(rows)
        if self.log_mask is not None:
            stored_values = np.where(
                broadcast_by_column(rows, self.log_mask),
                apply_signed_log(stored_values),
                stored_values,
            )
        stored_values = stored_values if self.shift is None else stored_values - self.shift
        return replace_stored_values(rows, stored_values / broadcast_by_column(rows, self.scale))

    def _apply_whitening(self, rows: Matrix) -> Matrix:
        if self.whitener is None:
            return rows
        # Not BLAS, whose rounding depends on the position of a row in its block.
        points = np.empty((len(rows), self.whitener.shape[1]))
        pairwise.sum_products(
            as_contiguous_array(rows),
            as_contiguous_array(self.whitener[None]),
            np.zeros(len(rows), "i4"),
            points,
        )
        return points

    @cached_property
    def _is_identity(self) -> bool:
        steps = (self.used_columns, self.fill_values, self.category_counts, self.scale)
        return self.distance.name == "euclidean" and all(step is None for step in steps)

    @cached_property
    def _inverse_whitener(self) -> Array:
        assert self.whitener is not None
        return np.linalg.pinv(self.whitener)

    @cached_property
    def _offsets_from_end(self) -> Array:
        """Per raw column, its offset from the residual column.

        It is 0 for unused columns, so that untouched pages of the array take no memory.
        """
        assert self.used_columns is not None
        offsets = np.zeros(self.feature_count, np.int32)
        offsets[self.used_columns] = np.arange(len(self.used_columns), 0, -1)
        return offsets
