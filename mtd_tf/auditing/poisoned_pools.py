"""Pools with 0 to n poisoned members, scored exactly from the labels of the members and of their poisoned copies."""

from itertools import combinations
from math import comb
from typing import Any

import numpy as np

from mtd_tf.defense.odds import chance_right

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
    clean: np.ndarray, poisoned: np.ndarray, y: np.ndarray, k: int, *, wanted: bool = False
) -> list[Any]:
    """For each number of poisoned members, the mean chance of the answer `y` from one member, `k` and all.

    The attacker chooses the members: to make `y` rare, or with `wanted` to make it common.
    """
    n, points = clean.shape[1], []
    harm = (poisoned == y[:, None]).mean(axis=0) - (clean == y[:, None]).mean(axis=0)
    most_harmed = np.argsort(-harm if wanted else harm, kind="stable").tolist()
    votes = {"one_member": 1, "pool": k, "full_vote": n}
    for size in range(n + 1):
        pools = [mixed(clean, poisoned, chosen) for chosen in [*choices(n, size), most_harmed[:size]]]
        found = {
            count: [chance_right(pool, y, count).mean() for pool in pools] for count in set(votes.values())
        }
        worst = {name: float((max if wanted else min)(found[count])) for name, count in votes.items()}
        points.append({"poisoned": size, **worst, "pool_on_average": float(np.mean(found[k][:-1]))})
    return points
