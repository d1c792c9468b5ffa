"""`load_predictor`, and the forms of rows that a predictor accepts."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from pyarrow import fs
from scipy import sparse

from centroidal import InputError, load_predictor
from centroidal.serving.predictor import Predictor
from centroidal.settings import Settings
from tests.fits import fit_grouped_model, fit_model, make_blobs, predict_labels

TESTS_DIRECTORY = Path(__file__).parents[1]
RUNS = TESTS_DIRECTORY / "job/saved"
OUTPUTS = sorted(RUNS.glob("version-*"))
COLUMNS = {"x": [0.0, 1.0, 2.0, 10.0], "y": [0.0, 0.0, 0.0, 10.0]}
QUERIES = {"y": [9.0, 1.0, None], "unused": ["a", "b", "c"], "x": [9.0, 1.0, 1.0]}


def create_predictor(rows=COLUMNS, k=2, **options):
    model = fit_model(rows, k, **options).fitted_model
    input_cols = list(rows) if isinstance(rows, dict) else None
    return Predictor(model, Settings(input_cols=input_cols, **options))


@pytest.mark.parametrize("output", OUTPUTS, ids=lambda path: path.name)
@pytest.mark.parametrize("subdirectory", ["", "runs/first", "runs/first/model"])
def test_output_run_and_model_give_the_saved_assignments(output, subdirectory):
    assignments = pq.read_table(output / "runs/first/assignments")
    result = load_predictor(output / subdirectory).transform(assignments)
    assert result["cluster"] == assignments["cluster"]
    assert result["distance"].to_pylist() == pytest.approx(assignments["distance"].to_pylist())


def test_prediction_needs_neither_java_nor_pyspark():
    script = (
        "import sys, centroidal, pyarrow.csv;"
        " predictor = centroidal.load_predictor(sys.argv[1]);"
        " print(predictor.predict(pyarrow.csv.read_csv(sys.argv[2])).tolist());"
        " assert predictor.toSql('postgres');"
        " assert not [name for name in sys.modules if name.startswith(('pyspark', 'py4j'))]"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, RUNS / "version-2", RUNS / "customers.csv"],
        env={"PYTHONPATH": str(TESTS_DIRECTORY.parent / "src"), "HOME": str(Path.home())},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    expected = pq.read_table(RUNS / "version-2/runs/first/assignments")["cluster"]
    assert json.loads(result.stdout) == expected.to_pylist()


def test_explicit_file_system_and_file_uri():
    rows = pyarrow.csv.read_csv(RUNS / "customers.csv")
    file_system = fs.SubTreeFileSystem(str(RUNS), fs.LocalFileSystem())
    expected = load_predictor(f"file://{RUNS}/version-2").transform(rows)
    assert load_predictor("version-2", file_system).transform(rows) == expected


def test_missing_and_corrupt_models_are_errors(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        load_predictor(tmp_path / "absent")
    with pytest.raises(InputError, match="There is no saved model"):
        load_predictor(tmp_path)
    output = shutil.copytree(RUNS / "version-2", tmp_path / "out")
    [file] = output.glob("runs/first/model/data/*/*.parquet")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    with pytest.raises(InputError, match=r"part-00000\.parquet is corrupt"):
        load_predictor(output)
    (output / "LATEST").unlink()
    with pytest.raises(InputError, match="has no LATEST"):
        load_predictor(output)


@pytest.mark.parametrize(
    "rows",
    [
        QUERIES,
        pd.DataFrame(QUERIES, index=[7, 5, 3]),
        pd.DataFrame(QUERIES).astype({"x": "category", "y": "Int64"}),
        pa.table(QUERIES),
        pa.record_batch(QUERIES),
        pa.concat_tables([pa.table(QUERIES)[:1], pa.table(QUERIES)[1:]]),
        pa.table(QUERIES).to_pylist(),
        [{"X": "9", "y": 9}, {"X": 1, "y": "1"}, {"X": 1}],
        [[9, 9], [1, 1], [1, None]],
        np.array([[9, 9], [1, 1], [1, np.nan]]),
        np.array([[9, 9], [1, 1], [1, np.inf]], np.float32, order="F"),
        np.array([["9", "9"], ["1", "1"], ["1", "?"]]),
        np.array([(9, 9), (1, 1), (np.nan, 1)], [("y", float), ("x", float)]),
    ],
    ids=lambda rows: type(rows).__name__,
)
def test_forms_of_rows(rows):
    predictor = create_predictor()
    assert predictor.predict(rows).tolist() == [1, 0, -1]
    assert predictor.transform(rows).to_pydict() == {
        "cluster": [1, 0, None],
        "distance": [pytest.approx(2**0.5), 1.0, None],
    }


@pytest.mark.parametrize(
    "rows",
    [
        np.array([[9, 9], [1, 0]]),
        sparse.coo_array([[9.0, 9.0], [1.0, 0.0]]),
        [[9, 9], [1, 0]],
        [{"features": np.array([9.0, 9.0])}, {"features": [1, 0]}],
        pd.DataFrame({"features": [np.array([9.0, 9.0]), np.array([1.0, 0.0])]}),
        pd.Series([[9, 9], [1, 0]]),
        pa.table({"features": pa.array([[9, 9], [1, 0]], pa.list_(pa.float32(), 2))}),
    ],
    ids=lambda rows: type(rows).__name__,
)
def test_forms_of_vectors(rows):
    predictor = create_predictor(np.column_stack(list(COLUMNS.values())))
    assert predictor.predict(rows).tolist() == [1, 0]


@pytest.mark.parametrize("rows", [[], np.empty((0, 2)), pa.table(QUERIES)[:0]])
def test_no_rows(rows):
    assert create_predictor().transform(rows).to_pydict() == {"cluster": [], "distance": []}
    assert create_predictor().predict(rows).shape == (0,)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.zeros((2, 3)), r"2 features, and the array has shape \(2, 3\)"),
        (np.zeros(2), r"Pass a 2-D array .* shape \(2,\)"),
        ([1, 2], "Pass a 2-D array or a list of rows with the values of 'x', 'y'"),
        ([{"x": 1}], "There is no column 'y'"),
        ({"x": 1, "y": 2}, "Put a single row in a list"),
        ({"x": [1], "y": [[2]]}, "'y' must be scalar"),
        ("x,y", "got a str"),
    ],
)
def test_malformed_rows_are_errors(rows, message):
    with pytest.raises(InputError, match=message):
        create_predictor().predict(rows)


def test_missing_error_raises():
    with pytest.raises(InputError, match="1 in 'y'"):
        create_predictor(missing="error").predict(QUERIES)


def test_struct_fields():
    predictor = create_predictor({"p.x": [0.0, 1.0, 10.0]})
    rows = [{"p": {"x": 9.0}}, {"p": None}]
    for form in (rows, pa.Table.from_pylist(rows), pd.DataFrame(rows)):
        assert predictor.predict(form).tolist() == [1, -1]


def test_many_chunks_keep_their_order_after_pickling():
    rows, _ = make_blobs(np.random.default_rng(0), 5, 40_000, 32)
    result = fit_model(rows[:500], 5, init_mode="k-means++")
    predictor = pickle.loads(pickle.dumps(Predictor(result.fitted_model, Settings())))
    rows[[20_000, 30_000], 3] = np.nan
    np.testing.assert_array_equal(predictor.predict(rows), predict_labels(result, rows))


def test_groups_with_outliers_and_neighbors():
    options = {"outlier_col": "far", "contamination": 0.0, "neighbors_col": "near"}
    model = fit_grouped_model(
        {"x": [0, 2, 0, 20]}, np.array([1, 1, 2, 2]), 1, **options
    ).fitted_model
    predictor = Predictor(model, Settings(input_cols=["x"], **options))
    assert predictor.inputColumns == ["x", "g"]
    result = predictor.transform(pd.DataFrame({"x": [5, 5, 5], "g": [1.0, 2.0, None]}))
    assert result.select(["cluster", "distance", "far"]).to_pydict() == {
        "cluster": [0, 0, None],
        "distance": [4, 5, None],
        "far": [True, False, None],
    }
    assert result["near"][1].as_py() == [{"cluster": 0, "distance": 5}]
