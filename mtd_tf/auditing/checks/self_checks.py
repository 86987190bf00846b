"""The audit's checks on itself: the signs of masked gradients that Athalye et al. and Carlini et al. list."""

from collections.abc import Callable

import numpy as np

from mtd_tf.attacks.base import Batch
from mtd_tf.attacks.effort import Effort
from mtd_tf.auditing.checks.gradients import gradient_checks
from mtd_tf.core import inputs
from mtd_tf.measuring import plans
from mtd_tf.measuring.result import BudgetCurve, Check
from mtd_tf.measuring.scoreboard import Scoreboard, attacked, new_scoreboard, side_by_side

_BUDGET_FACTORS = (0.25, 0.5, 1.0, 1.5, 2.0)
_MOST_QUERY_LEAD = 0.02
_MOST_UNBOUNDED_ACCURACY = 0.1
_MOST_RISE = 0.05

Settle = Callable[[Scoreboard, np.ndarray], None]
"""Gives a proved floor, if there is one, to a board of some of the audit's rows."""


def self_checks(
    board: Scoreboard, effort: Effort, settle: Settle, *, is_exact: bool = False
) -> tuple[list[Check], BudgetCurve]:
    """The checks, and accuracy against the budget. Whatever they find within the budget counts."""
    rises, curve = _budget_curve(board, effort, settle)
    if is_exact:  # The other checks ask whether a search was strong enough.
        return [_query_lead(board, effort)], curve
    direct = _on_gradients(board, effort) if board.target.has_gradients else []
    return [*direct, _query_lead(board, effort), _unbounded(board, effort), rises], curve


def _on_gradients(board: Scoreboard, effort: Effort) -> list[Check]:
    """The inputs that still stand come first, since only their gradients can flatter the figure."""
    order = np.random.default_rng(0).permutation(board.counted_rows())
    order = order[np.argsort(board.best.chance[order] == 0, kind="stable")]
    rows = order[: inputs.batch_size(board.x, effort.side_rows)]
    return gradient_checks(board.target, Batch(board.x, board.goal, board.best.x).take(rows), board.rng)


def _query_lead(board: Scoreboard, effort: Effort) -> Check:
    """Gradients should break whatever queries broke."""
    broken, count = np.flatnonzero(board.by_search < 1), len(board.counted_rows())
    lead = 0.0
    if len(broken):
        rows = np.sort(np.random.default_rng(0).permutation(broken)[: effort.side_rows])
        again = attacked(new_scoreboard(board, rows), plans.brief_attacks(board.target, effort))
        if (again.best.chance > board.by_search[rows]).any():
            attacked(again, plans.long_attacks(board.target, effort))
        lead = float(np.maximum(again.best.chance - board.by_search[rows], 0).mean() * len(broken) / count)
        board.submit_all(again.best.x, rows)
    passed = lead <= max(_MOST_QUERY_LEAD, 1.5 / count)
    return Check(
        "Queries do no better than gradients",
        passed,
        f"Queries found {100 * lead:.1f} points that gradients miss.",
    )


def _unbounded(board: Scoreboard, effort: Effort) -> Check:
    rows = board.counted_rows(effort.side_rows // 2)
    free = new_scoreboard(board, rows, board.target.threat.unbounded(board.x))
    attacked(free, plans.short_attacks(free.target, effort))
    if free.accuracy > _MOST_UNBOUNDED_ACCURACY:
        attacked(free, plans.long_attacks(free.target, effort))
    detail = f"With no budget, the attack leaves {free.accuracy:.1%}."
    return Check("An unbounded attack succeeds", free.accuracy <= _MOST_UNBOUNDED_ACCURACY, detail)


def _budget_curve(board: Scoreboard, effort: Effort, settle: Settle) -> tuple[Check, BudgetCurve]:
    """Each budget is attacked from scratch, so that a rise can show. The curve then keeps, for each input, the
    worst found at that budget or any smaller one."""
    audited, rows = board.target.threat, board.counted_rows(effort.side_rows)
    threats = {
        threat.epsilon: threat for threat in map(audited.scaled, _BUDGET_FACTORS) if threat is not None
    }
    lowest = board.clean.chance[rows]
    alone, points = [], [{"epsilon": 0.0, "accuracy": float(lowest.mean())}]
    stages = plans.brief_attacks(board.target, effort)
    sides = [new_scoreboard(board, rows, threat) for threat in threats.values()]
    for side in sides:
        settle(side, rows)
    side_by_side([(side, stages) for side in sides])
    for epsilon, side in zip(threats, sides, strict=True):
        board.submit_all(side.best.x, rows)
        alone.append(side.accuracy)
        lowest = np.minimum(lowest, side.best.chance)
        if epsilon >= audited.epsilon:
            lowest = np.minimum(lowest, board.best.chance[rows])
        points.append({"epsilon": float(epsilon), "accuracy": float(lowest.mean())})
    if board.proof is not None:
        # What is proved for a budget holds for every smaller one.
        floors = np.maximum.accumulate([side.floor for side in sides[::-1]])[::-1]
        for point, floor in zip(points, [board.clean.chance[rows], *floors], strict=True):
            point["proved"] = float(floor.mean())
    rise = float((alone - np.minimum.accumulate(alone)).max())
    detail = f"The largest rise from a smaller budget to a larger is {100 * rise:.1f} points."
    check = Check("Accuracy falls as the budget grows", rise <= max(_MOST_RISE, 2.5 / len(rows)), detail)
    return check, {"samples": len(rows), "points": points}
