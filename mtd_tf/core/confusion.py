"""A confusion matrix, and whether it shows that a model has learned anything."""

import numpy as np

Z_95 = 1.959964
FEWEST_ROWS = 30


def confusion(odds: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Expected counts: a row for each true class, a column for each answer."""
    matrix = np.zeros((odds.shape[1],) * 2)
    np.add.at(matrix, y, odds)
    return matrix


def rare_classes(support: np.ndarray, exempt: int | None = None) -> list[int]:
    """The classes with too few test inputs to judge by: under `FEWEST_ROWS`, and under half an even share.

    Two classes always remain, with the exempt one. The rare class of a detector is what it is there to find.
    """
    counted = np.setdiff1d(np.flatnonzero(support), [] if exempt is None else [exempt])
    rare = counted[support[counted] < min(FEWEST_ROWS, support[counted].sum() / max(1, 2 * len(counted)))]
    return rare.tolist() if np.count_nonzero(support) - len(rare) >= 2 else []


def beats_majority(matrix: np.ndarray) -> bool:
    """Whether a confusion matrix is better than always answering the commonest class, beyond sampling error.

    Accuracy or macro-recall may show that: a detector of a rare class often trades the first for the second.
    The `rare_classes` have no say in the macro-recall.
    """
    support = matrix.sum(axis=1)
    total, occurs = support.sum(), support > 0
    occurs[rare_classes(support.round())] = False
    majority, answers = support.max() / total, matrix.sum(axis=0)[occurs] / total
    by_accuracy = matrix.trace() / total - majority, majority * (1 - majority) / total
    recalls = matrix.diagonal()[occurs] / support[occurs]
    by_recall = recalls.sum() - 1, (answers * (1 - answers) / support[occurs]).sum()
    return any(lead > Z_95 * np.sqrt(variance) + 1e-9 for lead, variance in (by_accuracy, by_recall))
