"""How long an audit of a large network will take."""

import time

import numpy as np

from mtd_tf.attacks.effort import Effort
from mtd_tf.attacks.gradient.gradients import Gradients
from mtd_tf.core import inputs
from mtd_tf.core.progress import duration, log
from mtd_tf.measuring.scoreboard import Scoreboard

_WEIGHTS_WORTH_TIMING = 500_000
_SECONDS_WORTH_SAYING = 120
_STEPS_TO_FALL = 3


def announce_time(board: Scoreboard, effort: Effort) -> None:
    """Times one step of an attack, and says what that comes to if it is long."""
    target, standing = board.target, board.best.standing
    if not target.has_gradients or not len(standing) or target.members[0].size < _WEIGHTS_WORTH_TIMING:
        return
    rows = standing[: inputs.batch_size(board.x, 32)]
    z, sides = target.continuous.embed(inputs.take(board.x, rows)), board.goal.take(rows).sides()
    for _ in range(2):  # The first call traces.
        started = time.monotonic()
        Gradients.at(target, z, sides).combined(np.ones((target.n, len(rows))))
    step = (time.monotonic() - started) / len(rows)
    climbs = 3 + min(effort.rivals, target.classes - 2) // 2 + 3 * (target.n > 1)
    least, most = (
        step * steps * (len(standing) + 5 * effort.side_rows)
        for steps in (_STEPS_TO_FALL, climbs * effort.steps)
    )
    if most > _SECONDS_WORTH_SAYING:
        log.info(
            "The audit will take from %s, if the inputs fall at once, to about %s if they all hold. "
            "Fewer --samples take less.",
            duration(least),
            duration(most),
        )
