"""What a vote is sure to withstand, if each poisoned sample can change only one member.

After Levine and Feizi, "Deep Partition Aggregation: Provable Defense against General Poisoning Attacks". Their
ties go to the lower class. Ours are random, so a tie is never counted as safe.
"""

from __future__ import annotations

import numpy as np
from scipy.stats import hypergeom

NOT_CERTIFIED = -1


def certified_radius(labels: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each row, how many members may change at will before the full vote could give anything but `y`.

    Args:
        labels: Every member's label, of shape (rows, members).
        y: The right class of each row. Where the vote is wrong or tied already, the radius is -1.

    Example:

    >>> certified_radius([[0, 0, 0, 0, 0, 1, 2]], [0])
    array([1])
    """
    labels, y = np.asarray(labels), np.asarray(y)
    own, rival = (labels == y[:, None]).sum(axis=1), np.zeros(len(y), int)
    for answer in np.unique(labels):
        rival = np.maximum(rival, (labels == answer).sum(axis=1) * (y != answer))
    return np.maximum((own - rival - 1) // 2, NOT_CERTIFIED)


def guaranteed_chance(labels: np.ndarray, y: np.ndarray, k: int, changed: int) -> np.ndarray:
    """For each row, a lower bound on the chance that `k` random members give `y`, however `changed` of them
    change. It supposes that all the wrong members agree, which is the worst they can do."""
    labels, y = np.asarray(labels), np.asarray(y)
    n = labels.shape[1]
    drawn = hypergeom(n, np.arange(n + 1), k)
    by_right_members = drawn.sf(k // 2) + (k % 2 == 0) * drawn.pmf(k // 2) / 2
    bound = by_right_members[np.maximum((labels == y[:, None]).sum(axis=1) - changed, 0)]
    return np.maximum(bound, certified_radius(labels, y) >= changed) if k == n else bound
