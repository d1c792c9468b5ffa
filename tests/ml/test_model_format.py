"""The saved fixtures are golden files: decoding and encoding one must reproduce it."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from centroidal import InputError, load_predictor
from centroidal.ml.grouped_summary import GroupedSummary
from centroidal.ml.summary import Summary
from centroidal.serialization.model_format import decode_model, encode_model

TESTS_DIRECTORY = Path(__file__).parents[1]
MODEL_DIRECTORIES = sorted(
    [*TESTS_DIRECTORY.glob("ml/saved/*"), *TESTS_DIRECTORY.glob("job/saved/*/runs/*/model")]
)


def get_fixture_id(directory):
    return str(directory.relative_to(TESTS_DIRECTORY))


def read_model(directory):
    metadata = json.loads((directory / "metadata/part-00000").read_text())
    [path] = directory.glob("data/*/*.parquet")
    return metadata["clustering"], pq.ParquetFile(path).read()


@pytest.mark.parametrize("directory", MODEL_DIRECTORIES, ids=get_fixture_id)
def test_fixture_round_trips(directory):
    expected, expected_table = read_model(directory)
    description, table = encode_model(decode_model(expected, expected_table))
    added_in_version_2 = {"date_order": "", "naive_is_utc": False}
    expected["columns"] = [added_in_version_2 | column for column in expected["columns"]]
    assert json.loads(json.dumps(description)) == expected
    assert repr(table.to_pylist()) == repr(expected_table.to_pylist())  # NaN equals NaN as text


@pytest.mark.parametrize("directory", MODEL_DIRECTORIES, ids=get_fixture_id)
def test_summary_round_trips(directory):
    saved = json.loads((directory / "metadata/part-00000").read_text())["summary"]
    added_in_version_2 = {"clusterWeights": None, "trainingWeight": None}
    added_in_version_3 = {"trimmedWeight": 0.0, "outlierCounts": None}
    summary_class = GroupedSummary if "groups" in saved else Summary
    assert (
        summary_class.from_dict(saved).to_dict() == added_in_version_2 | added_in_version_3 | saved
    )


def test_version_3_constraints_predict_the_same():
    """Fitted on 0 to 4, 10, 13 and 1000, with a center fixed at 0, sizeMax=4 and trim=0.125."""
    predictor = load_predictor(TESTS_DIRECTORY / "ml/saved/v3-constraints")
    result = predictor.transform([[3], [4], [500]]).to_pydict()
    assert result["cluster"] == [0, 1, 1]
    assert result["outlier"] == [False, False, True]
    assert result["near"][1] == [{"cluster": 0, "distance": 4}, {"cluster": 1, "distance": 5}]


def test_version_3_groups_predict_the_same():
    """The medoids are 1 and 10 in the group 1, 5 in the group 2, and 7 and 9 in the null group."""
    predictor = load_predictor(TESTS_DIRECTORY / "ml/saved/v3-groups")
    result = predictor.transform([{"g": group, "p": {"x": 9}} for group in (1, 2, 3, None)])
    assert result.to_pydict() == {
        "cluster": [1, 0, None, 1],
        "distance": [1, 4, None, 0],
        "outlier": [False, True, None, False],
    }
    assert "`p`.`x`" in predictor.toSql()


def test_unknown_array_is_an_error():
    description, table = read_model(TESTS_DIRECTORY / "ml/saved/v2-kmeans")
    description["shapes"]["rotation"] = [0]
    with pytest.raises(InputError, match="unknown arrays"):
        decode_model(description, table)
