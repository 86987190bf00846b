"""The linear model that an n-gram member starts from, so that its training need only harden it."""

import warnings

import numpy as np
from scipy import sparse

_COST, _PASSES = 0.5, 6
_COMMONNESS_POWER, _OFFSET_SCALE = 0.1, 0.2


def leanings(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How well each n-gram tells the classes apart, and how much it speaks for each.

    After Wang and Manning, "Baselines and Bigrams".

    Args:
        counts: The texts that hold it, of shape (grams, classes).
    """
    classes = counts.shape[1]
    prior = (counts.sum(axis=0) + 1) / (counts.sum() + classes)
    leaning = np.log(counts / prior + classes)
    spread = leaning.std(axis=1, keepdims=True) + 1e-3
    return spread, (leaning - np.median(leaning, axis=1, keepdims=True)).clip(0)


def fitted_start(presence: sparse.csr_array, y: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The weights and offsets of one support vector machine per class. No seed enters.

    As in TF-IDF, each text is scaled to length 1. That moves all its scores alike, so a member can do without it.
    """
    from sklearn.svm import LinearSVC  # Predicting needs no sklearn.

    counts = presence.T @ np.eye(classes, dtype=np.float32)[y]
    scales = np.add(*leanings(counts)) * (counts.sum(axis=1, keepdims=True) / 5) ** _COMMONNESS_POWER
    lengths = np.sqrt(presence @ np.square(scales).mean(axis=1))
    typical = lengths.mean()
    # The offset is the weight of one more n-gram, which every text holds.
    scales = np.vstack([scales, np.full(classes, _OFFSET_SCALE * typical)])
    held = sparse.hstack([presence, sparse.csr_array(np.ones((len(y), 1)))], "csr")
    shares = np.repeat(1 / np.maximum(lengths, _OFFSET_SCALE * typical), np.diff(held.indptr))
    indices, starts = held.indices.astype(np.int32), held.indptr.astype(np.int32)
    weights = np.zeros(scales.shape)
    for label in range(classes):
        if 0 < (y == label).sum() < len(y):
            scaled = sparse.csr_array((shares * scales[indices, label], indices, starts), held.shape)
            machine = LinearSVC(C=_COST, dual=True, fit_intercept=False, max_iter=_PASSES, random_state=0)
            with warnings.catch_warnings(action="ignore"):
                weights[:, label] = machine.fit(scaled, y == label).coef_[0]
        else:
            weights[-1, label] = (1 if label in y else -1) / _OFFSET_SCALE**2
    weights *= scales / typical
    return weights[:-1], weights[-1]
