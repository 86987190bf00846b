"""The audit from start to end: attack, check, escalate, compare, and sum up."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mtd_tf import inputs
from mtd_tf.attacks.base import Attack
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.target import Target
from mtd_tf.attacks.transfer import Transfer
from mtd_tf.auditing import comparisons, plans
from mtd_tf.auditing.black_box import BlackBox, BlackBoxTarget
from mtd_tf.auditing.case import Case
from mtd_tf.auditing.checks import self_checks
from mtd_tf.auditing.result import AttackRow, Report
from mtd_tf.auditing.rows import Log
from mtd_tf.auditing.scoreboard import Scoreboard
from mtd_tf.auditing.summing_up import benign_class, detection_figures, summed_up
from mtd_tf.auditing.surrogates import surrogates_for
from mtd_tf.errors import InputError
from mtd_tf.progress import bar

_NOTHING_TO_OVERSTATE = 0.01


def open_board(case: Case) -> Scoreboard:
    """The sample of the test data, judged clean. The audit's own randomness is fixed, so it repeats."""
    sample = (case.test.sample_evenly if case.settings.balanced else case.test.sample)(case.settings.samples)
    if isinstance(case.model, BlackBox):
        target: Target = BlackBoxTarget([], 1, case.threat, box=case.model, class_count=len(case.classes))
    else:
        target = Target.of(case.model, case.threat, sample.x)
    if {member.classes for member in target.members} - {len(case.classes)}:
        raise InputError(f"The model gives {target.classes} classes, and {len(case.classes)} are named.")
    return Scoreboard(target, sample.x, Goal(sample.y, target.classes), np.random.default_rng(0))


def with_surrogates(attack: Attack, case: Case) -> Attack:
    if isinstance(attack, Transfer) and attack.surrogates is None:
        return replace(attack, surrogates=surrogates_for(case, plans.EFFORTS[case.settings.effort]))
    return attack


def run_audit(case: Case, attacks: Sequence[Attack] = ()) -> Report:
    """The whole audit; or, given `attacks`, only those, each on every input."""
    started = time.monotonic()
    benign_class(case)
    log = Log(open_board(case))
    doubts = []
    if attacks:
        for attack in sorted(
            attacks, key=lambda attack: list(log.levels).index(attack.knowledge(log.board.target))
        ):
            log.alone(with_surrogates(attack, case))
        if not log.rows:
            raise InputError(" ".join(f"Cannot run {name}: {why}." for name, why in log.not_run.items()))
        found: dict[str, Any] = {}
        doubts.append("Only the chosen attacks ran, and others may do better.")
    else:
        with bar("Attacking") as show:
            found = _full_audit(case, log, show)
    board = log.board
    doubts += [
        f"Self-check failed: {check.name.lower()}. {check.detail}"
        for check in found.get("checks", [])
        if not check.passed
    ]
    doubts += [f"The threat refused {count} proposals of {name}." for name, count in board.refused.items()]
    if isinstance(case.model, BlackBox):
        doubts.append(
            "A SavedModel can only be queried. For the worst case, audit its run folder or .keras file."
        )
    if any(member.is_random for member in board.target.members):
        doubts.append("A member is random itself, so its answers cannot be scored exactly.")
    report = replace(summed_up(case, log, doubts), **found, seconds=round(time.monotonic() - started, 1))
    figures = [
        report.figure(),
        report.figure("macro-recall"),
        (report.detection or {}).get("detection_rate", 0),
    ]
    doubts = [*_unfit(report, board.target), *doubts * (max(figures) > _NOTHING_TO_OVERSTATE)]
    return replace(report, status="inconclusive" if doubts else "ok", doubts=doubts)


def _unfit(report: Report, target: Target) -> Iterator[str]:
    """Why no figure for this model would mean anything, however low."""
    if not report.beats_majority:
        yield (
            "Without attack, the model is not clearly better than always answering the commonest class. Check "
            "that its inputs are prepared as in its training, its labels, and that there are enough test inputs."
        )
    if target.depends_on_batch:
        yield (
            "The model's answer to an input depends on the rest of its batch, as when batch normalisation runs "
            "in training mode. Each input was scored alone. An attacker who fills the batch can do more."
        )


def _full_audit(case: Case, log: Log, show: Callable[[float], None]) -> dict[str, Any]:
    board, effort = log.board, plans.EFFORTS[case.settings.effort]
    target, surrogates = board.target, surrogates_for(case, effort)
    stages = plans.outsider(target, effort, surrogates)
    if target.members:
        stages += [
            stage
            for plan in (plans.papers, plans.sweep, plans.pursuit, plans.polish)
            for stage in plan(target, effort)
        ]
    for number, stage in enumerate(stages, 1):
        log.cumulative(stage)
        show(0.55 * number / len(stages))
    if log.levels["data"] and "transfer" in log.not_run:
        log.levels["data"] = None  # Noise alone is no figure for that attacker.
    if not target.members:
        log.not_run["attacks with gradients, and the self-checks"] = "a SavedModel can only be queried"
        return {"detection": detection_figures(case, board, None)}

    checks, curve = self_checks(board, effort)
    escalates = not all(check.passed for check in checks)
    if escalates:
        harder = effort.escalated()
        searches = [stage for stage in plans.outsider(target, harder, None) if stage.attack.queries()]
        for stage in [
            *plans.unmasking(target, effort, board.x),
            *plans.sweep(target, harder),
            *plans.pursuit(target, harder),
            *searches,
            *plans.polish(target, harder),
        ]:
            log.cumulative(stage, " (escalated)")
        checks, curve = self_checks(board, harder)
    if case.figure_only:
        return {"checks": checks, "escalated": escalates}
    show(0.62)
    _beyond_budget(case, log)
    show(0.67)
    benign = benign_class(case)
    evading = None if benign is None else comparisons.detection(board, benign, effort)
    found = _compare(case, log, lambda share: show(0.7 + 0.3 * share))
    last = [row for row in log.rows if row.cumulative][-1:]
    if last and board.accuracy < last[0].accuracy:
        name = "inputs found by the checks and comparisons"
        log.rows.append(AttackRow(name, "everything", board.accuracy, True, len(board.goal), 0.0))
    log.levels["everything"] = board.accuracy
    detection = detection_figures(case, board, evading)
    return {**found, "checks": checks, "escalated": escalates, "curve": curve, "detection": detection}


def _beyond_budget(case: Case, log: Log) -> None:
    effort = plans.EFFORTS[case.settings.effort]
    for attack in plans.beyond_budget(effort, log.board.x):
        if not effort.unbounded_rows or (attack.name == "generator" and case.settings.effort != "thorough"):
            log.not_run[attack.name] = (
                f"it is left out at this effort; ask for it with --attack {attack.name}"
            )
        else:
            log.alone(attack, effort.unbounded_rows)
    if case.modality.name in ("table", "text"):
        log.in_feature_space(effort)


def _compare(case: Case, log: Log, show: Callable[[float], None]) -> dict[str, Any]:
    board, effort = log.board, replace(plans.EFFORTS[case.settings.effort], spares_none=False)
    target, sides = board.target, {}
    if case.undefended is not None:
        sides["undefended model"] = comparisons.undefended(board, case.undefended, effort)
    elif target.n > 1:
        log.not_run["undefended model"] = "none was given"
    if target.n == 1:
        return {"comparisons": [comparisons.compared(name, side) for name, side in sides.items()]}
    transfer = comparisons.member_transfer(board, effort)
    show(0.15)
    best = target.only([comparisons.best_member(board, transfer)])
    sides["best single member"] = comparisons.beside(board, best, effort)
    at_k = {}
    # They start from all that the pool's audit found, and each costs as much again.
    for_other_k = (
        effort
        if case.settings.all_k or case.settings.effort == "quick"
        else replace(plans.EFFORTS["standard"], spares_none=False)
    )
    ks = sorted(set(range(1, target.n + 1) if case.settings.all_k else (1, target.n)) - {target.k})
    for number, k in enumerate(ks):
        show(0.3 + 0.7 * number / len(ks))
        at_k[k] = comparisons.beside(board, replace(target, k=k), for_other_k)
    # An input that was found against one way of answering may be the worst for another.
    everyone = [board, *sides.values(), *at_k.values()]
    for finder in everyone:
        for other in everyone:
            if other is not finder and len(rows := other.best.standing):
                other.submit_all(inputs.take(finder.best.x, rows), rows)
    names = {1: "plain MTD (one random member)", target.n: "full vote"}
    sides |= {name: at_k[k] for k, name in names.items() if k in at_k}
    at_k[target.k] = board
    return {
        "transfer": transfer,
        "comparisons": [
            comparisons.compared(name, side) for name, side in {**sides, "this pool": board}.items()
        ],
        "by_k": [comparisons.compared(f"k = {k}", at_k[k]) for k in sorted(at_k)]
        if case.settings.all_k
        else [],
    }
