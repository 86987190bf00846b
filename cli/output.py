"""Prints results and progress, and starts TensorFlow without its messages."""

import logging
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from mtd_tf.core.errors import printable
from mtd_tf.core.progress import console, log
from mtd_tf.training.workers import forked_workers, local_jobs, start_tensorflow

_CHARACTERS_AT_ONCE = 1_000_000
_OPTIONAL_FOR_KERAS = ("sklearn", "matplotlib", "scipy.signal")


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
    warnings.filterwarnings("ignore", module="keras|tensorflow")


def start_tensorflow_for_answers(imports: Sequence[str]) -> None:
    """As `start_tensorflow`, for a command that only runs a pool. It keeps Keras from importing libraries for
    its scikit-learn wrappers, plots and audio, unless the user's `imports` may need those."""
    hidden = [name for name in _OPTIONAL_FOR_KERAS if name not in sys.modules and not imports]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        start_tensorflow()
    finally:
        for name in hidden:
            del sys.modules[name]


@contextmanager
def tensorflow_with_workers(options: Mapping[str, Any]) -> Iterator[None]:
    """As `start_tensorflow`, for a block that trains with these `jobs` and `scheduler`."""
    with forked_workers(0 if options["scheduler"] else local_jobs(options["jobs"])):
        start_tensorflow()
        yield
