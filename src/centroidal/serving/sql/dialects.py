"""The syntax that differs between SQL engines. Arguments and results are SQL text."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import count

from centroidal.data.column_names import quote_identifier

_MAX_INFIX_TERMS = 64  # a longer sum becomes a fold, because parsers limit the nesting depth
_MIN_POSTGRES_MAGNITUDE = 1e-120  # smaller values count as 0, since an underflow is an error there

type Body = Callable[[list[str]], str]


class Dialect(ABC):
    """Generates the parts of one expression. Regular expressions are in RE2 syntax."""

    double_type = "DOUBLE"
    text_type = "VARCHAR"
    string_types: tuple[str, ...]  # as `get_type` names them
    float_types: tuple[str, str]  # single and double precision
    timestamp_types: tuple[str, ...]

    def __init__(self) -> None:
        self._scope_counter = count(1)

    def quote_path(self, path: Sequence[str]) -> str:
        """Return a reference to a column or a struct field."""
        column, *field_names = ('"' + name.replace('"', '""') + '"' for name in path)
        for field_name in field_names:
            column = f"({column}).{field_name}"
        return column

    @abstractmethod
    def format_string(self, value: str) -> str:
        """Return a string literal."""

    def format_number(self, value: float) -> str:
        """Return a double literal with exactly this finite value."""
        text = self._format_magnitude(repr(abs(float(value))))
        return f"(-{text})" if value < 0 else text

    def bind_values(self, values: Sequence[str], body: Body) -> str:
        """Return `body(references)`, where the engine evaluates each of `values` once."""
        scope = f"centroidal_{next(self._scope_counter)}"
        named_values = [(f"v{index}", value) for index, value in enumerate(values)]
        return self._bind(
            scope, named_values, body([f"{scope}.{name}" for name, _ in named_values])
        )

    def bind_value(self, value: str, body: Callable[[str], str]) -> str:
        """Return `body(reference)`, where the engine evaluates `value` once."""
        return self.bind_values([value], lambda references: body(references[0]))

    def add_terms(self, terms: Sequence[str]) -> str:
        """Return the sum of `terms`, added from left to right."""
        if len(terms) > _MAX_INFIX_TERMS:
            return self._fold_sum(terms)
        return f"({' + '.join(terms) or self.format_number(0)})"

    @abstractmethod
    def select_lowest(self, scores: Sequence[str], ids: Sequence[int]) -> str:
        """Return the id of the lowest score; the first one on a tie."""

    def get_type(self, value: str) -> str:
        """Return the name of the type of `value`."""
        return f"typeof({value})"

    def has_type(self, value: str, type_names: Sequence[str]) -> str:
        """Return whether `value` has one of the types."""
        return f"{self.get_type(value)} IN ({', '.join(map(self.format_string, type_names))})"

    def cast_to_text(self, value: str) -> str:
        """Return any scalar as text."""
        return f"CAST({value} AS {self.text_type})"

    def cast_to_double(self, value: str) -> str:
        """Return a numeric value as a double."""
        return f"TRY_CAST({value} AS DOUBLE)"

    def parse_double(self, text: str) -> str:
        """Return text that is a plain number, or null, as a double."""
        return self.cast_to_double(text)

    @abstractmethod
    def cast_to_array(self, value: str, length: int) -> str:
        """Return a numeric array as doubles, or null unless it has `length` elements."""

    def get_element(self, array: str, index: int) -> str:
        """Return the element at the zero-based `index`."""
        return f"{array}[{index + 1}]"

    @abstractmethod
    def get_epoch_microseconds(self, value: str) -> str:
        """Return a date or timestamp as a double. One without a time zone is UTC."""

    def format_temporal(self, value: str) -> str:
        """Return a date or timestamp as ISO text with any UTC offset, and text unchanged."""
        return self.cast_to_text(value)

    def format_pattern(self, pattern: str) -> str:
        """Return a literal of a regular expression."""
        return self.format_string(pattern)

    def match_pattern(self, text: str, pattern: str) -> str:
        """Return whether `pattern` matches a part of `text`."""
        return f"regexp_matches({text}, {self.format_pattern(pattern)})"

    def replace_pattern(self, text: str, pattern: str, replacement: str) -> str:
        r"""Replace every match. `replacement` refers to groups as \1."""
        arguments = f"{text}, {self.format_pattern(pattern)}, {self.format_string(replacement)}"
        return f"regexp_replace({arguments}, 'g')"

    def extract_group(self, text: str, pattern: str, group: int) -> str:
        """Return a group of the match, or an empty string."""
        return f"regexp_extract({text}, {self.format_pattern(pattern)}, {group})"

    @abstractmethod
    def _format_magnitude(self, digits: str) -> str: ...

    @abstractmethod
    def _bind(self, scope: str, named_values: list[tuple[str, str]], body: str) -> str: ...

    @abstractmethod
    def _fold_sum(self, terms: Sequence[str]) -> str: ...


class _SparkDialect(Dialect):
    text_type = "STRING"
    string_types = ("string",)
    float_types = ("float", "double")
    timestamp_types = ("timestamp", "timestamp_ntz")

    def quote_path(self, path: Sequence[str]) -> str:
        return ".".join(map(quote_identifier, path))

    def format_string(self, value: str) -> str:
        escaped = re.sub(r"['\\]", r"\\\g<0>", value)
        # Spark substitutes ${name} in the text of a query, even inside a literal.
        escaped = re.sub(r"\$(?=\{)|[\0-\x1f]", lambda match: rf"\u{ord(match[0]):04x}", escaped)
        return f"'{escaped}'"

    def select_lowest(self, scores: Sequence[str], ids: Sequence[int]) -> str:
        id_array = f"array({', '.join(map(str, ids))})"
        return self.bind_value(
            f"array({', '.join(scores)})",
            lambda array: (
                f"element_at({id_array}, CAST(array_position({array}, array_min({array})) AS INT))"
            ),
        )

    def cast_to_array(self, value: str, length: int) -> str:
        """Go through JSON, the only SQL function that reads both an array and a Vector."""

        def parse_vector(vector: str) -> str:
            entries = f"map_from_arrays({vector}.indices, {vector}.values)"
            return (
                f"CASE WHEN {vector}.type = 1 THEN {vector}.values WHEN {vector}.size = {length}"
                f" THEN transform(sequence(0, {length - 1}),"
                f" centroidal_index -> coalesce(try_element_at({entries}, centroidal_index), 0D))"
                " END"
            )

        def parse_json(json: str) -> str:
            fields = "type: int, size: int, indices: array<int>, values: array<double>"
            vector = self.bind_value(f"from_json({json}, 'v struct<{fields}>').v", parse_vector)
            numbers = f"replace(replace({json}, 'true', '1'), 'false', '0')"
            return (
                f"CASE WHEN typeof({value}) = 'array<float>' THEN CAST(from_json({json},"
                f" 'v array<float>').v AS ARRAY<DOUBLE>) WHEN typeof({value}) LIKE 'array%' THEN"
                f" from_json({numbers}, 'v array<double>').v ELSE {vector} END"
            )

        return self.bind_value(
            self.bind_value(f"to_json(named_struct('v', {value}))", parse_json),
            lambda array: f"CASE WHEN size({array}) = {length} THEN {array} END",
        )

    def get_element(self, array: str, index: int) -> str:
        return f"{array}[{index}]"

    def get_epoch_microseconds(self, value: str) -> str:
        return (
            f"CAST(CASE WHEN typeof({value}) = 'timestamp' THEN"
            f" unix_micros(TRY_CAST({value} AS TIMESTAMP)) ELSE timestampdiff(MICROSECOND,"
            f" TIMESTAMP_NTZ'1970-01-01', TRY_CAST({value} AS TIMESTAMP_NTZ)) END AS DOUBLE)"
        )

    def format_temporal(self, value: str) -> str:
        # A timestamp's text is in the session's time zone, so it is converted to UTC first.
        utc = (
            f"TIMESTAMP_NTZ'1970-01-01' + unix_micros(TRY_CAST({value} AS TIMESTAMP))"
            " * INTERVAL '0.000001' SECOND"
        )
        return (
            f"CASE WHEN typeof({value}) = 'timestamp' THEN {self.cast_to_text(utc)}"
            f" ELSE {self.cast_to_text(value)} END"
        )

    def match_pattern(self, text: str, pattern: str) -> str:
        return f"regexp_like({text}, {self.format_pattern(pattern)})"

    def replace_pattern(self, text: str, pattern: str, replacement: str) -> str:
        replacement = self.format_string(replacement.replace("\\", "$"))
        return f"regexp_replace({text}, {self.format_pattern(pattern)}, {replacement})"

    def _format_magnitude(self, digits: str) -> str:
        return f"{digits}D"

    def _bind(self, scope: str, named_values: list[tuple[str, str]], body: str) -> str:
        struct = ", ".join(f"'{name}', {value}" for name, value in named_values)
        return f"transform(array(named_struct({struct})), {scope} -> {body})[0]"

    def _fold_sum(self, terms: Sequence[str]) -> str:
        function = "(centroidal_sum, centroidal_term) -> centroidal_sum + centroidal_term"
        return f"aggregate(array({', '.join(terms)}), 0D, {function})"


class _DuckDbDialect(Dialect):
    string_types = ("VARCHAR",)
    float_types = ("FLOAT", "DOUBLE")
    timestamp_types = ("TIMESTAMP", "TIMESTAMP_NS", "TIMESTAMP WITH TIME ZONE")

    def format_string(self, value: str) -> str:
        literal = "'" + value.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"
        return f"({literal})" if "\0" in value else literal

    def select_lowest(self, scores: Sequence[str], ids: Sequence[int]) -> str:
        id_list = f"[{', '.join(map(str, ids))}]"
        return self.bind_value(
            f"[{', '.join(scores)}]",
            lambda array: f"list_extract({id_list}, list_position({array}, list_min({array})))",
        )

    def cast_to_array(self, value: str, length: int) -> str:
        return f"CASE WHEN len({value}) = {length} THEN CAST({value} AS DOUBLE[]) END"

    def get_epoch_microseconds(self, value: str) -> str:
        return f"CAST(epoch_us({value}) AS DOUBLE)"

    def _format_magnitude(self, digits: str) -> str:
        return digits if "e" in digits else f"{digits}e0"  # otherwise it is a decimal

    def _bind(self, scope: str, named_values: list[tuple[str, str]], body: str) -> str:
        struct = ", ".join(f"{name} := {value}" for name, value in named_values)
        return f"list_transform([struct_pack({struct})], lambda {scope}: {body})[1]"

    def _fold_sum(self, terms: Sequence[str]) -> str:
        function = "lambda centroidal_sum, centroidal_term: centroidal_sum + centroidal_term"
        return f"list_reduce([{', '.join(terms)}], {function})"


class _PostgresDialect(Dialect):
    double_type = "float8"
    text_type = "text"
    string_types = ("text", "character varying", "character")
    float_types = ("real", "double precision")
    timestamp_types = ("timestamp without time zone", "timestamp with time zone")

    def format_string(self, value: str) -> str:
        if "\0" in value:
            return "NULL"  # no text value can equal it
        literal = "'" + value.replace("'", "''").replace("\\", "\\\\") + "'"
        # An E string means the same under either value of standard_conforming_strings.
        return f"E{literal}" if "\\" in value else literal

    def format_number(self, value: float) -> str:
        return super().format_number(value if abs(value) >= _MIN_POSTGRES_MAGNITUDE else 0)

    def select_lowest(self, scores: Sequence[str], ids: Sequence[int]) -> str:
        arrays = f"ARRAY[{', '.join(scores)}], ARRAY[{', '.join(map(str, ids))}]"
        return (
            f"(SELECT id FROM unnest({arrays}) WITH ORDINALITY AS centers(score, id, rank)"
            " ORDER BY score, rank LIMIT 1)"
        )

    def get_type(self, value: str) -> str:
        return f"CAST(pg_typeof({value}) AS text)"

    def cast_to_double(self, value: str) -> str:
        return self._flush_to_zero(f"CAST({value} AS float8)")

    def parse_double(self, text: str) -> str:
        # A cast fails on a number outside the range of its type.
        is_in_range = self.match_pattern(text, r"^[+-]?[\d.]+([eE][+-]?0*\d{1,3})?$")
        return self.bind_value(
            f"CASE WHEN {is_in_range} THEN CAST({text} AS numeric) END",
            lambda number: (
                f"CASE WHEN abs({number}) < 1e300 THEN"
                f" CAST({self._flush_to_zero(number)} AS float8) END"
            ),
        )

    def cast_to_array(self, value: str, length: int) -> str:
        return f"CASE WHEN cardinality({value}) = {length} THEN CAST({value} AS float8[]) END"

    def get_element(self, array: str, index: int) -> str:
        return self._flush_to_zero(f"{array}[array_lower({array}, 1) + {index}]")

    def get_epoch_microseconds(self, value: str) -> str:
        return f"CAST(extract(epoch FROM {value}) * 1000000 AS float8)"

    def format_temporal(self, value: str) -> str:
        return f"(to_jsonb({value}) #>> '{{}}')"  # independent of DateStyle

    def format_pattern(self, pattern: str) -> str:
        pattern = re.sub(r"\\x\{(\w+)\}", lambda match: rf"\u{match[1]:0>4}", pattern)
        return self.format_string(pattern)

    def match_pattern(self, text: str, pattern: str) -> str:
        return f"({text} ~ {self.format_pattern(pattern)})"

    def extract_group(self, text: str, pattern: str, group: int) -> str:
        return f"coalesce((regexp_match({text}, {self.format_pattern(pattern)}))[{group}], '')"

    def _flush_to_zero(self, number: str) -> str:
        return f"CASE WHEN abs({number}) < {_MIN_POSTGRES_MAGNITUDE} THEN 0 ELSE {number} END"

    def _format_magnitude(self, digits: str) -> str:
        return f"{digits}::float8"

    def _bind(self, scope: str, named_values: list[tuple[str, str]], body: str) -> str:
        columns = ", ".join(f"{value} AS {name}" for name, value in named_values)
        # OFFSET keeps the planner from substituting each value at each of its uses.
        return f"(SELECT {body} FROM (SELECT {columns} OFFSET 0) AS {scope})"

    def _fold_sum(self, terms: Sequence[str]) -> str:
        return f"(SELECT sum(term) FROM unnest(ARRAY[{', '.join(terms)}]) AS term)"


DIALECTS: dict[str, type[Dialect]] = {
    "spark": _SparkDialect,
    "duckdb": _DuckDbDialect,
    "postgres": _PostgresDialect,
}
