"""For text: whether the worst case is exact, and what it is under each kind of edit alone."""

import numpy as np

from mtd_tf.attacks.effort import Effort, Stage
from mtd_tf.attacks.query.local_search import LocalSearch
from mtd_tf.auditing.checks.self_checks import afresh, attacked
from mtd_tf.auditing.figures import rare_classes
from mtd_tf.auditing.sections import EditKind
from mtd_tf.auditing.task import AuditTask
from mtd_tf.measuring import metrics, plans
from mtd_tf.measuring.exhaustive import exhaust, searches_for
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.modalities.text.attacks import EveryEdit
from mtd_tf.modalities.text.threat.edits import TextThreat

_TRIES_PER_QUERY = 2500
"""Times the effort's queries: how many texts the members may read together in a search of every edit."""


def made_exact(board: Scoreboard, effort: Effort, *, sends: bool = True) -> bool:
    """Whether every allowed text was covered, on a board that has had the short attacks.

    Members that read n-grams have been by then. Others are now sent every edit, if it `sends` and can afford to.
    """
    target = board.target
    if not isinstance(target.threat, TextThreat) or not target.members:
        return False
    if not _has_had_every_edit(board):
        if not sends or target.depends_on_batch or any(member.is_random for member in target.members):
            return False
        searches = searches_for(board, None, _TRIES_PER_QUERY * effort.queries / target.n)
        if len(searches) < len(board.best.standing) or not exhaust(board, searches):
            return False
    board.declare_exact()
    return True


def _has_had_every_edit(board: Scoreboard) -> bool:
    """A worst edit that the threat refused may have hidden the worst allowed one."""
    return EveryEdit().covers(board.target, board.x) and EveryEdit.name not in board.refused


def by_edit(task: AuditTask, board: Scoreboard, effort: Effort, benign: int | None) -> dict[str, EditKind]:
    """Each kind gets attacks of its own, and what they find counts for `board` too."""
    threat, rule, y = board.target.threat, board.target.rule, board.goal.y
    if not isinstance(threat, TextThreat):
        return {}
    found: dict[str, EditKind] = {}
    rare = rare_classes(task)
    is_floor = _has_had_every_edit(board)
    for kind in threat.kinds:
        side = afresh(board, np.arange(len(y)), threat.only(kind))
        side.submit_all(board.best.x)
        stages = plans.short_attacks(side.target, effort)
        if not side.target.members and side.target.threat.epsilon:
            stages = [Stage(LocalSearch(steps=effort.queries))]
        # Where one kind has done all the harm that all of them could, a search has no more to find.
        # That makes an exact figure only if the figure for all of them is exact.
        may_change = side.best.may_change
        needs_all = not is_floor and EveryEdit().covers(side.target, side.x)
        side.best.may_change = may_change & (needs_all | (side.best.chance > board.best.chance))
        attacked(side, stages).best.may_change = may_change
        is_exact = made_exact(side, effort)
        board.submit_all(side.best.x)
        odds, classes = rule.odds(side.labels, side.target.classes), [*map(str, range(side.target.classes))]
        # With more classes, passing as benign would take attacks of its own.
        has_detection = benign is not None and len(classes) == 2 and (y != benign).any()
        found[kind] = {
            "accuracy": side.accuracy,
            "macro_recall": metrics.summary(metrics.confusion(odds, y), classes, threat.exempt, rare)[
                "macro_recall"
            ],
            "detection_rate": float(side.best.chance[y != benign].mean()) if has_detection else None,
            "exact": is_exact,
        }
    return found
