"""A Ctrl-C that cannot be lost.

Python drops a KeyboardInterrupt that lands in a finalizer, and TensorFlow runs thousands of those while it saves.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pressed = threading.Event()


def stop_if_interrupted() -> None:
    """Raises KeyboardInterrupt if Ctrl-C was pressed. Call it before a step that cannot be undone."""
    if _pressed.is_set():
        raise KeyboardInterrupt


def _remember(number: int, frame: object) -> None:
    _pressed.set()
    raise KeyboardInterrupt


@contextmanager
def interruptible() -> Iterator[None]:
    """After a Ctrl-C, the block ends in KeyboardInterrupt even if that was swallowed or turned into another error.

    A program that handles the signal itself is left alone.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _remember)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            stop_if_interrupted()
        finally:
            _pressed.clear()
