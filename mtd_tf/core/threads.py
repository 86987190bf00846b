"""Running work side by side. TensorFlow's kernels and NumPy's loops release Python's lock."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from multiprocessing.pool import ThreadPool
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_THREADS = 6


class _ThreadState(threading.local):
    is_worker = False


_this_thread = _ThreadState()


@cache
def _pool() -> ThreadPool:
    """Its threads are daemons, so Ctrl-C does not wait for them."""
    return ThreadPool(_THREADS, setattr, (_this_thread, "is_worker", True))


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` of each item, in order. Inside such a call, further ones run in turn."""
    if len(items) < 2 or _this_thread.is_worker:
        return [*map(function, items)]
    return _pool().map(function, items, chunksize=1)


def in_background(function: Callable[[], Result]) -> Callable[[], Result]:
    """Starts `function` beside the caller. What comes back waits for its result."""
    pool = ThreadPool(1)
    result = pool.apply_async(function)
    pool.close()
    return result.get
