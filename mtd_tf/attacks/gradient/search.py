"""Gradient ascent on a pool. Every step is scored by the exact odds of the vote."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Self

import numpy as np
from scipy.special import expit, logsumexp, softmax

from mtd_tf.attacks.goal import Best, Goal, Score
from mtd_tf.attacks.gradient.gradients import MARGIN_SHARPNESS, Gradients
from mtd_tf.attacks.target import Target
from mtd_tf.threats.ascent import Feedback, StepRule, ascend
from mtd_tf.threats.geometry import Region

_CAP_SHARPNESS = 3.0
_STEPS_BEFORE_GIVING_UP, _HOPE = 4, 3.0


@dataclass(frozen=True)
class Loss:
    """What a climb raises.

    Without `quorum`, the sum of all members' margins, each capped once that member is fooled. With it, the
    least margin among the `quorum` members nearest to being fooled, which gives up on the others.
    """

    goal: Goal
    rival: np.ndarray | None = None
    quorum: np.ndarray | None = None
    sharpness: float = MARGIN_SHARPNESS

    def take(self, rows: np.ndarray | slice) -> Self:
        rival, quorum = (None if values is None else values[rows] for values in (self.rival, self.quorum))
        return replace(self, goal=self.goal.take(rows), rival=rival, quorum=quorum)

    def gradients(self, target: Target, z: np.ndarray) -> Gradients:
        return Gradients.at(target, z, self.goal.sides(self.rival), self.sharpness)

    def weigh(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weight of each member's gradient, (members, rows), and the loss itself."""
        shortfall = -_CAP_SHARPNESS * self.goal.margins(logits, self.rival)
        if self.quorum is None:
            weights = expit(shortfall) + 1e-20
            return weights / weights.sum(axis=0), -np.logaddexp(0, shortfall).sum(axis=0)
        is_chosen = shortfall.argsort(axis=0).argsort(axis=0) < self.quorum
        shortfall = np.where(is_chosen, shortfall, -np.inf)
        return softmax(shortfall, axis=0), -logsumexp(shortfall, axis=0)


@dataclass(frozen=True, kw_only=True)
class PoolFeedback(Feedback):
    """Also holds what the gradient was made from, for step rules that need more."""

    loss: Loss
    value: np.ndarray
    members: Gradients
    weights: np.ndarray


class PoolStep(StepRule):
    """A step rule that reads `PoolFeedback`."""

    def __init__(self, steps: int, rng: np.random.Generator) -> None:
        super().__init__(steps)
        self.rng = rng


class GradientSearch:
    """Climbs from many starts around one batch, and keeps the best point that any step reached."""

    def __init__(self, target: Target, region: Region, rng: np.random.Generator) -> None:
        self.target, self.region, self.rng = target, region, rng
        self.best = Best(region.centre)

    def climb(
        self,
        start: np.ndarray,
        loss: Loss,
        rule: type[PoolStep],
        steps: int,
        rows: np.ndarray | None = None,
        *,
        gives_up: bool = False,
    ) -> np.ndarray:
        """Works on the rows, of those given, that still stand. Gives the point where each row's loss peaked.

        If it `gives_up`, it leaves a row that has stalled: one so far from falling that it would stand even if the
        gradient's best corner gained three times what it promises.
        """
        rows = self.best.standing if rows is None else np.intersect1d(rows, self.best.standing)
        peaks, heights = start.copy(), np.full(len(start), -np.inf)

        taken = count()

        def evaluate(z: np.ndarray, region: Region, left: Any) -> PoolFeedback:
            active, real = rows[left], self.target.continuous.snap(region, z)
            active_loss = loss.take(active)
            members = active_loss.gradients(self.target, real)
            ballots = self.target.rule.ballots(members.logits.argmax(axis=-1).T, members.logits)
            score = Score.of(ballots, members.logits, active_loss.goal, self.target.rule)
            self.best.offer(active, real, score)
            weights, value = active_loss.weigh(members.logits)
            higher = value > heights[active]
            peaks[active[higher]], heights[active[higher]] = z[higher], value[higher]
            gradient, is_done = members.combined(weights), score.chance == 0
            if gives_up and next(taken) >= _STEPS_BEFORE_GIVING_UP:
                promised = (gradient * (region.corner(gradient) - z)).reshape(len(z), -1).sum(axis=1)
                is_done |= score.gap > _HOPE * promised
            return PoolFeedback(
                gradient, is_done, loss=active_loss, value=value, members=members, weights=weights
            )

        if len(rows):
            region = self.region.take(rows)
            left, z = ascend(start[rows], region, rule(steps, self.rng), evaluate)
            if len(z):
                evaluate(z, region.take(left), left)
        return peaks
