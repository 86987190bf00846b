"""Which spellings are one category. `matching.py` does the same in a graph. This module imports no TensorFlow."""

import re
import unicodedata
from collections.abc import Iterable

from mtd_tf.modalities.table.settings import Spelling

WHOLE_CODE = {"exact": r"^(-?[0-9]+)\.0$", "loose": r"^(-?[0-9]+)\.0+$"}
"""pandas and spreadsheets write a code such as 80 as 80.0 once its column has a gap."""


def folded(character: str) -> str:
    """A character without its letter case, and with its accents apart."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", character).casefold())


def category_key(text: str, spelling: Spelling | None) -> str:
    """What all spellings of a category have in common. With `None`, no two spellings are alike."""
    if spelling is None:
        return text
    text = re.sub(WHOLE_CODE[spelling], r"\1", text.strip())
    if spelling == "exact":
        return text
    return unicodedata.normalize("NFD", "".join(map(folded, " ".join(text.split()))))


def distinct(categories: Iterable[str], spelling: Spelling | None) -> list[str]:
    """The first spelling of each category."""
    first: dict[str, str] = {}
    for category in categories:
        first.setdefault(category_key(category, spelling), category)
    return list(first.values())
