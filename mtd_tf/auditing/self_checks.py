"""The audit's checks on itself: the signs of masked gradients that Athalye et al. and Carlini et al. list."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from mtd_tf.attacks.base import Batch, Effort
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.gradient.search import Gradients
from mtd_tf.attacks.query.random_search import random_signs
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import per_row, row_norms
from mtd_tf.measuring import plans
from mtd_tf.measuring.result import BudgetCurve, Check
from mtd_tf.measuring.scoreboard import Scoreboard, attacked, new_scoreboard, side_by_side
from mtd_tf.measuring.trees import search_trees
from mtd_tf.threats.base import StagedThreat
from mtd_tf.threats.box import BoxThreat

_BUDGET_FACTORS = (0.25, 0.5, 1.0, 1.5, 2.0)
_MOST_QUERY_LEAD = 0.02
_MOST_UNBOUNDED_ACCURACY = 0.1
_MOST_RISE = 0.05

Settle = Callable[[Scoreboard, np.ndarray], None]
"""Gives a proved floor, if there is one, to a board of some of the audit's rows."""
_MOST_DEAD = 0.25
_MOST_NOT_FINITE = 0.02
_MOST_ERROR, _MOST_WIDE_ERROR, _MOST_UPHILL_ERROR = 0.3, 0.75, 0.55
_MOVES = 4
_SIDE_SHARE = 0.05
"""Of the work that a search of trees gets at the audited budget."""
_NARROW_VALUES, _WIDE_SHARE = 3, 1 / 16


def self_checks(
    board: Scoreboard, effort: Effort, settle: Settle, *, is_exact: bool = False
) -> tuple[list[Check], BudgetCurve | None]:
    """The checks, and accuracy against the budget. Whatever they find within the budget counts."""
    if isinstance(threat := board.target.threat, StagedThreat):
        on_gradients = _on_surface(board, effort) if threat.needs_gradients else []
        return [*on_gradients, _harder_search(board, effort)], None
    rises, curve = _budget_curve(board, effort, settle)
    if is_exact:  # The other checks ask whether a search was strong enough.
        return [_query_lead(board, effort)], curve
    direct = _on_gradients(board, effort) if board.target.has_gradients else []
    return [*direct, _query_lead(board, effort), *_unbounded(board, effort), rises], curve


def _on_gradients(board: Scoreboard, effort: Effort) -> list[Check]:
    """The inputs that still stand come first, since only their gradients can flatter the figure."""
    order = np.random.default_rng(0).permutation(board.counted_rows())
    order = order[np.argsort(board.best.chance[order] == 0, kind="stable")]
    rows = order[: inputs.batch_size(board.x, effort.side_rows)]
    return gradient_checks(board.target, Batch(board.x, board.goal, board.best.x).take(rows), board.rng)


def _on_surface(board: Scoreboard, effort: Effort) -> list[Check]:
    """The checks on the gradients that a staged attack climbs."""
    side = new_scoreboard(board, np.arange(len(board.goal)), board.target.threat.surface)
    return [*_on_gradients(side, effort), *_unbounded(side, effort)]


def _harder_search(board: Scoreboard, effort: Effort) -> Check:
    """Where the inputs that stand fall to a finer search, the figure rests on the effort."""
    standing, count, lead = board.best.standing, len(board.counted_rows()), 0.0
    # A proved input cannot fall, and would hide how many of the others do.
    standing = standing[board.floor[standing] < board.best.chance[standing]]
    rows = np.sort(np.random.default_rng(0).permutation(standing)[: effort.side_rows // 2])
    if len(rows):
        again = attacked(new_scoreboard(board, rows), plans.short_attacks(board.target, effort.escalated()))
        lead = float(
            np.maximum(board.best.chance[rows] - again.best.chance, 0).mean() * len(standing) / count
        )
        board.submit_all(again.best.x, rows)
    passed = lead <= max(_MOST_QUERY_LEAD, 1.5 * len(standing) / count / max(1, len(rows)))
    detail = (
        f"Four times the tries, on {len(rows)} of the inputs that stood, found {100 * lead:.1f} points more."
    )
    return Check("A harder search finds little more", passed, detail)


def _query_lead(board: Scoreboard, effort: Effort) -> Check:
    """Gradients should break whatever queries broke."""
    broken, count = np.flatnonzero(board.by_search < 1), len(board.counted_rows())
    lead = 0.0
    if len(broken):
        rows = np.sort(np.random.default_rng(0).permutation(broken)[: effort.side_rows])
        search_trees(again := new_scoreboard(board, rows), effort)
        attacked(again, plans.brief_attacks(board.target, effort))
        if (again.best.chance > board.by_search[rows]).any():
            attacked(again, plans.long_attacks(board.target, effort))
        lead = float(np.maximum(again.best.chance - board.by_search[rows], 0).mean() * len(broken) / count)
        board.submit_all(again.best.x, rows)
    passed = lead <= max(_MOST_QUERY_LEAD, 1.5 / count)
    found = f"Queries found {100 * lead:.1f} points that the attacks on the weights miss."
    detail = found if len(broken) else "Queries broke no input."
    return Check("Queries do no better than gradients", passed, detail)


def _unbounded(board: Scoreboard, effort: Effort) -> list[Check]:
    rows = board.counted_rows(effort.side_rows // 2)
    if not len(rows := rows[board.target.threat.within_reach(board.x)[rows]]):
        return []
    free = new_scoreboard(board, rows, board.target.threat.unbounded(board.x))
    search_trees(free, effort, _SIDE_SHARE)
    attacked(free, plans.short_attacks(free.target, effort))
    if free.accuracy > _MOST_UNBOUNDED_ACCURACY:
        attacked(free, plans.long_attacks(free.target, effort))
    detail = f"With no budget, the attack leaves {free.accuracy:.1%}."
    return [Check("An unbounded attack succeeds", free.accuracy <= _MOST_UNBOUNDED_ACCURACY, detail)]


def _budget_curve(board: Scoreboard, effort: Effort, settle: Settle) -> tuple[Check, BudgetCurve]:
    """Each budget is attacked from scratch, so that a rise can show. The curve then keeps, for each input, the
    worst found at that budget or any smaller one."""
    audited, rows = board.target.threat, board.counted_rows(effort.side_rows)
    threats = {threat.epsilon: threat for threat in filter(None, map(audited.scaled, _BUDGET_FACTORS))}
    lowest = board.clean.chance[rows]
    alone, points = [], [{"epsilon": 0.0, "accuracy": float(lowest.mean())}]
    stages = plans.brief_attacks(board.target, effort)
    sides = [new_scoreboard(board, rows, threat) for threat in threats.values()]
    for side in sides:
        settle(side, rows)
        search_trees(side, effort, _SIDE_SHARE)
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
    return check, {"samples": len(rows), "points": points, "unit": audited.budget_words}


def gradient_checks(target: Target, batch: Batch, rng: np.random.Generator) -> list[Check]:
    """Checks every member along a short walk from each clean input, or from the worst input found for it."""
    goal = Goal(batch.goal.y, target.classes)
    rival = goal.rivals(target.run(batch.best)[1])[0]
    sides = goal.sides(rival)
    somewhere = Gradients.at(target, target.continuous.region(batch.x).random_point(rng), sides)
    walk = _walk(target, batch, somewhere.combined(np.ones((target.n, len(goal)))), rng)
    # For each member: (points, encoded tensors, rows, ...)
    gradients = [*map(np.stack, zip(*(Gradients.at(target, z, sides).raw for z in walk), strict=True))]
    sizes = np.stack([row_norms(np.moveaxis(of_member, 2, 0), np.inf) for of_member in gradients])
    dead, not_finite = ((faulty.mean(axis=1).max()) for faulty in (sizes == 0, ~np.isfinite(sizes)))
    on_zeros = f"A member's gradient is zero on at most {dead:.0%} of the inputs."
    on_infinity = f"A member's gradient holds infinity or NaN on at most {not_finite:.0%} of the inputs."
    checks = [
        Check("Gradients reach the input", bool(dead <= _MOST_DEAD), on_zeros),
        Check("Gradients are finite", bool(not_finite <= _MOST_NOT_FINITE), on_infinity),
    ]
    # A table's gradients pass over its categories by design, and say little of a move across a whole range.
    # The searches for both measure their moves.
    if not isinstance(target.threat, BoxThreat) or target.threat.norm == "l0":
        return checks
    margins = np.stack([goal.margins(target.run(target.threat.realise(batch.x, z))[1], rival) for z in walk])
    encoded = ([member.view.encoded(z) for z in walk] for member in target.members)
    narrow, wide, uphill = np.transpose([*map(_errors, gradients, encoded, margins.swapaxes(0, 1))])
    # Rounding may drown a narrow move, and a deep network bends over a wide one. So one of them must fit, and
    # no wide one may be all wrong, as it is behind a ripple or a step deep in the network.
    agree = np.minimum(narrow, wide) <= _MOST_ERROR
    agree &= (wide <= _MOST_WIDE_ERROR) & (uphill <= _MOST_UPHILL_ERROR)
    detail = (
        f"They miss a member's response by at most {narrow.max():.0%} when a few values move by the budget, "
        f"{wide.max():.0%} when many do, and {uphill.max():.0%} along an attack."
    )
    return [*checks, Check("Gradients agree with differences", bool(agree.all()), detail)]


def _walk(target: Target, batch: Batch, uphill: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Random moves of a few values, then of many, then moves `uphill`. Each takes its values to the edge of the
    budget, since a ripple or a step does not show in a small change."""
    threat = target.continuous
    region = threat.region(batch.x)
    rows, size = len(batch.goal), region.centre[0].size
    is_attacked = per_row(np.arange(rows) % 2 == 1, region.centre)
    walk = [np.where(is_attacked, threat.embed(batch.best), region.centre)]
    few, many = min(_NARROW_VALUES, size // 32 + 1), int(_WIDE_SHARE * size) + 1
    for count, direction in [(few, None)] * _MOVES + [(many, None)] * _MOVES + [(2 * many, uphill)] * _MOVES:
        moves = rng.permuted(np.tile(np.arange(size) < count, (rows, 1)), axis=1).reshape(region.centre.shape)
        corner = region.corner(moves * (random_signs(moves.shape, rng) if direction is None else direction))
        walk.append(threat.embed(threat.realise(batch.x, np.where(moves, corner, walk[-1]))))
    return walk


def _errors(gradients: np.ndarray, values: list[np.ndarray], margins: np.ndarray) -> np.ndarray:
    """For each kind of move: how far the trapezoid rule on the gradients is from the real changes of the
    margin, as a share of those."""
    gradients = np.nan_to_num(gradients, posinf=0, neginf=0).astype(np.float64)
    predicted = [
        np.moveaxis((first + second) / 2 * (end - start), 1, 0).reshape(margins.shape[1], -1).sum(axis=1)
        for (first, second), (start, end) in zip(pairwise(gradients), pairwise(values), strict=True)
    ]
    real = np.diff(margins, axis=0)
    missed, moved = (np.abs(part).reshape(3, -1).mean(axis=1) for part in (predicted - real, real))
    return missed / np.maximum(moved, 1e-5)
