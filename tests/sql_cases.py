"""Models and rows on which exported SQL must give the labels of `transform`, in every engine."""

import datetime as dt
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from centroidal.cluster.limits import validate_settings
from centroidal.cluster.preparation import TrainingRequest
from centroidal.cluster.training import fit_models
from centroidal.data.dataset import LocalDataset
from centroidal.data.schema import FeatureColumn
from centroidal.kernels.distances import DISTANCES
from centroidal.serving.batch import BatchPredictor
from centroidal.serving.sql.export import export_sql
from centroidal.settings import Settings


@dataclass
class SqlCase:
    """A model that is fitted on `training` and queried on `queries`, by default the same rows."""

    training: dict
    queries: dict | None = None
    options: dict = field(default_factory=dict)
    algorithm: str = "kmeans"
    column_fields: dict = field(default_factory=dict)  # of `FeatureColumn`, by column name
    offsets: list | None = None

    @cached_property
    def table(self):
        table = pa.table(self.queries or self.training)
        return table.append_column("row_index", pa.array(range(len(table)), pa.int32()))

    @cached_property
    def predictor(self):
        training = pa.table(self.training)
        settings = Settings(**{"k": 4, "init_mode": "k-means++"} | self.options)
        columns = tuple(
            replace(describe_column(item), **self.column_fields.get(item.name, {}))
            for item in training.schema
        )
        distance = validate_settings(self.algorithm, settings)
        request = TrainingRequest(self.algorithm, settings, distance, (settings.k,), columns)
        model = fit_models(LocalDataset(training.to_batches()), request)[0].fitted_model
        if self.offsets:
            model = replace(model, offsets=np.array(self.offsets))
        return BatchPredictor(model, model.feature_schema.columns, settings)

    def get_sql(self, dialect):
        return export_sql(self.predictor, dialect)

    def get_expected_labels(self):
        arrays = [
            self.table[column.name].combine_chunks() for column in self.predictor.input_columns
        ]
        labels = self.predictor.predict_columns(arrays)[0].to_pylist()
        assert len(set(labels) - {None}) > 1
        return labels


def describe_column(item):
    logical_types = {
        "vector": pa.types.is_list,
        "text": pa.types.is_string,
        "boolean": pa.types.is_boolean,
        "date": pa.types.is_date,
        "time": pa.types.is_timestamp,
        "number": lambda _: True,
    }
    logical_type = next(name for name, matches in logical_types.items() if matches(item.type))
    is_naive = logical_type == "text" or (logical_type == "time" and item.type.tz is None)
    return FeatureColumn(item.name, logical_type, naive_is_utc=is_naive)


def create_grid(feature_count=3, row_count=150, seed=0):
    """Return small integers, among which ties are frequent, and then some invalid rows."""
    values = np.random.default_rng(seed).integers(0, 4, (row_count, feature_count)).tolist()
    for special in (None, np.nan, np.inf, -1e101, -2.0, 400.0, 1e-200):
        values.append([special] + [1.0] * (feature_count - 1))
    values += [[0.0] * feature_count, [None] * feature_count]
    return {
        f"x{index}": pa.array(column, pa.float64())
        for index, column in enumerate(zip(*values, strict=True))
    }


def create_vectors(feature_count, value_type):
    rows = np.random.default_rng(1).integers(0, 4, (60, feature_count)) / 10
    invalid = [None, [], [1.0], [None] + [0.1] * (feature_count - 1), [np.nan] * feature_count]
    return {"features": pa.array(rows.tolist() + invalid, pa.list_(value_type))}


def create_lookup_case(queries, training, **column_fields):
    """Every distinct training value is a cluster, so a label identifies the parsed value."""
    options = {"k": len(set(training)), "max_skipped": 1.0}
    return SqlCase({"x": training}, {"x": queries}, options, column_fields={"x": column_fields})


_UTC_TIMES = [dt.datetime(2025, 1, 13, hour, tzinfo=dt.UTC) for hour in range(6)]
_NAIVE_TIMES = [time.replace(tzinfo=None) for time in _UTC_TIMES]
_DAYS = [dt.date(2024, 2, 27) + dt.timedelta(offset) for offset in range(6)]
_NUMBERS = ["-1234.5", "-12.5", "0", "0.12", "5", "1234", "1234.5", "1234567"]
_FORMATTED_NUMBERS = [
    *("-$1,234.50", "(12.5)", "12.5-", "\u221212.5", "12%", " 5\t", "1 234 €", "1'234.5", "+5e0"),
    *("12,34,567", " $-   ", "\uff15", "12,34", "n/a", "", "5d", "1e999", "inf", "1_234", None),
]
_DATES = ["1999-12-31", "2024-02-29", "2024-03-01", "2025-01-03", "2025-01-13", "2025-03-01"]
_DATE_SPELLINGS = [
    *("2024-02-29", "2025-02-29", "2025/01/13", "13.01.2025", "03/01/2025", "31/12/99", "1.2.10"),
    *("13 Jan 2025", "Mon, January 13th, 2025", "2025年1月13日", "13/13/2025", "soon", "", None),
]
_TIME_SPELLINGS = [
    *("2025-01-13T01:00:00Z", "2025-01-13 04:30:00+01:30", "2025-01-12 11:00 PM -03:00"),
    *("2025-01-13 12:00 am", "2025-01-13T05", "2025-01-13 02:29:59.999", "2025-01-13", "25:00"),
]
_CATEGORIES = ["it's", 'say "hi"', "back\\slash\\", "'); DROP TABLE rows; --", "${x}", "é\nè", "%s"]
_MIXED = create_grid() | {"plan": (["a", "b", " c ", None, "", "gone"] * 30)[:159]}
_MIXED_QUERIES = _MIXED | {"plan": (["a", "new", "c", None, "b\u00a0", "gone"] * 30)[:159]}

CASES = {
    **{
        f"{algorithm}-{name}": SqlCase(
            create_grid(2 if name == "haversine" else 3),
            options={"distance_measure": name},
            algorithm=algorithm,
        )
        for name, distance in DISTANCES.items()
        for algorithm in ["kmedoids", *["kmeans"] * bool(distance.center_type)]
        if name != "jaccard"
    },
    **{
        f"{scaling}-scaling": SqlCase(
            _MIXED,
            _MIXED_QUERIES,
            {
                "scaling": scaling,
                "missing": missing,
                "null_values": ["400", "gone"],
                "max_skipped": 1,
            },
            algorithm,
        )
        for scaling, missing, algorithm in [
            ("standard", "skip", "kmedoids"),
            ("minmax", "impute", "kmedoids"),
            ("robust", "impute", "kmeans"),
            ("log", "skip", "kmeans"),
        ]
    },
    **{
        f"{distance}-{missing}": SqlCase(
            _MIXED,
            _MIXED_QUERIES,
            {"distance_measure": distance, "missing": missing},
            "kmedoids",
        )
        for distance, missing in [("gower", "skip"), ("gower", "impute"), ("hamming", "impute")]
    },
    **{
        f"{algorithm}-{distance}-offsets": SqlCase(
            create_grid(2),
            options={"distance_measure": distance},
            algorithm=algorithm,
            offsets=[scale * offset for offset in (0, 1, -0.5, 2)],
        )
        for algorithm, distance, scale in [
            ("kmeans", "euclidean", 1),
            ("kmedoids", "euclidean", 1),
            ("kmeans", "cosine", 0.03),
            ("kmeans", "haversine", 40),
        ]
    },
    "array": SqlCase(create_vectors(3, pa.float32()), algorithm="kmedoids"),
    "wide-array": SqlCase(
        create_vectors(70, pa.float64()),
        options={"distance_measure": "cosine", "missing": "impute"},
        algorithm="kmedoids",
    ),
    "quoting": SqlCase(
        {'a"b': _CATEGORIES * 2, "it's `x`.y": [1, 2] * 7},
        {'a"b': [*_CATEGORIES, "its", None], "it's `x`.y": [1] * 9},
        {"k": 7},
    ),
    "formatted-numbers": create_lookup_case(_FORMATTED_NUMBERS, _NUMBERS),
    "decimal-comma": create_lookup_case(
        ["1.234,5", "0,12", "5", "1.234", "1,2,3"], ["0,12", "5", "1234", "1234,5"], decimal=","
    ),
    "typed-after-text": create_lookup_case([0.12, 5.0, None], ["0,12", "5", "12"], decimal=","),
    "booleans": create_lookup_case([True, False, None], [True, False]),
    "text-booleans": create_lookup_case([" TRUE", "false", "1", "0", "yes"], ["true", "false"]),
    "dates": create_lookup_case([*_DAYS, None], _DAYS),
    "timestamps": create_lookup_case([*_UTC_TIMES, None], _UTC_TIMES),
    "naive-timestamps": create_lookup_case([*_NAIVE_TIMES, None], _NAIVE_TIMES),
    "text-dates": create_lookup_case(_DATE_SPELLINGS, _DATES, date_order="dmy"),
    "typed-dates-after-text": create_lookup_case(_DAYS, [str(day) for day in _DAYS]),
    "text-timestamps": create_lookup_case(_TIME_SPELLINGS, [str(time) for time in _NAIVE_TIMES]),
    "typed-timestamps-after-text": create_lookup_case(_UTC_TIMES, list(map(str, _NAIVE_TIMES))),
    **{
        f"{name}-categories": create_lookup_case(queries, training, logical_type="category")
        for name, queries, training in [
            ("integer", [1, 2, 3, 4, None], [1, 2, 3]),
            ("float", [1.0, -0.0, 2.5e30, 0.1, 7, np.nan, None], [0.0, 1.0, 0.1, 2.5e30]),
            ("date", _DAYS, _DAYS[:4]),
            ("timestamp", _UTC_TIMES, _UTC_TIMES[:4]),
        ]
    },
}
