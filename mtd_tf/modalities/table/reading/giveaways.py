"""Columns that give the label away: a model that leans on one looks perfect and is useless."""

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier

from mtd_tf.data.splits import Split
from mtd_tf.modalities.table.settings import MAX_MAGNITUDE

_ROWS = 2000
_FEWEST_ROWS = 30
_TOO_GOOD = 0.99


def giveaways(x: dict[str, np.ndarray], y: np.ndarray) -> list[str]:
    """The columns from which alone nearly every held-out row of every class gets its label."""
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
