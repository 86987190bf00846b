"""The one place where proposals are checked against the threat and scored on the real members."""

from dataclasses import dataclass

import numpy as np

from mtd_tf.attacks.base import Attack, Batch
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.score import Best
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs

_TRANCHE = 96


@dataclass(frozen=True)
class Outcome:
    """What one attack did to each input that it was given."""

    x_adv: Inputs
    chance: np.ndarray
    """The exact chance that the model still answers right."""
    success: np.ndarray
    """The exact chance that it gives what the attack was after: any wrong class, or the targeted one."""
    within_budget: np.ndarray
    distortion: np.ndarray
    """In the unit of the threat's epsilon."""


class Scoreboard:
    """For each input, the allowed change found so far that leaves the lowest chance of a right answer."""

    def __init__(self, target: Target, x: Inputs, goal: Goal, rng: np.random.Generator) -> None:
        self.target, self.x, self.goal, self.rng = target, x, goal, rng
        self.clean = target.score(x, goal, one_by_one=target.depends_on_batch)
        self.best = Best(x, self.clean)
        self.labels = self.clean.labels.copy()
        self.by_search = np.ones(len(goal))
        """The chance that was left wherever an attack without gradients lowered it."""
        self.refused: dict[str, int] = {}
        """Proposals outside the threat, by attack. They are faults, and leave inputs unattacked."""

    @property
    def accuracy(self) -> float:
        return float(self.best.chance.mean())

    def submit(self, rows: np.ndarray, candidates: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """Keeps what is allowed and does more harm. Gives the members' labels, and what was allowed."""
        score = self.target.score(candidates, self.goal.take(rows), one_by_one=self.target.depends_on_batch)
        allowed = self.target.threat.allows(inputs.take(self.x, rows), candidates)
        better = self.best.offer(rows[allowed], inputs.take(candidates, allowed), score.take(allowed))
        self.labels[rows[allowed][better]] = score.labels[allowed][better]
        return score.labels, allowed

    def submit_all(self, candidates: Inputs, rows: np.ndarray | None = None) -> None:
        """Tries inputs that were found elsewhere, for the given rows or for all."""
        rows = np.arange(len(self.goal)) if rows is None else rows
        for batch in inputs.batches(len(rows), inputs.batch_size(self.x)):
            self.submit(rows[batch], inputs.take(candidates, batch))

    def prepare(self, attack: Attack) -> Attack:
        return attack.prepared(self.target, Batch(self.x, self.goal, self.best.x), self.rng)

    def try_on(self, attack: Attack, rows: np.ndarray) -> Outcome:
        """Runs a prepared attack on one batch."""
        x, goal, before = inputs.take(self.x, rows), self.goal.take(rows), self.best.chance[rows]
        aim = attack.goal_for(goal, self.rng)
        x_adv = attack.propose(self.target, Batch(x, aim, inputs.take(self.best.x, rows)), self.rng)
        labels, allowed = self.submit(rows, x_adv)
        if attack.bounded and not allowed.all():
            self.refused[attack.name] = self.refused.get(attack.name, 0) + int((~allowed).sum())
        if attack.queries() is not None:
            lowered = rows[self.best.chance[rows] < before]
            self.by_search[lowered] = self.best.chance[lowered]
        chance, success = (
            goal.chance_to_hold(labels, self.target.rule),
            1 - aim.chance_to_hold(labels, self.target.rule),
        )
        return Outcome(x_adv, chance, success, allowed, self.target.threat.distortion(x, x_adv))

    def run_on(self, attack: Attack, rows: np.ndarray) -> Outcome:
        """Runs an attack on exactly these rows, whatever was found for them before."""
        attack = self.prepare(attack)
        parts = [self.try_on(attack, rows[batch]) for batch in inputs.batches(len(rows), self._batch_size)]
        return Outcome(*(inputs.join([vars(part)[name] for part in parts]) for name in vars(parts[0])))

    def run(self, attack: Attack, patience: float | None = None) -> int:
        """Runs an attack on the inputs that still stand, and gives how many it was tried on.

        With `patience`, it takes them in order of how near they are to falling, and stops once that share of
        all inputs, and at least 48, has been tried in a row with no gain.
        """
        rows = self.best.standing
        if not len(rows):
            return 0
        attack = self.prepare(attack)
        rows = rows[np.argsort(self.best.gap[rows], kind="stable")]
        size = self._batch_size if patience is None else min(_TRANCHE, self._batch_size)
        last_gain = 0
        for batch in inputs.batches(len(rows), size):
            before = self.best.chance[rows[batch]]
            self.try_on(attack, rows[batch])
            gains = np.flatnonzero(self.best.chance[rows[batch]] < before)
            last_gain = batch.start + gains[-1] + 1 if len(gains) else last_gain
            if patience is not None and batch.stop - last_gain >= max(
                _TRANCHE // 2, patience * len(self.goal)
            ):
                return batch.stop
        return len(rows)

    @property
    def _batch_size(self) -> int:
        return inputs.batch_size(self.x, 256)
