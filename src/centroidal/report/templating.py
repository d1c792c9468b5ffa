"""The Jinja environment of the report and the notebook tables. Every value is HTML-escaped."""

from functools import cache

lazy import jinja2

from centroidal.report import formatting


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("centroidal.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=formatting.format_number,
        significant=formatting.format_significant,
        percent=formatting.format_percent,
        score=formatting.format_score,
        heatmap_color=formatting.get_heatmap_color,
    )
    environment.globals["format_k_selection"] = formatting.format_k_selection
    return environment


def load_template(name: str) -> jinja2.Template:
    return _create_environment().get_template(name)
