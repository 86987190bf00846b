"""Figures from the exact odds of every answer, so that none depends on a lucky draw."""

from collections.abc import Collection, Sequence
from typing import NotRequired, TypedDict

import numpy as np

from mtd_tf.core.confusion import Z_95, confusion
from mtd_tf.measuring.settings import ATTEMPTS

_MOST_CLASSES_IN_FULL, _MOST_CELLS = 100, 4000

Resend = dict[str, float]
"""A figure by the number of times that the attacker may send each input: "1", "10" or "100"."""


class ClassMetrics(TypedDict):
    """Figures of one class, which has `support` inputs. Only `Report.per_class` has those under attack."""

    support: int
    precision: float
    recall: float
    f1: float
    worst_case_precision: NotRequired[float]
    worst_case_recall: NotRequired[float]
    worst_case_f1: NotRequired[float]


class Summary(TypedDict):
    """Figures over the counted inputs. The macro averages leave out the report's `exempt` and `rare_classes`. MAE,
    MSE and RMSE are taken between class numbers, as in HybridMTD."""

    accuracy: float
    macro_precision: float
    macro_recall: float
    macro_f1: float
    mae: float
    mse: float
    rmse: float


class Metrics(Summary, total=False):
    """A `Summary` with its confusion matrix of expected counts: a row per true class, a column per answer.

    For many classes `confusion` is `None`, and `confusion_cells` has the largest cells as [true class, answer,
    count]. Under attack, `resend` has a `Summary` for each number of attempts.
    """

    confusion: list[list[float]] | None
    confusion_cells: list[list[float]]
    resend: dict[str, Summary]


class WholeTestSet(Summary):
    """Clean figures on every test input, including those that were not sampled and those of an exempt class."""

    samples: int
    majority_baseline: float
    per_class: dict[str, ClassMetrics]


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


def clean_and_attacked(
    odds: tuple[np.ndarray, np.ndarray],
    y: np.ndarray,
    classes: Sequence[str],
    exempt: int | None,
    rare: list[int],
) -> dict[str, Metrics]:
    """Gives the `Metrics` of the clean and of the attacked inputs, from the odds of every answer to each."""
    clean, worst = (confusion(each, y) for each in odds)
    attacked = _with_matrix(summary(worst, classes, exempt, rare), worst)
    attacked["resend"] = {
        str(times): summary(confusion(after_resending(odds[1], y, times), y), classes, exempt, rare)
        for times in ATTEMPTS
    }
    return {"clean": _with_matrix(summary(clean, classes, exempt, rare), clean), "attacked": attacked}


def _with_matrix(figures: Summary, matrix: np.ndarray) -> Metrics:
    if len(matrix) <= _MOST_CLASSES_IN_FULL:
        return {**figures, "confusion": matrix.round(3).tolist()}
    cells = np.argwhere(matrix)
    largest = cells[np.argsort(-matrix[*cells.T], kind="stable")[:_MOST_CELLS]].tolist()
    counts = [[*cell, round(matrix[*cell], 3)] for cell in largest]
    return {**figures, "confusion": None, "confusion_cells": counts}


def per_class_under_attack(
    odds: tuple[np.ndarray, np.ndarray], y: np.ndarray, classes: Sequence[str]
) -> dict[str, ClassMetrics]:
    """Gives each class's clean figures, with its worst-case figures beside them."""
    table, worst = (per_class(confusion(each, y), classes) for each in odds)
    for name, attacked in worst.items():
        table[name]["worst_case_precision"] = attacked["precision"]
        table[name]["worst_case_recall"] = attacked["recall"]
        table[name]["worst_case_f1"] = attacked["f1"]
    return table


def whole_test_set(matrix: np.ndarray, classes: Sequence[str], rare: list[int]) -> WholeTestSet:
    return {
        "samples": round(matrix.sum()),
        "majority_baseline": float(matrix.sum(axis=1).max() / matrix.sum()),
        **summary(matrix, classes, rare=rare),
        "per_class": per_class(matrix, classes),
    }


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.zeros_like(top, float), where=bottom > 0)
