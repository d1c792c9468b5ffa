"""SQL that preprocesses raw values and selects their cluster, as `FittedModel` does.

The operations are in the order of the kernels, so that rounding and ties are the same.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from centroidal.cluster.model import FittedModel
from centroidal.data.preprocessing import Preprocessor
from centroidal.kernels import pairwise
from centroidal.kernels.distances import EARTH_RADIUS_KM
from centroidal.kernels.matrix import to_dense
from centroidal.serving.sql.dialects import Body, Dialect

# The term of each kernel, for a point's value `a` and a center's value `b`.
_TERMS: dict[pairwise.PairKernel, str] = {
    pairwise.sum_squared_differences: "({a} - {b}) * ({a} - {b})",
    pairwise.sum_absolute_differences: "abs({a} - {b})",
    pairwise.sum_relative_squared_differences: (
        "coalesce(({a} - {b}) / nullif({a} + {b}, 0)"
        " * (({a} - {b}) / nullif({a} + {b}, 0)), {zero})"
    ),
    pairwise.sum_unions: "({a} * {a} + {b} * {b} - {a} * {b})",
    pairwise.count_mismatches: "CASE WHEN {a} = {b} THEN {zero} ELSE {one} END",
    pairwise.sum_capped_differences: (
        "CASE WHEN {a} IS NULL THEN {zero} ELSE least(abs({a} - {b}), {one}) END"
    ),
    pairwise.count_shared_features: "CASE WHEN {a} IS NULL THEN {zero} ELSE {one} END",
}
# `Distance.from_reduced`, where it is not the identity.
_FROM_REDUCED = {
    **dict.fromkeys(("euclidean", "mahalanobis", "clark"), "sqrt({reduced})"),
    **dict.fromkeys(("cosine", "pearson"), "{reduced} / 2"),
    "haversine": "{diameter} * asin(least(sqrt({reduced}) / 2, 1))",
}


def assign_cluster(sql: Dialect, model: FittedModel, values: Sequence[str]) -> str:
    """Return the cluster id for references to the raw `values`, or null if the row is invalid."""
    preprocessor = model.preprocessor

    def whiten_points(points: list[str]) -> str:
        if preprocessor.whitener is None:
            return _select_center(sql, model, points)
        whitened = [
            sql.add_terms(
                [f"{a} * {sql.format_number(b)}" for a, b in zip(points, column, strict=True)]
            )
            for column in preprocessor.whitener.T
        ]
        return sql.bind_values(whitened, lambda names: _select_center(sql, model, names))

    def convert_rows(rows: list[str]) -> str:
        convert = _POINT_CONVERTERS.get(preprocessor.distance.name)
        return convert(sql, rows, whiten_points) if convert else whiten_points(rows)

    rows = _scale_rows(sql, preprocessor, _encode_rows(sql, preprocessor, values))
    return convert_rows(rows) if rows == list(values) else sql.bind_values(rows, convert_rows)


def _encode_rows(sql: Dialect, preprocessor: Preprocessor, values: Sequence[str]) -> list[str]:
    rows = list(values)
    zero, one = sql.format_number(0), sql.format_number(1)
    if preprocessor.used_columns is not None:
        unused = np.setdiff1d(np.arange(len(values)), preprocessor.used_columns).tolist()
        squares = [f"coalesce({values[index]} * {values[index]}, {zero})" for index in unused]
        rows = [values[index] for index in preprocessor.used_columns]
        rows.append(f"sqrt({sql.add_terms(squares)})")
    if preprocessor.fill_values is not None:
        pairs = zip(rows, preprocessor.fill_values, strict=True)
        rows = [f"coalesce({value}, {sql.format_number(fill)})" for value, fill in pairs]
    if preprocessor.category_counts is None:
        return rows
    encoded = []
    for value, category_count in zip(rows, preprocessor.category_counts, strict=True):
        indicators = [
            f"CASE WHEN {value} = {code} THEN {one} ELSE {zero} END"
            for code in range(category_count)
        ]
        encoded += [value] if category_count < 0 else indicators
    return encoded


def _scale_rows(sql: Dialect, preprocessor: Preprocessor, rows: list[str]) -> list[str]:
    if preprocessor.scale is None:
        return rows
    scaled = []
    for index, value in enumerate(rows):
        if preprocessor.log_mask is not None and preprocessor.log_mask[index]:
            value = f"sign({value}) * {_compute_log1p(f'abs({value})')}"
        if preprocessor.shift is not None:
            value = f"({value} - {sql.format_number(preprocessor.shift[index])})"
        scaled.append(f"{value} / {sql.format_number(preprocessor.scale[index])}")
    return scaled


def _compute_log1p(value: str) -> str:
    """Return log(1 + value), corrected for the rounding of the sum (Goldberg 1991)."""
    return f"coalesce(ln(1 + {value}) * ({value} / nullif((1 + {value}) - 1, 0)), {value})"


def _select_center(sql: Dialect, model: FittedModel, points: Sequence[str]) -> str:
    distance = model.preprocessor.distance
    constants = {"zero": sql.format_number(0), "one": sql.format_number(1)}

    def add_terms(kernel: pairwise.PairKernel, center: Sequence[float]) -> str:
        return sql.add_terms(
            [
                _TERMS[kernel].format(a=a, b=sql.format_number(b), **constants)
                for a, b in zip(points, center, strict=True)
                if not math.isnan(b)  # a medoid's missing value under gower
            ]
        )

    order = model.center_index.order
    assert order is not None
    scores = []
    for index, center in zip(order, to_dense(model.centers[order]).tolist(), strict=True):
        score = add_terms(distance.numerator, center)
        if distance.denominator is not None:
            default = sql.format_number(distance.zero_denominator_value)
            denominator = add_terms(distance.denominator, center)
            score = f"coalesce({score} / nullif({denominator}, 0), {default})"
        if model.offsets is not None:
            if not model.is_cost_squared:
                score = _FROM_REDUCED.get(distance.name, "{reduced}").format(
                    reduced=score, diameter=sql.format_number(2 * EARTH_RADIUS_KM)
                )
            score = f"{score} + {sql.format_number(model.offsets[index])}"
        scores.append(score)
    return sql.select_lowest(scores, model.ids[order].tolist())


def _add_pairwise(sql: Dialect, terms: Sequence[str]) -> str:
    """Return the sum in the order of NumPy's pairwise summation."""
    if len(terms) < 8:
        return sql.add_terms(terms)
    if len(terms) > 128:
        middle = len(terms) // 2 // 8 * 8
        return f"({_add_pairwise(sql, terms[:middle])} + {_add_pairwise(sql, terms[middle:])})"
    end = len(terms) // 8 * 8
    sums = [sql.add_terms(terms[lane:end:8]) for lane in range(8)]
    while len(sums) > 1:
        sums = [f"({left} + {right})" for left, right in zip(sums[::2], sums[1::2], strict=True)]
    return sql.add_terms([*sums, *terms[end:]])


def _reduce_values(function: str, values: Sequence[str]) -> str:
    return f"{function}({', '.join(values)})" if len(values) > 1 else values[0]


def _normalize_rows(sql: Dialect, rows: list[str], body: Body) -> str:
    def divide_by_norm(values: list[str]) -> str:
        norm = (
            f"greatest(sqrt({_add_pairwise(sql, [f'{value} * {value}' for value in values])}), 1)"
        )
        return sql.bind_value(
            norm, lambda name: sql.bind_values([f"{value} / {name}" for value in values], body)
        )

    def divide_by_magnitude(magnitude: str) -> str:
        values = [f"{value} / {magnitude}" for value in rows]
        return f"CASE WHEN {magnitude} > 0 THEN {sql.bind_values(values, divide_by_norm)} END"

    magnitudes = [f"abs({value})" for value in rows]
    return sql.bind_value(_reduce_values("greatest", magnitudes), divide_by_magnitude)


def _center_and_normalize_rows(sql: Dialect, rows: list[str], body: Body) -> str:
    cluster = sql.bind_value(
        f"{_add_pairwise(sql, rows)} / {len(rows)}",
        lambda mean: sql.bind_values(
            [f"{value} - {mean}" for value in rows],
            lambda centered: _normalize_rows(sql, centered, body),
        ),
    )
    is_nonconstant = f"{_reduce_values('greatest', rows)} > {_reduce_values('least', rows)}"
    return f"CASE WHEN {is_nonconstant} THEN {cluster} END"


def _convert_to_unit_vectors(sql: Dialect, rows: list[str], body: Body) -> str:
    def compute_sine(degrees: str) -> str:
        return f"CASE WHEN abs({degrees}) IN (180, 360) THEN 0 ELSE sin(radians({degrees})) END"

    def compute_cosine(degrees: str) -> str:
        return f"CASE WHEN abs({degrees}) IN (90, 270) THEN 0 ELSE cos(radians({degrees})) END"

    latitude, longitude = rows
    points = [
        f"{compute_cosine(latitude)} * {compute_cosine(longitude)}",
        f"{compute_cosine(latitude)} * {compute_sine(longitude)}",
        compute_sine(latitude),
    ]
    is_valid = f"abs({latitude}) <= 90 AND abs({longitude}) <= 360"
    return f"CASE WHEN {is_valid} THEN {sql.bind_values(points, body)} END"


def _require_nonnegative_rows(sql: Dialect, rows: list[str], body: Body) -> str:
    return f"CASE WHEN {_reduce_values('least', rows)} >= 0 THEN {body(rows)} END"


def _binarize_rows(sql: Dialect, rows: list[str], body: Body) -> str:
    return sql.bind_values(
        [f"CAST(abs(sign({value})) AS {sql.double_type})" for value in rows], body
    )


def _require_observed_value(sql: Dialect, rows: list[str], body: Body) -> str:
    return f"CASE WHEN coalesce({', '.join(rows)}) IS NOT NULL THEN {body(rows)} END"


# `Distance.get_valid_mask` and `Distance.to_points`. Each calls `body` with the points.
_POINT_CONVERTERS: dict[str, Callable[[Dialect, list[str], Body], str]] = {
    "cosine": _normalize_rows,
    "pearson": _center_and_normalize_rows,
    "haversine": _convert_to_unit_vectors,
    "clark": _require_nonnegative_rows,
    "tanimoto": _binarize_rows,
    "gower": _require_observed_value,
}
