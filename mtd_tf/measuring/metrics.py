"""Figures from the exact odds of every answer, so that none depends on a lucky draw."""

from collections.abc import Collection, Sequence

import numpy as np

from mtd_tf.auditing.sections import ClassMetrics, Resend, Summary
from mtd_tf.core.confusion import FEWEST_ROWS, Z_95, beats_majority, confusion, rare_classes  # noqa: F401
from mtd_tf.measuring.settings import ATTEMPTS


def resend(chance: np.ndarray) -> Resend:
    """Accuracy when the attacker may send each input several times, and one wrong answer is a win."""
    return {str(attempts): float((chance**attempts).mean()) for attempts in ATTEMPTS}


def confidence_interval(chance: np.ndarray) -> tuple[float, float]:
    """Wilson's 95% interval. It assumes outcomes of 0 or 1, so for chances it is conservative."""
    mean, spread = float(chance.mean()), Z_95**2 / len(chance)
    half = float(np.sqrt(spread * mean * (1 - mean) + spread**2 / 4))
    centre = mean + spread / 2
    return max(0.0, (centre - half) / (1 + spread)), min(1.0, (centre + half) / (1 + spread))


def after_resending(odds: np.ndarray, y: np.ndarray, attempts: int) -> np.ndarray:
    """The odds of the last answer, if the attacker resends up to `attempts` times until one is wrong."""
    rows = np.arange(len(y))
    right = odds[rows, y]
    result = odds * _ratio(1 - right**attempts, 1 - right)[:, None]
    result[rows, y] = right**attempts
    return result


def per_class(matrix: np.ndarray, classes: Sequence[str]) -> dict[str, ClassMetrics]:
    """Precision, recall and F1 of each class that occurs."""
    hits, support = matrix.diagonal(), matrix.sum(axis=1)
    precision, recall = _ratio(hits, matrix.sum(axis=0)), _ratio(hits, support)
    f1 = _ratio(2 * precision * recall, precision + recall)
    return {
        classes[c]: {
            "support": round(support[c]),
            "precision": precision[c].item(),
            "recall": recall[c].item(),
            "f1": f1[c].item(),
        }
        for c in np.flatnonzero(support).tolist()
    }


def summary(
    matrix: np.ndarray, classes: Sequence[str], exempt: int | None = None, rare: Collection[int] = ()
) -> Summary:
    """Leaves out the inputs of the `exempt` class, though its false alarms still lower the others' precision.
    The means over classes also leave out the `rare` ones, unless no other occurs."""
    counted = matrix * (np.arange(len(matrix)) != exempt)[:, None]
    found, present = per_class(matrix, classes), np.flatnonzero(counted.sum(axis=1)).tolist()
    table = [found[classes[c]] for c in [c for c in present if c not in rare] or present]
    shares = counted / counted.sum()
    distance = np.abs(np.subtract.outer(np.arange(len(matrix)), np.arange(len(matrix))))
    squared = float((shares * distance**2).sum())
    return {
        "accuracy": float(shares.trace()),
        "macro_precision": float(np.mean([row["precision"] for row in table])),
        "macro_recall": float(np.mean([row["recall"] for row in table])),
        "macro_f1": float(np.mean([row["f1"] for row in table])),
        "mae": float((shares * distance).sum()),
        "mse": squared,
        "rmse": squared**0.5,
    }


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.zeros_like(top, float), where=bottom > 0)
