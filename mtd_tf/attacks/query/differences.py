"""Slopes from differences of scores, for a model whose gradients are missing or false."""

from dataclasses import dataclass

import numpy as np

from mtd_tf.attacks.base import Attack, Batch
from mtd_tf.attacks.discrete_search import DiscreteSearch
from mtd_tf.attacks.query.random_search import random_signs
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.threats.box import BoxThreat


@dataclass(frozen=True, kw_only=True)
class Differences(Attack):
    """After Moon et al., "Parsimonious Black-Box Adversarial Attacks via Efficient Combinatorial Optimization".

    From a corner of the budget, it flips each value alone to the other edge and reads the scores. It then makes
    all the flips that help the most promising class, or the best few of them. Where each value adds a fixed
    share to the scores, one round finds the best corner.

    Args:
        steps: Rounds.
        probes: Queries in a round, at most. An input with more values is flipped in random groups.
    """

    name = "differences"
    needs_gradients = False

    steps: int = 3
    probes: int = 4096

    def obstacle(self, target: Target) -> str | None:
        if not target.has_scores:
            return "the model gives labels, and no scores"
        return None if isinstance(target.threat, BoxThreat) else "it is for images and signals"

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        rows = inputs.batches(len(batch.goal), 1)
        return inputs.join([self._search(target, batch.take(row), rng) for row in rows])

    def _search(self, target: Target, one: Batch, rng: np.random.Generator) -> Inputs:
        threat, region = target.continuous, target.continuous.region(one.x)
        search, signs = DiscreteSearch(target, one.goal, one.x), random_signs(region.centre.shape, rng)

        def corners(directions: np.ndarray) -> Inputs:
            same = np.zeros(len(directions), int)
            return threat.realise(one.x[same], region.take(same).corner(directions))

        for _, row in search.rounds(self.steps):
            groups = rng.permutation(signs.size).reshape(signs.shape) % self.probes
            # The last probe flips nothing.
            flipped = np.arange(groups.max() + 2).reshape(-1, *(1,) * (signs.ndim - 1))
            logits = [
                target.run(corners(np.where(groups == flipped[rows], -signs, signs)))[1].mean(axis=0)
                for rows in inputs.batches(len(flipped), inputs.batch_size(one.x))
            ]
            gains = _gains(np.concatenate(logits), one)[groups]
            # Flips that help alone may not help together.
            bars = [0, *np.quantile(gains.clip(0), (0.75, 0.9, 0.98))]
            tries = np.concatenate([signs * (1e-9 + bar - gains) for bar in bars])
            signs = np.sign(tries[search.offer(row.repeat(len(tries)), corners(tries)).best()])
        return search.result()


def _gains(logits: np.ndarray, one: Batch) -> np.ndarray:
    """What each flip adds to the margin of the class that all helpful flips together would bring nearest."""
    up, down = (side[0] for side in one.goal.sides())
    margins = logits[:, up] - logits[:, down].max(axis=1, keepdims=True)
    gains = margins[:-1] - margins[-1]
    return gains[:, (margins[-1] + gains.clip(0).sum(axis=0)).argmax()]
