"""What stands beside the pool: other ways to answer, each under attacks aimed at it."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

from mtd_tf import inputs
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.target import Target
from mtd_tf.auditing import metrics, plans
from mtd_tf.auditing.checks import attacked, spread
from mtd_tf.auditing.plans import Effort
from mtd_tf.auditing.result import Comparison
from mtd_tf.auditing.scoreboard import Scoreboard
from mtd_tf.defense.odds import play_votes

_MOST_SOURCES = 12
_DRAWS_FOR_COST = 50


def compared(name: str, board: Scoreboard) -> Comparison:
    labels = np.repeat(board.clean.labels[spread(np.arange(len(board.goal)), 1000)], _DRAWS_FOR_COST, axis=0)
    ballots = np.random.default_rng(0).permuted(labels, axis=1)[:, : board.target.k]
    clean, cost = float(board.clean.chance.mean()), float(play_votes(ballots)[1].mean())
    return Comparison(name, board.target.k, clean, board.accuracy, metrics.resend(board.best.chance), cost)


def beside(board: Scoreboard, target: Target, effort: Effort) -> Scoreboard:
    """Attacks another target on the same inputs, starting from what `board` has found."""
    side = Scoreboard(target, board.x, board.goal, board.rng)
    side.submit_all(board.best.x)
    # The sweep does not depend on k, so the same members need no second one.
    sweep = [] if target.members is board.target.members else plans.sweep(target, effort)
    return attacked(side, [*sweep, *plans.pursuit(target, effort), *plans.polish(target, effort)[-1:]])


def undefended(board: Scoreboard, model: keras.Model, effort: Effort) -> Scoreboard:
    known = [member for member in board.target.members if member.model is model]
    target = (
        Target(known, 1, board.target.threat) if known else Target.of(model, board.target.threat, board.x)
    )
    return beside(board, target, effort)


def member_transfer(board: Scoreboard, effort: Effort) -> dict[str, Any]:
    """Attacks each member alone, and scores every member on the result."""
    target, rows = board.target, spread(np.arange(len(board.goal)), effort.side_rows)
    x, goal, table = inputs.take(board.x, rows), board.goal.take(rows), []
    for place in range(min(target.n, _MOST_SOURCES)):
        alone = target.only([place])
        side = attacked(Scoreboard(alone, x, goal, board.rng), plans.sweep(alone, effort))
        table.append((board.submit(rows, side.best.x)[0] == goal.y[:, None]).mean(axis=0).tolist())
    return {"samples": len(rows), "members": [member.name for member in target.members], "accuracy": table}


def best_member(board: Scoreboard, transfer: dict[str, Any]) -> int:
    """The member that held best when attacked alone and with the pool; on a tie, the most accurate."""
    alone = np.diagonal(transfer["accuracy"])
    in_pool, clean = (
        (labels == board.goal.y[:, None]).mean(axis=0)[: len(alone)]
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
        side, [*plans.sweep(target, effort), *plans.pursuit(target, effort), *plans.polish(target, effort)]
    )
    board.submit_all(side.best.x, rows)
    return side
