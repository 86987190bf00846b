"""Prints results and progress, and starts TensorFlow without its messages."""

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mtd_tf.core.errors import printable
from mtd_tf.core.progress import console, log
from mtd_tf.training.workers import import_tensorflow, local_jobs

_CHARACTERS_AT_ONCE = 1_000_000


def write_whole(text: str) -> None:
    """Writes all of `text` to standard output as UTF-8, or raises OSError. A file or pipe gets it unchanged."""
    left = memoryview((printable(text) if sys.stdout.isatty() else text).encode(errors="surrogateescape"))
    sys.stdout.flush()
    while left:  # On a disk that fills up, a write takes what fits and reports no error.
        left = left[sys.stdout.buffer.write(left) :]
    sys.stdout.buffer.flush()


def write_all_or_nothing(texts: Iterable[str]) -> None:
    """Holds `texts` in an unnamed file until the last is made, so that an error leaves no part of a result."""
    with tempfile.SpooledTemporaryFile(
        _CHARACTERS_AT_ONCE, "w+", encoding="utf-8", errors="surrogatepass", newline=""
    ) as held:
        for text in texts:
            held.write(text)
        held.seek(0)
        while text := held.read(_CHARACTERS_AT_ONCE):
            write_whole(text)


def say(message: str) -> None:
    """A line for people to read."""
    write_whole(f"{printable(message)}\n")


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
