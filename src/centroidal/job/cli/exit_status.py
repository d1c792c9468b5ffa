"""The mapping from an exception to an exit status and an error message."""

import io
import re
import sys
import traceback

import click

from centroidal.errors import InputError

EXIT_FAILURE = 1
EXIT_INVALID_INPUT = 2
EXIT_GATE_FAILED = 3

_EXPRESSION_ERROR = re.compile(
    r"\[(?:CAST_INVALID_INPUT|DIVIDE_BY_ZERO|CANNOT_PARSE_TIMESTAMP)] .+"
)
_JAVA_CAUSE = re.compile(r"^(?:: |Caused by: )(.+)", re.MULTILINE)


def describe_error(error: BaseException, verbose: bool) -> tuple[int, str]:
    """Return the exit status and the message for `error`."""
    if isinstance(error, click.ClickException):
        buffer = io.StringIO()
        error.show(buffer)
        return EXIT_INVALID_INPUT, buffer.getvalue().rstrip()
    if isinstance(error, KeyboardInterrupt | click.Abort):
        return EXIT_FAILURE, f"Stopped by {str(error) or 'SIGINT'}."
    if (input_error := _to_input_error(error)) is not None:
        trace = _format_traceback(error) if verbose else ""
        return EXIT_INVALID_INPUT, f"{trace}Error: {input_error}"
    causes = _JAVA_CAUSE.findall(_get_message(error))
    if not verbose and (causes or isinstance(error, OSError)):
        cause = causes[-1] if causes else error
        return EXIT_FAILURE, f"Error: {cause}\nRun with --verbose for the full traceback."
    return EXIT_FAILURE, _format_traceback(error).rstrip()


def _to_input_error(error: BaseException) -> InputError | None:
    """Return an InputError if the user's input caused `error`, otherwise None."""
    if isinstance(error, InputError):
        return error
    if "centroidal.io.reader" not in sys.modules:  # no input has been read
        return None
    from centroidal.io.errors import explain_failure

    message = _get_message(error)
    if match := _EXPRESSION_ERROR.search(message):
        return InputError(f"A SQL expression, such as --where, failed on a row: {match[0]}")
    return explain_failure(error) if message and isinstance(error, Exception) else None


def _get_message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # py4j requests the message from the JVM, which may have exited
        return ""


def _format_traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))
