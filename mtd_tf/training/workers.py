"""Starting TensorFlow without its log noise, here or in worker processes. This module imports no TensorFlow."""

import gc
import logging
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from contextlib import contextmanager
from importlib import import_module
from itertools import islice
from multiprocessing import active_children, get_context
from pathlib import Path
from typing import Any, ClassVar

from threadpoolctl import threadpool_limits

from mtd_tf.core.errors import InputError, unusable_backend

_MOST_JOBS_BY_DEFAULT = 8
Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
"""What `joblib.delayed` gives."""


def quiet_tensorflow() -> None:
    """Call before TensorFlow is imported."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    let_gpu_memory_grow()
    # TensorFlow asks for the newest CPUs, but oneDNN gains a third on AVX2 too.
    if platform.machine() == "x86_64":
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.CRITICAL)


def let_gpu_memory_grow() -> None:
    """Call before TensorFlow first uses a GPU. Several workers share one, and each would claim all its memory."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


def load_tensorflow() -> None:
    """Imports TensorFlow, without starting its runtime."""
    quiet_tensorflow()
    if problem := unusable_backend(os.environ["KERAS_BACKEND"] or "tensorflow"):
        raise InputError(problem)
    if "tensorflow" in sys.modules:
        return
    # The import makes most of a million objects that stay. Searching them for garbage, now and later, takes seconds.
    gc.disable()
    try:
        with _without_banners():
            import_module("tensorflow")
    finally:
        gc.freeze()
        gc.enable()


def start_tensorflow() -> None:
    """Imports and starts TensorFlow quietly. That takes seconds, so a command checks its arguments first."""
    load_tensorflow()
    with _without_banners():
        import_module("tensorflow").config.list_logical_devices()


@contextmanager
def _without_banners() -> Iterator[None]:
    """TensorFlow's C++ side writes about the CPU and CUDA straight to standard error, whatever the log level."""
    kept = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def local_jobs(jobs: int | None) -> int:
    """How many members train at once on a CPU."""
    import joblib  # Too slow an import for `--help`.

    return jobs or min(joblib.cpu_count(), _MOST_JOBS_BY_DEFAULT)


def start_local_worker(parent: int, threads: int) -> None:
    die_with(parent)
    start_runtime_with(threads)


def start_runtime_with(threads: int) -> None:
    """Only a process's first call sets TensorFlow's threads."""
    os.environ["TF_NUM_INTRAOP_THREADS"] = os.environ["TF_NUM_INTEROP_THREADS"] = str(threads)
    start_tensorflow()
    threadpool_limits(threads)


def die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class ForkedWorkers:
    """Workers that are forked from a command once it has imported TensorFlow.

    That is safe only before TensorFlow has started its threads, so a Python caller's workers are joblib's.
    joblib cannot do this job: each of its `loky` workers spends seconds importing TensorFlow again, and its
    forking backend neither gives results as they come nor notices a worker that dies.
    """

    ready: ClassVar["ForkedWorkers | None"] = None

    def __init__(self, count: int) -> None:
        others = set(active_children())
        self._executor = ProcessPoolExecutor(count, get_context("fork"), _settle, (os.getpid(),))
        self._executor.submit(int).result()  # The first task forks them all.
        self._processes = set(active_children()) - others

    def run(self, calls: Iterable[Call], jobs: int, threads: int) -> Iterator[Any]:
        """The results as they come, of at most `jobs` calls at a time."""
        import joblib  # Too slow an import for `--help`.

        wrapped = (joblib.wrap_non_picklable_objects(call, False) for call in calls)
        tasks = (self._executor.submit(_call, call, threads) for call in wrapped)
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
