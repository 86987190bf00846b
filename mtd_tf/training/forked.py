"""Workers that are forked from a command once it has imported TensorFlow, which saves each of them that import.

That is safe only before TensorFlow has started its threads, so a Python caller's workers are new processes.
This module imports no TensorFlow.
"""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice
from typing import Any, ClassVar

import joblib

from mtd_tf.training.workers import die_with, load_tensorflow, start_runtime_with

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
"""What `joblib.delayed` gives."""


class ForkedWorkers:
    ready: ClassVar["ForkedWorkers | None"] = None

    def __init__(self, count: int) -> None:
        others = set(multiprocessing.active_children())
        self._executor = ProcessPoolExecutor(
            count, multiprocessing.get_context("fork"), _settle, (os.getpid(),)
        )
        self._executor.submit(int).result()  # The first task forks them all.
        self._processes = set(multiprocessing.active_children()) - others

    def run(self, calls: Iterable[Call], jobs: int, threads: int) -> Iterator[Any]:
        """The results as they come, of at most `jobs` calls at a time."""
        tasks = (
            self._executor.submit(_call, joblib.wrap_non_picklable_objects(c, False), threads) for c in calls
        )
        running = set(islice(tasks, jobs))
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            results = [task.result() for task in done]
            running.update(islice(tasks, len(done)))
            yield from results

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
        self._executor.shutdown(cancel_futures=True)


@contextmanager
def forked_workers(count: int) -> Iterator[None]:
    """Imports TensorFlow, and keeps `count` workers ready for the block, where they can be forked."""
    if count < 2 or sys.platform != "linux" or "tensorflow" in sys.modules:
        yield
        return
    load_tensorflow()
    ForkedWorkers.ready = ForkedWorkers(count)
    try:
        yield
    finally:
        stop_forked_workers()


def stop_forked_workers() -> None:
    """Frees the workers' memory once there is nothing more to train."""
    workers, ForkedWorkers.ready = ForkedWorkers.ready, None
    if workers is not None:
        workers.stop()


def _settle(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, and stops its workers.
    die_with(parent)


def _call(call: Any, threads: int) -> Any:
    start_runtime_with(threads)
    function, arguments, keywords = call
    return function(*arguments, **keywords)
