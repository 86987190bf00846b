"""Getting the process ready: our messages on standard error, and none of TensorFlow's."""

import logging
import os
import sys
import warnings
from pathlib import Path

from mtd_tf.core.progress import console, log
from mtd_tf.training.workers import import_tensorflow


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        console.print(prefix + record.getMessage(), soft_wrap=True)


def show_progress() -> None:
    log.handlers, log.propagate = [_AboveTheBar()], False
    log.setLevel(logging.INFO)


def start_tensorflow(imports: tuple[str, ...] = ()) -> None:
    """Imports TensorFlow quietly. That takes seconds, so check the arguments first."""
    warnings.filterwarnings("ignore", module="keras|tensorflow")
    if imports:
        # As `python -m` would, and for the worker processes too.
        sys.path.append(str(Path.cwd()))
        paths = [os.environ.get("PYTHONPATH"), str(Path.cwd())]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    import_tensorflow()
