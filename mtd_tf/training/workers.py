"""Starting TensorFlow without its log noise, here or in a worker process."""

import logging
import os
import threading
import time
from importlib import import_module
from pathlib import Path

from mtd_tf.core.backend import unusable_backend
from mtd_tf.core.errors import InputError


def quiet_tensorflow() -> None:
    """Call before TensorFlow is imported."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    # Several members share a GPU, and each process would otherwise claim all its memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.CRITICAL)


def import_tensorflow() -> None:
    """Its C++ side writes banners about the CPU and CUDA straight to standard error, whatever the log level."""
    quiet_tensorflow()
    if problem := unusable_backend(os.environ["KERAS_BACKEND"] or "tensorflow"):
        raise InputError(problem)
    kept = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            import_module("tensorflow").config.list_logical_devices()
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def start_local_worker(parent: int, threads: int) -> None:
    os.environ["TF_NUM_INTRAOP_THREADS"] = os.environ["TF_NUM_INTEROP_THREADS"] = str(threads)

    def die_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()
    import_tensorflow()
