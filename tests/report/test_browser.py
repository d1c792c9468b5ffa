"""report.html in headless Chromium."""

import shutil
from dataclasses import asdict

import numpy as np
import pytest

from tests import fits
from tests.scoring import run_k_selection

FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)
HISTORY = [{"pass": 1, "cost": 9.0, "shift": 1.0}, {"pass": 2, "cost": 8.0, "shift": 0.0}]
BOXES = "all => all.map(one => one.getBoundingClientRect().toJSON())"


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=FLAGS)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a page, which must request nothing else, log nothing and fit the window's width."""

    def open_text(text):
        path, requests, messages = tmp_path / "report.html", [], []
        path.write_text(text, encoding="utf-8")
        page = browser.new_page(viewport={"width": 1200, "height": 900})
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.on("pageerror", lambda error: messages.append(error))
        page.goto(path.as_uri())
        assert (requests, messages) == ([path.as_uri()], [])
        assert page.evaluate("document.documentElement.scrollWidth") <= 1200
        return page

    return open_text


def get_visible_boxes(page, selector):
    return [box for box in page.eval_on_selector_all(selector, BOXES) if box["width"] > 0]


def test_figures_are_drawn_and_names_are_escaped(open_page, report):
    values = fits.make_blobs(np.random.default_rng(0), 3, 90)[0]
    names = ["年收入 $k$ <i>", "</text><script>x()</script>"]
    rows, choice = (
        dict(zip(names, values.T, strict=True)),
        asdict(run_k_selection(values, range(2, 7))),
    )
    run = {"choice": choice, "input": "<img src=x>"}
    page = open_page(report(rows, 3, run | {"history": HISTORY}, ids=["<b>car</b>", "=1+1"] * 45))

    assert len(get_visible_boxes(page, "[id^=rows-] use")) == 90
    assert len(get_visible_boxes(page, "#centers use, #centers > path")) == 3
    assert len(get_visible_boxes(page, "#sizes path")) == 3
    assert len(get_visible_boxes(page, "#diagnostics #curve-cost > path")) == 1
    assert len(get_visible_boxes(page, "#choice [id^=curve-] > path")) == 4
    assert set(names) <= set(page.locator("svg text").all_text_contents())
    assert set(names) <= set(page.locator("#profile th").all_text_contents())
    assert {"<b>car</b>", "=1+1"} <= set(page.locator("td").all_text_contents())
    assert page.locator("script, img, i").count() == 0


def test_many_clusters_and_columns_stay_readable(open_page, report):
    values = fits.make_blobs(np.random.default_rng(1), 200, 600, 700)[0]
    page = open_page(
        report({f"第{index}个特征": column for index, column in enumerate(values.T)}, 200)
    )

    assert page.locator("#clusters tbody tr").count() == 200
    assert page.locator("#profile thead th").count() == 13
    assert page.evaluate("document.documentElement.scrollHeight") < 4500
    rings = get_visible_boxes(page, "#centers use, #centers > path")
    positions = np.array([(ring["x"], ring["y"]) for ring in rings])
    distances = np.linalg.norm(positions[:, None] - positions, axis=2) + 1e9 * np.eye(
        len(positions)
    )
    assert len(rings) > 50
    assert distances.min() > 0.6 * rings[0]["width"]
