"""`--config`: a TOML file that supplies defaults for the flags of the same names."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from centroidal.errors import InputError
from centroidal.job.cli.param_types import StringListType
from centroidal.job.cli.spark_submit import read_submitted_file


def load_config(
    path: str, command: click.Command, ignored_params: Sequence[click.Parameter] = ()
) -> dict[str, Any]:
    """Return the file's values by parameter name, as a `default_map` for click.

    The keys of `ignored_params` are skipped, unless `command` has them too.
    """
    params_by_key = _index_params(command.params)
    ignored_keys = _index_params(ignored_params).keys() - params_by_key.keys()
    defaults: dict[str, Any] = {}
    for raw_key, value in _read_toml(path).items():
        key = raw_key.replace("_", "-")
        if key in ignored_keys:
            continue
        if key not in params_by_key:
            message = _format_unknown_key(raw_key, value, params_by_key, command)
            raise InputError(f"{path}: {message}")
        param, is_negated = params_by_key[key]
        assert param.name is not None
        if param.name in defaults:
            raise InputError(f"{path}: {raw_key} repeats an earlier key. Remove one of them.")
        try:
            defaults[param.name] = _to_flag_value(value, param, is_negated)
        except (TypeError, click.BadParameter) as error:
            raise InputError(f"{path}: {raw_key}: {error}") from None
    return defaults


def _read_toml(path: str) -> dict[str, Any]:
    content = Path(path).read_bytes() if Path(path).is_file() else read_submitted_file(path)
    if content is None:
        raise InputError(f"There is no config file {path}.")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def _index_params(all_params: Sequence[click.Parameter]) -> dict[str, tuple[click.Parameter, bool]]:
    """Map each key to its parameter, and to whether it is the `no-` form of a boolean flag."""
    params: dict[str, tuple[click.Parameter, bool]] = {}
    for param in all_params:
        if not param.is_eager:
            params |= {flag.removeprefix("--"): (param, False) for flag in param.opts}
            params |= {flag.removeprefix("--"): (param, True) for flag in param.secondary_opts}
    return params


def _format_unknown_key(
    key: str, value: Any, params_by_key: Mapping[str, Any], command: click.Command
) -> str:
    if suggestions := difflib.get_close_matches(key.lower(), params_by_key, n=1):
        return f"unknown key {key!r}. Did you mean {suggestions[0]!r}?"
    if isinstance(value, dict):
        return f"unknown table [{key}]. Move its keys to the top level of the file."
    return f"unknown key {key!r}. The keys are the flags of `centroidal {command.name} --help`."


def _to_flag_value(value: Any, param: click.Parameter, is_negated: bool) -> Any:
    """Convert to strings: click would truncate `k = 2.5` and read `k = true` as 1."""
    if getattr(param, "is_flag", False):
        if not isinstance(value, bool):
            raise TypeError("must be true or false, without quotes.")
        return value != is_negated
    if param.multiple:
        if isinstance(value, dict):
            return list(_flatten_table(value))
        return [_format_scalar(item) for item in (value if isinstance(value, list) else [value])]
    if isinstance(value, list) and isinstance(param.type, StringListType):
        return [_format_scalar(item) for item in value]
    param.type.convert(_format_scalar(value), None, None)  # so that the error names the file
    return _format_scalar(value)


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield KEY=VALUE strings. TOML parses an unquoted `spark.driver.memory` as nested tables."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={_format_scalar(value)}"


def _format_scalar(value: Any) -> str:
    if isinstance(value, list | dict):
        raise TypeError("must be a single value.")
    return str(value).lower() if isinstance(value, bool) else str(value)
