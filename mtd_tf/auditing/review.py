"""The review flag under attack: how much can be made wrong and unflagged, for the pool and for one network."""

from dataclasses import replace
from itertools import permutations

import numpy as np

from mtd_tf.attacks.effort import Effort, Stage
from mtd_tf.attacks.goal import Unflagged
from mtd_tf.attacks.target import Target
from mtd_tf.auditing.checks.self_checks import side_by_side
from mtd_tf.auditing.sections import OneNetwork, Review
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core import inputs
from mtd_tf.defense.calibration import margin_for
from mtd_tf.defense.vote_rule import VoteRule, leads
from mtd_tf.measuring import metrics, plans
from mtd_tf.measuring.scoreboard import Scoreboard


def review(task: AuditTask, board: Scoreboard, effort: Effort, *, escalated: bool = False) -> Review | None:
    """`None` for a model whose flag is neither fitted nor served. Whatever is found counts on `board` too."""
    target = board.target
    if target.rule.margin is None and "unsure" not in task.served.get("export.outputs", ()):
        return None
    # A fitted margin gives all members one scale; see `Target.of`.
    rule = replace(target.rule, margin=(target.rule.margin or 0.0) * target.members[0].scale)
    labels, clean = target.run_all(task.test.x)
    clean_rate = _flagged(labels, clean, rule)
    sides, networks = [_board_for(board, target, rule)], _networks(target)
    for places in networks.values():
        margin = margin_for(clean[places].mean(axis=0, keepdims=True), VoteRule(1), clean_rate)
        sides.append(_board_for(board, target.only(places), VoteRule(len(places), margin), merged=True))
    side_by_side([(side, _stages(side, effort, escalated)) for side in sides])
    for finder, other in permutations([*sides, board], 2):
        other.submit_all(inputs.take(finder.best.x, other.best.standing), other.best.standing)

    def beside(name: str, side: Scoreboard) -> OneNetwork:
        assert isinstance(side.goal, Unflagged)
        merged = clean[networks[name]].mean(axis=0, keepdims=True)
        return {
            "name": name,
            "members": [member.name for member in side.target.members],
            "cost": float(_sizes(side.target).sum() / (rule.k * _sizes(target).mean())),
            "clean_rate": _flagged(merged.argmax(axis=-1).T, merged, replace(side.goal.rule, k=1)),
            "wrong_unflagged": 1 - side.accuracy,
        }

    pool = sides[0]
    chances = pool.best.chance[pool.counted]
    return {
        "clean_rate": clean_rate,
        "clean_wrong_unflagged": 1 - pool.clean_accuracy,
        "wrong_unflagged": 1 - pool.accuracy,
        "confidence_interval": metrics.confidence_interval(1 - chances),
        "resend": {times: 1 - held for times, held in metrics.resend(chances).items()},
        "one_network": [*map(beside, networks, sides[1:])],
    }


def _flagged(labels: np.ndarray, logits: np.ndarray, rule: VoteRule) -> float:
    return max(0.0, float(1 - rule.unflagged_odds(labels, leads(logits)).sum(axis=1).mean()))


def _sizes(target: Target) -> np.ndarray:
    return np.array([max(1, member.size) for member in target.members])


def _networks(target: Target) -> dict[str, list[int]]:
    """The members that make one network with as many weights as a draw has on average; and the largest alone."""
    if target.n == 1:
        return {}
    sizes = _sizes(target)
    largest = np.argsort(-sizes, kind="stable")
    count = 1 + int(np.abs(sizes[largest].cumsum() - target.rule.k * sizes.mean()).argmin())
    merged = {f"{count} members merged": largest[:count].tolist()} if count > 1 else {}
    return merged | {"largest member": largest[:1].tolist()}


def _board_for(board: Scoreboard, target: Target, rule: VoteRule, *, merged: bool = False) -> Scoreboard:
    """It starts from the inputs that the attacks on accuracy found, and from the classes that they went toward."""
    y = board.goal.y
    goal = Unflagged(y, target.classes, rule=rule, likely=y, merged=merged)
    side = Scoreboard(
        target, board.x, replace(goal, likely=goal.nearest(target.run_all(board.best.x)[1])), board.rng
    )
    side.submit_all(board.best.x)
    return side


def _stages(side: Scoreboard, effort: Effort, escalated: bool) -> list[Stage]:
    target = side.target
    harder = plans.escalation(target, effort, side.x) if escalated else []
    return [*plans.evasion_attacks(target, effort), *harder]
