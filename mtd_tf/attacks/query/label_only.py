"""What a caller of the served model can do: send inputs, and read one random answer to each."""

from dataclasses import dataclass

import numpy as np

from mtd_tf.attacks.base import Attack, Batch, Knowledge
from mtd_tf.attacks.query.random_search import random_patches, random_signs
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs, per_row
from mtd_tf.threats.base import ContinuousThreat

_MOST_TRIES_AT_ONCE = 16
_WIDEST = 12.0
"""The furthest that a query goes, in budgets."""


@dataclass(frozen=True, kw_only=True)
class LabelOnly(Attack):
    """After Chen and Gu, "RayS: A Ray Searching Method for Hard-label Adversarial Attack".

    It finds a direction in which a large change fools the model, then flips patches of that direction for as
    long as a smaller change still does. Its queries may pass the budget; its proposal does not. An answer of a
    random model counts only if it repeats. On text it tries random edits until one works.

    Args:
        steps: Queries per input, at most.
    """

    name = "label-only"
    needs_gradients = False
    steps: int = 1000

    def knowledge(self, target: Target) -> Knowledge:
        return "queries"

    def queries(self) -> int:
        return self.steps

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        oracle = _Oracle(target, batch, self.steps, rng)
        return (
            _search_rays(oracle, rng)
            if isinstance(target.threat, ContinuousThreat)
            else _try_at_random(oracle, rng)
        )


class _Oracle:
    """The only view of the model that this attack has. It counts each row's queries."""

    def __init__(self, target: Target, batch: Batch, allowance: int, rng: np.random.Generator) -> None:
        self.threat, self.batch, self.allowance = target.threat, batch, allowance
        self.used = np.zeros(len(batch.goal), int)
        self._target, self._rng = target, rng

    def fools(self, rows: np.ndarray, x: Inputs, times: int = 1) -> np.ndarray:
        """Whether the model gives the attacker's answer `times` in a row."""
        fooled = np.ones(len(rows), bool)
        for _ in range(times):
            fooled &= self.used[rows] < self.allowance
            if fooled.any():
                np.add.at(self.used, rows[fooled], 1)
                answers = self._target.ask(inputs.take(x, fooled), self._rng)
                fooled[fooled] = self.batch.goal.take(rows[fooled]).is_met(answers)
        return fooled


def _search_rays(oracle: _Oracle, rng: np.random.Generator) -> Inputs:
    threat, x = oracle.threat, oracle.batch.x
    assert isinstance(threat, ContinuousThreat)
    region, wide = threat.region(x), threat.unbounded(x)
    limits = wide.region(x)
    signs = random_signs(region.centre.shape, rng)
    reach = np.full(len(signs), _WIDEST, np.float32)
    stride = np.full(len(signs), 0.2, np.float32)
    found, done = np.zeros(len(signs), bool), np.zeros(len(signs), bool)
    while len(rows := np.flatnonzero(~done & (oracle.used < oracle.allowance))):
        share = 0.5 * 0.01 ** (oracle.used[rows].mean() / oracle.allowance) * rng.uniform(0.3, 1)
        near, tried = region.take(rows), signs[rows]
        patch = random_patches(tried.shape, share, rng)
        # After a success the same direction is tried nearer; after a failure, a changed one.
        changed = np.where(patch, per_row(random_signs((len(rows),), rng), tried), tried)
        tried = np.where(per_row(found[rows] & (stride[rows] > 0.02), tried), tried, changed)
        signs[rows[~found[rows]]] = tried[~found[rows]]
        nearer = np.maximum(1, reach[rows] * (1 - stride[rows]))
        z = near.centre + per_row(nearer, tried) * (near.corner(tried) - near.centre)
        query = wide.realise(inputs.take(x, rows), limits.take(rows).project(z))
        fooled = oracle.fools(rows, query, times=2)
        won = rows[fooled]
        signs[won], reach[won], found[won] = tried[fooled], nearer[fooled], True
        stride[rows] = np.where(
            fooled, np.minimum(0.3, 2.5 * stride[rows]), np.maximum(0.01, stride[rows] / 3)
        )
        inside = fooled & (nearer == 1)
        done[rows[inside]] = oracle.fools(rows[inside], inputs.take(query, inside), times=4)
    return threat.realise(x, region.corner(signs))


def _try_at_random(oracle: _Oracle, rng: np.random.Generator) -> Inputs:
    x = oracle.batch.x
    best, done = inputs.copy(x), np.zeros(len(oracle.used), bool)
    while len(rows := np.flatnonzero(~done & (oracle.used < oracle.allowance))):
        # A call costs far more than a row in it, so each sends several tries. A row keeps its first success.
        at_once = np.minimum(1 + oracle.used[rows] // 4, _MOST_TRIES_AT_ONCE)
        rows = rows.repeat(np.minimum(at_once, oracle.allowance - oracle.used[rows]))
        tried = oracle.threat.sample(inputs.take(x, rows), rng)
        fooled = np.flatnonzero(oracle.fools(rows, tried))
        fooled = fooled[np.unique(rows[fooled], return_index=True)[1]]
        inputs.put(best, rows[fooled], inputs.take(tried, fooled))
        done[rows[fooled]] = oracle.fools(rows[fooled], inputs.take(tried, fooled), times=4)
    return best
