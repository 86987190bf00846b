"""What a vote is sure to withstand, if each poisoned sample can change only one member.

The plain vote follows Levine and Feizi, "Deep Partition Aggregation: Provable Defense against General Poisoning
Attacks". Their ties go to the lower class. Ours are random, so a tie is never counted as safe.

The two-round vote follows Rezaei et al., "Run-Off Election: Improved Provable Defense against Data Poisoning
Attacks". Its logits have the shape (members, rows, classes).
"""

from typing import Any

import numpy as np
import tensorflow as tf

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
    right_votes, rival = (labels == y[:, None]).sum(axis=1), np.zeros(len(y), int)
    for answer in np.unique(labels):
        rival = np.maximum(rival, (labels == answer).sum(axis=1) * (y != answer))
    return np.maximum((right_votes - rival - 1) // 2, NOT_CERTIFIED)


def second_round(logits: Any) -> tf.Tensor:
    """Each member's choice, (rows, members), between the two classes with the most votes. Where classes tie for
    a place, or a member ranks them alike, the lower class number goes first."""
    votes = tf.reduce_sum(tf.one_hot(tf.argmax(logits, axis=-1), logits.shape[-1]), axis=0)
    finalists = tf.sort(tf.math.top_k(votes, 2).indices, axis=1)
    ratings = tf.gather(tf.transpose(logits, (1, 0, 2)), finalists, axis=2, batch_dims=1)
    return tf.where(ratings[..., 1] > ratings[..., 0], finalists[:, 1:], finalists[:, :1])


def runoff_radius(logits: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each row, how many members may change at will while the run-off is still sure to answer `y`.

    To beat `y`, two classes must pass it in the first round, or one must reach the second and at least tie there.
    """
    rows, classes = np.arange(len(y)), np.arange(logits.shape[-1])
    is_right = classes == y[:, None]
    # A standing ranks by votes, and then by the lower class number.
    standing = (logits.argmax(axis=-1)[..., None] == classes).sum(axis=0) - classes / (2 * len(classes))
    rivals = np.where(is_right, -np.inf, standing)
    best = np.sort(rivals, axis=1)[:, ::-1][:, :2]
    # A changed member closes one gap by two votes, and the other by one.
    gaps = np.maximum(np.ceil(standing[rows, y][:, None] - best), 0)
    to_drop = np.maximum(np.ceil(gaps / 2).max(axis=1), np.ceil(gaps.sum(axis=1) / 3))
    to_reach = np.ceil(np.ceil(best[:, :1] - rivals) / 2)
    right_logits = logits[:, rows, y][..., None]
    prefer_right = ((right_logits > logits) | ((right_logits == logits) & (y[:, None] < classes))).sum(axis=0)
    to_tie = np.ceil(prefer_right - len(logits) / 2)
    to_beat = np.maximum(to_reach, to_tie).min(axis=1)
    return np.maximum(np.minimum(to_drop, to_beat) - 1, NOT_CERTIFIED).astype(int)
