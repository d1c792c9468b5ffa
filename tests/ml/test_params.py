"""The explicit signatures, accessors and docstrings agree with `centroidal.settings`."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from centroidal import InputError, KMeans, KMeansModel, KMedoids
from centroidal.ml.params import PARAM_DEFAULTS, get_settings
from centroidal.settings import PARAMS, Settings

ROOT = Path(__file__).parents[2]


def get_explicit_params(stage):
    return {param.name: stage.getOrDefault(param) for param in stage.params if stage.isSet(param)}


@pytest.mark.parametrize("function", [KMeans, KMedoids, KMeansModel().setParams])
def test_signature_has_every_setting_as_a_typed_keyword(function):
    parameters = inspect.signature(function).parameters
    assert list(parameters) == list(PARAM_DEFAULTS)
    assert PARAMS.keys() <= parameters.keys()
    for parameter in parameters.values():
        assert parameter.kind is parameter.KEYWORD_ONLY
        assert parameter.annotation is not parameter.empty


@pytest.mark.parametrize("name", PARAM_DEFAULTS)
def test_keyword_and_accessors_affect_only_their_param(name):
    suffix = name[0].upper() + name[1:]
    assert get_explicit_params(KMeans(**{name: "value"})) == {name: "value"}
    estimator = KMeans()
    getter = getattr(estimator, f"get{suffix}")
    setter = getattr(estimator, f"set{suffix}")
    assert setter("value") is estimator
    assert get_explicit_params(estimator) == {name: "value"}
    assert getter() == "value"
    setter(None)
    assert get_explicit_params(estimator) == {}
    assert getter() == PARAM_DEFAULTS[name]


@pytest.mark.parametrize("estimator_class", [KMeans, KMedoids])
def test_docstring_has_every_param_with_its_default_and_choices(estimator_class):
    docstring = inspect.getdoc(estimator_class)
    entries = re.findall(r"^(\w+) : (.*)\n((?: +.*\n)+)", docstring, re.MULTILINE)
    assert [name for name, _, _ in entries] == list(PARAM_DEFAULTS)
    for name, type_and_default, description in entries:
        default = type_and_default.partition(", default ")[2] or "None"
        assert ast.literal_eval(default) == PARAM_DEFAULTS[name], name
        for choice in PARAMS[name].choices if name in PARAMS else ():
            assert f'"{choice}"' in description, name


def test_defaults_come_from_the_settings_and_are_not_set():
    assert get_settings(KMeans()) == Settings()
    assert get_explicit_params(KMeans(k=None)) == {}
    assert get_explicit_params(KMeans(k=2)) == {"k": 2}


def test_set_params_keeps_omitted_params_and_resets_none():
    estimator = KMeans(k=3, seed=7).setParams(seed=None, tol=0.5)
    assert get_explicit_params(estimator) == {"k": 3, "tol": 0.5}


def test_values_are_validated_on_use():
    estimator = KMeans(maxIter="many")
    with pytest.raises(InputError, match="maxIter"):
        get_settings(estimator)


def test_unknown_keyword_is_rejected():
    with pytest.raises(TypeError, match="maxIters"):
        KMeans(maxIters=5)


@pytest.mark.slow
def test_mypy_rejects_misspelled_names(tmp_path):
    statements = [
        "import centroidal",
        "from centroidal import KMeans, KMeansModel, KMedoids, choose_k",
        "from pyspark.sql import DataFrame",
        "df: DataFrame",
        "KMeans(k=3, inputCols=['x']).setMaxIter(5).fit(df).summary.trainingCost",
        "choose_k(KMedoids(), df).model.medoidIds",
        "KMeans(maxIters=5)  # call-arg",
        "KMeans().setParams(maxIters=5)  # call-arg",
        "KMeans(k='3')  # arg-type",
        "KMeans().setMaxIters(5)  # attr-defined",
        "KMeans().fit(df).clusterCentres()  # attr-defined",
        "KMeansModel.load('path').medoidIds  # attr-defined",
        "centroidal.KMean  # attr-defined",
    ]
    script = tmp_path / "usage.py"
    script.write_text("\n".join(statements))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(script)]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    expected = [
        (str(line_number), statement.partition("# ")[2])
        for line_number, statement in enumerate(statements, 1)
        if "# " in statement
    ]
    errors = re.findall(r"usage\.py:(\d+): error: .*\[([\w-]+)\]$", output, re.MULTILINE)
    assert errors == expected, output
