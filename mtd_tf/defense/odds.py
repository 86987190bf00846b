"""The exact odds of a random vote, given every member's label."""

from functools import lru_cache
from math import comb

import numpy as np


def chance_right(labels: np.ndarray, y: np.ndarray, k: int) -> np.ndarray:
    """Gives, for each row, the exact chance that a vote of `k` random members answers `y`.

    Args:
        labels: Every member's label, of shape (rows, members).
        y: The class asked about, for each row.
        k: How many members vote.

    Example:

    >>> mtd_tf.chance_right([[0, 0, 0, 1, 1]], [0], k=3)
    array([0.7])
    """
    labels, y = np.asarray(labels), np.asarray(y)
    if labels.ndim != 2 or y.shape != labels.shape[:1]:
        raise ValueError(
            f"Expected `labels` of shape (rows, members) and `y` of shape (rows,). "
            f"Received: {labels.shape} and {y.shape}"
        )
    if not 1 <= k <= labels.shape[1]:
        raise ValueError(f"`k` must be from 1 to the number of members, {labels.shape[1]}. Received: k={k}")
    right = labels == y[:, None]
    chance = right.all(axis=1).astype(float)
    disputed = np.flatnonzero(right.any(axis=1) & (chance == 0))
    if len(disputed):
        tallies = _tallies(np.where(right[disputed], -1, labels[disputed].astype(np.int64)))
        as_bytes = tallies.view(f"V{tallies.strides[0]}").ravel()
        _, first, same_as = np.unique(as_bytes, return_index=True, return_inverse=True)
        odds = [
            _chance_to_win(supporters, tuple(filter(None, rivals)), k)
            for supporters, *rivals in tallies[first].tolist()
        ]
        chance[disputed] = np.array(odds)[same_as]
    return chance


def odds_among(labels: np.ndarray, backs: np.ndarray, k: int) -> np.ndarray:
    """For each row and class, the chance that the class wins and that all k voters are among the members that
    back it. `backs` has the shape (rows, classes, members)."""
    counts, odds = backs.sum(axis=-1), np.zeros(backs.shape[:2])
    for count in np.unique(counts[counts >= k]).tolist():
        rows, answers = np.nonzero(counts == count)
        among = labels[rows][backs[rows, answers]].reshape(-1, count)
        odds[rows, answers] = comb(count, k) / comb(labels.shape[1], k) * chance_right(among, answers, k)
    return odds


def _tallies(labels: np.ndarray) -> np.ndarray:
    """For each row, how many members say -1, and then how many say each other class, in rising order."""
    rows, width = len(labels), labels.shape[1] + 1
    group = np.cumsum(np.diff(np.sort(labels, axis=1), axis=1, prepend=-1) != 0, axis=1)
    tallies = np.bincount((group + width * np.arange(rows)[:, None]).ravel(), minlength=rows * width)
    tallies = tallies.reshape(rows, width).astype(np.int32)
    tallies[:, 1:].sort(axis=1)
    return tallies


@lru_cache(maxsize=100_000)
def _chance_to_win(supporters: int, rivals: tuple[int, ...], k: int) -> float:
    """The chance that a class with `supporters` members wins against classes with `rivals` members each."""
    others = sum(rivals)
    ways = 0.0
    for votes in range(max(1, k - others), min(supporters, k) + 1):
        rest = k - votes
        unbeatable = votes > min(rest, max(rivals))
        ways += comb(supporters, votes) * (
            comb(others, rest) if unbeatable else _ways_to_win(rivals, votes, rest)
        )
    return min(1.0, ways / comb(supporters + others, k))


def _ways_to_win(rivals: tuple[int, ...], votes: int, rest: int) -> float:
    """Ways to draw `rest` rivals so that no class passes `votes`; a tie with t classes counts 1/(t+1)."""
    ways = np.zeros((rest + 1, min(len(rivals), rest // votes) + 2))  # by rivals drawn and classes tied
    ways[0, 0] = 1
    for size in rivals:
        before, ways = ways, np.zeros_like(ways)
        for drawn in range(min(size, votes, rest) + 1):
            reached = float(comb(size, drawn)) * before[: rest + 1 - drawn]
            if drawn == votes:
                ways[drawn:, 1:] += reached[:, :-1]
            else:
                ways[drawn:] += reached
    return float(ways[rest] @ (1 / np.arange(1, ways.shape[1] + 1)))
