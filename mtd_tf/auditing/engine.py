"""One audit, in a straight line: prove, attack, check, compare, and sum up."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mtd_tf.attacks.base import Attack
from mtd_tf.attacks.effort import EFFORTS, Effort, Stage
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.gradient.transfer import Transfer
from mtd_tf.auditing import comparisons
from mtd_tf.auditing.boosted_trees import boosted_trees
from mtd_tf.auditing.checks.doubts import FLAGS_MOST, NO_BETTER_THAN_MAJORITY, doubts_about
from mtd_tf.auditing.checks.self_checks import afresh, self_checks
from mtd_tf.auditing.columns import column_figures
from mtd_tf.auditing.detection import EqualAlarms, benign_class, detection_figures, pushed
from mtd_tf.auditing.estimate import announce_time
from mtd_tf.auditing.figures import report_of
from mtd_tf.auditing.proving import Proofs
from mtd_tf.auditing.query_audit import query_audit
from mtd_tf.auditing.records import with_records
from mtd_tf.auditing.result import UNDEFENDED, Comparison, Report
from mtd_tf.auditing.review import review
from mtd_tf.auditing.surrogates import surrogates_for
from mtd_tf.auditing.task import AuditTask
from mtd_tf.auditing.text_figures import by_edit, made_exact
from mtd_tf.core import progress
from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import bar
from mtd_tf.core.threads import in_background
from mtd_tf.data.splits import Split
from mtd_tf.measuring import plans
from mtd_tf.measuring.attack_log import AttackLog
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.proofs.member import without_tf32
from mtd_tf.subjects.base import Subject
from mtd_tf.threats.box import BoxThreat


def open_board(task: AuditTask, alarms: EqualAlarms | None = None) -> Scoreboard:
    """The sample of the test data, judged clean. The audit's own randomness is fixed, so it repeats.

    With `alarms`, the model's threshold is moved to match them.
    """
    sample = task.sample(task.test).loaded()
    target = task.subject.target(task.threat, sample.x, len(task.classes))
    target = replace(target, serves_scores="export.outputs" in task.served)
    target = alarms.matched(target) if alarms else target
    return Scoreboard(target, sample.x, Goal(sample.y, target.classes), np.random.default_rng(0))


def with_surrogates(attack: Attack, task: AuditTask) -> Attack:
    if isinstance(attack, Transfer) and attack.surrogates is None:
        return replace(attack, surrogates=surrogates_for(task, EFFORTS[task.settings.effort]))
    return attack


@without_tf32()
def run_audit(task: AuditTask, attacks: Sequence[Attack] = ()) -> Report:
    """The whole audit; or, given `attacks`, only those, each on every input."""
    started = time.monotonic()
    benign_class(task)
    log = AttackLog(open_board(task))
    if not log.board.counted.any():
        raise InputError(
            f"There is nothing to attack: all {len(log.board.goal):,} sampled inputs are "
            f"{task.classes[log.board.goal.y[0]]!r}, and those do not change. Give inputs of another class, "
            "raise --samples, or set audit.balanced."
        )
    proofs = Proofs(log.board, is_wanted=not task.figure_only)
    report = _chosen_attacks(task, log, attacks) if attacks else _full_audit(task, log, proofs)
    if not attacks and not task.figure_only and (task.baselines or report.comparisons):
        report = _with_comparisons(task, log.board, report)
    report = with_records(report, task, log.board.target, detects=not attacks)
    doubts = doubts_about(report, log.board, is_full=not attacks)
    seconds = round(time.monotonic() - started, 1)
    report = proofs.added_to(report, task)
    return replace(report, status="inconclusive" if doubts else "ok", doubts=doubts, seconds=seconds)


def _with_comparisons(task: AuditTask, board: Scoreboard, report: Report) -> Report:
    """Adds the baselines' rows, and that of the audited model."""
    added, failed, alarms = [], {}, EqualAlarms.of(task, board)
    for name, (subject, test) in task.baselines.items():
        try:
            added.append(_baseline_row(task, board, alarms, name, subject, test))
        except InputError as error:  # A server that goes down should not cost the whole audit.
            progress.log.warning("The report leaves out %s. %s", name, error)
            failed[name] = str(error)
    row = _row("this pool" if board.target.n > 1 else "this model", board, alarms, report)
    by_k = [*report.by_k, replace(row, name=f"k = {row.k}")] if report.by_k else []
    return replace(
        report,
        comparisons=[*added, *report.comparisons, row],
        by_k=sorted(by_k, key=lambda row: row.k),
        not_run=report.not_run | failed,
    )


def _row(name: str, board: Scoreboard, alarms: EqualAlarms | None, report: Report) -> Comparison:
    """The row of a model with an audit of its own, whose attacks toward the benign class count too."""
    row = comparisons.compared(name, board, alarms)
    if row.detection is not None and report.detection is not None:
        row.detection["detection_rate"] = report.detection["detection_rate"]
        row.detection["resend"] = report.detection["resend"]
    return row


def _baseline_row(
    task: AuditTask, board: Scoreboard, alarms: EqualAlarms | None, name: str, subject: Subject, test: Split
) -> Comparison:
    """A baseline gets an audit of its own on the same inputs, which starts from what `board` has found."""
    settings = task.settings.model_copy(update={"benign": alarms and task.classes[alarms.benign]})
    own = replace(
        task, subject=subject, test=test, settings=settings, train=None, partition=None, figure_only=True
    )
    log = AttackLog(open_board(own, alarms))
    log.board.submit_all(board.best.x)
    report = _full_audit(own, log, Proofs(log.board, is_wanted=False))
    if alarms and log.board.target.members and len(task.classes) > 2:
        stages = plans.evasion_attacks(log.board.target, EFFORTS[settings.effort])
        evading = comparisons.detection(log.board, alarms.benign, stages)
        report = replace(report, detection=detection_figures(own, log.board, evading))
    doubts = set(doubts_about(report, log.board, is_full=True)) - {FLAGS_MOST, NO_BETTER_THAN_MAJORITY}
    basis = "in doubt" if doubts else "weights"
    if not subject.has_weights:
        basis = "exhaustive" if report.exhaustive else "queries"
    return replace(_row(name, log.board, alarms, report), basis=basis)


def _chosen_attacks(task: AuditTask, log: AttackLog, attacks: Sequence[Attack]) -> Report:
    for attack in sorted(
        attacks, key=lambda attack: list(log.levels).index(attack.knowledge(log.board.target))
    ):
        log.alone(with_surrogates(attack, task))
    if not log.rows:
        raise InputError(" ".join(f"Cannot run {name}: {why}." for name, why in log.not_run.items()))
    return report_of(task, log)


def _full_audit(task: AuditTask, log: AttackLog, proofs: Proofs) -> Report:
    board, effort = log.board, EFFORTS[task.settings.effort].for_inputs(log.board.x)
    announce_time(board, effort)
    with bar("Attacking") as show:
        if not board.target.members:
            return query_audit(task, log, show)
        _attack(task, log, effort, lambda share: show(0.6 * share))
        benign = benign_class(task)
        # Among more classes, the detection rate has attacks of its own, which only the n-gram search makes exact.
        is_exact = made_exact(board, effort, sends=benign is None or len(task.classes) == 2)
        checks, curve = self_checks(board, effort, proofs.settle, is_exact=is_exact)
        if escalated := not all(check.passed for check in checks):
            for stage in plans.escalation(board.target, effort, board.x):
                log.cumulative(stage, " (escalated)")
            checks, curve = self_checks(board, effort.escalated(), proofs.settle)
        if task.figure_only:
            return replace(report_of(task, log), checks=checks, escalated=escalated, exhaustive=is_exact)
        show(0.7)
        _attack_without_budget(task, log, effort)
        columns = column_figures(board, effort)
        kinds = by_edit(task, board, effort, benign)
        evasion = plans.evasion_attacks(board.target, effort)
        evading = None if benign is None else comparisons.detection(board, benign, evasion)
        furthest = None if evading is None else pushed(board, evading, effort)
        show(0.8)
        if task.undefended is None and board.target.n > 1:
            log.not_run[UNDEFENDED] = "none was given"
        flag = review(task, board, effort, escalated=escalated)
        alarms = EqualAlarms.of(task, board)
        alternatives = comparisons.ways_to_answer(
            task, board, effort, alarms, escalated=escalated, is_exact=is_exact
        )
        alternatives.comparisons[:0] = boosted_trees(task, board, effort, alarms)
    log.close()
    detection = detection_figures(task, board, evading, furthest)
    found: dict[str, Any] = {"checks": checks, "escalated": escalated, "curve": curve, "detection": detection}
    found |= {"exhaustive": is_exact, "by_edit": kinds}
    return replace(report_of(task, log), **found, review=flag, columns=columns, **alternatives._asdict())


def _attack(task: AuditTask, log: AttackLog, effort: Effort, show: Callable[[float], None]) -> None:
    def run(
        log: AttackLog, stages: list[Stage], show: Callable[[float], None] = lambda share: None
    ) -> AttackLog:
        for number, stage in enumerate(stages, 1):
            log.cumulative(stage)
            show(number / len(stages))
        return log

    board, target = log.board, log.board.target
    black_box = plans.black_box_attacks(target, effort, surrogates_for(task, effort))
    white_box = plans.white_box_attacks(target, effort)
    if not effort.black_box_first:
        run(log, [*white_box, *plans.added_attacks(), *black_box], show)
    elif target.has_gradients:
        # Training surrogates takes about as long as all the attacks on the weights, and needs nothing of them.
        outside = afresh(board, np.arange(len(board.goal)))
        if board.proof is not None:
            outside.settle(board.proof)
        outsider = in_background(partial(run, AttackLog(outside), black_box))
        run(log, [*white_box, *plans.added_attacks()], show).prepend(outsider())
    else:
        run(log, [*black_box, *white_box, *plans.added_attacks()], show)
    if log.levels["data"] and "transfer" in log.not_run:
        log.levels["data"] = None  # Noise alone is no figure for that attacker.


def _attack_without_budget(task: AuditTask, log: AttackLog, effort: Effort) -> None:
    for attack in plans.unbounded_attacks(effort, log.board.x):
        if not effort.unbounded_rows or (attack.name == "generator" and task.settings.effort != "thorough"):
            log.not_run[attack.name] = (
                f"it is left out at this effort and size; ask for it with --attack {attack.name}"
            )
        else:
            log.alone(attack, effort.unbounded_rows)
    if not isinstance(task.threat, BoxThreat):
        log.in_feature_space(effort)
