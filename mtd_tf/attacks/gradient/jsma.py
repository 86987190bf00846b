"""The Jacobian-based saliency map attack, which changes features in pairs and keeps to no budget."""

from dataclasses import dataclass

import numpy as np

from mtd_tf.attacks.base import AimedAttack, Batch
from mtd_tf.attacks.gradient.search import Gradients
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs

_PAIRS_AT_ONCE = 4_000_000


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
