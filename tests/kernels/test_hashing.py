import numpy as np
from scipy import sparse

from centroidal.kernels.hashing import KeySketch, hash_rows


def test_row_keys_are_unique_and_independent_of_storage():
    rows = np.array(np.meshgrid(*[[-2, -1, 0, 0.5, 1, 2, 4, np.nan]] * 4)).reshape(4, -1).T
    keys = hash_rows(rows, 1)
    assert len(set(keys)) == len(rows)
    assert np.array_equal(keys, hash_rows(sparse.csr_array(rows), 1))
    assert np.array_equal(keys, hash_rows(-(-rows).astype(np.float32), 1))
    assert np.array_equal(keys.argsort(), hash_rows(rows * 2.0**-20, 1).argsort())


def test_sketch_estimates_distinct_count_and_finds_heavy_hitters():
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.vstack([rng.random((200_000, 1)), np.full((20_000, 1), 7.0)]))
    sketch = KeySketch()
    for partition in np.array_split(rows, 7):
        other = KeySketch()
        other.add(hash_rows(partition, 0), np.ones(len(partition)))
        sketch.merge(other)
    assert 190_000 < sketch.estimate_distinct_count() < 210_000
    assert (
        sketch.get_heavy_hitter_candidates(0.01).tolist()
        == hash_rows(np.array([[7.0]]), 0).tolist()
    )
