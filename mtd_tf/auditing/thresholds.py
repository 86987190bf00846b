"""Attacks on a detector at the thresholds that it does not serve, for its curve."""

from dataclasses import dataclass, fields, replace

import numpy as np

from mtd_tf.attacks.base import Effort, Stage
from mtd_tf.attacks.goal import Furthest, Goal
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.defense.calibration import Threshold, shifted
from mtd_tf.measuring import plans
from mtd_tf.measuring.scoreboard import Scoreboard, attacked
from mtd_tf.measuring.trees import search_trees
from mtd_tf.trees.forest import TreeModel

Tried = list[tuple[np.ndarray, Inputs]]
"""Rows of the evading board, and an allowed input for each."""
_POINTS = 30
_SHARE = 0.05
"""Of the work that a search of trees gets at the served threshold."""


def alarm_counts(threshold: Threshold) -> np.ndarray:
    """The points of the curve, from the fewest false alarms to the most."""
    return np.unique(np.geomspace(1, threshold.rows, _POINTS).round().astype(int) - 1)


def can_sweep(board: Scoreboard) -> bool:
    """Whether a search of trees covers all members, and passing as benign is the only way to fool them."""
    target = board.target
    return board.has_searched_trees and target.classes == 2 and len(target.trees(board.x)) == target.n


def swept(evading: Scoreboard, threshold: Threshold, benign: int, effort: Effort) -> tuple[Tried, np.ndarray]:
    """Searches the trees at each point of the curve. Also says for each row whether all those searches ended."""
    same = {field.name: getattr(evading.target, field.name) for field in fields(Target)}
    rows, worst = np.arange(len(evading.goal)), inputs.copy(evading.best.x)
    tried, is_exact = [], np.ones(len(rows), bool)
    for alarms in alarm_counts(threshold):
        target = _Shifted(**same, benign=benign, offsets=threshold.offsets(alarms))
        side = Scoreboard(target, inputs.take(evading.x, rows), Goal(evading.goal.y[rows], 2), evading.rng)
        side.submit_all(inputs.take(worst, rows))
        search_trees(side, effort, _SHARE)
        inputs.put(worst, rows, side.best.x)
        is_exact[rows] = side.best.chance <= side.floor + 1e-9
        # A row that is sure to be caught here is so at every more sensitive threshold.
        if len(places := np.flatnonzero(side.floor < 1)):
            tried.append((rows[places], inputs.take(side.best.x, places)))
        if not len(rows := rows[(side.floor < 1) & is_exact[rows]]):
            break
    return tried, is_exact


def pushed(evading: Scoreboard, rows: np.ndarray, effort: Effort) -> Inputs:
    """An attack stops once an input passes as benign, and a stricter threshold would catch it again. For the other
    thresholds, these attacks go on."""
    target, goal = evading.target, evading.goal.take(rows)
    x = inputs.take(evading.x, rows)
    side = Scoreboard(target, x, Furthest(goal.y, goal.classes, goal.wanted), evading.rng)
    side.submit_all(inputs.take(evading.best.x, rows))
    has_threshold = target.members[0].reading.benign is not None
    plan = plans.long_attacks if has_threshold else plans.short_attacks
    attacked(side, [Stage(stage.attack) for stage in plan(target, replace(effort, trusts_gradients=False))])
    return side.best.x


@dataclass(frozen=True, kw_only=True)
class _Shifted(Target):
    """Adds to each member's benign logit, without tracing the members again. It serves a search of trees alone."""

    benign: int
    offsets: np.ndarray

    def run(self, x: Inputs) -> tuple[np.ndarray, np.ndarray]:
        logits = shifted(super().run(x)[1], self.benign, self.offsets)
        return logits.argmax(axis=-1).T, logits

    def trees(self, x: Inputs) -> dict[int, TreeModel]:
        shifts = self.offsets / [member.scale * member.reading.scale for member in self.members]
        return {at: model.favouring(self.benign, shifts[at]) for at, model in super().trees(x).items()}
