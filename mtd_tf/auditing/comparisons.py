"""What stands beside the pool: other ways to answer, each under attacks aimed at it."""

from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import keras
import numpy as np

from mtd_tf.attacks.effort import Effort, Stage
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.target import Target
from mtd_tf.auditing.checks.self_checks import attacked, side_by_side
from mtd_tf.auditing.detection import EqualAlarms
from mtd_tf.auditing.result import UNDEFENDED, Comparison
from mtd_tf.auditing.sections import MemberTransfer
from mtd_tf.auditing.task import AuditTask
from mtd_tf.auditing.text_figures import made_exact
from mtd_tf.core import inputs
from mtd_tf.defense.vote_rule import VoteRule
from mtd_tf.measuring import metrics, plans
from mtd_tf.measuring.scoreboard import Scoreboard

_MOST_SOURCES = 12


class Alternatives(NamedTuple):
    comparisons: list[Comparison]
    by_k: list[Comparison]
    transfer: MemberTransfer | None


def ways_to_answer(
    task: AuditTask,
    board: Scoreboard,
    effort: Effort,
    alarms: EqualAlarms | None,
    *,
    escalated: bool = False,
    is_exact: bool = False,
) -> Alternatives:
    """Attacks the undefended model, the best member and other values of k as hard as the pool was attacked, each
    starting from the pool's examples. The pool's own row is left to the caller."""
    target = board.target
    others: dict[str | int, Target] = {}
    if task.undefended is not None:
        others[UNDEFENDED] = _undefended(board, task.undefended)
    transfer = _member_transfer(board, effort) if target.n > 1 else None
    if transfer is not None:
        others["best single member"] = target.only([_best_member(board, transfer)])
    ks = sorted(set(range(1, target.n + 1) if task.settings.all_k else (1, target.n)) - {target.rule.k})
    others |= {k: target.voting(k) for k in ks}
    sides = {
        name: _beside(board, alarms.matched(other) if alarms else other) for name, other in others.items()
    }

    def stages(other: Target) -> list[Stage]:
        harder = plans.escalation(other, effort, board.x) if escalated else []
        return [
            *plans.compared_attacks(other, effort),
            *(s for s in harder if s.attack.obstacle(other) is None),
        ]

    side_by_side([(side, stages(side.target)) for side in sides.values()])
    evading = {}
    for name, side in sides.items():
        if is_exact:
            made_exact(side, effort)
        if alarms and target.classes > 2:
            evading[name] = detection(side, alarms.benign, plans.evasion_attacks(side.target, effort))
    # An input that was found against one way of answering may be the worst for another.
    for finder, other in permutations([board, *sides.values()], 2):
        other.submit_all(inputs.take(finder.best.x, other.best.standing), other.best.standing)
    rows = {name: compared(str(name), side, alarms, evading.get(name)) for name, side in sides.items()}
    titles = {1: "plain MTD (one random member)", target.n: "full vote"}
    named = [row for name, row in rows.items() if isinstance(name, str)]
    named += [replace(rows[k], name=title) for k, title in titles.items() if k in rows]
    return Alternatives(
        named, [replace(rows[k], name=f"k = {k}") for k in ks if task.settings.all_k], transfer
    )


def compared(
    name: str, board: Scoreboard, alarms: EqualAlarms | None, evading: Scoreboard | None = None
) -> Comparison:
    k, resend = board.target.rule.k, metrics.resend(board.best.chance[board.counted])
    found = None if alarms is None else alarms.figures(board, evading)
    return Comparison(name, k, board.clean_accuracy, board.accuracy, resend, float(k), detection=found)


def _beside(board: Scoreboard, target: Target) -> Scoreboard:
    """A board for another target on the same inputs, which starts from what `board` has found."""
    side = Scoreboard(target, board.x, board.goal, board.rng)
    places = [place for place, member in enumerate(board.target.members) if member in target.members]
    if board.proof is not None and places:
        side.settle(board.proof.only(places), spot_checks=0)
    side.submit_all(board.best.x)
    return side


def _undefended(board: Scoreboard, model: keras.Model) -> Target:
    known, threat = [member for member in board.target.members if member.model is model], board.target.threat
    return Target(known, VoteRule(1), threat) if known else Target.of(model, threat, board.x)


def _member_transfer(board: Scoreboard, effort: Effort) -> MemberTransfer:
    """Attacks each member alone, and scores every member on the result."""
    target, rows = board.target, board.counted_rows(effort.side_rows)
    x, goal = inputs.take(board.x, rows), board.goal.take(rows)
    alone = [target.only([place]) for place in range(min(target.n, _MOST_SOURCES))]
    sides = side_by_side(
        [(Scoreboard(one, x, goal, board.rng), plans.short_attacks(one, effort)) for one in alone]
    )
    table = []
    for side in sides:
        board.submit(rows, side.best.x)
        own_labels = target.voting(target.n).labels(side.best.x)
        table.append((own_labels == goal.y[:, None]).mean(axis=0).tolist())
    return {"samples": len(rows), "members": [member.name for member in target.members], "accuracy": table}


def _best_member(board: Scoreboard, transfer: MemberTransfer) -> int:
    """The member that held best when attacked alone and with the pool; on a tie, the most accurate."""
    alone = np.diagonal(transfer["accuracy"])
    in_pool, clean = (
        (labels == board.goal.y[:, None])[board.counted].mean(axis=0)[: len(alone)]
        for labels in (board.labels, board.clean.labels)
    )
    return int(np.lexsort((clean, alone + in_pool))[-1])


def detection(board: Scoreboard, benign: int, stages: list[Stage]) -> Scoreboard | None:
    """A detector is beaten only by the benign answer, so that takes attacks of its own. The worst input for
    accuracy may just swap one alarm for another."""
    rows = np.flatnonzero(board.goal.y != benign)
    if not len(rows):
        return None
    goal = Goal(board.goal.y[rows], board.goal.classes, np.full(len(rows), benign))
    side = Scoreboard(board.target, inputs.take(board.x, rows), goal, board.rng)
    side.submit_all(inputs.take(board.best.x, rows))
    attacked(side, stages)
    board.submit_all(side.best.x, rows)
    return side
