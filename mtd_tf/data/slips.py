"""Rare labels that are probably slips of the hand, and would otherwise become classes."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError

_TIMES_RARER = 10
_FEW_ROWS = 3
_RARE_SHARE = 0.01


def refuse_slips(y: np.ndarray, classes: Sequence[str], row_numbers: pd.Index) -> None:
    """Names each rare class that is spelled nearly like a far commoner one, with its rows."""
    counts = np.bincount(y, minlength=len(classes))
    bare, by_size = [*map(_bare, classes)], np.argsort(-counts, kind="stable")
    slips = []
    for rare in np.flatnonzero(counts <= max(_FEW_ROWS, _RARE_SHARE * len(y))).tolist():
        commoner = by_size[counts[by_size] >= _TIMES_RARER * counts[rare]]
        meant = next((other for other in commoner if _is_slip(bare[rare], bare[other])), None)
        if meant is not None:
            rows = [*map(str, row_numbers[y == rare])]
            where = f"row{'s' * (len(rows) > 1)} {', '.join(rows[:5])}{', ...' * (len(rows) > 5)}"
            slips.append(f"{classes[rare]!r} for {classes[meant]!r} in {where}")
    if slips:
        raise InputError(
            f"These labels are likely slips: {'; '.join(slips[:10])}. Correct them. If they are classes of "
            "their own, use --set data.check_labels=false."
        )


def _bare(label: str) -> str:
    """Without letter case, accents, spaces and punctuation. A sign at either end stays, as in `A-`."""
    return re.sub(r"[^\w+#-]|_|(?<=\w)-(?=\w)", "", unicodedata.normalize("NFKD", label.casefold()))


def _is_slip(rare: str, common: str) -> bool:
    if re.sub(r"[^\W\d]", "", rare) != re.sub(r"[^\W\d]", "", common) or not re.search(r"[^\W\d]", rare):
        return False
    if rare == common or (rare, common) in (("y", "yes"), ("n", "no"), ("t", "true"), ("f", "false")):
        return True
    if max(len(rare), len(common)) < 3:
        return False
    while rare and common and rare[0] == common[0]:
        rare, common = rare[1:], common[1:]
    # `type_a` and `type_b` are a series. Any other one letter added, lost, changed or exchanged is a slip.
    if len(rare) == len(common) == 1:
        return False
    while rare and common and rare[-1] == common[-1]:
        rare, common = rare[:-1], common[:-1]
    return max(len(rare), len(common)) == 1 or (len(rare) == 2 and rare == common[::-1])
