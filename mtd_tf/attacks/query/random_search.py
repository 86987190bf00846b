"""Random changes: plain noise, and a search with random patches."""

from dataclasses import dataclass

import numpy as np

from mtd_tf.attacks.base import Attack, Batch, Knowledge
from mtd_tf.attacks.discrete_search import DiscreteSearch
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.threats.base import ContinuousThreat
from mtd_tf.threats.geometry import Region


def random_patches(shape: tuple[int, ...], share: float, rng: np.random.Generator) -> np.ndarray:
    """For a batch of `shape`, a mask that covers about `share` of each row: a square of an image, a stretch of
    a signal, or scattered features of a vector."""
    rows, *row = shape
    if len(row) == 1:
        noise = rng.random(shape)
        return (noise <= share) | (noise == noise.min(axis=1, keepdims=True))
    axes = range(2 if len(row) > 2 or min(row) > 4 else 1)
    mask = np.ones((rows, *(1,) * len(row)), bool)
    for axis in axes:
        side = max(1, round(row[axis] * share ** (1 / len(axes))))
        offsets = np.arange(row[axis]) - rng.integers(row[axis] - side + 1, size=(rows, 1))
        along = [row[axis] if other == axis else 1 for other in range(len(row))]
        mask = mask & ((offsets >= 0) & (offsets < side)).reshape(rows, *along)
    return np.broadcast_to(mask, shape)


def random_signs(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return rng.integers(2, size=shape).astype(np.float32) * 2 - 1


@dataclass(frozen=True, kw_only=True)
class Noise(Attack):
    """One random change that uses the whole budget."""

    name = "noise"
    needs_gradients = False

    def knowledge(self, target: Target) -> Knowledge:
        return "data"

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        return target.threat.sample(batch.x, rng)


@dataclass(frozen=True, kw_only=True)
class Square(Attack):
    """After Andriushchenko et al., "Square Attack: a query-efficient black-box adversarial attack via random
    search". Patches shrink geometrically, and under L2 a patch is added and the whole projected back.

    It reads every member's scores. On a pool that serves only labels, that counts as knowing everything.

    Args:
        steps: Queries per input, in each search.
        restarts: How many searches an input gets while it stands.
        warm: Start from the best input so far, with small patches, in place of stripes.
    """

    name = "square"
    needs_gradients = False
    steps: int = 1000
    restarts: int = 1
    warm: bool = False

    def knowledge(self, target: Target) -> Knowledge:
        return "queries" if (target.n == 1 or target.serves_scores) and not self.warm else "everything"

    def obstacle(self, target: Target) -> str | None:
        if not target.has_scores:
            return "the model gives labels, and no scores"
        return None if isinstance(target.threat, ContinuousThreat) else "it needs a continuous input"

    def title(self, target: Target) -> str:
        return super().title(target) + ("-from-best" if self.warm else "")

    def queries(self) -> int:
        return self.restarts * (self.steps + 1)

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        found = self._search(target, batch, rng)
        if self.restarts == 1:
            return found
        search = DiscreteSearch(target, batch.goal, found)
        for _, rows in search.rounds(self.restarts - 1):
            search.offer(rows, self._search(target, batch.take(rows), rng))
        return search.result()

    def _search(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        threat = target.continuous
        region = threat.region(batch.x)
        shape = region.centre.shape
        stripes = random_signs((shape[0], 1, *shape[2:]) if len(shape) > 3 else shape, rng)
        z = threat.embed(batch.best) if self.warm else region.corner(np.broadcast_to(stripes, shape))
        search = DiscreteSearch(
            target, batch.goal, z, realise=lambda rows, z: threat.realise(inputs.take(batch.x, rows), z)
        )
        first, last = 0.02 if self.warm else 0.5, 1 / max(2, min(z[0].size, 1000))
        for step, rows in search.rounds(self.steps):
            share = first * (last / first) ** (step / self.steps)
            search.offer(rows, _patched(search.best.x[rows], region.take(rows), share, rng))
        return search.result()


def _patched(z: np.ndarray, region: Region, share: float, rng: np.random.Generator) -> np.ndarray:
    patch = random_patches(z.shape, share, rng)
    # One sign for each channel of a patch, or for each scattered feature.
    per_channel = (len(z), *(1,) * (z.ndim - 2), z.shape[-1] if z.shape[-1] <= 4 else 1)
    signs = random_signs(z.shape if z.ndim == 2 else per_channel, rng)
    return region.patched(z, patch * signs, rng)
