"""Which columns of a table matter to an attacker, and how many of them it takes."""

from dataclasses import replace

import numpy as np

from mtd_tf.attacks.base import Batch
from mtd_tf.attacks.effort import Effort
from mtd_tf.attacks.target import Target
from mtd_tf.auditing.checks.self_checks import afresh
from mtd_tf.auditing.sections import ColumnControl, ColumnFigures
from mtd_tf.core import inputs
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.modalities.table.attack import ColumnSearch, measured, rows_at_once
from mtd_tf.modalities.table.threat.search import TableThreat

MOST_RANKED = 300
_COUNTS = (1, 2, 3, 5)


def column_figures(board: Scoreboard, effort: Effort) -> ColumnFigures | None:
    """On some of the rows that may change. Whatever it finds within the threat counts."""
    threat = board.target.threat
    rows = board.counted_rows(3 * effort.side_rows // 2)
    if not isinstance(threat, TableThreat) or len(threat.schema.names) > MOST_RANKED:
        return None
    side = afresh(board, rows)
    unbounded = replace(threat.unbounded(side.x), constraints=threat.constraints)
    within, anywhere = _alone(side, threat, 1), _alone(side, unbounded, 2)
    ranking: list[ColumnControl] = [
        {
            "name": name,
            "within_threat": float(within[name].mean()) if name in within else None,
            "any_value": float(np.minimum(chances, within.get(name, 1)).mean()),
        }
        for name, chances in anywhere.items()
    ]
    ranking.sort(key=lambda column: (column["any_value"], column["within_threat"] or 1))
    left, points = np.min([side.clean.chance, *within.values()], axis=0), []
    for count in sorted({min(count, len(threat.movable)) for count in (*_COUNTS, threat.depth)}):
        found, side = side.best.x, afresh(board, rows, replace(threat, most=count))
        side.submit_all(found)
        side.submit_all(inputs.take(board.best.x, rows))
        side.run(ColumnSearch(rounds=1, mixes=16, inner=1, warm=count > 1))
        board.submit_all(side.best.x, rows)
        left = np.minimum(left, side.best.chance)
        points.append({"columns": count, "accuracy": float(left.mean())})
    clean = side.clean_accuracy
    return {"samples": len(rows), "clean_accuracy": clean, "ranking": ranking, "by_count": points}


def _alone(board: Scoreboard, threat: TableThreat, inner: int) -> dict[str, np.ndarray]:
    """For each column that can change: every row's lowest chance of a right answer when only that one does."""
    target: Target = replace(board.target, threat=threat)
    lowest = np.tile(board.clean.chance, (len(threat.schema.names), 1))
    for part in inputs.batches(len(board.goal), rows_at_once(threat)):
        batch = Batch(board.x, board.goal, board.x).take(part)
        reach = threat.reach(batch.x)
        options = threat.options(batch.x, reach.original, inner, board.rng)
        rows, taken = np.nonzero(options.is_new(reach.original) & (board.clean.chance[part, None] > 0))
        cells = reach.take(rows).derive(options.applied(reach.original, rows, taken))
        if (allowed := reach.take(rows).holds(cells)).any():
            score = measured(target, batch.take(rows[allowed]), cells[allowed])[0]
            np.minimum.at(lowest, (options.columns[taken[allowed]], part.start + rows[allowed]), score.chance)
    return {name: lowest[threat.schema.names.index(name)] for name in threat.movable}
