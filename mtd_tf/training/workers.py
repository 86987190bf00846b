"""Starting TensorFlow without its log noise, here or in a worker process."""

import gc
import logging
import os
import platform
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from threadpoolctl import threadpool_limits

from mtd_tf.core.backend import unusable_backend
from mtd_tf.core.errors import InputError

_MOST_JOBS_BY_DEFAULT = 8


def quiet_tensorflow() -> None:
    """Call before TensorFlow is imported."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    # Several members share a GPU, and each process would otherwise claim all its memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # TensorFlow asks for the newest CPUs, but oneDNN gains a third on AVX2 too.
    if platform.machine() == "x86_64":
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.CRITICAL)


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


def import_tensorflow() -> None:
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
    import_tensorflow()
    threadpool_limits(threads)


def die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
