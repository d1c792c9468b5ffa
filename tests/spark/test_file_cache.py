"""The file cache gives complete results when tasks cannot reach their files, and cleans up."""

import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from centroidal.data.blocks import BlockPacker
from centroidal.data.schema import FeatureColumn, FeatureSchema
from centroidal.data.statistics import StatisticsAggregator
from centroidal.spark import readers, shared_values
from centroidal.spark.execution import plan_frame_execution

ROW_COUNT = 1000


@contextmanager
def open_cached_blocks(spark):
    """Yield the plan, the cached blocks after one pass, and their files."""
    frame = spark.range(ROW_COUNT, numPartitions=2).selectExpr("double(id) AS x")
    plan = plan_frame_execution(frame, 1, None, in_order=True)
    packer = BlockPacker(FeatureSchema((FeatureColumn("x", "number"),)))
    with plan.open_batches() as batches, batches.map_partitions(packer).persist_blocks() as blocks:
        assert_complete_pass(blocks)
        files = [file for path in blocks.cache.directories for file in Path(path).iterdir()]
        assert len(files) == 2
        yield plan, blocks, files


def assert_complete_pass(blocks):
    [statistics] = blocks.aggregate_blocks([StatisticsAggregator(0, True)], "test")
    mean, _ = statistics.by_feature_count[1].moments.compute_mean_and_variance()
    assert (statistics.row_count, mean.tolist()) == (ROW_COUNT, [499.5])


@pytest.fixture(autouse=True)
def disable_driver_collect(monkeypatch):
    monkeypatch.setattr(readers, "MAX_COLLECTED_BYTES", 0)


@pytest.mark.short
def test_missed_partition_is_retried_and_counted_once(spark, monkeypatch):
    with open_cached_blocks(spark) as (plan, blocks, files):
        hidden_file = files[0].rename(files[0].with_suffix(".hidden"))
        dataset_class = type(blocks.cache.files)
        aggregate_blocks = dataset_class.aggregate_blocks
        retried_partitions = []

        def restore_file_before_retry(dataset, aggregators, label):
            if aggregators[0].partitions is not None:
                retried_partitions.append(aggregators[0].partitions)
                hidden_file.rename(files[0])
            return aggregate_blocks(dataset, aggregators, label)

        monkeypatch.setattr(dataset_class, "aggregate_blocks", restore_file_before_retry)
        assert_complete_pass(blocks)
    assert [len(partitions) for partitions in retried_partitions] == [1]
    assert plan.describe()["cache"] == "spill_files"
    assert not any(file.parent.exists() for file in files)


@pytest.mark.short
def test_spark_cache_takes_over_from_a_lost_file(spark):
    with open_cached_blocks(spark) as (plan, blocks, files):
        files[0].unlink()
        assert_complete_pass(blocks)
        assert_complete_pass(blocks)
    assert plan.describe()["cache"] in ("rdd", "dataframe")
    assert not any(file.parent.exists() for file in files)


@pytest.mark.short
def test_shuffle_reads_sparks_cache_after_a_file_is_lost(spark):
    with open_cached_blocks(spark) as (plan, blocks, files):
        files[0].unlink()
        pairs = blocks.map_partitions(lambda items: ((7, len(item.values)) for item in items))
        task = partial(lambda key, counts: sum(counts))
        task.input_bytes = task.nbytes = 0
        assert pairs.reduce_by_key(task, "test") == {7: ROW_COUNT}
    assert plan.describe()["cache"] in ("rdd", "dataframe")


@pytest.mark.short
def test_large_shared_values_leave_the_blocks_cached(spark, monkeypatch):
    monkeypatch.setattr(shared_values, "MAX_INLINE_BYTES", 0)
    with open_cached_blocks(spark) as (_, blocks, files):
        assert_complete_pass(blocks)
        assert sum(len(os.listdir(path)) for path in blocks.cache.directories) == len(files)


def test_tasks_delete_files_that_the_driver_cannot_reach(spark):
    with open_cached_blocks(spark) as (_, blocks, files):
        blocks.cache.directories = {os.devnull}
    assert not any(file.parent.exists() for file in files)


@pytest.mark.parametrize("is_first_job", [False, True])
def test_files_are_deleted_after_a_failed_job(spark, is_first_job):
    with open_cached_blocks(spark) as (_, blocks, files):
        with pytest.raises(Exception, match="TypeError"):
            assert_complete_pass(blocks.map_partitions(float))
        blocks.cache.is_materialized = not is_first_job
    assert not any(file.parent.exists() for file in files)
