"""APGD with a margin loss over the whole pool, and its variant for noisy gradients."""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import ClassVar

import numpy as np

from mtd_tf.attacks.base import Attack, Batch
from mtd_tf.attacks.gradient.search import GradientSearch, Loss, PoolFeedback, PoolStep
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import Inputs, per_row
from mtd_tf.threats.geometry import Region

_SAMPLES = 4
_MEMORY = 0.85


class AutoStep(PoolStep):
    """Croce and Hein's APGD step: momentum, and a step that halves from the best point where progress stalls."""

    first_step = 2.0

    def step(self, z: np.ndarray, region: Region, feedback: PoolFeedback, number: int) -> np.ndarray:
        gradient, value, state = feedback.gradient, feedback.value, self.state
        if number == 0:
            lowest = np.full(len(z), -np.inf)
            state |= {"size": np.full(len(z), self.first_step, np.float32), "rises": np.zeros(len(z))}
            state |= {"last": lowest, "top": lowest, "checked_top": lowest, "halved": np.ones(len(z), bool)}
            state |= {"previous": z, "top_z": z, "top_gradient": gradient}
            self._period, self._checked = max(2, round(0.22 * self.steps)), 0
        is_top = per_row(value > state["top"], z)
        state["top_z"] = np.where(is_top, z, state["top_z"])
        state["top_gradient"] = np.where(is_top, gradient, state["top_gradient"])
        rises = state["rises"] + (value > state["last"])
        state |= {"top": np.maximum(value, state["top"]), "rises": rises, "last": value}
        if number - self._checked == self._period:
            no_gain = ~state["halved"] & (state["top"] <= state["checked_top"])
            stalled = (state["rises"] < 0.75 * self._period) | no_gain
            z = np.where(per_row(stalled, z), state["top_z"], z)
            gradient = np.where(per_row(stalled, z), state["top_gradient"], gradient)
            state |= {"size": np.where(stalled, state["size"] / 2, state["size"]), "halved": stalled}
            state |= {"checked_top": state["top"], "rises": np.zeros(len(z))}
            self._checked = number
            self._period = max(2, round(0.06 * self.steps), self._period - round(0.03 * self.steps))
        ahead = region.project(z + per_row(state["size"], z) * region.stride(gradient))
        previous, state["previous"] = state["previous"], z
        return region.project(z + 0.75 * (ahead - z) + 0.25 * (z - previous)) if number else ahead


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
        full_climbs: After this many climbs, the others give up on an input once it has stalled far from
            falling. `None`: none does.
    """

    name = "apgd"
    step_rule: ClassVar[type[PoolStep]] = AutoStep
    steps: int = 50
    rivals: int = 3
    restarts: int = 1
    full_climbs: int | None = None

    def title(self, target: Target) -> str:
        return f"{super().title(target)}-{self.steps}"

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        threat, goal = target.continuous, batch.goal
        region = threat.region(batch.x)
        search = GradientSearch(target, region, rng)
        # A soft maximum first, which feels out every wrong class; then the plain margin.
        losses = [*islice(cycle([Loss(goal, sharpness=2.0), Loss(goal)]), self.restarts)]
        if goal.has_rivals and self.rivals:
            losses += [Loss(goal, rival) for rival in goal.rivals(target.run(batch.x)[1])[: self.rivals]]
        for number, loss in enumerate(losses):
            gives_up = self.full_climbs is not None and number >= self.full_climbs
            search.climb(region.random_point(rng), loss, self.step_rule, self.steps, gives_up=gives_up)
        return threat.realise(batch.x, search.best.x)


class SmoothedStep(PoolStep):
    """Follows a running mean of the gradients at random points near the present one, with ever shorter steps."""

    def step(self, z: np.ndarray, region: Region, feedback: PoolFeedback, number: int) -> np.ndarray:
        left = 1 - number / self.steps
        # Blending with an allowed point keeps the noise inside the budget, and off the edges of the range.
        near = (z + (0.2 + 0.8 * left) * (region.random_point(self.rng) - z) for _ in range(_SAMPLES))
        target = feedback.members.target
        gradient = sum(feedback.loss.gradients(target, point).combined(feedback.weights) for point in near)
        mean = self.state["mean"] = _MEMORY * self.state.get("mean", np.zeros_like(z)) + gradient
        size = 0.5 * left
        return region.project(region.released(z, mean, size) + size * region.stride(mean))


@dataclass(frozen=True, kw_only=True)
class SmoothedGradients(APGD):
    """Climbs on the model's mean over noise within the budget, as in Athalye et al., "Obfuscated Gradients Give a
    False Sense of Security". The mean has no ripples, and a slope where the model has steps.
    """

    name = "smoothed-gradients"
    step_rule = SmoothedStep
