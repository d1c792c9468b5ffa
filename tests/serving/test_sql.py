"""Exported SQL, run in DuckDB. tests/ml and tests/integration run the same cases elsewhere."""

from dataclasses import replace

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

from centroidal import InputError
from centroidal.serving.sql.export import MAX_SQL_FEATURES, export_sql
from tests.fits import fit_model, predict_labels, to_arrow_columns
from tests.sql_cases import CASES, SqlCase


def run_query(expression, table):
    with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as connection:
        connection.execute("SET TimeZone = 'America/New_York'")
        connection.register("rows", table)
        return [row[0] for row in connection.execute(f"SELECT {expression} FROM rows").fetchall()]


@pytest.mark.parametrize("name", CASES)
def test_labels_equal_the_model(name):
    case = CASES[name]
    assert run_query(case.get_sql("duckdb"), case.table) == case.get_expected_labels()


def test_sparse_model_reads_columns_that_training_did_not_use():
    rng = np.random.default_rng(0)
    rows = rng.random((50, 6)) * (rng.random((50, 6)) < 0.5)
    result = fit_model(sparse.csr_array(rows * [1, 1, 0, 1, 0, 1]), 3, distance_measure="cosine")
    model = result.fitted_model
    predictor = replace(
        CASES["array"].predictor, fitted_model=model, input_columns=model.feature_schema.columns
    )
    expected = [None if label < 0 else label for label in predict_labels(result, rows)]
    table = pa.table(to_arrow_columns(rows))
    assert run_query(export_sql(predictor, "duckdb"), table) == expected


def test_model_above_the_size_limit_is_refused():
    rows = np.random.default_rng(0).random((3, MAX_SQL_FEATURES + 1))
    with pytest.raises(InputError, match=r"limited to 1,024 features.* has 1,025 features"):
        SqlCase(to_arrow_columns(rows), options={"k": 2}).get_sql("spark")


def test_unknown_dialect_is_refused():
    with pytest.raises(InputError, match="one of spark, duckdb, postgres, got 'mysql'"):
        CASES["array"].get_sql("mysql")
