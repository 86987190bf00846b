"""The attack that changes a few pixels or values by a lot."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

from mtd_tf.attacks.base import Attack, Batch
from mtd_tf.attacks.discrete_search import DiscreteSearch
from mtd_tf.attacks.gradient.search import Gradients
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import Inputs
from mtd_tf.threats.ascent import margins
from mtd_tf.threats.box import FewFeaturesThreat
from mtd_tf.threats.geometry import Region, by_feature

_CHANCE_FIRST = 20
_ODD_VALUES = 0.15


@dataclass(frozen=True, kw_only=True)
class FewPixels(Attack):
    """Sets features one after another, and then swaps them for others.

    It joins Croce et al.'s "Sparse-RS" to the gradient: that only ranks the moves, from mostly right to mostly
    random, and each move is measured on the real members.

    Args:
        steps: Rounds of moves. A third of them at most fill the budget.
        moves: Moves that are measured for each input in a round.
        rivals: After the untargeted search, start again toward each of this many wrong classes.
    """

    name = "few-pixels"
    steps: int = 30
    moves: int = 8
    rivals: int = 0

    def obstacle(self, target: Target) -> str | None:
        return None if isinstance(target.threat, FewFeaturesThreat) else "it is for the norm l0 on arrays"

    def title(self, target: Target) -> str:
        return f"{super().title(target)}-{self.steps}"

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        threat, goal = target.continuous, batch.goal
        search = DiscreteSearch(target, goal, batch.best)
        rivals: Any = [None] * min(1, self.rivals)
        if goal.has_rivals:
            rivals = goal.rivals(target.run(batch.x)[1])[: self.rivals]
        for number, rival in enumerate([None, *rivals]):
            z = threat.embed(batch.x if number else batch.best)
            self._walk(target, batch, z, rival, search, rng)
        return search.result()

    def _walk(
        self,
        target: Target,
        batch: Batch,
        z: np.ndarray,
        rival: np.ndarray | None,
        search: DiscreteSearch,
        rng: np.random.Generator,
    ) -> None:
        threat, heights = target.continuous, np.full(len(z), -np.inf)
        whole = threat.region(batch.x)
        for _, rows in search.rounds(self.steps):
            goal, region, now = batch.goal.take(rows), whole.take(rows), z[rows]
            sides = goal.sides(None if rival is None else rival[rows])
            found = Gradients.at(target, now, sides, 1.0)
            # A member that is sure, either way, is the least likely to give way.
            doubt = softmax(found.logits, axis=-1).max(axis=-1)
            gradient = found.combined(1.001 - doubt)
            for heat in np.geomspace(0.03, 1, self.moves):
                tried = self._moved(now, region, gradient, heat, rng)
                real = threat.realise(batch.x[rows], tried)
                score, logits = search.measure(rows, real)
                search.offer(rows, real, score)
                value = margins(_soft_votes(logits), *sides) - _CHANCE_FIRST * score.chance
                higher = value > heights[rows]
                z[rows[higher]], heights[rows[higher]] = tried[higher], value[higher]

    def _moved(
        self, z: np.ndarray, region: Region, gradient: np.ndarray, heat: float, rng: np.random.Generator
    ) -> np.ndarray:
        """`z` with a few more features set, in place of others once the budget is spent."""
        budget = int(region.radius.flat[0])
        now, centre, low, high, slope = map(by_feature, (z, region.centre, region.low, region.high, gradient))

        def noisy(merit: np.ndarray) -> np.ndarray:
            scaled = merit / (np.abs(merit).max(axis=1, keepdims=True) + 1e-30)
            return scaled + heat / 3 * rng.gumbel(size=merit.shape)

        # Far from the present value a gradient says little, and behind a key nothing.
        is_up = np.where(rng.random(now.shape) < heat / 3, now - low < high - now, slope > 0)
        wanted = np.where(is_up, high, low)
        wanted = np.where(rng.random((len(z), 1, 1)) < _ODD_VALUES, rng.uniform(low, high), wanted)
        gain = np.where((wanted != now).any(axis=2), noisy((slope * (wanted - now)).sum(axis=2)), -np.inf)
        is_set = (now != centre).any(axis=2)
        has_room = is_set.sum(axis=1) < budget
        count = np.where(has_room, -(-3 * budget // self.steps), rng.geometric(0.7, len(z)))
        is_new = _ranks(-gain) < count[:, None]
        worth = np.where(is_set, noisy((slope * (now - centre)).sum(axis=2)), -np.inf)
        is_kept = _ranks(-np.where(is_new, np.inf, worth)) < budget
        moved = np.where(is_new[..., None], wanted, now)
        return np.where(is_kept[..., None], moved, centre).reshape(z.shape).astype(np.float32)


def _ranks(values: np.ndarray) -> np.ndarray:
    ranks = np.empty(values.shape, int)
    np.put_along_axis(ranks, values.argsort(axis=1), np.arange(values.shape[1]), axis=1)
    return ranks


def _soft_votes(logits: np.ndarray) -> np.ndarray:
    """The log of each class's summed probability, which no one member can carry far."""
    return logsumexp(log_softmax(logits, axis=-1), axis=0)
