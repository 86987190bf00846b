"""A search by queries alone that changes one cell, word or character at a time."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from mtd_tf.attacks.base import Attack, Batch, Knowledge
from mtd_tf.attacks.discrete_search import DiscreteSearch
from mtd_tf.attacks.goal import Goal, Score
from mtd_tf.attacks.query.substitute import substitute_for
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.threats.base import ContinuousThreat, EditThreat

_MOST_VALUES = 256
_MOST_STALLS = 2


@dataclass(frozen=True, kw_only=True)
class LocalSearch(Attack):
    """Iterated local search (Lourenço et al.), for models such as trees whose scores move in steps.

    Each round tries single edits and takes the best, even if it only ties, which crosses the flat stretches
    between steps. A walk that stalls starts again, a few random edits away from the best input so far or from the
    clean one. Where the model gives only labels, a substitute's scores lead the walk.

    Args:
        steps: Queries per input, at most.
        survey: Further queries, for all inputs together, to train that substitute on.
    """

    name = "local-search"
    needs_gradients = False
    steps: int = 4000
    survey: int = 20_000
    _substitute: Callable[[Inputs], np.ndarray] | None = field(default=None, repr=False)

    def knowledge(self, target: Target) -> Knowledge:
        return "queries" if target.n == 1 or target.serves_scores else "everything"

    def obstacle(self, target: Target) -> str | None:
        can_step = isinstance(target.threat, EditThreat | ContinuousThreat)
        return None if can_step else "the threat has no single steps"

    def queries(self) -> int:
        return self.steps

    @staticmethod
    def suits(target: Target, x: Inputs) -> bool:
        """Whether single steps get far: not through the thousands of values of an image."""
        return (
            isinstance(target.threat, EditThreat)
            or sum(part[:1].size for part in inputs.columns(x)) <= _MOST_VALUES
        )

    def prepared(self, target: Target, whole: Batch, rng: np.random.Generator) -> Attack:
        if not target.has_scores and self.survey:
            with suppress(InputError):  # The model may refuse a mixture that breaks its rules.
                return replace(self, _substitute=substitute_for(target, whole.x, self.survey, rng))
        return self

    def _score(self, target: Target, x: Inputs, goal: Goal) -> Score:
        score = target.score(x, goal)
        if self._substitute is None:
            return score
        return replace(score, gap=-goal.margins(self._substitute(x)[None])[0])

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        search = DiscreteSearch(target, batch.goal, batch.best, score=partial(self._score, target))
        best = search.best
        walk, level = inputs.copy(best.x), best.gap.copy()
        stalls, candidates = np.zeros(len(level), int), math.isqrt(self.steps)
        for _, rows in search.rounds((self.steps - 1) // candidates):
            if len(stuck := rows[stalls[rows] >= _MOST_STALLS]):
                inputs.put(walk, stuck, _restart(target, batch.take(stuck), inputs.take(best.x, stuck), rng))
                level[stuck], stalls[stuck] = np.inf, 0
            found, parents = _steps(
                target, inputs.take(batch.x, rows), inputs.take(walk, rows), candidates, rng
            )
            stalls[rows] += 1
            if not len(parents):
                continue
            ranking = search.offer(rows[parents], found, ties=rng.random(len(parents)))
            top = ranking.best()
            owners, gap = rows[parents[top]], ranking.score.gap[top]
            stalls[owners[gap < level[owners]]] = 0
            moves = gap <= level[owners]
            inputs.put(walk, owners[moves], inputs.take(found, top[moves]))
            level[owners[moves]] = gap[moves]
        return search.result()


def _restart(target: Target, batch: Batch, best: Inputs, rng: np.random.Generator) -> Inputs:
    start, is_fresh = inputs.copy(best), rng.random(len(batch.goal)) < 0.5
    if is_fresh.any():
        inputs.put(start, is_fresh, target.threat.sample(inputs.take(batch.x, is_fresh), rng))
    for _ in range(rng.integers(1, 4)):
        found, rows = _steps(target, batch.x, start, 1, rng)
        inputs.put(start, rows, found)
    return start


def _steps(
    target: Target, x: Inputs, current: Inputs, most: int, rng: np.random.Generator
) -> tuple[Inputs, np.ndarray]:
    """As `EditThreat.edits`. Where a threat lists none, a few values move within their ranges, most to an end."""
    if isinstance(target.threat, EditThreat):
        return target.threat.edits(x, current, most=most, rng=rng)
    threat, rows = target.continuous, np.repeat(np.arange(inputs.count(x)), most)
    region, z = threat.region(x).take(rows), threat.embed(current)[rows]
    # From one value to a quarter of them, and few more often than many.
    draws = rng.random((len(z), z[0].size))
    counts = (max(1, z[0].size / 4) ** rng.random((len(z), 1))).astype(int)
    moves = draws <= np.take_along_axis(np.sort(draws, axis=1), counts - 1, axis=1)
    share = rng.uniform(-1, 2, z.shape).clip(0, 1).astype(np.float32)
    z = np.where(moves.reshape(z.shape), (1 - share) * region.low + share * region.high, z)
    return threat.realise(inputs.take(x, rows), region.project(z)), rows
