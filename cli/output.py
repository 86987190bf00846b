"""Printing a command's result."""

import sys

from mtd_tf.core.escapes import printable


def write_whole(text: str) -> None:
    """Writes all of `text` to standard output as UTF-8, or raises OSError. A file or pipe gets it unchanged."""
    left = memoryview((printable(text) if sys.stdout.isatty() else text).encode(errors="surrogateescape"))
    sys.stdout.flush()
    while left:  # On a disk that fills up, a write takes what fits and reports no error.
        left = left[sys.stdout.buffer.write(left) :]
    sys.stdout.buffer.flush()


def say(message: str) -> None:
    """A line for people to read."""
    write_whole(f"{printable(message)}\n")
