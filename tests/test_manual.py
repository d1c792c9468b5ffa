"""The manual's examples run, and its links resolve."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from centroidal.job.cli.options import create_fit_params, create_predict_params
from centroidal.settings import PARAMS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_python_examples(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [block for block in blocks if not re.search("airflow|mlflow", block)]  # not installed


@pytest.mark.parametrize(
    "page", list(filter(list_python_examples, PAGES)), ids=lambda page: page.name
)
def test_python_examples_run(spark, page, tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        (
            f"c{index}",
            rng.normal(30 + 15 * (index % 3)),
            rng.normal(4e4, 9e3),
            "ab"[index % 2],
            index % 3,
        )
        for index in range(60)
    ]
    frame = spark.createDataFrame(rows, ["customer", "age", "income", "plan", "species"])
    frame.write.parquet(f"{tmp_path}/out/runs/first/assignments")
    (tmp_path / "out/LATEST").write_text("first")
    names = {"spark": spark, "df": spark.read.parquet(f"{tmp_path}/out/runs/first/assignments")}
    for block in list_python_examples(page):
        # The JVM has its own working directory, so the examples' relative paths are made absolute.
        exec(re.sub(r'"(segments"|out/|clusters\.png)', rf'"{tmp_path}/\1', block), names)
    assert len(names) > 3


@for_each_page
def test_flags_exist(page):
    flags = [*create_fit_params(), *create_predict_params()]
    known = {name for flag in flags for name in (*flag.opts, *flag.secondary_opts)}
    commands = re.findall(
        r"(?:centroidal (?:fit|predict)|jobs/fit\.py) ([^`\n]*)",
        page.read_text().replace("\\\n", ""),
    )
    used = {
        word for line in commands for word in shlex.split(line.rstrip("\\")) if word[:2] == "--"
    }
    assert used <= known | {"--help"}


@for_each_page
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
            }


def test_every_setting_is_described():
    text = (ROOT / "docs/python.md").read_text()
    assert [name for name in PARAMS if f"`{name}`" not in text] == []
