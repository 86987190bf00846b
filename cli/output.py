"""Printing a command's result."""

import sys
import tempfile
from collections.abc import Iterable

from mtd_tf.core.escapes import printable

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
