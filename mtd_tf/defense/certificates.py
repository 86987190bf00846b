"""What a vote is sure to withstand, if each poisoned sample can change only one member.

After Levine and Feizi, "Deep Partition Aggregation: Provable Defense against General Poisoning Attacks". Their
ties go to the lower class. Ours are random, so a tie is never counted as safe.
"""

import numpy as np

NOT_CERTIFIED = -1


def certified_radius(labels: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Gives, for each row, how many members may change at will while the full vote still answers `y`.

    Args:
        labels: Every member's label, of shape (rows, members).
        y: The right class of each row. Where the vote is wrong or tied already, the radius is -1.

    Example:

    >>> mtd_tf.certified_radius([[0, 0, 0, 0, 0, 1, 2]], [0])
    array([1])
    """
    labels, y = np.asarray(labels), np.asarray(y)
    own, rival = (labels == y[:, None]).sum(axis=1), np.zeros(len(y), int)
    for answer in np.unique(labels):
        rival = np.maximum(rival, (labels == answer).sum(axis=1) * (y != answer))
    return np.maximum((own - rival - 1) // 2, NOT_CERTIFIED)
