"""The review flag under attack: how much can be made wrong and unflagged, for the pool and for one network."""

from dataclasses import replace

import numpy as np

from mtd_tf.attacks.base import Effort, Stage
from mtd_tf.attacks.goal import Unflagged
from mtd_tf.attacks.target import Target
from mtd_tf.auditing.report import OneNetwork, Report, Review
from mtd_tf.auditing.task import AuditTask
from mtd_tf.defense.calibration import margin_for
from mtd_tf.defense.vote_rule import VoteRule, leads
from mtd_tf.measuring import metrics, plans
from mtd_tf.measuring.scoreboard import Scoreboard, share_examples, side_by_side
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.reports.blocks import Block, Heading, Remark, Table, needed_columns, percent_up

_NOTICEABLE = 0.005


class ReviewSection(ReportSection):
    name = "review"

    def attack(self, audit: Audit[AuditTask]) -> Review | None:
        return _review(audit)

    def sentences(self, report: Report) -> list[str]:
        if (found := report.review) is None:
            return []
        once, resent = found["wrong_unflagged"], found["resend"]["100"]
        again = f", and {percent_up(resent)} with 100 attempts" if report.k < report.n else ""
        return [
            f"{percent_up(found['clean_rate'])} of clean inputs are flagged as unsure. The attacker can make "
            f"{percent_up(once)} wrong and unflagged{again}."
        ]

    def blocks(self, report: Report) -> list[Block]:
        if (found := report.review) is None or not found["one_network"]:
            return []
        rows = [
            (row["name"], row["cost"], row["clean_rate"], row["wrong_unflagged"], row["wrong_unflagged"])
            for row in found["one_network"]
        ]
        rows.append(("this pool", 1, found["clean_rate"], found["wrong_unflagged"], found["resend"]["100"]))
        cells = [(name, f"{cost:.2f}", *map(percent_up, shares)) for name, cost, *shares in rows]
        header = ("With a flag", "cost", "clean flagged", "wrong, unflagged", "100 attempts")
        columns = needed_columns(header, cells, {"100 attempts": "wrong, unflagged"})
        note = (
            "Each is attacked for a wrong answer with no flag, so lower is better. The single networks have a "
            "margin that flags the pool's share of clean inputs. Cost is the number of weights that an answer uses, "
            "beside the pool's."
        )
        table = Table("", *columns, note, highlighted=[len(rows) - 1])
        return [Heading("The review flag"), table, Remark(_gain_of_the_pool(found, report.samples))]


def _gain_of_the_pool(found: Review, samples: int) -> str:
    best = min(found["one_network"], key=lambda row: row["wrong_unflagged"])
    # A few inputs either way are chance.
    lead, noticeable = best["wrong_unflagged"] - found["wrong_unflagged"], max(_NOTICEABLE, 2.5 / samples)
    through = percent_up(best["wrong_unflagged"])
    other = f"one network ({best['name']}) that flags the same share lets {through} through"
    if lead <= noticeable:
        return f"The flag needs no pool: {other}."
    is_undone = best["wrong_unflagged"] - found["resend"]["100"] <= noticeable
    undone = " Resending undoes that gain." if is_undone else ""
    return f"The pool's flag gains {100 * lead:.1f} points at one attempt: {other}.{undone}"


def _review(audit: Audit[AuditTask]) -> Review | None:
    """Gives `None` if the flag is neither fitted nor served. What is found counts toward the worst case too."""
    task, board, target = audit.task, audit.board, audit.board.target
    if target.rule.margin is None and "unsure" not in task.served.get("export.outputs", ()):
        return None
    # A fitted margin gives all members one scale; see `Target.of`.
    rule = replace(target.rule, margin=(target.rule.margin or 0.0) * target.members[0].scale)
    labels, clean = audit.test_outputs
    clean_rate = _flagged(labels, clean, rule)
    sides, networks = [_board_for(board, target, rule)], _networks(target)
    for places in networks.values():
        margin = margin_for(clean[places].mean(axis=0, keepdims=True), VoteRule(1), clean_rate)
        sides.append(_board_for(board, target.only(places), VoteRule(len(places), margin), merged=True))
    side_by_side([(side, _stages(side, audit.effort, audit.escalated)) for side in sides])
    share_examples([*sides, board])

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
    goal = replace(goal, likely=goal.nearest(target.run_all(board.best.x)[1]))
    side = Scoreboard(target, board.x, goal, board.rng)
    side.submit_all(board.best.x)
    return side


def _stages(side: Scoreboard, effort: Effort, escalated: bool) -> list[Stage]:
    target = side.target
    harder = plans.escalation(target, effort, side.x) if escalated else []
    return [*plans.evasion_attacks(target, effort), *harder]
