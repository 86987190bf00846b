"""APGD with a margin loss over the whole pool."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from mtd_tf.attacks.base import Attack, Batch
from mtd_tf.attacks.climb import AutoStep, Climber, MoverKind, Objective
from mtd_tf.attacks.target import Target
from mtd_tf.inputs import Inputs


@dataclass(frozen=True, kw_only=True)
class APGD(Attack):
    """After Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
    Parameter-free Attacks".

    In place of their losses it sums the members' margins and caps each once that member is fooled, so that one
    badly fooled member cannot stand in for the rest. The best step is the one with the lowest exact odds.

    Args:
        steps: Steps in each climb.
        rivals: After the untargeted climbs, climb toward each of this many wrong classes, the nearest first.
        restarts: Untargeted climbs.
    """

    name = "apgd"
    mover: ClassVar[MoverKind] = AutoStep
    steps: int = 50
    rivals: int = 3
    restarts: int = 1

    def title(self, target: Target) -> str:
        return f"{super().title(target)}-{self.steps}"

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        threat, goal, mover = target.continuous, batch.goal, self.mover
        region = threat.region(batch.x)
        climber = Climber(target, region, goal, rng)
        for restart in range(self.restarts):
            # A soft maximum first, which feels out every wrong class; then the plain margin.
            objective = Objective(goal) if restart % 2 else Objective(goal, sharpness=2.0)
            climber.climb(region.random_point(rng), objective, mover, self.steps)
        if goal.wanted is None and goal.classes > 2 and self.rivals:
            for rival in goal.rivals(target.run(batch.x)[1])[: self.rivals]:
                climber.climb(region.random_point(rng), Objective(goal, rival), mover, self.steps)
        return threat.realise(batch.x, climber.best.x)
