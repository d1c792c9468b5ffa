"""Reports of fits without Spark."""

import pytest

from centroidal.report.html import render_report
from tests import fits
from tests.scoring import compute_scores, create_labeled_sample


@pytest.fixture
def report():
    def render(rows, k, run=None, **settings):
        result = fits.fit_model(rows, k, **{"init_mode": "k-means++", **settings})
        model = result.fitted_model
        summary = {
            "run_id": "first",
            "input": "rows.csv",
            "where": None,
            "algorithm": model.algorithm,
            "distance": model.preprocessor.distance.name,
            "k": k,
            "features": [column.name for column in model.feature_schema.columns],
            "left_out": {},
            "rows": result.row_count,
            "skipped_rows": result.invalid_rows.skipped_row_count,
            "skipped_by_column": dict(result.invalid_rows.counts),
            "cost": result.cost,
            "iterations": len(result.history),
            "converged": result.converged,
            "history": result.history,
            "scores": compute_scores(result),
            "choice": None,
            "drift": result.drift,
            "notes": result.warnings,
            "failed_gates": [],
            "settings": {"scaling": "none", "seed": 0, "id_col": "name", "label_col": None},
        }
        return render_report(summary | (run or {}), create_labeled_sample(result))

    return render
