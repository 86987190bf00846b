"""The attack that looks for the smallest change."""

from dataclasses import dataclass

import numpy as np

from mtd_tf.attacks.base import AimedAttack, Batch
from mtd_tf.attacks.gradient.search import Gradients
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import Inputs, per_row, row_norms
from mtd_tf.threats.geometry import Region

_BETA_1, _BETA_2 = 0.9, 0.999
_COOLING = 0.7
_BISECTIONS = 8
_EXTRA_SEARCHES = 4


@dataclass(frozen=True, kw_only=True)
class CarliniWagner(AimedAttack):
    """Carlini and Wagner, "Towards Evaluating the Robustness of Neural Networks": the L2 attack, with Adam and a
    binary search on its constant. It clips to the valid range where the paper substitutes tanh, which is flat
    at a black or white pixel. Success is judged on real, rounded inputs, and means fooling every aimed member;
    failing that, it gives the point that fooled the most.

    Args:
        steps: Adam steps for each constant, at most. A row stops early once its loss no longer falls.
        searches: Steps of the binary search.
        learning_rate: In units of each feature's range. It falls by 30% with each search.
        confidence: The margin to reach, in scaled logits.
    """

    name = "cw"
    bounded = False
    steps: int = 60
    searches: int = 5
    learning_rate: float = 0.02
    confidence: float = 0.0

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        threat = target.continuous.unbounded(batch.x)
        region, count = threat.region(batch.x), len(batch.goal)
        span = np.maximum(region.high - region.low, 1e-12)
        best, shortest = region.centre.copy(), np.full(count, np.inf)
        constant = self._first_constant(target, batch, region)
        too_low, enough = np.zeros(count), np.full(count, np.inf)
        nearest, most_fooled = region.centre.copy(), np.zeros(count, int)
        patience = max(5, self.steps // 10)
        for search in range(self.searches + _EXTRA_SEARCHES):
            # Rows that no constant has broken yet, as behind a flat stretch of the input, get further tries.
            rows = np.flatnonzero(np.isinf(shortest) | (search < self.searches))
            if not len(rows):
                break
            succeeded, checked = np.zeros(count, bool), np.full(count, np.inf)
            near, goal, scale = region.take(rows), batch.goal.take(rows), span[rows]
            z, mean, variance = near.centre, np.zeros_like(scale), np.zeros_like(scale)
            for step in range(1, self.steps + 1):
                aimed, change = target.only(self.aimed(rng)), (z - near.centre) / scale
                found = Gradients.at(aimed, z, goal.sides())
                shortfall, length = self.confidence - goal.margins(found.logits), row_norms(change)
                members_fooled = (shortfall < 0).sum(axis=0)
                fooled = members_fooled == aimed.n
                succeeded[rows[fooled]] = True
                better = fooled & (length < shortest[rows])
                best[rows[better]], shortest[rows[better]] = z[better], length[better]
                more = members_fooled > most_fooled[rows]
                nearest[rows[more]], most_fooled[rows[more]] = z[more], members_fooled[more]

                gradient = 2 * change - scale * found.combined(constant[rows] * (shortfall >= 0))
                mean = _BETA_1 * mean + (1 - _BETA_1) * gradient
                variance = _BETA_2 * variance + (1 - _BETA_2) * gradient**2
                cooled = self.learning_rate * _COOLING ** (search % self.searches)
                rate = cooled * (1 - _BETA_2**step) ** 0.5 / (1 - _BETA_1**step)
                z = near.project(z - rate * scale * mean / (np.sqrt(variance) + 1e-8))
                if step % patience == 0 and self.aim != "redrawn":
                    loss = length**2 + constant[rows] * np.maximum(shortfall, 0).sum(axis=0)
                    falls = (loss < 0.995 * checked[rows]) | (search >= self.searches)
                    checked[rows] = loss
                    rows, near, goal = rows[falls], near.take(falls), goal.take(falls)
                    z, mean, variance, scale = z[falls], mean[falls], variance[falls], scale[falls]
                    if not len(rows):
                        break
            enough, too_low = np.where(succeeded, constant, enough), np.where(succeeded, too_low, constant)
            constant = np.where(np.isfinite(enough), (too_low + enough) / 2, 4 * constant)
        best = np.where(per_row(np.isinf(shortest), best), nearest, best)
        return threat.realise(batch.x, self._pulled_back(target, batch, best))

    def _first_constant(self, target: Target, batch: Batch, region: Region) -> np.ndarray:
        """Twice what would be just enough if the members were linear, which saves most of the search."""
        assert self.members is not None
        found = Gradients.at(target.only(self.members), region.centre, batch.goal.sides())
        shortfall = np.maximum(self.confidence - batch.goal.margins(found.logits), 1e-3)
        slope = row_norms((region.high - region.low) * found.combined(np.ones_like(shortfall)))
        return 4 * shortfall.sum(axis=0) / np.maximum(slope**2, 1e-6)

    def _pulled_back(self, target: Target, batch: Batch, z: np.ndarray) -> np.ndarray:
        """Adam overshoots the boundary by up to a step. Bisection toward the clean input takes that back."""
        assert self.members is not None
        aimed, threat = target.only(self.members), target.continuous.unbounded(batch.x)
        holding = threat.embed(batch.x)
        for _ in range(_BISECTIONS):
            middle = (holding + z) / 2
            margins = batch.goal.margins(aimed.run(threat.realise(batch.x, middle))[1])
            fools = per_row(margins.min(axis=0) > self.confidence + 1e-4, z)
            holding, z = np.where(fools, holding, middle), np.where(fools, middle, z)
        return z
