import random

import pytest

from centroidal.spark import exchange


@pytest.mark.parametrize(
    ("partial_bytes", "partition_count", "expected"),
    [
        (1000, 2000, []),
        (1 << 20, 2000, [44]),
        (25 << 20, 4, []),
        (2 << 30, 1, []),
        (2 << 30, 2000, [250, 32, 4, 1]),
        (1000, None, [2]),
    ],
)
def test_reducers_bound_the_input_of_the_driver(partial_bytes, partition_count, expected):
    assert exchange.list_reducer_counts(partial_bytes, partition_count) == expected


def test_chunks_join_in_any_order_and_none_may_be_missing(monkeypatch):
    monkeypatch.setattr(exchange, "_CHUNK_BYTES", 7)
    items = [list(range(30)), [], list(range(50))]
    chunks = list(exchange._split_into_chunks(items))
    random.Random(0).shuffle(chunks)
    assert sorted(exchange._join_chunks(chunks)) == sorted(items)
    with pytest.raises(RuntimeError, match="executor was lost"):
        list(exchange._join_chunks(chunk for chunk in chunks if chunk.offset != 14))
