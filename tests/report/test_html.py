"""The content of report.html."""

import html
import re
from datetime import date

import numpy as np
import pytest
from scipy import sparse

from centroidal.data.schema import FeatureColumn
from centroidal.report.profiles import ClusterProfiles
from centroidal.report.projection import project_sample
from tests import fits
from tests.scoring import create_labeled_sample

RNG = np.random.default_rng(0)
ROWS = fits.make_blobs(RNG, 3, 60, 4)[0]
CATEGORIES = RNG.choice(["red", "green", None], 60).tolist()
SPARSE = sparse.csr_array(RNG.random((60, 5000)) * (RNG.random((60, 5000)) < 0.004))


def get_table_rows(page, name):
    """Returns the text of each table row in a section."""
    section = re.search(rf'<section id="{name}">(.*?)</section>', page, re.S)[1]
    rows = re.findall(r"<tr>(.*?)</tr>", section, re.S)
    return [" ".join(html.unescape(re.sub("<[^>]*>", " ", row)).split()) for row in rows]


def test_tables_use_input_units(report, monkeypatch):
    logical_types = {"income": "number", "since": "date", "city": "text"}
    monkeypatch.setattr(
        fits, "_describe_column", lambda name, _: FeatureColumn(name, logical_types[name])
    )
    rows = {
        "income": [20_000.0, 21_000, 22_000, 80_000, 90_000, None],
        "since": [date(2020, 1, day) for day in (1, 2, 3, 21, 23, 1)],
        "city": ["Oslo"] * 3 + ["Rome"] * 3,
    }
    page = report(rows, 2, ids=list("abcdef"), scaling="standard")
    assert get_table_rows(page, "profile") == [
        "Cluster income since city=Oslo city=Rome",
        "All rows 46,600 2020-01-10 60% 40%",
        "0 21,000 2020-01-02 100% 0%",
        "1 85,000 2020-01-22 0% 100%",
    ]
    assert "▲ city=Rome 100% vs 40%" in get_table_rows(page, "clusters")[2]
    assert get_table_rows(page, "typical")[1] == "0 b 0 21,000 2020-01-02 Oslo"
    assert {line.split()[1] for line in get_table_rows(page, "outlying")[1:3]} == {"d", "e"}
    assert get_table_rows(page, "skipped")[1] == "income 1"


def test_segments_come_first_and_diagnostics_last(report):
    sections = re.findall(r'<section id="(\w+)">', report(ROWS, 3))
    assert (sections[0], sections[-2:]) == ("clusters", ["diagnostics", "run"])


@pytest.mark.parametrize("pass_count", [1, 2])
def test_convergence_chart_needs_two_passes(report, pass_count):
    history = [
        {"pass": 1 + index, "cost": 9.0 - index, "shift": 1.0} for index in range(pass_count)
    ]
    assert ("curve-cost" in report(ROWS, 3, {"history": history})) == (pass_count > 1)


def test_outliers_come_from_all_rows_and_page_size_is_bounded(report):
    sizes = []
    for row_count in (12_000, 60_000):
        rows = np.random.default_rng(1).normal(size=(row_count, 2))
        rows[777] = 30, 0
        page = report(rows, 1, ids=np.arange(row_count), sample_size=8000)
        assert get_table_rows(page, "outlying")[1].split()[1] == "777"
        sizes.append(len(page))
    assert sizes[1] < 1.05 * sizes[0]


def test_migration_matrix_and_weights_are_shown(report):
    rows = {"x": np.repeat([0.0, 10.0], [5, 4])}
    migration = {
        "run_id": "earlier",
        "id_col": "name",
        "stayed": 5,
        "moved": 2,
        "skipped": 1,
        "arrived": 2,
        "departed": 7,
        "ambiguous": 0,
        "rows_without_id": 0,
        "truncated": False,
        "transitions": [
            {"from": 0, "to": 0, "count": 5},
            {"from": 0, "to": 1, "count": 2},
            {"from": 1, "to": None, "count": 1},
        ],
        "arrivals": [{"to": 1, "count": 2}],
        "departures": [{"from": 1, "count": 7}],
    }
    drift = fits.fit_model(rows, 2, previous=fits.fit_model(rows, 2)).drift | {
        "migration": migration
    }
    clusters = [{"id": 0, "weight": 50}, {"id": 1, "weight": 80}]
    page = report(rows, 2, run={"drift": drift, "clusters": clusters})
    assert get_table_rows(page, "migration") == [
        *("From 0 1 Skipped Departed", "0 5 2 0 0", "1 0 0 1 7", "Arrived 0 2 0 0")
    ]
    assert get_table_rows(page, "clusters")[1].startswith("0 5 50 ")
    assert "of the same rows differently" in page


def test_drift_and_dominant_column_are_shown(report):
    def create_rows(*positions):
        return {"x": np.repeat(positions, [5, 4, 3]) * 1.0, "y": np.tile([0, 0.01], 6)}

    previous = fits.fit_model(create_rows(0, 10, 20), 3)
    page = report(create_rows(1, 11, -30), 3, previous=previous, init_mode="auto")
    assert get_table_rows(page, "drift")[1:] == [
        "0 1 5 5 0",
        "1 1 4 4 0",
        "3 new \N{EN DASH} 3 \N{EN DASH}",
    ]
    assert "Retired ids: 2." in page
    assert "dominates the clustering" in page


def test_projection_is_identity_in_2d_and_preserves_planar_distances():
    result = fits.fit_model(ROWS[:, :2], 3, scaling="standard")
    projection = project_sample(create_labeled_sample(result))
    assert sorted(projection.rows.tolist()) == sorted(ROWS[:, :2].tolist())
    assert projection.centers == pytest.approx(fits.get_centers(result))

    rotated = ROWS[:, :2] @ np.linalg.qr(RNG.normal(size=(40, 2)))[0].T
    result = fits.fit_model(rotated, 3)
    projection = project_sample(create_labeled_sample(result))
    distances = np.linalg.norm(projection.rows - projection.centers[projection.labels], axis=1)
    assert distances @ distances == pytest.approx(result.cost)


def test_haversine_plots_longitude_on_x_axis():
    rows = {"lat": [50.0, 51, -30, -31], "lon": [8.0, 9, 150, 151]}
    projection = project_sample(
        create_labeled_sample(fits.fit_model(rows, 2, distance_measure="haversine"))
    )
    assert (projection.titles, projection.rows[:, 0].max()) == (("lon", "lat"), 151)


def test_medoid_profile_ignores_missing_values():
    rows = {"x": [1.0, 2, 6, None, 100, 104], "kind": list("aaaabb")}
    profile = ClusterProfiles(
        create_labeled_sample(fits.fit_model(rows, 2, "kmedoids", distance_measure="gower"))
    )
    assert profile.means == pytest.approx(np.array([[3, 1, 0], [102, 0, 1]]))


@pytest.mark.parametrize(
    ("rows", "k", "settings"),
    [
        ([7], 1, {}),
        (np.ones((5, 3)), 1, {}),
        ([0, 1, 5], 3, {"max_iter": 0}),
        (1.7e12 + np.array([0, 1, 2, 100, 101, 102]), 2, {}),
        (ROWS * 1e90, 3, {}),
        (ROWS[:, :2] * 1e-90, 3, {}),
        (ROWS[:, :2], 3, {"distance_measure": "cosine"}),
        (ROWS, 3, {"distance_measure": "mahalanobis"}),
        (ROWS > 0, 2, {"distance_measure": "tanimoto"}),
        (abs(ROWS), 3, {"distance_measure": "clark"}),
        (ROWS, 30, {"sample_size": 30, "algorithm": "kmedoids"}),
        ({"a": [1.0, None, 3, 9], "b": [None, 2.0, 2, 8]}, 2, {"missing": "impute"}),
        ({"w": CATEGORIES, "x": ROWS[:, 0]}, 3, {"algorithm": "kmedoids", "missing": "impute"}),
        ({"w": CATEGORIES}, 2, {"algorithm": "kmedoids", "distance_measure": "hamming"}),
        (SPARSE, 3, {}),
        (SPARSE, 3, {"algorithm": "kmedoids", "distance_measure": "cosine"}),
        (sparse.csr_array(ROWS[:, :2]), 3, {}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_edge_cases_render_complete_report(report, rows, k, settings):
    page = report(rows.astype(float) if getattr(rows, "dtype", 0) == "?" else rows, k, **settings)
    assert len(get_table_rows(page, "clusters")) == k + 1
    assert 'id="centers"' in page
    assert not re.search(r"\b(nan|inf|None)\b", page)
