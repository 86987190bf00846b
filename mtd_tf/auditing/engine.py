"""One audit, in a straight line: prove, attack, check, report."""

import time
from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from mtd_tf.attacks.base import Attack
from mtd_tf.attacks.gradient.search import is_keyed
from mtd_tf.auditing.attacking import attack_and_check, open_audit, run_chosen_attacks
from mtd_tf.auditing.doubts import doubts_about_figures, doubts_about_usefulness
from mtd_tf.auditing.proving import Proofs
from mtd_tf.auditing.report import Report
from mtd_tf.auditing.sections.catalog import sections_for
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core import inputs
from mtd_tf.core.confusion import beats_majority, confusion
from mtd_tf.core.errors import InputError
from mtd_tf.measuring import metrics
from mtd_tf.measuring.result import flags_most
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.proofs.provers import without_tf32


@without_tf32()
def run_audit(task: AuditTask, attacks: Sequence[Attack] = ()) -> Report:
    """Runs the whole audit; or, given `attacks`, only those, each on every input."""
    started, sections, audit = time.monotonic(), sections_for(task.modality), open_audit(task)
    if not audit.board.counted.any():
        y = audit.board.goal.y
        raise InputError(
            f"There is nothing to attack: all {len(y):,} sampled inputs are {task.classes[y[0]]!r}, and those do "
            "not change. Give inputs of another class, raise --samples, or set audit.balanced."
        )
    proofs = Proofs(audit.board, is_wanted=not task.figure_only)
    if attacks:
        run_chosen_attacks(audit, attacks)
        proofs.tighten(audit)
    else:
        attack_and_check(audit, proofs, sections)
    for section in sections:
        if (figures := section.measure(audit)) is not None:
            audit.figures[section.name] = figures
    return _report(audit, proofs, sections, started)


def _report(
    audit: Audit[AuditTask], proofs: Proofs, sections: Sequence[ReportSection], started: float
) -> Report:
    task, board, log, rare = audit.task, audit.board, audit.log, audit.rare_classes
    classes, y, rule = list(task.classes), board.goal.y, board.target.rule
    exempt = None if task.threat.exempt is None else classes[task.threat.exempt]
    odds = rule.odds(board.clean.labels, len(classes)), rule.odds(board.labels, len(classes))
    matrix = _clean_confusion(audit)
    whole, is_better = metrics.whole_test_set(matrix, classes, rare), beats_majority(matrix)
    alarm_rate = 1 - whole["per_class"][exempt]["recall"] if exempt in whole["per_class"] else None
    if detection := audit.figures.get("detection"):
        alarm_rate = detection["false_alarm_rate"]
    doubts = doubts_about_usefulness(beats_majority=is_better, flags_most=flags_most(exempt, alarm_rate))
    doubts += doubts_about_figures(audit)
    if (floors := proofs.floors(audit)) is None:
        log.not_run["proofs"] = proofs.obstacle or ""
    found = audit.figures | audit.attachments
    return Report(
        name=task.name,
        status="inconclusive" if doubts else "ok",
        doubts=[doubt.sentence for doubt in doubts],
        doubt_codes=[doubt.code for doubt in doubts],
        clean_accuracy=board.clean_accuracy,
        worst_case_accuracy=board.accuracy,
        confidence_interval=metrics.confidence_interval(board.best.chance[board.counted]),
        resend=metrics.resend(board.best.chance[board.counted]),
        by_knowledge=log.levels,
        queries=log.queries,
        samples=int(board.counted.sum()),
        sampled=len(y),
        split=task.split,
        balanced=task.settings.balanced,
        epsilon=float(task.threat.epsilon),
        norm=task.threat.norm,
        threat=task.threat.describe(),
        brief_threat=task.threat.in_brief(),
        exempt=exempt,
        false_alarm_rate=alarm_rate,
        rare_classes=[classes[label] for label in rare],
        modality=task.modality.name,
        effort=task.settings.effort,
        n=board.target.n,
        k=rule.k,
        keyed=is_keyed(replace(board.target, threat=board.target.threat.surface)),
        classes=classes,
        majority_baseline=board.mean(y == np.bincount(y).argmax()),
        beats_majority=is_better,
        repeat_disagreement=max(0.0, 1 - board.mean((odds[0] ** 2).sum(axis=1))),
        per_class=metrics.per_class_under_attack(odds, y, classes),
        metrics=metrics.clean_and_attacked(odds, y, classes, task.threat.exempt, rare),
        whole_test_set=whole,
        attacks=log.rows,
        not_run=log.not_run,
        x=task.subject.to_user(board.x),
        y=y,
        examples=task.subject.to_user(board.best.x),
        attacked_form=(board.x, board.best.x),
        chances=board.best.chance,
        odds=odds,
        proved_accuracy=None if floors is None else board.mean(floors),
        proof=None if floors is None else proofs.figures(audit, floors),
        floors=floors,
        checks=audit.checks,
        curve=audit.curve,
        escalated=audit.escalated,
        exhaustive=audit.is_exact,
        served=task.served,
        seconds=round(time.monotonic() - started, 1),
        sections=audit.figures,
        attachments=audit.attachments,
        _shown=sections,
        **{entry.name: found[entry.name] for entry in fields(Report) if entry.name in found},
    )


def _clean_confusion(audit: Audit[AuditTask]) -> np.ndarray:
    """Counts the answers to every clean test input, or to the sample if the model is costly to ask."""
    board, count = audit.board, len(audit.task.classes)
    labels, y = board.clean.labels, board.goal.y
    if not board.target.is_costly:
        labels, y = audit.test_labels, audit.task.test.y
    batches = inputs.batches(len(y), 4096)
    odds = board.target.rule.odds
    return np.asarray(sum(confusion(odds(labels[rows], count), y[rows]) for rows in batches))
