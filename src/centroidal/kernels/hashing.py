"""Seeded 64-bit row hashes (keys), and a mergeable sketch of their distribution."""

import numpy as np

from centroidal.kernels.matrix import Array, Matrix, as_contiguous_array, flatten_matrix
from centroidal.kernels.runtime import compile_inline_kernel, compile_kernel

_EXPONENT_MASK = np.uint64(0x7FF << 52)
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_NAN_HASH = np.uint64(0xD6E8FEB86659FD93)


@compile_inline_kernel
def _mix_bits(z: np.uint64) -> np.uint64:
    z = (z ^ (z >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(32))


@compile_kernel
def _hash_rows(
    bits: Array, indptr: Array, indices: Array | None, seed: np.uint64, out: Array
) -> None:
    salt = _mix_bits(seed + _GOLDEN_GAMMA)
    zero = np.uint64(0)
    for i in range(len(out)):
        start = np.uint64(indptr[i])
        total = salt
        first_exponent = zero
        value_count = indptr[i + 1] - indptr[i]
        for offset in range(value_count):
            exponent = bits[start + np.uint64(offset)] & _EXPONENT_MASK
            if zero < exponent < _EXPONENT_MASK:
                first_exponent = exponent
                break
        for offset in range(value_count):
            index = start + np.uint64(offset)
            value = bits[index]
            column = np.uint64(offset) if indices is None else np.uint64(indices[index])
            term = _NAN_HASH if value & _EXPONENT_MASK == _EXPONENT_MASK else value - first_exponent
            total += (
                zero
                if value << np.uint64(1) == zero
                else _mix_bits(term + salt + column * _GOLDEN_GAMMA)
            )
        out[i] = (_mix_bits(total) << np.uint64(11)) | (first_exponent >> np.uint64(52))


def hash_rows(values: Matrix, seed: int) -> Array:
    """Return a uniform 64-bit key per row. Equal rows have equal keys, whether dense or sparse.

    Exponents are hashed relative to the row's first nonzero finite value, whose exponent fills the
    lowest 11 bits of the key. Scaling a table by a power of two therefore preserves the order of
    the keys, and thus the sample.
    """
    data, indptr, indices = flatten_matrix(values)
    keys = np.empty(values.shape[0], np.uint64)
    _hash_rows(data.view(np.uint64), indptr, indices, np.uint64(seed % 2**64), keys)
    return keys


_BUCKET_COUNT = 1 << 14
_SMALLEST_KEY_COUNT = 2048  # estimates the distinct count to about 2%
# Above 1/2, so that the majority vote finds a dominant key for any row order, and irrational, so
# that no ratio of counts equals it.
_DOMINANCE_RATIO = (5**0.5 - 1) / 2


@compile_inline_kernel
def _get_bucket(key: np.uint64, table: int) -> np.uint64:
    return (key >> np.uint64(11 + 14 * table)) % np.uint64(_BUCKET_COUNT)


@compile_kernel
def _update_majority_vote(
    keys: Array, weights: Array, table: int, candidates: Array, margins: Array
) -> None:
    """Run the weighted Boyer-Moore majority vote in each bucket."""
    for i in range(len(keys)):
        bucket = _get_bucket(keys[i], table)
        margin = margins[bucket] + (weights[i] if candidates[bucket] == keys[i] else -weights[i])
        candidates[bucket] = keys[i] if margin < 0 else candidates[bucket]
        margins[bucket] = abs(margin)


@compile_kernel
def _add_bucket_weights(keys: Array, weights: Array, bucket_weights: Array) -> None:
    for i in range(len(keys)):
        for table in range(2):
            bucket_weights[table, _get_bucket(keys[i], table)] += weights[i]


@compile_kernel
def _get_minimum_bucket_weights(keys: Array, bucket_weights: Array) -> Array:
    """Return the count-min upper bound on the weight of each key."""
    out = np.empty(len(keys))
    for i in range(len(keys)):
        out[i] = min(
            bucket_weights[0, _get_bucket(keys[i], 0)], bucket_weights[1, _get_bucket(keys[i], 1)]
        )
    return out


class KeySketch:
    """A fixed-size sketch of row keys: the distinct count (k minimum values) and heavy hitters."""

    def __init__(self) -> None:
        self._smallest_keys = np.empty(0, np.uint64)
        # Two hash tables, so that a bucket collision rarely hides a heavy hitter.
        self._candidates = np.zeros((2, _BUCKET_COUNT), np.uint64)
        self._margins = np.zeros((2, _BUCKET_COUNT))
        self._bucket_weights = np.zeros((2, _BUCKET_COUNT))

    def add(self, keys: Array, weights: Array) -> None:
        """Accumulate `keys` with their `weights`, both of shape (row_count,)."""
        self._update_smallest_keys(keys)
        for table in range(2):
            _update_majority_vote(
                keys,
                as_contiguous_array(weights),
                table,
                self._candidates[table],
                self._margins[table],
            )
        _add_bucket_weights(keys, as_contiguous_array(weights), self._bucket_weights)

    def merge(self, other: KeySketch) -> None:
        """Accumulate the keys of `other` in place."""
        self._update_smallest_keys(other._smallest_keys)
        self._bucket_weights += other._bucket_weights
        for table in range(2):
            other_votes = other._candidates[table], other._margins[table]
            _update_majority_vote(
                *other_votes, table, self._candidates[table], self._margins[table]
            )

    def _update_smallest_keys(self, keys: Array) -> None:
        if len(self._smallest_keys) == _SMALLEST_KEY_COUNT:
            keys = keys[keys < self._smallest_keys[-1]]
        if len(keys):
            keys = np.sort(np.concatenate([self._smallest_keys, keys]))
            self._smallest_keys = keys[np.append(True, keys[1:] != keys[:-1])][:_SMALLEST_KEY_COUNT]

    def estimate_distinct_count(self) -> float:
        """Return the estimated number of distinct keys, which is exact for small counts."""
        if len(self._smallest_keys) < _SMALLEST_KEY_COUNT:
            return len(self._smallest_keys)
        return (_SMALLEST_KEY_COUNT - 1) * 2.0**64 / float(self._smallest_keys[-1])

    def get_heavy_hitter_candidates(self, fraction: float) -> Array:
        """Return a sorted superset of the keys that `identify_heavy_hitters` accepts."""
        is_candidate = (self._margins > 0.2 * self._bucket_weights) & (
            self._bucket_weights > self._compute_weight_threshold(fraction)
        )
        return np.unique(self._candidates[is_candidate])

    def identify_heavy_hitters(self, keys: Array, weights: Array, fraction: float) -> Array:
        """Return a mask of the keys that exceed `fraction` of all weight and dominate a bucket."""
        bucket_weights = _get_minimum_bucket_weights(keys, self._bucket_weights)
        is_heavy: Array = weights > np.maximum(
            _DOMINANCE_RATIO * bucket_weights, self._compute_weight_threshold(fraction)
        )
        return is_heavy

    def _compute_weight_threshold(self, fraction: float) -> float:
        # The factor avoids exact ties.
        return float(self._bucket_weights[0].sum()) * fraction * (1 + 1e-9)
