"""Changes to a signal that look like part of it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.ndimage import convolve1d
from scipy.signal.windows import gaussian

from mtd_tf.attacks.base import Attack, Batch, Effort
from mtd_tf.attacks.gradient.apgd import AutoStep
from mtd_tf.attacks.gradient.search import GradientSearch, Loss, PoolFeedback
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import Inputs
from mtd_tf.modalities.signal.threat import AmplitudeThreat, ContextThreat
from mtd_tf.threats.geometry import Region

_SIZES, _SIGMAS = (5, 7, 11, 15, 19), (1, 3, 5, 7, 10)


def _mean_kernel() -> np.ndarray:
    bells = [np.pad(gaussian(size, sigma), (max(_SIZES) - size) // 2) for size in _SIZES for sigma in _SIGMAS]
    return np.mean([bell / bell.sum() for bell in bells], axis=0)


_KERNEL = _mean_kernel()


def smoothed(change: np.ndarray) -> np.ndarray:
    """Blurs along time. That makes no change larger, and as a matrix it is its own transpose."""
    return convolve1d(change, _KERNEL, axis=1, mode="reflect")


class SmoothStep(AutoStep):
    """Steps on a rough point, of which the model only ever sees the blurred change."""

    def step(self, z: np.ndarray, region: Region, feedback: PoolFeedback, number: int) -> np.ndarray:
        blurred = replace(feedback, gradient=smoothed(feedback.gradient))
        self.state["rough"] = super().step(self.state.get("rough", z), region, blurred, number)
        return _blurred(region, self.state["rough"])


def _blurred(region: Region, rough: np.ndarray) -> np.ndarray:
    return region.project(region.centre + smoothed(rough - region.centre))


def _slow_start(region: Region, rng: np.random.Generator) -> np.ndarray:
    """White noise would be no new start at all for a member that averages its samples."""
    rows, samples, *channels = region.centre.shape
    stretch = int(rng.integers(8, max(9, samples // 16)))
    signs = rng.standard_normal((rows, -(-samples // stretch), *channels), np.float32)
    return _blurred(region, region.corner(signs.repeat(stretch, axis=1)[:, :samples]))


@dataclass(frozen=True, kw_only=True)
class Smooth(Attack):
    """After Han et al., "Deep learning models for electrocardiograms are susceptible to adversarial attack".

    PGD leaves square waves that no heart makes. This attack searches for a change that passes through the
    mean of 25 Gaussian kernels, 5 to 19 samples wide, before it is added. Where the paper refines a PGD
    result with fixed steps on one network, it climbs as `APGD` does on the whole pool, from slow waves.

    Args:
        steps: Steps in each climb.
        rivals: After the untargeted climbs, climb toward each of this many wrong classes, the nearest first.
        restarts: Untargeted climbs.
    """

    name = "smooth"
    role = "climb"
    steps: int = 40
    rivals: int = 2
    restarts: int = 1

    @classmethod
    def at_effort(cls, effort: Effort) -> Self:
        return cls(steps=2 * effort.steps // 3, rivals=min(effort.rivals, 2))

    def title(self, target: Target) -> str:
        return f"{super().title(target)}-{self.steps}"

    def obstacle(self, target: Target) -> str | None:
        if not (isinstance(target.threat, AmplitudeThreat | ContextThreat) and target.threat.over_time):
            return "it needs signals of 32 samples or more"
        return super().obstacle(target)

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        threat, goal = target.continuous, batch.goal
        region = threat.region(batch.x)
        search = GradientSearch(target, region, rng)
        losses = [Loss(goal)] * self.restarts
        if goal.wanted is None and goal.classes > 2:
            losses += [Loss(goal, rival) for rival in goal.rivals(target.run(batch.x)[1])[: self.rivals]]
        for loss in losses:
            search.climb(_slow_start(region, rng), loss, SmoothStep, self.steps)
        return threat.realise(batch.x, search.best.x)
