"""One SQL expression that gives each row the cluster id of `transform`."""

from collections.abc import Sequence
from itertools import batched

from centroidal.cluster.groups.model import GroupedModel, Model, list_models
from centroidal.errors import InputError
from centroidal.serving.batch import BatchPredictor
from centroidal.serving.sql.assignment import assign_cluster
from centroidal.serving.sql.dialects import DIALECTS, Dialect
from centroidal.serving.sql.parsing import discard_invalid, look_up_text, read_column

MAX_SQL_FEATURES = 1024  # PostgreSQL allows 1,664 columns in a subquery
MAX_SQL_CONSTANTS = 10_000  # engines take tens of seconds to plan this many


def export_sql(predictor: BatchPredictor, dialect: str) -> str:
    """Return an integer expression over the input columns: null for a row without a cluster."""
    if dialect not in DIALECTS:
        raise InputError(f"dialect (--sql) must be one of {', '.join(DIALECTS)}, got {dialect!r}.")
    model = predictor.fitted_model
    _check_size(model)
    sql = DIALECTS[dialect]()
    schema = model.feature_schema
    columns = predictor.input_columns[: len(schema.columns)]

    def assign_values(values: list[str]) -> str:
        cluster = _select_group(sql, predictor, values)
        if not schema.allow_missing:
            is_complete = " AND ".join(
                f"({' + '.join(chunk)}) IS NOT NULL" for chunk in batched(values, 32, strict=False)
            )
            return f"CASE WHEN {is_complete} THEN {cluster} END"
        if schema.domain and schema.domain.is_range_normalized:  # also if values are imputed
            return f"CASE WHEN coalesce({', '.join(values)}) IS NOT NULL THEN {cluster} END"
        return cluster

    if not schema.is_vector:
        values = [read_column(sql, column, schema.null_values) for column in columns]
        return sql.bind_values(values, assign_values)
    length = list_models(model)[0].preprocessor.feature_count

    def read_elements(array: str) -> str:
        values = [discard_invalid(sql, sql.get_element(array, index)) for index in range(length)]
        return f"CASE WHEN {array} IS NOT NULL THEN {sql.bind_values(values, assign_values)} END"

    column = sql.quote_path(columns[0].path or [columns[0].name])
    return sql.bind_value(sql.cast_to_array(column, length), read_elements)


def _select_group(sql: Dialect, predictor: BatchPredictor, values: Sequence[str]) -> str:
    model = predictor.fitted_model
    if not isinstance(model, GroupedModel):
        return assign_cluster(sql, model, values)
    indices = {key: str(index) for key, index in model.indices_by_key.items() if key is not None}
    null_index = str(model.indices_by_key.get(None, -1))
    column = sql.quote_path([predictor.input_columns[-1].name])
    branches = "".join(
        f" WHEN {index} THEN {assign_cluster(sql, group_model, values)}"
        for index, group_model in enumerate(model.models)
    )
    return sql.bind_value(
        look_up_text(sql, column, indices, "-1", null_index, is_trimmed=False),
        lambda index: f"CASE {index}{branches} END",
    )


def _check_size(model: Model) -> None:
    constant_count = sum(len(column.categories) for column in model.feature_schema.columns)
    feature_count = 0
    for group_model in list_models(model):
        preprocessor = group_model.preprocessor
        feature_count = max(
            feature_count, preprocessor.feature_count, preprocessor.encoded_feature_count
        )
        constant_count += len(group_model.ids) * group_model.centers.shape[1]
        constant_count += 0 if preprocessor.whitener is None else preprocessor.whitener.size
    if feature_count > MAX_SQL_FEATURES or constant_count > MAX_SQL_CONSTANTS:
        raise InputError(
            f"SQL export is limited to {MAX_SQL_FEATURES:,} features and {MAX_SQL_CONSTANTS:,}"
            f" constants (clusters x features, and categories). This model has {feature_count:,}"
            f" features and {constant_count:,} constants. Use transform or load_predictor."
        )
