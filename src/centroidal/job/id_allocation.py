"""Allocation of cluster ids that an output directory has never used."""

import logging
import random
import time
from contextlib import suppress

from pyspark.sql import SparkSession

from centroidal.errors import InputError
from centroidal.job.inputs import open_model
from centroidal.job.run_store.attempts import Attempt
from centroidal.job.run_store.runs import RunStore
from centroidal.ml.models import ClusterModel

log = logging.getLogger(__name__)

_MAX_BACKOFF_SECONDS = 0.5


class IdAllocator:
    """Reserves cluster ids for one attempt, and renumbers fitted models to match."""

    def __init__(self, spark: SparkSession, attempt: Attempt, store: RunStore) -> None:
        self._attempt = attempt
        self._store = store
        self._min_id = 0
        if (
            not store.id_counter.is_initialized()
            and (latest_run := store.find_latest_run()) is not None
        ):
            # Without a counter, only the model accounts for the ids of pruned runs.
            with suppress(InputError):  # --fresh is the remedy for a corrupt model
                self._min_id = open_model(spark, str(latest_run.directory)).model.nextId

    def get_next_id(self) -> int:
        """Return the lowest id above all used and reserved ids."""
        return max(self._store.get_next_cluster_id(), self._min_id)

    def reserve_new_ids(self, start: int, model: ClusterModel) -> ClusterModel | None:
        """Reserve a warm-started model's ids from `start` on. Return None on a conflict."""
        return model if self._attempt.reserve_cluster_ids(start, model.nextId) else None

    def number_from_zero(self, model: ClusterModel) -> ClusterModel:
        """Keep the ids from 0, and make later clusters continue above all used ids."""
        model = model.withNextId(self.get_next_id())
        self._attempt.reserve_cluster_ids(None, model.nextId)
        return model

    def number_from_next_id(self, model: ClusterModel) -> ClusterModel:
        """Return `model` with its ids shifted above all used ids. Retries on a conflict."""
        while True:
            offset = self.get_next_id()
            if self._attempt.reserve_cluster_ids(offset, offset + model.nextId):
                break
            time.sleep(random.uniform(0, _MAX_BACKOFF_SECONDS))
        if offset:
            log.info(
                "Cluster ids start at %s, since this output directory has used the lower ids.",
                offset,
            )
        return model.withIdOffset(offset)
