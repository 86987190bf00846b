"""Deals a data set's columns or pixels out to members, by what they carry.

After Hammoudeh and Lowd, "Provable Robustness Against a Union of l0 Adversarial Attacks", who deal them at random
or in strides. A vote proves most when all members are good, so here they hold a draft: the weakest member takes
the feature that adds most to those it has, as judged by a round of boosting.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import log_softmax

from mtd_tf.core.errors import InputError
from mtd_tf.data.splits import Split
from mtd_tf.threats.geometry import by_feature

_USUAL_REPEATS = 3
_BINS, _SMOOTHING = 8, 10.0
_MOST_CELLS, _MOST_ROWS, _MOST_DRAFTED = 30_000_000, 10_000, 512


@dataclass(frozen=True)
class Share:
    """What one member of a split pool learns from."""

    features: np.ndarray
    """The numbers of its columns or pixels."""
    rows: np.ndarray
    """Its training rows. One may come several times."""


def split_features(train: Split, n: int, owners: np.ndarray | None = None) -> list[Share]:
    """A share for each of `n` members. The same data always gives the same split.

    Features with the same number in `owners`, such as the parts of a date, go to one member.
    """
    classes = train.y.max() + 1
    features = len(train.x) if isinstance(train.x, dict) else by_feature(train.x[:1]).shape[1]
    owners = np.arange(features) if owners is None else owners
    most = int(np.clip(_MOST_CELLS // (features * classes), 500, _MOST_ROWS))
    chosen = np.sort(np.random.default_rng(0).permutation(len(train))[:most])
    rows = train.take(chosen).loaded()
    bins, truth = _binned(rows), np.eye(classes, dtype=np.float32)[rows.y]
    if (varying := len(np.unique(owners[(bins != bins[:, :1]).any(axis=1)]))) < n:
        raise InputError(
            f"pool.split gives each of {n} members different features, and only {varying} vary. Lower pool.n."
        )
    logits = np.tile(np.log(truth.mean(axis=0) + 1e-6), (n, len(rows), 1))
    by_worth = np.argsort(-_boost(_indicators(bins), logits[0], truth)[0], kind="stable")
    # The best feature of each owner is drafted, and brings the others along.
    by_worth = by_worth[np.sort(np.unique(owners[by_worth], return_index=True)[1])]
    drafted, rest = np.split(by_worth, [max(n, _MOST_DRAFTED)])
    indicators, is_taken = _indicators(bins[drafted]), np.zeros(len(drafted), bool)
    shares: list[list[int]] = [rest[place::n].tolist() for place in range(n)]
    losses = np.full(n, np.inf)
    while not is_taken.all():
        # Each pick sets a member back a little, so that a weak one is not buried in useless features.
        weakest = int(np.argmax(losses * 0.99 ** np.array([*map(len, shares)])))
        gains, steps = _boost(indicators, logits[weakest], truth)
        pick = int(np.argmax(np.where(is_taken, -np.inf, gains)))
        is_taken[pick] = True
        shares[weakest].append(drafted[pick])
        logits[weakest] += steps[pick, bins[drafted[pick]]]
        losses[weakest] = -(log_softmax(logits[weakest], axis=1) * truth).sum(axis=1).mean()
    repeats = np.full((n, len(train)), _USUAL_REPEATS if classes == 2 else 1)
    if classes == 2:
        repeats[:, chosen] = _by_decisiveness(logits.argmax(axis=-1) == rows.y)
    every = np.arange(len(train))
    return [
        Share(np.flatnonzero(np.isin(owners, owners[share])), every.repeat(times))
        for share, times in zip(shares, repeats, strict=True)
    ]


def _by_decisiveness(is_right: np.ndarray) -> np.ndarray:
    """From 1 to 5 for each member and row: most where the others leave it the vote that makes a proof."""
    others, n = is_right.sum(axis=0) - is_right, len(is_right)
    return np.rint(1 + 4 * np.exp(-2 * (others - n // 2 - 1) ** 2 / n)).astype(int)


def _binned(rows: Split) -> np.ndarray:
    """(features, rows): a number's quantile, or a category's place by its commonest class."""

    def binned(column: np.ndarray) -> np.ndarray:
        if column.dtype == object:
            column = pd.Series(rows.y).groupby(column).transform("mean").to_numpy()
        column = np.nan_to_num(column.astype(float), nan=-np.inf)
        # Half the cuts go by distinct values, since most of a column may be one.
        shares = np.linspace(0, 1, 4, endpoint=False)
        cuts = [np.quantile(values, shares, method="lower") for values in (column, np.unique(column))]
        return np.searchsorted(np.unique(cuts), column).astype(np.int32)

    columns = rows.x.values() if isinstance(rows.x, dict) else by_feature(rows.x).mean(axis=2).T
    return np.stack([*map(binned, columns)])


def _indicators(bins: np.ndarray) -> sparse.csr_array:
    """A row for each bin of each feature, with a 1 for the inputs in it."""
    features, rows = bins.shape
    places = (bins + _BINS * np.arange(features)[:, None]).ravel(), np.tile(np.arange(rows), features)
    return sparse.csr_array((np.ones(bins.size, np.float32), places), (_BINS * features, rows))


def _boost(
    indicators: sparse.csr_array, logits: np.ndarray, truth: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each feature, the gain of a Newton step on its bins, and that step: (features, bins, classes)."""
    chances, classes = np.exp(log_softmax(logits, axis=1)), truth.shape[1]
    sums = indicators @ np.hstack([truth - chances, chances * (1 - chances)]).astype(np.float32)
    pull, curvature = np.split(sums.reshape(-1, _BINS, 2 * classes), 2, axis=2)
    steps = np.clip((classes - 1) / classes * pull / (curvature + _SMOOTHING), -2, 2)
    return (steps * pull).sum(axis=(1, 2)), steps
