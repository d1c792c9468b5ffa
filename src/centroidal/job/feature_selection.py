"""Selecting the feature, id, weight and label columns, with a reason for each unused column."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types as T

from centroidal.data.column_names import find_matching_columns, format_column_names, match_column
from centroidal.data.parsing import METADATA_KEY, is_string_type, parse_numbers
from centroidal.errors import InputError
from centroidal.io.table import InputTable
from centroidal.io.type_inference import check_date_order
from centroidal.kernels.distances import Distance, get_distance
from centroidal.spark.columns import get_logical_type

_ENTITY_NAMES = (
    "account|acct|case|client|cust|customer|device|doc|emp|employee|invoice|item|member|movie"
    "|object|order|passenger|patient|person|product|record|row|sample|serial|session|store"
    "|student|subject|transaction|user"
)
# Many words end in "id" (acid, paid, humid), so without a word boundary it must follow an entity.
_ID_NAME_PATTERN = re.compile(
    rf"(.* )?(id|uuid|guid|identifier)|id .*|(.* )?({_ENTITY_NAMES}) ?(id|key|no|nr|num|number)"
    r"|unnamed 0|index level \d+"
)
_MIN_ROW_NUMBER_COUNT = 5  # a shorter sequence, such as 1, 2, 3, may be measurements
_MIN_OFFSET_SEQUENCE_LENGTH = 100  # consecutive integers that identify a row number with any start
_RANGE_PATTERN = re.compile(r"\s*([0-9]+)\s*(?:(-)\s*([0-9]*)\s*)?")
# By logical type. These reasons are values of `left_out` in summary.json.
_EXCLUSION_REASONS = {
    "category": "text",
    "boolean": "true or false",
    "date": "dates",
    "time": "times",
    "vector": "a vector",
    "empty": "empty",
    "other": "neither numbers nor text",
}
_COORDINATE_PATTERNS = (
    r"(.*[\W_])?lat(itude)?([\W_].*)?",
    r"(.*[\W_])?(lon|lng|long|longitude)([\W_].*)?",
)


def is_named_as_id(name: str, values: pa.Array) -> bool:
    """Return whether `name` is like CustomerID or customer_id and few `values` are fractions.

    A column "ID" of fractions may be a measurement, such as an inner diameter.
    """
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    if not _ID_NAME_PATTERN.fullmatch(" ".join(re.findall(r"[^\W_]+", spaced_name.lower()))):
        return False
    numbers = parse_numbers(values, "number")
    return bool((numbers[np.isfinite(numbers)] % 1 > 0).sum() <= 0.5 * len(numbers))


def is_row_number(values: pa.Array, is_fully_sampled: bool) -> bool:
    """Return whether `values` are consecutive integers from 0 or 1, in any order.

    In the sample of a larger table, a long enough sequence may start at any value.
    """
    numbers = parse_numbers(values, "number")
    sorted_numbers = np.sort(numbers[np.isfinite(numbers)])
    if (
        len(sorted_numbers) < max(_MIN_ROW_NUMBER_COUNT, 0.8 * len(numbers))
        or (np.diff(sorted_numbers) != 1).any()
    ):
        return False
    return bool(
        sorted_numbers[0] in (0, 1)
        or (not is_fully_sampled and len(sorted_numbers) >= _MIN_OFFSET_SEQUENCE_LENGTH)
    )


def are_row_names(values: pa.Array) -> bool:
    """Return whether `values` are strings of which at least 90% are distinct."""
    distinct_count: int = pc.count_distinct(values).as_py()
    return is_string_type(values.type) and distinct_count >= max(2, 0.9 * len(values))


def get_column_types(table: InputTable) -> dict[str, str]:
    """Return each column's logical type, or "empty" without values, or "other" if unsupported."""
    logical_types = {field.name: _get_field_type(field) for field in table.frame.schema.fields}
    sample = table.sample
    if table.is_fully_sampled and sample.num_rows:
        for name in sample.column_names:
            if sample.column(name).null_count == sample.num_rows:
                logical_types[name] = "empty"
    return logical_types


def _get_field_type(field: T.StructField) -> str:
    dtype = field.dataType
    if isinstance(dtype, T.StringType):
        return str(field.metadata.get(METADATA_KEY, {}).get("kind", "empty"))
    if isinstance(dtype, T.NullType):
        return "empty"
    # Unlike a vector, a boolean array must not displace the table's numeric columns.
    if isinstance(dtype, T.ArrayType) and isinstance(dtype.elementType, T.BooleanType):
        return "other"
    return get_logical_type(dtype) or "other"


def select_columns(
    text: str, original_names: Mapping[str, str], flag: str, reserved: Collection[str] = ()
) -> list[str]:
    """Resolve a comma-separated list of names, 1-based positions and ranges to distinct columns.

    A name takes precedence over a position, and a name with commas over its parts.

    Args:
        text: The value of the command-line option `flag`.
        original_names: Each column's name in the input file, by its name in the DataFrame.
        reserved: Columns that a range does not select.
    """
    file_names = list(original_names.values())
    parts = text.split(",")
    max_part_count = 1 + max((name.count(",") for name in file_names), default=0)
    selected: list[str] = []
    while parts:
        part_count = min(max_part_count, len(parts))
        while part_count > 1 and not find_matching_columns(
            ",".join(parts[:part_count]), file_names
        ):
            part_count -= 1
        item = ",".join(parts[:part_count])
        parts = parts[part_count:]
        if item.strip():
            matches = _resolve_item(item, original_names, flag)
            selected += [name for name in matches if len(matches) == 1 or name not in reserved]
    if not selected:
        raise InputError(f"{flag} names no column.")
    return list(dict.fromkeys(selected))


def select_column(text: str, original_names: Mapping[str, str], flag: str) -> str:
    """Resolve one name or 1-based position to a column. See `select_columns`."""
    selected = _resolve_item(text, original_names, flag)
    if len(selected) > 1:
        raise InputError(f"{flag} takes one column, got {text!r}.")
    return selected[0]


def _resolve_item(item: str, original_names: Mapping[str, str], flag: str) -> list[str]:
    if item in original_names:
        return [item]
    names = list(original_names)
    file_names = list(original_names.values())
    range_match = _RANGE_PATTERN.fullmatch(item)
    if not range_match or find_matching_columns(item, file_names):
        try:
            return [names[file_names.index(match_column(item.strip(), file_names))]]
        except InputError as error:
            raise InputError(f"{flag}: {error}") from None
    first = int(range_match[1])
    last = int(range_match[3] or len(names)) if range_match[2] else first
    if not 1 <= first <= last <= len(names):
        raise InputError(f"{flag}: {item.strip()} is outside the positions 1 to {len(names)}.")
    return names[first - 1 : last]


@dataclass(frozen=True)
class FeatureSelection:
    """DataFrame column names. Exactly one of `features_col` and `input_cols` is set."""

    features_col: str | None = None
    input_cols: list[str] | None = None
    id_col: str | None = None
    weight_col: str | None = None
    label_col: str | None = None
    group_col: str | None = None
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by column name


def select_features(
    table: InputTable,
    *,
    features: str | None = None,
    exclude: str | None = None,
    id_col: str | None = None,
    weight_col: str | None = None,
    label_col: str | None = None,
    group_col: str | None = None,
    distance: str = "euclidean",
    categorical: Sequence[str] | None = None,
) -> FeatureSelection:
    """Resolve the column options. Without `features`, select the columns that are measurements."""
    names = table.frame.columns
    original_names = {name: table.original_names.get(name, name) for name in names}
    flags = {"id": id_col, "weight": weight_col, "label": label_col, "group": group_col}
    roles = {
        role: select_column(
            text, original_names, "--group-by" if role == "group" else f"--{role}-col"
        )
        for role, text in flags.items()
        if text
    }
    excluded = select_columns(exclude, original_names, "--exclude") if exclude else []
    left_out = dict.fromkeys(excluded, "excluded")
    left_out |= {name: f"the {role} column" for role, name in roles.items()}
    logical_types = get_column_types(table)
    categorical_names = [
        select_column(name, original_names, "--categorical") for name in categorical or ()
    ]
    identifiers = {
        name: reason
        for name, reason in _find_identifiers(table, logical_types).items()
        if name not in categorical_names
    }
    if features is not None:
        selected = select_columns(features, original_names, "--features", roles.values())
        selected = [name for name in selected if name not in (*excluded, roles.get("label"))]
        _validate_explicit_features(
            table, [name for name in selected if name not in categorical_names], logical_types
        )
    else:
        # A column named by --categorical is a feature under any distance, as a number is.
        selected, reasons = _select_default_features(
            logical_types | dict.fromkeys(categorical_names, "number"),
            left_out,
            identifiers,
            get_distance(distance),
        )
        left_out = reasons | left_out
    left_out = {name: left_out.get(name, "not named") for name in names if name not in selected}
    if not selected:
        reasons_text = "; ".join(
            f"{name!r}: {reason}" for name, reason in list(left_out.items())[:20]
        )
        raise InputError(
            f"No column is left to cluster ({reasons_text}). The input was read as"
            f" {table.description}. Set --features, or check --sep and --decimal."
        )
    unused_identifiers = [
        name for name in identifiers if name not in selected and name not in roles.values()
    ]
    is_vector = logical_types[selected[0]] == "vector"
    return FeatureSelection(
        features_col=selected[0] if is_vector else None,
        input_cols=None if is_vector else selected,
        id_col=roles.get("id") or _select_id_column(table, unused_identifiers),
        weight_col=roles.get("weight"),
        label_col=roles.get("label"),
        group_col=roles.get("group"),
        left_out=left_out,
    )


def _get_sample_values(table: InputTable, name: str) -> pa.Array:
    return table.sample.column(name).combine_chunks()


def _find_identifiers(table: InputTable, logical_types: Mapping[str, str]) -> dict[str, str]:
    """Return the columns that identify rows, each with the reason."""
    reasons = {}
    for index, (name, logical_type) in enumerate(logical_types.items()):
        if logical_type not in ("number", "category"):
            continue
        values = _get_sample_values(table, name)
        if is_named_as_id(name, values):
            reasons[name] = "an identifier"
        elif logical_type == "number" and is_row_number(values, table.is_fully_sampled):
            reasons[name] = "a row number"
        elif logical_type == "category" and index == 0 and are_row_names(values):
            reasons[name] = "row names"
    return reasons


def _select_id_column(table: InputTable, identifiers: Sequence[str]) -> str | None:
    """Return the first identifier with the most distinct values: an order id, not a customer id."""
    distinct_counts = {
        name: pc.count_distinct(_get_sample_values(table, name)).as_py() for name in identifiers
    }
    return max(identifiers, key=distinct_counts.__getitem__, default=None)


def _select_default_features(
    logical_types: Mapping[str, str],
    reserved: Mapping[str, str],
    identifiers: Mapping[str, str],
    distance: Distance,
) -> tuple[list[str], dict[str, str]]:
    """Return the default features, and the reason for each column that is not one."""
    candidates = {
        name: logical_type for name, logical_type in logical_types.items() if name not in reserved
    }
    supported_types = (
        ("number", "category", "boolean") if distance.compares_categories else ("number",)
    )
    reasons = {
        name: _EXCLUSION_REASONS[logical_type]
        for name, logical_type in candidates.items()
        if logical_type not in supported_types
    }
    reasons |= identifiers
    selected = [name for name in candidates if name not in reasons]
    vectors = [name for name, logical_type in candidates.items() if logical_type == "vector"]
    if len(vectors) > 1 and "features" not in vectors:
        raise InputError(
            f"{format_column_names(vectors)} are all vectors. Select one with --features."
        )
    if vectors:
        reasons |= dict.fromkeys(selected, "beside a vector column")
        return ["features" if "features" in vectors else vectors[0]], reasons
    if not selected:  # fall back on row numbers if there is no other candidate
        selected = [name for name in candidates if reasons[name] == "a row number"]
    if distance.has_ordered_features:  # latitude, then longitude
        matches = [
            [name for name in selected if re.fullmatch(pattern, name, re.I)]
            for pattern in _COORDINATE_PATTERNS
        ]
        if all(len(names) == 1 for names in matches):
            reasons |= dict.fromkeys(selected, "not a coordinate")
            selected = [names[0] for names in matches]
    return selected, reasons


def _validate_explicit_features(
    table: InputTable, selected: Sequence[str], logical_types: Mapping[str, str]
) -> None:
    for name in selected:
        if logical_types[name] == "other":
            dtype = table.frame.schema[name].dataType.simpleString()
            raise InputError(f"Column {name!r} is of type {dtype}, which cannot be a feature.")
        if logical_types[name] == "vector" and len(selected) > 1:
            raise InputError(f"Column {name!r} is a vector, so it must be the only feature.")
        check_date_order(table.frame.schema[name])
