"""SIGTERM and SIGINT handling: cancel the Spark jobs, then raise so that cleanup runs."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_CANCEL_TIMEOUT_SECONDS = 3


class SignalInterrupt(KeyboardInterrupt):
    """The process received a stop signal.

    py4j discards a connection that is interrupted during a call only for a KeyboardInterrupt.
    """


@contextmanager
def stop_on_signals(cancel: Callable[[], object] = lambda: None) -> Iterator[None]:
    """On a signal, call `cancel` and raise SignalInterrupt. Has no effect off the main thread."""
    received_signals: list[str] = []

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        received_signals.append(signal.Signals(signal_number).name)
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)  # a second signal terminates without cleanup
        # This thread's connection to the JVM may be in the middle of a call.
        cancel_thread = threading.Thread(target=cancel, daemon=True)
        cancel_thread.start()
        cancel_thread.join(_CANCEL_TIMEOUT_SECONDS)
        raise SignalInterrupt(received_signals[0])

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handlers = {number: signal.signal(number, handle_signal) for number in _SIGNALS}
    try:
        yield
    except Exception as error:
        if received_signals:  # a JVM call can fail during the unwinding of an interrupted one
            raise SignalInterrupt(received_signals[0]) from error
        raise
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
