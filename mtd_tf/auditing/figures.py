"""From a scoreboard to the report's figures."""

from functools import partial

import numpy as np

from mtd_tf.attacks.gradient.gradients import is_keyed
from mtd_tf.auditing.certificate import certificate
from mtd_tf.auditing.result import Report
from mtd_tf.auditing.sections import (
    Backbone,
    Certificate,
    ClassMetrics,
    HeldOut,
    Metrics,
    Summary,
    WholeTestSet,
)
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core import inputs
from mtd_tf.data.splits import Split
from mtd_tf.defense.backbone import shared_backbone
from mtd_tf.measuring import metrics
from mtd_tf.measuring.attack_log import AttackLog
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.measuring.settings import ATTEMPTS
from mtd_tf.subjects.black_box import BlackBoxTarget

_MOST_CLASSES_IN_FULL, _MOST_CELLS = 100, 4000


def is_costly(board: Scoreboard) -> bool:
    """Unless they are, clean figures are also given for every test input."""
    return isinstance(board.target, BlackBoxTarget) and board.target.is_costly


def rare_classes(task: AuditTask) -> list[int]:
    """By the whole test split, so that the draw of a sample cannot drop a class from a gate."""
    return metrics.rare_classes(np.bincount(task.test.y), task.threat.exempt)


def report_of(task: AuditTask, log: AttackLog) -> Report:
    board, classes, y = log.board, list(task.classes), log.board.goal.y
    rule, count = board.target.rule, len(classes)
    clean_odds, worst_odds = rule.odds(board.clean.labels, count), rule.odds(board.labels, count)
    clean, worst = metrics.confusion(clean_odds, y), metrics.confusion(worst_odds, y)
    exempt, counted, rare = task.threat.exempt, board.counted, rare_classes(task)
    summary = partial(metrics.summary, classes=classes, exempt=exempt, rare=rare)
    attacked = _metrics(worst, summary(worst))
    attacked["resend"] = {}
    for times in ATTEMPTS:
        resent = metrics.after_resending(worst_odds, y, times)
        attacked["resend"][str(times)] = summary(metrics.confusion(resent, y))
    whole = Split(board.x, y) if is_costly(board) else task.test
    labels = board.target.labels(whole.x) if len(whole) > len(y) else board.clean.labels
    batches = inputs.batches(len(whole), 4096)
    counts = (metrics.confusion(rule.odds(labels[rows], count), whole.y[rows]) for rows in batches)
    matrix = np.asarray(sum(counts))
    return Report(
        name=task.name,
        status="inconclusive",
        doubts=[],
        clean_accuracy=board.clean_accuracy,
        worst_case_accuracy=board.accuracy,
        confidence_interval=metrics.confidence_interval(board.best.chance[counted]),
        resend=metrics.resend(board.best.chance[counted]),
        by_knowledge=log.levels,
        queries=log.queries,
        samples=int(counted.sum()),
        sampled=len(y),
        split=task.split,
        balanced=task.settings.balanced,
        epsilon=float(task.threat.epsilon),
        norm=task.threat.norm,
        threat=task.threat.describe(),
        exempt=None if exempt is None else classes[exempt],
        rare_classes=[classes[label] for label in rare],
        modality=task.modality.name,
        effort=task.settings.effort,
        n=board.target.n,
        k=rule.k,
        keyed=is_keyed(board.target),
        classes=classes,
        majority_baseline=board.mean(y == np.bincount(y).argmax()),
        beats_majority=metrics.beats_majority(matrix),
        repeat_disagreement=max(0.0, 1 - board.mean((clean_odds**2).sum(axis=1))),
        per_class=_per_class(clean, worst, classes),
        metrics={"clean": _metrics(clean, summary(clean)), "attacked": attacked},
        whole_test_set=_whole_test_set(matrix, classes, rare),
        certificate=_certificate(task, board, whole),
        held_out=_held_out(task),
        backbone=_backbone(board),
        attacks=log.rows,
        not_run=log.not_run,
        x=board.x,
        y=y,
        examples=board.best.x,
        chances=board.best.chance,
        odds=(clean_odds, worst_odds),
        served=task.served,
        training=task.histories,
    )


def _certificate(task: AuditTask, board: Scoreboard, whole: Split) -> Certificate | None:
    if not task.partition:
        return None
    logits, counted = board.target.run_all(whole.x)[1], task.threat.attackers(whole.y)
    return certificate(logits, whole.y, board.target.rule, task.partition, counted)


def _held_out(task: AuditTask) -> HeldOut | None:
    if task.train is None:
        return None
    repeated = int(np.isin(task.test.hashes, task.train.hashes).sum())
    return {
        "method": task.split_method,
        "rows": len(task.test),
        "also_in_training": repeated,
        "may_be_known": task.is_test_known,
    }


def _backbone(board: Scoreboard) -> Backbone | None:
    members = [member.model for member in board.target.members]
    if len(members) < 2 or (backbone := shared_backbone(members)) is None:
        return None
    return {
        "layer": backbone.body.layers[-2].name,
        "share": backbone.count_params() / members[0].count_params(),
    }


def _per_class(clean: np.ndarray, worst: np.ndarray, classes: list[str]) -> dict[str, ClassMetrics]:
    table = metrics.per_class(clean, classes)
    for name, attacked in metrics.per_class(worst, classes).items():
        table[name]["worst_case_precision"] = attacked["precision"]
        table[name]["worst_case_recall"] = attacked["recall"]
        table[name]["worst_case_f1"] = attacked["f1"]
    return table


def _metrics(matrix: np.ndarray, summary: Summary) -> Metrics:
    if len(matrix) <= _MOST_CLASSES_IN_FULL:
        return {**summary, "confusion": matrix.round(3).tolist()}
    cells = np.argwhere(matrix)
    largest = cells[np.argsort(-matrix[*cells.T], kind="stable")[:_MOST_CELLS]].tolist()
    counts = [[*cell, round(matrix[*cell], 3)] for cell in largest]
    return {**summary, "confusion": None, "confusion_cells": counts}


def _whole_test_set(matrix: np.ndarray, classes: list[str], rare: list[int]) -> WholeTestSet:
    return {
        "samples": round(matrix.sum()),
        "majority_baseline": float(matrix.sum(axis=1).max() / matrix.sum()),
        **metrics.summary(matrix, classes, rare=rare),
        "per_class": metrics.per_class(matrix, classes),
    }
