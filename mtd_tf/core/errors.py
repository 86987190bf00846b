"""The errors that users are meant to read, and users' text made safe to show on a terminal."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

# Control characters other than tab and newline, the marks that reorder text, and undecodable bytes of file names.
_ACTS_ON_TERMINAL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""`text`, with whatever a terminal would obey spelled out, as in `\x1b`."""
    return _ACTS_ON_TERMINAL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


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
