"""Running work side by side, and a Ctrl-C that cannot be lost meanwhile.

TensorFlow's kernels and NumPy's loops release Python's lock, so threads gain.
"""

import atexit
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from multiprocessing.pool import ThreadPool
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_THREADS = 6
_pressed = threading.Event()


_this_thread = threading.local()


@cache
def _pool() -> ThreadPool:
    """Its threads are daemons, so Ctrl-C does not wait for them."""
    pool = ThreadPool(_THREADS, setattr, (_this_thread, "is_worker", True))
    atexit.register(pool.close)  # An open pool complains as Python shuts down.
    return pool


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` of each item, in order. Inside such a call, further ones run in turn."""
    if len(items) < 2 or getattr(_this_thread, "is_worker", False):
        return [*map(function, items)]
    return _pool().map(function, items, chunksize=1)


def in_background(function: Callable[[], Result]) -> Callable[[], Result]:
    """Starts `function` beside the caller. What comes back waits for its result."""
    pool = ThreadPool(1)
    result = pool.apply_async(function)
    pool.close()
    return result.get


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

    Python drops a KeyboardInterrupt that lands in a finalizer, and TensorFlow runs thousands of those while it saves.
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
