"""Getting the process ready: our messages on standard error, and none of TensorFlow's."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mtd_tf.core.progress import console, log
from mtd_tf.training.workers import import_tensorflow, local_jobs


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        console.print(prefix + record.getMessage(), soft_wrap=True)


def show_progress() -> None:
    log.handlers, log.propagate = [_AboveTheBar()], False
    log.setLevel(logging.INFO)


def start_tensorflow(imports: tuple[str, ...] = ()) -> None:
    """Imports TensorFlow quietly. That takes seconds, so check the arguments first."""
    _prepare(imports)
    import_tensorflow()


@contextmanager
def tensorflow_with_workers(options: Mapping[str, Any]) -> Iterator[None]:
    """As `start_tensorflow`, for a block that trains with these `jobs`, `scheduler` and `imports`."""
    from mtd_tf.training.forked import forked_workers

    _prepare(options.get("imports", ()))
    with forked_workers(0 if options["scheduler"] else local_jobs(options["jobs"])):
        import_tensorflow()
        yield


def _prepare(imports: tuple[str, ...]) -> None:
    warnings.filterwarnings("ignore", module="keras|tensorflow")
    if imports:
        # As `python -m` would, and for the worker processes too.
        sys.path.append(str(Path.cwd()))
        paths = [os.environ.get("PYTHONPATH"), str(Path.cwd())]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
