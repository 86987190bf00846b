"""Trying every input that the threat allows, where those are few enough."""

from collections.abc import Iterator

import numpy as np

from mtd_tf.attacks.base import Effort
from mtd_tf.attacks.query.local_search import LocalSearch
from mtd_tf.attacks.query.random_search import Noise
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.threats.base import Changes, Cuts

_ROWS_AT_ONCE, _SPOT_CHECKS = 4096, 24
_SHARE_WITHOUT_HOPE = 0.1
"""Of the allowance, for the smallest searches, where not all of them fit."""


Searches = list[tuple[int, Changes]]


def searches_for(board: Scoreboard, cuts: Cuts | None, allowance: float) -> Searches:
    """Of the inputs that still stand, those whose every change can be tried in `allowance` queries together."""
    threat, standing = board.target.threat, board.best.standing
    listed = {row: threat.every_change(inputs.take(board.x, slice(row, row + 1)), cuts) for row in standing}
    searches = sorted(
        ((row, changes) for row, changes in listed.items() if changes), key=lambda pair: pair[1].size
    )
    if len(searches) < len(standing) or sum(changes.size for _, changes in searches) > allowance:
        allowance *= _SHARE_WITHOUT_HOPE
    return [pair for pair in searches if (allowance := allowance - min(pair[1].size, 2**62)) >= 0]


def exhaust(board: Scoreboard, chosen: Searches) -> bool:
    """Submits each row's worst candidate, and says whether all did as much harm when they were sent again."""
    repeats, are_allowed = True, all(changes.are_allowed for _, changes in chosen)
    for rows, candidates in _pooled(board, chosen):
        allowed = np.ones(len(rows), bool)
        if not are_allowed:
            allowed = board.target.threat.allows(inputs.take(board.x, rows), candidates)
        if allowed.any():
            rows, candidates = rows[allowed], inputs.take(candidates, allowed)
            chance = board.target.score(candidates, board.goal.take(rows)).chance
            ranked = np.lexsort((chance, rows))
            worst = ranked[np.unique(rows[ranked], return_index=True)[1]]
            worst = worst[chance[worst] < board.best.chance[rows[worst]]]
            board.submit_all(inputs.take(candidates, worst), rows[worst])
            repeats &= bool((board.best.chance[rows[worst]] <= chance[worst]).all())
    return repeats


def spot_check(board: Scoreboard, effort: Effort) -> None:
    """Searches that know nothing of a proof or a listing try to beat it, which would be a hard error."""
    if not board.target.is_costly and len(rows := np.flatnonzero((board.floor > 0) & board.best.may_change)):
        nearest = rows[np.argsort(board.best.gap[rows], kind="stable")[:_SPOT_CHECKS]]
        board.spot_checked = len(nearest)
        board.run_on(Noise(), rows)
        if LocalSearch.suits(board.target, board.x):
            board.run_on(LocalSearch(steps=effort.queries, survey=0), nearest)


def _pooled(board: Scoreboard, searches: Searches) -> Iterator[tuple[np.ndarray, Inputs]]:
    """Candidates and their rows, in batches large enough to be worth a call. A row that has fallen is left."""
    rows: list[int] = []
    parts = []
    for row, changes in searches:
        for part in changes.batches:
            if board.best.chance[row] == 0:
                break
            rows += [row] * inputs.count(part)
            parts.append(part)
            if len(rows) >= _ROWS_AT_ONCE:
                yield np.array(rows), inputs.join(parts)
                rows, parts = [], []
    if rows:
        yield np.array(rows), inputs.join(parts)
