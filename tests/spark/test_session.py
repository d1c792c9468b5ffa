"""Translation of the errors that Spark's Python workers report as text."""

import traceback

import pytest

from centroidal.errors import InputError
from centroidal.spark.session import unwrap_executor_errors


class ColumnError(InputError):
    pass


class RowCountError(ColumnError):
    def __init__(self, row_count):
        super().__init__(f"Only {row_count} rows.")


def wrap_like_spark(error):
    return RuntimeError(f"Task failed:\n{''.join(traceback.format_exception(error))}\tat Task.run")


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (InputError("Invalid values: 3 in 'x'."), InputError),
        (ColumnError("No column 'x'."), ColumnError),
        (RowCountError(3), ColumnError),  # its constructor does not take the message
    ],
)
def test_input_errors_are_unwrapped(error, expected_type):
    with pytest.raises(InputError) as raised, unwrap_executor_errors():
        raise wrap_like_spark(error)
    assert type(raised.value) is expected_type
    assert str(raised.value) == str(error)


def test_missing_dependency_becomes_an_input_error():
    with pytest.raises(InputError, match="cannot import numba"), unwrap_executor_errors():
        raise wrap_like_spark(ModuleNotFoundError("No module named 'numba'"))


def test_other_errors_propagate():
    with pytest.raises(RuntimeError, match="ValueError"), unwrap_executor_errors():
        raise wrap_like_spark(ValueError("unrelated"))
