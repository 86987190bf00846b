"""N-FGSM, from de Jorge et al., "Make Some Noise: Reliable and Efficient Single-Step Adversarial Training"."""

from typing import Any

import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.splits import Split
from mtd_tf.threats.geometry import Region
from mtd_tf.training.steps import RegionTrainer

_MOST_LEAD = 0.15


class OneStepTrainer(RegionTrainer):
    """Adds noise, and takes one signed step of the whole budget from there, without projecting.

    A member may still learn to mislead that step, which is called catastrophic overfitting. From then on it
    is trained as `pgd` would.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_misled = False
        if not self._per_value:
            raise InputError("training.method: n-fgsm is for the norm linf. Set it to pgd.")

    def _start(self, region: Region, rng: np.random.Generator) -> np.ndarray:
        noise = self.settings.noise * (rng.random(region.centre.shape, np.float32) - 0.5)
        noisy = (region.low + region.high) / 2 + noise * (region.high - region.low)
        return region.project(noisy) if self._is_misled else noisy

    def _trace_step(self, start: tf.Tensor, arrays: Any, y: tf.Tensor) -> tf.Tensor:
        if self._is_misled:
            return super()._trace_step(start, arrays, y)
        region = self._geometry(*arrays)
        attacked = start + (region.high - region.low) / 2 * tf.sign(self._gradient(start, y))
        return self._update(region.centre, tf.stop_gradient(attacked), y)

    def has_overfitted(self, rows: Split, rng: np.random.Generator) -> bool:
        if self._is_misled:
            return False
        region = self.space.region(rows.x, 1.0).only(self._attackers(rows.y))
        one_step = region.corner(self._gradient(region.centre, rows.y).numpy())
        least = (np.argmax(self._logits(one_step), axis=1) == rows.y).mean()
        least -= _MOST_LEAD + 0.5 / np.sqrt(len(rows))
        if least > 0 and (self.logits(rows, rng, attacked=True).argmax(axis=1) == rows.y).mean() < least:
            log.info("A member learnt to mislead a single step. It goes back, and trains on against several.")
            self._is_misled, self._step = True, self._traced_step()
        return self._is_misled
