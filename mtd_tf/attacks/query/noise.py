"""The weakest attacker, and the floor for every other."""

from dataclasses import dataclass

import numpy as np

from mtd_tf.attacks.base import Attack, Batch, Knowledge
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import Inputs


@dataclass(frozen=True, kw_only=True)
class Noise(Attack):
    """One random change that uses the whole budget."""

    name = "noise"
    needs_gradients = False

    def knowledge(self, target: Target) -> Knowledge:
        return "data"

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        return target.threat.sample(batch.x, rng)
