"""Running work side by side. TensorFlow's kernels and NumPy's loops release Python's lock."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from multiprocessing.pool import ThreadPool
from typing import TypeVar

import joblib

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 4
_this_thread = threading.local()


@cache
def _pool() -> ThreadPool:
    """Its threads are daemons, so Ctrl-C does not wait for them."""
    return ThreadPool(min(joblib.cpu_count(), _MOST_THREADS), setattr, (_this_thread, "is_worker", True))


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` of each item, in order. Inside such a call, further ones run in turn."""
    if len(items) < 2 or hasattr(_this_thread, "is_worker"):
        return [*map(function, items)]
    return _pool().map(function, items, chunksize=1)
