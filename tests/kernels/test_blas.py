from contextlib import ExitStack

from threadpoolctl import threadpool_info, threadpool_limits

from centroidal.kernels.blas import limit_blas_threads


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_thread_count_is_restored_when_last_overlapping_context_exits():
    with threadpool_limits(2, "blas"):
        with ExitStack() as first, ExitStack() as second:
            first.enter_context(limit_blas_threads())
            second.enter_context(limit_blas_threads())
            first.close()
            assert get_blas_thread_counts() == {1}
        assert get_blas_thread_counts() == {2}
