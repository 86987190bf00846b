"""APGD on a smoothed model, for gradients that are noisy, spiky or infinite."""

from dataclasses import dataclass

import numpy as np

from mtd_tf.attacks.gradient.apgd import APGD
from mtd_tf.attacks.gradient.search import PoolFeedback, PoolStep
from mtd_tf.threats.geometry import Region

_SAMPLES = 4
_MEMORY = 0.85


class SmoothedStep(PoolStep):
    """Follows a running mean of the gradients at random points near the present one, with ever shorter steps."""

    def step(self, z: np.ndarray, region: Region, feedback: PoolFeedback, number: int) -> np.ndarray:
        left = 1 - number / self.steps
        # Blending with an allowed point keeps the noise inside the budget, and off the edges of the range.
        near = (z + (0.2 + 0.8 * left) * (region.random_point(self.rng) - z) for _ in range(_SAMPLES))
        target = feedback.members.target
        gradient = sum(feedback.loss.gradients(target, point).combined(feedback.weights) for point in near)
        self.state["mean"] = _MEMORY * self.state.get("mean", np.zeros_like(z)) + gradient
        return region.project(z + 0.5 * left * region.stride(self.state["mean"]))


@dataclass(frozen=True, kw_only=True)
class SmoothedGradients(APGD):
    """Climbs on the model's mean over noise within the budget, as in Athalye et al., "Obfuscated Gradients Give a
    False Sense of Security". The mean has no ripples, and a slope where the model has steps.
    """

    name = "smoothed-gradients"
    step_rule = SmoothedStep
