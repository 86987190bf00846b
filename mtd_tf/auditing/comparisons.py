"""What stands beside the pool: other ways to answer, each under attacks aimed at it."""

from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import keras
import numpy as np

from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.target import Target
from mtd_tf.auditing import metrics, plans
from mtd_tf.auditing.checks import attacked, side_by_side
from mtd_tf.auditing.plans import Effort, Stage
from mtd_tf.auditing.result import Comparison
from mtd_tf.auditing.scoreboard import Scoreboard
from mtd_tf.auditing.sections import MemberTransfer
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core import inputs
from mtd_tf.defense.vote_rule import VoteRule

_MOST_SOURCES = 12


class Alternatives(NamedTuple):
    comparisons: list[Comparison]
    by_k: list[Comparison]
    transfer: MemberTransfer | None


def ways_to_answer(task: AuditTask, board: Scoreboard, effort: Effort) -> Alternatives:
    """Attacks the undefended model, the best member and other values of k, each starting from the pool's examples."""
    target, effort = board.target, replace(effort, spares_none=False)
    others: dict[str | int, tuple[Target, Effort]] = {}
    if task.undefended is not None:
        others["undefended model"] = _undefended(board, task.undefended), effort
    transfer = _member_transfer(board, effort) if target.n > 1 else None
    if transfer is not None:
        others["best single member"] = target.only([_best_member(board, transfer)]), effort
    if task.settings.effort == "thorough" and not task.settings.all_k:
        effort = replace(plans.EFFORTS["standard"].for_inputs(board.x), spares_none=False)
    ks = set(range(1, target.n + 1) if task.settings.all_k else (1, target.n)) - {target.rule.k}
    others = {k: (target.voting(k), effort) for k in sorted(ks)} | others
    found = dict(
        zip(others, side_by_side([_beside(board, *other) for other in others.values()]), strict=True)
    )
    sides = {name: side for name, side in found.items() if isinstance(name, str)}
    at_k = {k: found[k] for k in ks}
    if transfer is None:
        return Alternatives([compared(name, side) for name, side in sides.items()], [], None)
    # An input that was found against one way of answering may be the worst for another.
    for finder, other in permutations([board, *sides.values(), *at_k.values()], 2):
        other.submit_all(inputs.take(finder.best.x, other.best.standing), other.best.standing)
    names = {1: "plain MTD (one random member)", target.n: "full vote"}
    sides |= {name: at_k[k] for k, name in names.items() if k in at_k} | {"this pool": board}
    at_k[target.rule.k] = board
    by_k = [compared(f"k = {k}", at_k[k]) for k in sorted(at_k) if task.settings.all_k]
    return Alternatives([compared(name, side) for name, side in sides.items()], by_k, transfer)


def compared(name: str, board: Scoreboard) -> Comparison:
    k, resend = board.target.rule.k, metrics.resend(board.best.chance[board.counted])
    return Comparison(name, k, board.clean_accuracy, board.accuracy, resend, float(k))


def _beside(board: Scoreboard, target: Target, effort: Effort) -> tuple[Scoreboard, list[Stage]]:
    """A board for another target on the same inputs, which starts from what `board` has found, and its attacks."""
    side = Scoreboard(target, board.x, board.goal, board.rng)
    places = [place for place, member in enumerate(board.target.members) if member in target.members]
    if board.proof is not None and places:
        side.settle(board.proof.only(places), spot_checks=0)
    side.submit_all(board.best.x)
    if target.members is board.target.members:
        return side, plans.at_another_k(target, effort)
    stages = [*plans.short_attacks(target, effort), *plans.long_attacks(target, effort)]
    return side, [*stages, *plans.random_searches(target, effort)[-1:]]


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


def detection(board: Scoreboard, benign: int, effort: Effort) -> Scoreboard | None:
    """A detector is beaten only by the benign answer, so that takes attacks of its own. The worst input for
    accuracy may just swap one alarm for another."""
    rows = np.flatnonzero(board.goal.y != benign)
    if not len(rows):
        return None
    goal = Goal(board.goal.y[rows], board.goal.classes, np.full(len(rows), benign))
    side = Scoreboard(board.target, inputs.take(board.x, rows), goal, board.rng)
    side.submit_all(inputs.take(board.best.x, rows))
    target = board.target
    attacked(
        side,
        [
            *plans.short_attacks(target, effort),
            *plans.long_attacks(target, effort),
            *plans.random_searches(target, effort),
        ],
    )
    board.submit_all(side.best.x, rows)
    return side
