"""The click types of flags whose values are not plain scalars."""

import re
from typing import Any

import click

from centroidal.job.config import KRange
from centroidal.settings import MAX_K_CANDIDATES

_K_RANGE = re.compile(r"\s*([0-9]{1,9})\s*\.\.\s*([0-9]{1,9})\s*")


class StringListType(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A comma-separated string or, in a config file, a list whose items are not split."""

    name = "a,b,c"

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        return value


class KType(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """The value of `--k`: an integer, an inclusive range such as 2..12, or auto."""

    name = "N|A..B|auto"

    def get_metavar(self, *args: Any, **kwargs: Any) -> str:
        return self.name

    def convert(self, value: Any, param: Any, ctx: Any) -> int | KRange:
        if value == "auto":
            return KRange(None)
        if match := _K_RANGE.fullmatch(str(value)):
            candidates = range(int(match[1]), int(match[2]) + 1)
            if candidates.start < 1 or not 0 < len(candidates) <= MAX_K_CANDIDATES:
                self.fail(
                    f"A range A..B requires 1 <= A <= B and at most {MAX_K_CANDIDATES} values,"
                    f" got {value}."
                )
            return KRange(candidates)
        try:
            return int(value)
        except ValueError:
            self.fail(f"{value!r} is not an integer, a range such as 2..12, or auto.")
