"""The error that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches

from mtd_tf.core.escapes import printable


class InputError(ValueError):
    """Raised for an argument, config or file that cannot be used. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


class Refused(InputError):
    """The input was understood, but the pool is not good enough to go live."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that points from a mistyped word to the nearest choice, or lists the choices."""
    choices = list(choices)
    if nearest := get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}."
