"""Write docs/api.md from the signatures and numpydoc docstrings of the public API.

Usage: python scripts/generate_api_reference.py
"""

import inspect
import re
from annotationlib import Format
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from textwrap import dedent
from typing import Any

import centroidal
from centroidal.ml.models import ClusterModel
from centroidal.ml.params import PARAM_DEFAULTS, ClusterParams
from centroidal.ml.summary import Summary
from centroidal.ml.tuning import KChoice
from centroidal.serving.predictor import Predictor

OUTPUT_PATH = Path(__file__).parents[1] / "docs/api.md"
DOCUMENTED_OBJECTS: list[Any] = [
    centroidal.KMeans,
    centroidal.KMedoids,
    centroidal.KMeansModel,
    centroidal.KMedoidsModel,
    ClusterModel,
    Summary,
    centroidal.choose_k,
    KChoice,
    centroidal.evaluate,
    centroidal.ClusterEvaluator,
    centroidal.load_predictor,
    Predictor,
    centroidal.InputError,
]
HEADER = """# API reference

<!-- Generated from the docstrings by scripts/generate_api_reference.py. Do not edit. -->

Import the estimators, the models, `choose_k`, `evaluate`, `ClusterEvaluator`, `load_predictor` and
`InputError` from `centroidal`. In the examples, `spark` is a `SparkSession`."""
COMMON_METHODS = """## Params and persistence

The estimators and the models have these methods, and those of `pyspark.ml.param.Params`, such as
`explainParams()`. A setter returns its object, and restores the default when it is given None.
`setParams` takes the keywords of the constructor, and leaves omitted Params unchanged."""


def render_docstring(target: Any) -> Iterator[str]:
    """Yield Markdown blocks: examples as code, and the other numpydoc sections as lists."""
    description, *parts = re.split(r"^(\w+)\n-+\n", inspect.getdoc(target) or "", flags=re.M)
    yield description.strip()
    for title, body in zip(parts[::2], parts[1::2], strict=True):
        yield f"**{title}**"
        if title == "Examples":
            yield f"```pycon\n{body.strip()}\n```"
            continue
        entries = re.findall(r"^(\S.*)\n((?: +.*\n?)+)", body, flags=re.M)
        yield "\n".join(render_entry(heading, text) for heading, text in entries)


def render_entry(heading: str, text: str) -> str:
    name, _, type_name = heading.partition(" : ")
    label = f"`{name}` ({type_name})" if type_name else name
    return f"- {label}: {' '.join(dedent(text).splitlines())}"


def render_signature(name: str, function: Any) -> str:
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [value for key, value in signature.parameters.items() if key != "self"]
    signature = signature.replace(parameters=parameters)
    if inspect.isclass(function):
        signature = signature.replace(return_annotation=inspect.Signature.empty)
    text = signature.format(max_width=96 - len(name), quote_annotation_strings=False)
    return f"```text\n{name}{text}\n```"


def render_member(owner: type, name: str) -> Iterator[str]:
    """Yield the blocks of a public method or property, and nothing for any other member."""
    member = getattr(owner, name)
    is_property = isinstance(member, property | cached_property)
    if name.startswith("_") or not (is_property or inspect.isroutine(member)):
        return
    if (member.__doc__ or "").startswith("Internal:"):
        return
    yield f"### {name}"
    if not is_property:
        yield render_signature(name, member)
    yield from render_docstring(member)


def render_object(target: Any) -> Iterator[str]:
    yield f"## {target.__name__}"
    if inspect.isfunction(target) or target in (centroidal.KMeans, centroidal.KMedoids):
        yield render_signature(target.__name__, target)
    yield from render_docstring(target)
    if inspect.isclass(target):
        for name in vars(target):
            yield from render_member(target, name)


def render_common_methods() -> Iterator[str]:
    yield COMMON_METHODS
    rows = ["| Param | Getter | Setter |", "|---|---|---|"]
    for name in PARAM_DEFAULTS:
        suffix = name[0].upper() + name[1:]
        getter, setter = (getattr(ClusterParams, verb + suffix) for verb in ("get", "set"))
        rows.append(f"| `{name}` | `{getter.__name__}()` | `{setter.__name__}(value)` |")
    yield "\n".join(rows)
    for name in ("write", "load"):
        yield from render_member(ClusterModel, name)


def render_reference() -> str:
    """Return the content of docs/api.md."""
    names = [target.__name__ for target in DOCUMENTED_OBJECTS] + ["Params and persistence"]
    contents = "\n".join(f"- [{name}](#{name.lower().replace(' ', '-')})" for name in names)
    blocks = [block for target in DOCUMENTED_OBJECTS for block in render_object(target)]
    return "\n\n".join([HEADER, contents, *blocks, *render_common_methods()]) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference())
