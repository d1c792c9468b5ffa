"""Substitution of `{name}` placeholders with the values of `--var name=value`."""

import re
from collections.abc import Callable, Mapping

from centroidal.errors import InputError

# Matches only an identifier, so globs ({a,b}) and regexes (\d{3}, \p{Alpha}) are left unchanged.
_PLACEHOLDER = r"(?<!\\[pP])\{([A-Za-z_][\w-]*)\}"
_SQL_STRING_LITERAL = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""


def substitute_variables(
    text: str, variables: Mapping[str, str], format_value: Callable[[str], str] = str
) -> str:
    """Replace each placeholder in `text`. Raise InputError for an undefined variable."""

    def get_replacement(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        if name not in variables:
            raise InputError(f"Undefined variable {{{name}}} in {text}. Add --var {name}=VALUE.")
        return format_value(variables[name])

    return re.sub(_PLACEHOLDER, get_replacement, text)


def substitute_sql_variables(expression: str, variables: Mapping[str, str]) -> str:
    """Replace each placeholder with escaped text, which is quoted unless it is inside a literal."""
    parts = re.split(_SQL_STRING_LITERAL, expression)  # the literals have odd indices
    return "".join(
        substitute_variables(part, variables, _escape_sql if index % 2 else _quote_sql)
        for index, part in enumerate(parts)
    )


def _quote_sql(value: str) -> str:
    return f"'{_escape_sql(value)}'"


def _escape_sql(value: str) -> str:
    """Escape quotes, backslashes and `$`: Spark expands ${env:NAME} before it parses."""
    return re.sub(r"""[\\'"$]""", lambda match: f"\\u{ord(match[0]):04x}", value)
