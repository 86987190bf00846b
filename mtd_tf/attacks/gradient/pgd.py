"""FGSM, BIM and PGD, on CleverHans's steps."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_expit, softmax

from mtd_tf.attacks.base import AimedAttack, Batch
from mtd_tf.attacks.gradient.search import Gradients
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import Inputs
from mtd_tf.threats.ascent import Feedback, GradientStep, ascend, margins
from mtd_tf.threats.geometry import Region


@dataclass(frozen=True, kw_only=True)
class PGD(AimedAttack):
    """Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks", in the threat's norm.

    It follows the members' summed cross-entropy. That is taken in a form that cannot underflow,
    so a confident model does not pass for a robust one.

    Args:
        steps: How many steps to take.
        step_size: Each step, as a share of the budget. `None`: 2.5 / `steps`, and at least a quarter.
        random_start: Start from a random allowed input.
        stop_early: Leave an input alone once it fools every member there is. To transfer it, go on.
        decays: Shrink the step toward zero. From a `step_size` of 1, half as many steps then do as well.
    """

    name = "pgd"
    steps: int = 40
    step_size: float | None = None
    random_start: bool = True
    stop_early: bool = True
    decays: bool = False

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        region = target.continuous.region(batch.x)
        start = region.random_point(rng) if self.random_start else region.centre
        sides, sign, ends = batch.goal.sides(), 1 if batch.goal.wanted is None else -1, start.copy()

        def evaluate(z: np.ndarray, region: Region, rows: Any) -> Feedback:
            aimed, up, down = target.only(self.aimed(rng)), sides[0][rows], sides[1][rows]
            sharpness = np.array([member.unscaled_sharpness for member in aimed.members], np.float32)
            found = Gradients.at(aimed, z, (up, down), sharpness)
            # These factors make each member's gradient that of its cross-entropy.
            logits = sharpness[:, None, None] * found.logits
            high, low = (np.logaddexp.reduce(np.where(side, logits, -1e30), -1) for side in (up, down))
            gradient = found.combined(softmax(log_expit(sign * (high - low)), axis=0))
            # Where values share a budget, making a real input of a point may move it back across the boundary.
            if not (self.stop_early and aimed.n == target.n and region.per_value):
                return Feedback(gradient)
            ends[rows] = z
            return Feedback(gradient, margins(found.logits, up, down).min(axis=0) > 1e-3)

        size = self.step_size or float(np.clip(2.5 / self.steps, 0.25, 1))
        left, z = ascend(start, region, GradientStep(self.steps, size, decays=self.decays), evaluate)
        ends[left] = z
        return target.continuous.realise(batch.x, region.project(ends))


@dataclass(frozen=True, kw_only=True)
class BIM(PGD):
    """Kurakin et al., "Adversarial Examples in the Physical World"; also called IGSM. PGD from the clean input."""

    name = "bim"
    random_start: bool = False


@dataclass(frozen=True, kw_only=True)
class FGSM(BIM):
    """Goodfellow et al., "Explaining and Harnessing Adversarial Examples". One step of the whole budget."""

    name = "fgsm"
    steps: int = 1
