"""The attack that looks for the smallest change."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mtd_tf.attacks.base import AimedAttack, Batch
from mtd_tf.attacks.target import Target
from mtd_tf.inputs import Inputs, row_norms

_BETA_1, _BETA_2 = 0.9, 0.999


@dataclass(frozen=True, kw_only=True)
class CarliniWagner(AimedAttack):
    """Carlini and Wagner, "Towards Evaluating the Robustness of Neural Networks": the L2 attack, with Adam and a
    binary search on its constant. It clips to the valid range where the paper substitutes tanh, which is flat
    at a black or white pixel. Success is judged on real, rounded inputs, and means fooling every aimed member.

    Args:
        steps: Adam steps for each constant, at most. A row stops early once its loss no longer falls.
        searches: Steps of the binary search.
        learning_rate: In units of each feature's range.
        constant: The first weight of the margin against the distance.
        confidence: The margin to reach, in scaled logits.
    """

    name = "cw"
    bounded = False
    steps: int = 100
    searches: int = 5
    learning_rate: float = 0.02
    constant: float = 1.0
    confidence: float = 0.0

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        threat = target.continuous.unbounded(batch.x)
        region, count = threat.region(batch.x), len(batch.goal)
        span = np.maximum(region.high - region.low, 1e-12)
        best, shortest = region.centre.copy(), np.full(count, np.inf)
        constant, too_low, enough = np.full(count, self.constant), np.zeros(count), np.full(count, np.inf)
        patience = max(5, self.steps // 10)
        for _ in range(self.searches):
            rows, succeeded, checked = np.arange(count), np.zeros(count, bool), np.full(count, np.inf)
            near, goal, scale = region, batch.goal, span
            z, mean, variance = region.centre, np.zeros_like(span), np.zeros_like(span)
            for step in range(1, self.steps + 1):
                aimed, change = target.only(self.aimed(rng)), (z - near.centre) / scale
                logits, taps = aimed.probe(z, goal.sides())
                shortfall, length = self.confidence - goal.margins(logits), row_norms(change)
                fooled = (shortfall < 0).all(axis=0)
                succeeded[rows[fooled]] = True
                better = fooled & (length < shortest[rows])
                best[rows[better]], shortest[rows[better]] = z[better], length[better]

                gradient = 2 * change - scale * aimed.gradient(taps, constant[rows] * (shortfall >= 0))
                mean = _BETA_1 * mean + (1 - _BETA_1) * gradient
                variance = _BETA_2 * variance + (1 - _BETA_2) * gradient**2
                rate = self.learning_rate * (1 - _BETA_2**step) ** 0.5 / (1 - _BETA_1**step)
                z = near.project(z - rate * scale * mean / (np.sqrt(variance) + 1e-8))
                if step % patience == 0 and self.aim != "redrawn":
                    loss = length**2 + constant[rows] * np.maximum(shortfall, 0).sum(axis=0)
                    falls = loss < 0.995 * checked[rows]
                    checked[rows] = loss
                    rows, near, goal = rows[falls], near.take(falls), goal.take(falls)
                    z, mean, variance, scale = z[falls], mean[falls], variance[falls], scale[falls]
                    if not len(rows):
                        break
            enough, too_low = np.where(succeeded, constant, enough), np.where(succeeded, too_low, constant)
            constant = np.where(np.isfinite(enough), (too_low + enough) / 2, 10 * constant)
        return threat.realise(batch.x, best)
