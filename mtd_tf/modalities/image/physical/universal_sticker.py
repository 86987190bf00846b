"""One sticker that pulls any image toward one class, after Brown et al., "Adversarial Patch".

Here it keeps its size and its angle, and only its place is random.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from mtd_tf.attacks.base import Effort
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.gradient.search import Loss
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.modalities.image.physical.sticker_search import Stickers, repainted, score_stickers
from mtd_tf.modalities.image.physical.stickers import random_places
from mtd_tf.modalities.image.physical.threat import PhysicalThreat
from mtd_tf.modalities.image.pixels import to_floats
from mtd_tf.threats.ascent import Feedback, GradientStep, ascend
from mtd_tf.threats.geometry import LinfRegion

_ROWS_A_STEP = 128
_SOFTNESS = 2.0
"""The margin, in the attacks' logits, over which an answer counts as turning."""


@dataclass(frozen=True)
class UniversalSticker:
    """A sticker's `levels` from 0 to 255, of shape (side, side, channels), so that a PNG holds it exactly."""

    threat: PhysicalThreat
    levels: np.ndarray

    def at(self, corners: np.ndarray) -> Stickers:
        """A copy at each of `corners`, in the images' own unit."""
        content = to_floats(self.levels, self.threat.value_range)
        return Stickers(corners, np.broadcast_to(content, (len(corners), *content.shape)), self.threat.shape)


def universal_sticker(
    target: Target,
    threat: PhysicalThreat,
    images: np.ndarray,
    goal: Goal,
    effort: Effort,
    rng: np.random.Generator,
) -> UniversalSticker:
    """Finds the content that meets `goal` on most `images` at random places.

    Args:
        target: The model. Without gradients, it gets a random search.
        threat: Gives the sticker's side, and the images' shape and range.
        images: Those to make it on. Measure it on others.
        goal: Its `wanted` holds the class to pull toward.
        effort: Sets the number of steps.
        rng: Draws the images and places.

    Example:
        `universal_sticker(target, threat, x, Goal(y, 10, np.full(len(y), 3)), EFFORTS["quick"], rng).levels`
    """

    def draw() -> tuple[np.ndarray, np.ndarray]:
        count = inputs.batch_size(images, _ROWS_A_STEP)
        return rng.integers(len(images), size=count), random_places(count, threat.shape, threat.sticker, rng)

    def slope(levels: np.ndarray, *_: Any) -> Feedback:
        rows, corners = draw()
        stickers = UniversalSticker(threat, levels[0]).at(corners)
        loss = Loss(goal.take(rows), sharpness=2.0)
        members = loss.gradients(target, stickers.on(images[rows].astype(np.float32)))
        # The slope of a soft count: answers that are won already, or out of reach, pull little.
        won = expit(loss.goal.margins(members.logits) / _SOFTNESS)
        return Feedback(stickers.under(members.combined(won * (1 - won))).sum(axis=0, keepdims=True))

    def soft_count(levels: np.ndarray, rows: np.ndarray, corners: np.ndarray) -> float:
        score = score_stickers(target, images, goal, rows, UniversalSticker(threat, levels[0]).at(corners))
        return float((expit(-score.gap / _SOFTNESS) - score.chance).mean())

    levels = grey = np.full((1, threat.sticker, threat.sticker, threat.shape[2]), 127.5, np.float32)
    if target.has_gradients:
        region = LinfRegion(grey, 0 * grey, 2 * grey, grey)
        levels = ascend(grey, region, GradientStep(3 * effort.steps, 0.5, decays=True), slope)[1]
    else:
        trials, most = draw(), -np.inf
        for left in np.linspace(1, 0, effort.queries):
            tried = repainted(levels, left, (0, 255), rng)
            if (count := soft_count(tried, *trials)) >= most:
                levels, most = tried, count
    return UniversalSticker(threat, levels[0].round().astype(np.uint8))
