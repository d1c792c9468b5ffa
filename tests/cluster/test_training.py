"""Results that must not depend on missing values, recomputed blocks or the BLAS kernel."""

import logging
import os
import platform
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from centroidal import InputError
from centroidal.cluster.preparation import prepare_dataset
from centroidal.cluster.training import fit_prepared
from centroidal.data.dataset import LocalDataset
from tests.fits import create_training_input, fit_model, get_centers, make_blobs, to_arrow_columns


@pytest.mark.parametrize("sample_size", [None, 100])
def test_gower_medoids_are_complete_rows(sample_size):
    rng = np.random.default_rng(0)
    matrix = make_blobs(rng, 3, 1000, 6, spread=4)[0]
    matrix[:10, 1:] = np.nan
    options = {"distance_measure": "gower", "sample_size": sample_size}
    result = fit_model(matrix, 3, "kmedoids", **options)
    assert not np.isnan(get_centers(result)).any()
    incomplete = fit_model(np.vstack([matrix[:10], [[np.nan] + [0] * 5]]), 3, "kmedoids", **options)
    assert not np.isnan(
        get_centers(fit_model(matrix, 3, "kmedoids", previous=incomplete, **options))
    ).any()


@pytest.mark.parametrize("change", ["more rows", "fewer rows", "other values"])
def test_input_that_changes_between_passes_is_an_error(monkeypatch, change):
    matrix = make_blobs(np.random.default_rng(0), 3, 500)[0]
    changed = {
        "more rows": np.vstack([matrix, matrix]),
        "fewer rows": matrix[:400],
        "other values": matrix + 1,
    }[change]
    aggregate_blocks = LocalDataset.aggregate_blocks

    def aggregate_changed_input(self, aggregators, label=""):
        if label.startswith("pass"):
            self = LocalDataset(pa.table(to_arrow_columns(changed)).to_batches(), self.transform)
        return aggregate_blocks(self, aggregators, label)

    monkeypatch.setattr(LocalDataset, "persist_blocks", lambda self: nullcontext(self))
    monkeypatch.setattr(LocalDataset, "aggregate_blocks", aggregate_changed_input)
    with pytest.raises(InputError, match="input changed during the fit"):
        fit_model(matrix, 3, sample_size=50)


def test_log_names_the_run_of_each_pass(caplog):
    matrix = make_blobs(np.random.default_rng(0), 3, 200)[0]
    previous = fit_model(matrix, 3)
    with caplog.at_level(logging.INFO, "centroidal"):
        fit_model(matrix, 3, previous=previous)
    passes = [message for message in caplog.messages if message.startswith("Pass")]
    assert "warm start" in passes[0]
    assert "cold start" in passes[-1]
    assert "Kept the warm start for k=3" in caplog.text


def print_centers():
    for seed in range(3):
        matrix = np.random.default_rng(seed).integers(0, 2, (1500, 40)) * 0.3
        print(fit_model(matrix, 12).fitted_model.centers.tolist())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the core types are x86's")
def test_model_does_not_depend_on_the_blas_kernel():
    program = "from tests.cluster.test_training import print_centers; print_centers()"
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program],
            env=os.environ | {"OPENBLAS_CORETYPE": core_type},
            cwd=Path(__file__).parents[2],
        )
        for core_type in ("Nehalem", "Haswell")
    }
    assert len(outputs) == 1


@pytest.mark.parametrize("algorithm", ["kmeans", "kmedoids"])
def test_prepared_dataset_can_be_fitted_twice(algorithm):
    rows = np.random.default_rng(0).normal(size=(20_003, 2))
    rows[-3:] += 1e6  # outliers that the sample omits, so that the solver extends it
    batches, request = create_training_input(rows, [2], algorithm, sample_size=100)
    with prepare_dataset(batches, request) as dataset:
        [first] = fit_prepared(dataset)
        [second] = fit_prepared(dataset)
    assert first.fitted_model.sizes.tolist() == [20_000, 3]
    assert np.array_equal(get_centers(first), get_centers(second))
    assert first.history == second.history
    assert np.array_equal(
        first.evaluation_sample.rows.weights, second.evaluation_sample.rows.weights
    )
