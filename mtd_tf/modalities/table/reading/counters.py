"""Columns that count the rows. Files are often joined class by class, so a counter gives the label away."""

import re

import numpy as np
import pandas as pd
from scipy.special import comb

from mtd_tf.data.sheets import name_words

_COUNTER_NAME = re.compile(
    r"(unnamed|(index)?level(?=\d)|(row|record|sample|line|serial|seq|s|sr|sl)?(index|idx|id|no|nr|num|number|counter)"
    r"|rows?|rownames?|serial)\d*|"
)
_FEWEST_VALUES = 20


def counts_rows(name: str, column: np.ndarray, y: np.ndarray) -> bool:
    """Whether a column numbers the rows: in any order, with rows missing, and however often it starts again.

    A name alone proves nothing. Measurements repeat by chance, and a counter repeats less often than that.
    `y` holds each row's class as a number.
    """
    is_known = np.isfinite(column)
    values, counts = np.unique(column[is_known], return_counts=True)
    if len(values) < _FEWEST_VALUES or (values % 1).any():
        return False
    is_named = bool(_COUNTER_NAME.fullmatch("".join(name_words(name))))
    # Under any other name, it must start again with a class, and only then.
    if not is_named and not 1 < counts.max() <= y.max() + 1:
        return False
    rows = pd.DataFrame({"value": column, "y": y})[is_known]
    ties = comb(rows.value_counts(), 2).sum()
    classes = rows.groupby("y")["value"].agg(["size", "min", "max"])
    # No distribution over a range gives fewer ties than the even one.
    by_chance = (comb(classes["size"], 2) / (classes["max"] - classes["min"] + 1)).sum()
    is_too_even = bool(ties < by_chance - 3 * np.sqrt(by_chance))
    if not is_named:
        return is_too_even and not ties
    is_unbroken = values[0] in (0, 1) and (np.diff(values) == 1).all() and (np.diff(counts) <= 0).all()
    return is_too_even or bool(is_unbroken)
