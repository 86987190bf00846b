"""The attacks that change a few pixels or values by a lot."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

from mtd_tf.attacks.base import AimedAttack, Attack, Batch
from mtd_tf.attacks.discrete_search import DiscreteSearch
from mtd_tf.attacks.gradient.search import Gradients
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.threats.ascent import margins
from mtd_tf.threats.box import FewFeaturesThreat
from mtd_tf.threats.geometry import Region, by_feature

_CHANCE_FIRST = 20
_ODD_VALUES = 0.15
_PAIRS_AT_ONCE = 4_000_000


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


@dataclass(frozen=True, kw_only=True)
class JSMA(AimedAttack):
    """Papernot et al., "The Limitations of Deep Learning in Adversarial Settings", with its pairwise saliency
    on the logits. Untargeted, it heads for the nearest wrong class. Where no pair meets the paper's sign
    conditions, it takes the two features that widen the margin most, in place of giving up.

    Args:
        theta: The change to a chosen feature, as a share of its range. Negative lowers features.
        gamma: The share of features that may change.
        focus: The paper sums the other classes' gradients evenly, which is 0. Above that, the likelier
            classes weigh more, which succeeds more often.
    """

    name = "jsma"
    bounded = False
    theta: float = 1.0
    gamma: float = 0.15
    focus: float = 1.0

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        assert self.members is not None
        threat, goal = target.continuous.unbounded(batch.x), batch.goal
        region = threat.region(batch.x)
        arrays = region.centre.copy(), region.low, region.high
        z, low, high = (array.reshape(len(goal), -1) for array in arrays)
        if (wanted := goal.wanted) is None:
            wanted = goal.rivals(target.only(self.members).run(batch.x)[1])[0]
        up = np.arange(goal.classes) == wanted[:, None]
        limit, sign = high if self.theta > 0 else low, np.sign(self.theta)
        rows = np.arange(len(goal))
        for _ in range(max(1, int(self.gamma * z.shape[1] / 2))):
            aimed = target.only(self.aimed(rng))
            point, none = z[rows].reshape(-1, *region.centre.shape[1:]), np.zeros_like(up[rows])
            found = Gradients.at(aimed, point, (up[rows], none), 0.0)
            resists = ~goal.take(rows).is_met(found.logits.argmax(axis=-1))
            # A redrawn member that is fooled says nothing of the next one.
            resists |= self.aim == "redrawn" and target.n > 1
            goes_on = resists.any(axis=0) & ((z[rows] != limit[rows]).sum(axis=1) >= 2)
            if not goes_on.any():
                break
            alpha = found.combined(resists)[goes_on]
            rows, resists = rows[goes_on], resists[:, goes_on]
            others = ~up[rows], none[goes_on]
            beta = Gradients.at(aimed, point[goes_on], others, self.focus).combined(resists)
            helps, spares = sign * alpha.reshape(len(rows), -1), -sign * beta.reshape(len(rows), -1)
            pairs = rows[:, None], best_pairs(helps, spares, z[rows] != limit[rows])
            z[pairs] = np.clip(z[pairs] + self.theta * (high[pairs] - low[pairs]), low[pairs], high[pairs])
        return threat.realise(batch.x, z.reshape(region.centre.shape))


def best_pairs(a: np.ndarray, b: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """For each row, the usable p and q with the largest (a[p] + a[q]) * (b[p] + b[q]), both sums positive.

    A feature that two others beat in both `a` and `b` is in no best pair. Dropping those leaves a few dozen
    of thousands, so the search is exact without a table of all pairs.
    """
    a, b = np.where(usable, a, -np.inf), np.where(usable, b, -np.inf)
    order = np.argsort(-a, axis=1)
    in_order = np.take_along_axis(b, order, axis=1)
    lowest = np.full((len(a), 1), -np.inf, b.dtype)
    first = np.maximum.accumulate(np.hstack([lowest, in_order[:, :-1]]), axis=1)
    second = np.maximum.accumulate(np.hstack([lowest, np.minimum(in_order, first)[:, :-1]]), axis=1)
    contends = in_order > second
    width = max(2, int(contends.sum(axis=1).max()))
    contenders = np.take_along_axis(order, np.argsort(~contends, axis=1, kind="stable")[:, :width], axis=1)

    pairs = np.argpartition(-(a + b), 1, axis=1)[:, :2]
    for rows in inputs.batches(len(a), max(1, _PAIRS_AT_ONCE // width**2)):
        few_a, few_b = (np.take_along_axis(values[rows], contenders[rows], axis=1) for values in (a, b))
        sums = [np.maximum(few[:, :, None] + few[:, None, :], 0).astype(np.float64) for few in (few_a, few_b)]
        saliency = np.triu(sums[0] * sums[1], 1).reshape(len(few_a), -1)
        places = np.stack(np.divmod(saliency.argmax(axis=1), width), axis=1)
        is_salient = saliency.max(axis=1, keepdims=True) > 0
        pairs[rows] = np.where(is_salient, np.take_along_axis(contenders[rows], places, axis=1), pairs[rows])
    return pairs
