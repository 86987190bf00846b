"""The attack on the odds of the vote themselves."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtd_tf.attacks.base import Attack, Batch
from mtd_tf.attacks.gradient.apgd import AutoStep
from mtd_tf.attacks.gradient.per_byte import ByteStep
from mtd_tf.attacks.gradient.search import GradientSearch, Loss, PoolStep, is_keyed
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import Inputs, per_row

_MOST_SOLOS = 8
_CHANCE_FIRST = 100


class FineStep(AutoStep):
    """For a start that is already good."""

    first_step = 0.5


@dataclass(frozen=True, kw_only=True)
class VoteAttack(Attack):
    """In the manner of ARC: Dbouk and Shanbhag, "Adversarial Vulnerability of Randomized Ensembles".

    An attack on all members spends its budget on some that it cannot fool. This one goes for the fewest that
    would lower the exact chance of a right answer, and after each success for one more. Where ARC takes one
    linearised step per member, it climbs on the chosen members together.

    Args:
        steps: Steps in each climb.
        rivals: Besides building on the best input so far, start again toward this many wrong classes.
        solos: Also attack each member alone, and go on from this many of the results, the most promising.
        gives_up: Leave an input once a climb has stalled far from the next member.
    """

    name = "vote"
    steps: int = 30
    rivals: int = 2
    solos: int = 0
    gives_up: bool = False

    def title(self, target: Target) -> str:
        return f"{super().title(target)}-{self.steps}"

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        threat, goal = target.continuous, batch.goal
        region = threat.region(batch.x)
        search = GradientSearch(target, region, rng)
        coarse, fine = (ByteStep, ByteStep) if is_keyed(target) else (AutoStep, FineStep)
        self._recruit(search, batch, threat.embed(batch.best), Loss(goal), fine)
        for start in self._solo_starts(search, batch, coarse) if self.solos and target.n > 1 else ():
            self._recruit(search, batch, start, Loss(goal), fine)
        rivals: Any = [None] * min(2, self.rivals)
        if goal.has_rivals:
            rivals = goal.rivals(target.run(batch.best)[1])[: self.rivals]
        for rival in rivals:
            # A short climb on everyone shows which members give way toward this class.
            start = self._short_climb(search, Loss(goal, rival), coarse)
            self._recruit(search, batch, start, Loss(goal, rival), coarse)
        return threat.realise(batch.x, search.best.x)

    def _short_climb(self, search: GradientSearch, loss: Loss, rule: type[PoolStep]) -> np.ndarray:
        start = search.region.random_point(search.rng)
        return search.climb(start, loss, rule, self.steps // 3 + 1, gives_up=self.gives_up)

    def _solo_starts(self, search: GradientSearch, batch: Batch, rule: type[PoolStep]) -> np.ndarray:
        """What fools one member often nearly fools those like it, which a climb on everyone never shows."""
        target, region, rng, points, gaps = search.target, search.region, search.rng, [], []
        loss = Loss(batch.goal, sharpness=2.0)
        for place in rng.permutation(target.n)[:_MOST_SOLOS]:
            points.append(self._short_climb(GradientSearch(target.only([place]), region, rng), loss, rule))
            score = target.score(target.continuous.realise(batch.x, points[-1]), batch.goal)
            gaps.append(score.gap + _CHANCE_FIRST * score.chance)
        return np.stack(points)[np.argsort(gaps, axis=0)[: self.solos], np.arange(len(batch.goal))]

    def _recruit(
        self, search: GradientSearch, batch: Batch, start: np.ndarray, loss: Loss, rule: type[PoolStep]
    ) -> None:
        """Climbs for one more member for as long as that works."""
        target, goal = search.target, batch.goal

        def next_quorum() -> np.ndarray:
            known = np.isfinite(search.best.chance)
            z = np.where(per_row(known, start), search.best.x, start)
            return goal.judge(*target.run(target.continuous.realise(batch.x, z)), target.rule)[1]

        rows, quorum = np.arange(len(goal)), next_quorum()
        while len(rows):
            loss = replace(loss, quorum=quorum)
            start = search.climb(start, loss, rule, self.steps, rows, gives_up=self.gives_up)
            before, quorum = quorum, np.maximum(quorum, next_quorum())
            rows = np.flatnonzero(quorum > before)
