"""Making users' text safe to show on a terminal."""

import re

# Control characters other than tab and newline, the marks that reorder text, and undecodable bytes of file names.
_ACTS_ON_TERMINAL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""`text`, with whatever a terminal would obey spelled out, as in `\x1b`."""
    return _ACTS_ON_TERMINAL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
