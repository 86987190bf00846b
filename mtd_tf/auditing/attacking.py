"""The middle of an audit: attack the model, check the attacks, and let the sections attack."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mtd_tf.attacks.base import EFFORTS, Attack, Effort, Stage
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.gradient.search import Gradients
from mtd_tf.attacks.gradient.transfer import Transfer
from mtd_tf.auditing.detection import EqualAlarms, benign_class, evade
from mtd_tf.auditing.proving import Proofs
from mtd_tf.auditing.query_attacks import attack_by_queries
from mtd_tf.auditing.self_checks import self_checks
from mtd_tf.auditing.surrogates import surrogates_for
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import Show, bar, duration, log
from mtd_tf.core.threads import in_background
from mtd_tf.measuring import plans
from mtd_tf.measuring.attack_log import AttackLog
from mtd_tf.measuring.exhaustive import spot_check
from mtd_tf.measuring.scoreboard import Scoreboard, new_scoreboard
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.proofs.provers import without_tf32
from mtd_tf.subjects.black_box import OutOfQueries

_WEIGHTS_WORTH_TIMING = 500_000
_SECONDS_WORTH_SAYING = 120
_STEPS_TO_FALL = 3


def open_board(task: AuditTask, alarms: EqualAlarms | None = None) -> Scoreboard:
    """Scores the clean sample of the test data. The audit's randomness is fixed, so it repeats.

    With `alarms`, the model's threshold is moved to match them.
    """
    sample = task.sample(task.test).loaded()
    target = task.subject.target(task.threat, sample.x, len(task.classes))
    target = replace(target, serves_scores="export.outputs" in task.served)
    target = alarms.matched(target) if alarms else target
    return Scoreboard(target, sample.x, Goal(sample.y, target.classes), np.random.default_rng(0))


def open_audit(task: AuditTask, alarms: EqualAlarms | None = None) -> Audit[AuditTask]:
    benign, board = benign_class(task), open_board(task, alarms)
    effort = EFFORTS[task.settings.effort]
    if board.target.members:
        effort = effort.for_inputs(board.x)
    return Audit(task, AttackLog(board), effort, benign)


def with_surrogates(attack: Attack, task: AuditTask) -> Attack:
    if isinstance(attack, Transfer) and attack.surrogates is None:
        return replace(attack, surrogates=surrogates_for(task, EFFORTS[task.settings.effort]))
    return attack


@without_tf32()
def run_chosen_attacks(audit: Audit[AuditTask], attacks: Sequence[Attack]) -> None:
    """Runs each attack on every input, those that need the least knowledge first."""
    log, audit.is_full = audit.log, False
    for attack in sorted(attacks, key=lambda one: list(log.levels).index(one.knowledge(log.board.target))):
        log.alone(with_surrogates(attack, audit.task))
    if not log.rows:
        raise InputError(" ".join(f"Cannot run {name}: {why}." for name, why in log.not_run.items()))


def attack_and_check(audit: Audit[AuditTask], proofs: Proofs, sections: Sequence[ReportSection]) -> None:
    """Runs every attack that suits the model. Afterwards the worst case is final."""
    log, has_weights = audit.log, bool(audit.board.target.members)
    _announce_time(audit.board, audit.effort)
    with bar("Attacking") as show:
        try:
            if has_weights:
                _attack_with_weights(audit, lambda share: show(0.6 * share))
                _check_attacks(audit, proofs)
            else:
                attack_by_queries(audit, lambda share: show(0.6 * share))
            if not (has_weights and audit.task.figure_only):
                _run_sections(audit, sections, lambda share: show(0.7 + 0.3 * share))
            elif audit.benign is not None and len(audit.task.classes) > 2:
                stages = plans.evasion_attacks(audit.board.target, audit.effort)
                audit.evading = evade(audit.board, audit.benign, stages)
        except OutOfQueries:
            log.not_run["further attacks"] = "the cap on queries was reached"
    if has_weights:
        log.close()
    else:
        log.not_run["attacks with gradients, and the self-checks"] = "the model gives no gradients"
        if audit.is_exact:
            log.levels |= dict.fromkeys(("queries", "everything"), audit.board.accuracy)


def _attack_with_weights(audit: Audit[AuditTask], show: Show) -> None:
    def run(log: AttackLog, stages: list[Stage], show: Show) -> AttackLog:
        for number, stage in enumerate(stages, 1):
            log.cumulative(stage)
            show(number / len(stages))
        return log

    log, board, target, effort = audit.log, audit.board, audit.board.target, audit.effort
    black_box = plans.black_box_attacks(target, effort, surrogates_for(audit.task, effort))
    white_box = [*plans.white_box_attacks(target, effort), *plans.added_attacks()]
    if log.search_trees(effort, "everything"):
        spot_check(board, effort)
    if not effort.black_box_first:
        run(log, white_box + black_box, show)
    elif target.has_gradients:
        # Training surrogates takes about as long as all the attacks on the weights, and needs nothing of them.
        outside = new_scoreboard(board, np.arange(len(board.goal)))
        if board.proof is not None:
            outside.settle(board.proof)
        outsider = in_background(lambda: run(AttackLog(outside), black_box, lambda share: None))
        run(log, white_box, show).prepend(outsider())
    else:
        run(log, black_box + white_box, show)
    if log.levels["data"] and "transfer" in log.not_run:
        log.levels["data"] = None  # Noise alone is no figure for that attacker.


def _check_attacks(audit: Audit[AuditTask], proofs: Proofs) -> None:
    """Runs the self-checks. If one fails, attacks harder and checks again."""
    board, effort = audit.board, audit.effort
    # Among more than two classes, passing as benign takes further attacks, which a search here would not cover.
    may_search = audit.benign is None or len(audit.task.classes) == 2
    audit.is_exact = audit.task.modality.auditing.make_exact(board, effort, may_search=may_search)
    proofs.tighten(audit)
    audit.checks, audit.curve = self_checks(board, effort, proofs.settle, is_exact=audit.is_exact)
    if audit.curve is None:
        audit.log.not_run["accuracy against the budget"] = "the threat's limits make no one budget"
    audit.escalated = not all(check.passed for check in audit.checks)
    if audit.escalated:
        for stage in plans.escalation(board.target, effort, board.x):
            audit.log.cumulative(stage, " (escalated)")
        audit.checks, audit.curve = self_checks(board, effort.escalated(), proofs.settle)


def _run_sections(audit: Audit[AuditTask], sections: Sequence[ReportSection], show: Show) -> None:
    for done, section in enumerate(sections):
        show(done / len(sections))
        can_run = audit.board.target.members or not section.needs_weights
        if can_run and (figures := section.attack(audit)) is not None:
            audit.figures[section.name] = figures


def _announce_time(board: Scoreboard, effort: Effort) -> None:
    """Times one step of an attack, and says what that comes to if it is long."""
    target, standing = board.target, board.best.standing
    if not target.has_gradients or not len(standing) or target.members[0].size < _WEIGHTS_WORTH_TIMING:
        return
    rows = standing[: inputs.batch_size(board.x, 32)]
    z, sides = target.continuous.embed(inputs.take(board.x, rows)), board.goal.take(rows).sides()
    for _ in range(2):  # The first call traces.
        started = time.monotonic()
        Gradients.at(target, z, sides).combined(np.ones((target.n, len(rows))))
    step = (time.monotonic() - started) / len(rows)
    climbs = 3 + min(effort.rivals, target.classes - 2) // 2 + 3 * (target.n > 1)
    each_step = step * (len(standing) + 5 * effort.side_rows)
    least, most = each_step * _STEPS_TO_FALL, each_step * climbs * effort.steps
    if most > _SECONDS_WORTH_SAYING:
        log.info(
            "The audit will take from %s, if the inputs fall at once, to about %s if they all hold. "
            "Fewer --samples take less.",
            duration(least),
            duration(most),
        )
