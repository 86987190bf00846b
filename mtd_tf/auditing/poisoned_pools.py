"""Pools with 0 to n poisoned members, scored exactly from the logits of the members and of their poisoned copies."""

from itertools import combinations
from math import comb
from typing import Any

import numpy as np

from mtd_tf.defense.odds import chance_right
from mtd_tf.defense.vote_rule import VoteRule

_MOST_CHOICES = 20


def choices(n: int, size: int) -> list[list[int]]:
    """Every way to choose `size` of the members, or a fixed random sample of the ways if there are many."""
    if comb(n, size) <= _MOST_CHOICES:
        return [list(chosen) for chosen in combinations(range(n), size)]
    rng = np.random.default_rng(size)
    return [sorted(rng.permutation(n)[:size].tolist()) for _ in range(_MOST_CHOICES)]


def mixed(clean: np.ndarray, poisoned: np.ndarray, chosen: list[int]) -> np.ndarray:
    return np.where(np.isin(np.arange(clean.shape[1]), chosen), poisoned, clean)


def sweep(
    clean: np.ndarray, poisoned: np.ndarray, y: np.ndarray, rule: VoteRule, *, wanted: bool = False
) -> list[Any]:
    """For each number of poisoned members, the mean chance of the answer `y` from one member, the `rule` and all.

    `clean` and `poisoned` are logits, (members, rows, classes), since a run-off needs each member's later choices.
    The attacker chooses the members: to make `y` rare, or with `wanted` to make it common.
    """
    n, points = len(clean), []
    before, after = clean.argmax(axis=-1).T, poisoned.argmax(axis=-1).T
    harm = (after == y[:, None]).mean(axis=0) - (before == y[:, None]).mean(axis=0)
    most_harmed = np.argsort(-harm if wanted else harm, kind="stable").tolist()

    def chances(chosen: list[int]) -> list[float]:
        labels = ballots = mixed(before, after, chosen)
        if rule.runoff:
            is_chosen = np.isin(np.arange(n), chosen)[:, None, None]
            ballots = rule.ballots(labels, np.where(is_chosen, poisoned, clean))
        by_k = {k: chance_right(ballots, y, k).mean() for k in {rule.k, n}}
        return [(labels == y[:, None]).mean(), by_k[rule.k], by_k[n]]

    for size in range(n + 1):
        found = np.array([chances(chosen) for chosen in [*choices(n, size), most_harmed[:size]]])
        worst = (found.max(axis=0) if wanted else found.min(axis=0)).tolist()
        votes = dict(zip(("one_member", "pool", "full_vote"), worst, strict=True))
        points.append({"poisoned": size, **votes, "pool_on_average": float(found[:-1, 1].mean())})
    return points
