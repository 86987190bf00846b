"""Columns that give the label away: a model that leans on one looks perfect and is useless.

A column that counts the rows is one, since files are often joined class by class.
"""

import re

import numpy as np
import pandas as pd
from scipy.special import comb

from mtd_tf.data.sheets import name_words
from mtd_tf.data.splits import Split
from mtd_tf.modalities.table.settings import MAX_MAGNITUDE

_ROWS = 2000
_FEWEST_ROWS = 30
_TOO_GOOD = 0.99
_COUNTER_NAME = re.compile(
    r"(unnamed|(index)?level(?=\d)|(row|record|sample|line|serial|seq|s|sr|sl)?(index|idx|id|no|nr|num|number|counter)"
    r"|rows?|rownames?|serial)\d*|"
)
_FEWEST_VALUES = 20


def giveaways(x: dict[str, np.ndarray], y: np.ndarray) -> list[str]:
    """The columns from which alone nearly every held-out row of every class gets its label."""
    from sklearn.tree import DecisionTreeClassifier

    sample = Split(x, y).sample_evenly(_ROWS)
    if len(sample) < _FEWEST_ROWS:
        return []
    order = np.argsort(sample.y, kind="stable")
    seen, held_out = order[::2], order[1::2]
    found = []
    for name, column in sample.x.items():
        is_category = column.dtype == object
        numbers = pd.factorize(column)[0] if is_category else column.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        values = numbers[:, None]
        # With a leaf for each number, a tree would recognise a customer's rows and call that a giveaway.
        leaves = None if is_category else 3 * max(2, len(np.unique(sample.y)))
        tree = DecisionTreeClassifier(max_leaf_nodes=leaves, random_state=0).fit(values[seen], sample.y[seen])
        right = pd.Series(tree.predict(values[held_out]) == sample.y[held_out])
        if right.groupby(sample.y[held_out]).mean().mean() >= _TOO_GOOD:
            found.append(name)
    return found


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
