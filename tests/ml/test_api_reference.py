"""docs/api.md is current, and the examples in the docstrings run."""

import doctest

import pytest

import centroidal
from scripts.generate_api_reference import DOCUMENTED_OBJECTS, OUTPUT_PATH, render_reference


def test_api_reference_is_current():
    assert OUTPUT_PATH.read_text() == render_reference(), "Run scripts/generate_api_reference.py"


def test_api_reference_covers_every_export():
    assert set(centroidal.__all__) <= {target.__name__ for target in DOCUMENTED_OBJECTS}


@pytest.mark.parametrize("name", [name for name in centroidal.__all__ if name != "InputError"])
def test_docstring_example_runs(spark, name):
    docstring = getattr(centroidal, name).__doc__
    example = doctest.DocTestParser().get_doctest(docstring, {"spark": spark}, name, None, None)
    results = doctest.DocTestRunner(verbose=False).run(example)
    assert results.attempted > 0
    assert results.failed == 0
