"""From a scoreboard to the report's figures."""

from __future__ import annotations

from typing import Any

import numpy as np

from mtd_tf import inputs
from mtd_tf.attacks.goal import Goal
from mtd_tf.auditing import metrics
from mtd_tf.auditing.case import Case
from mtd_tf.auditing.certificate import certificate
from mtd_tf.auditing.result import Report
from mtd_tf.auditing.rows import Log
from mtd_tf.auditing.scoreboard import Scoreboard
from mtd_tf.auditing.settings import ATTEMPTS
from mtd_tf.datasets.labels import as_text, class_ids
from mtd_tf.datasets.splits import Split

_MOST_CLASSES_IN_FULL, _MOST_CELLS = 100, 4000


def benign_class(case: Case) -> int | None:
    benign = case.settings.benign
    return None if benign is None else int(class_ids(as_text([benign]), case.classes)[0])


def summed_up(case: Case, log: Log, doubts: list[str]) -> Report:
    board, classes, y = log.board, list(case.classes), log.board.goal.y
    clean_odds, worst_odds = board.target.odds(board.clean.labels), board.target.odds(board.labels)
    clean, worst = metrics.confusion(clean_odds, y), metrics.confusion(worst_odds, y)
    resent = {
        str(times): metrics.confusion(metrics.after_resending(worst_odds, y, times), y) for times in ATTEMPTS
    }
    attacked = metrics.per_class(worst, classes)
    # Clean figures cost little, so they are also given for every test input.
    whole = case.test if board.target.members else Split(board.x, y)
    labels = board.target.labels(whole.x) if len(whole) > len(y) else board.clean.labels
    matrix = sum(
        metrics.confusion(board.target.odds(labels[rows]), whole.y[rows])
        for rows in inputs.batches(len(whole), 4096)
    )
    return Report(
        name=case.name,
        status="inconclusive" if doubts else "ok",
        doubts=doubts,
        clean_accuracy=float(board.clean.chance.mean()),
        worst_case_accuracy=board.accuracy,
        confidence_interval=metrics.confidence_interval(board.best.chance),
        resend=metrics.resend(board.best.chance),
        by_knowledge=log.levels,
        samples=len(y),
        split=case.split,
        balanced=case.settings.balanced,
        epsilon=float(case.threat.epsilon),
        norm=case.threat.norm,
        threat=case.threat.describe(),
        modality=case.modality.name,
        effort=case.settings.effort,
        n=board.target.n,
        k=board.target.k,
        keyed=board.target.is_keyed,
        classes=classes,
        majority_baseline=float(np.bincount(y).max() / len(y)),
        beats_majority=metrics.beats_majority(np.asarray(matrix)),
        repeat_disagreement=max(0.0, float(1 - (clean_odds**2).sum(axis=1).mean())),
        per_class={
            name: row | {f"worst_case_{key}": attacked[name][key] for key in ("precision", "recall", "f1")}
            for name, row in metrics.per_class(clean, classes).items()
        },
        metrics={
            "clean": metrics.summary(clean, classes) | _confusion(clean),
            "attacked": metrics.summary(worst, classes)
            | _confusion(worst)
            | {"resend": {times: metrics.summary(matrix, classes) for times, matrix in resent.items()}},
        },
        whole_test_set=_whole_test_set(matrix, classes),
        certificate=certificate(labels, whole.y, board.target.k, case.partition) if case.partition else None,
        attacks=log.rows,
        not_run=log.not_run,
        x=board.x,
        y=y,
        examples=board.best.x,
        chances=board.best.chance,
        odds=(clean_odds, worst_odds),
        training=case.histories,
    )


def _confusion(matrix: np.ndarray) -> dict[str, Any]:
    """The whole matrix, or for many classes its largest cells, as [true class, answer, count]."""
    if len(matrix) <= _MOST_CLASSES_IN_FULL:
        return {"confusion": matrix.round(3).tolist()}
    cells = np.argwhere(matrix)
    largest = cells[np.argsort(-matrix[*cells.T], kind="stable")[:_MOST_CELLS]].tolist()
    return {"confusion": None, "confusion_cells": [[*cell, round(matrix[*cell], 3)] for cell in largest]}


def _whole_test_set(matrix: Any, classes: list[str]) -> dict[str, Any]:
    return {
        "samples": round(matrix.sum()),
        "majority_baseline": float(matrix.sum(axis=1).max() / matrix.sum()),
        **metrics.summary(matrix, classes),
        "per_class": metrics.per_class(matrix, classes),
    }


def detection_figures(case: Case, board: Scoreboard, evading: Scoreboard | None) -> dict[str, Any] | None:
    """An alarm is any answer but the benign class."""
    benign = benign_class(case)
    if benign is None or (board.goal.y == benign).all():
        return None
    is_benign = board.goal.y == benign
    alarm = board.target.chance(
        board.labels, Goal(board.goal.y, board.goal.classes, np.full(len(is_benign), benign))
    )
    detected = alarm[~is_benign] if evading is None else np.minimum(alarm[~is_benign], evading.best.chance)
    clean_alarm = 1 - board.target.odds(board.clean.labels)[:, benign]
    return {
        "benign": case.classes[benign],
        "clean_detection_rate": float(clean_alarm[~is_benign].mean()),
        "detection_rate": float(detected.mean()),
        "resend": metrics.resend(detected),
        "false_alarm_rate": float(clean_alarm[is_benign].mean()) if is_benign.any() else None,
        "attacked_false_alarm_rate": float(alarm[is_benign].mean()) if is_benign.any() else None,
    }
