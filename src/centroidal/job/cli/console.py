"""Progress and logs on standard error: a bar on a terminal, plain lines otherwise."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from centroidal.job.cli.spark_submit import is_submitted
from centroidal.job.redaction import SecretRedactor
from centroidal.spark.compat import ensure_gateway

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Replace terminal control characters and bidirectional overrides with escape sequences."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def print_error(text: str) -> None:
    """Write `text` to standard error, with control characters escaped."""
    text = escape_control_characters(text)
    if is_submitted():
        # spark-submit redirects Python's stderr to stdout, which is reserved for the result.
        with suppress(Exception):
            ensure_gateway().System.err.write(f"{text}\n".encode(errors="backslashreplace"))
            return
    print(text, file=sys.stderr, flush=True)


@contextmanager
def log_to_console(redactor: SecretRedactor, verbose: bool) -> Iterator[None]:
    """Send the `centroidal` logger's records to standard error, with credentials redacted."""
    handler = _ProgressBarHandler(redactor) if sys.stderr.isatty() else _LineHandler(redactor)
    logger = logging.getLogger("centroidal")
    null_handler = logging.NullHandler()
    previous_level = logger.level
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logger.addHandler(handler)
    logging.root.addHandler(null_handler)  # or py4j prints each interrupted call's traceback
    try:
        yield
    finally:
        logging.root.removeHandler(null_handler)
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        handler.close()


class _LineHandler(logging.Handler):
    def __init__(self, redactor: SecretRedactor) -> None:
        super().__init__()
        self._redactor = redactor

    def format(self, record: logging.LogRecord) -> str:
        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        return escape_control_characters(self._redactor.redact(prefix + record.getMessage()))

    def emit(self, record: logging.LogRecord) -> None:
        print_error(self.format(record))


class _ProgressBarHandler(_LineHandler):
    """Shows pass records as a progress bar, and prints other records above it."""

    def __init__(self, redactor: SecretRedactor) -> None:
        from rich import progress
        from rich.console import Console

        super().__init__(redactor)
        self._progress = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._progress.add_task("Starting Spark", total=None)
        self._progress.start()

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        if hasattr(record, "pass_number"):
            total = getattr(record, "max_passes", None)
            self._progress.update(
                self._task, description=text, completed=record.pass_number, total=total
            )
            return
        style = "yellow" if record.levelno >= logging.WARNING else None
        self._progress.console.out(text, style=style, highlight=False)
        self._progress.remove_task(self._task)
        self._task = self._progress.add_task("", total=None)

    def close(self) -> None:
        self._progress.stop()
        super().close()
