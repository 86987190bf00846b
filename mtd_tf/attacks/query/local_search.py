"""A search by queries that changes one cell, word or character at a time, and the substitute that can lead it."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mtd_tf.attacks.base import Attack, Batch, Knowledge
from mtd_tf.attacks.discrete_search import DiscreteSearch
from mtd_tf.attacks.goal import Goal, Score
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.threats.base import ContinuousThreat, EditThreat

_MOST_VALUES = 256
_MOST_STALLS = 2
_MOST_CELLS = 4_000_000
_MOST_TREES = 120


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
        values = sum(part[:1].size for part in inputs.columns(x))
        return isinstance(target.threat, EditThreat) or values <= _MOST_VALUES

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
            clean, current = inputs.take(batch.x, rows), inputs.take(walk, rows)
            found, parents = _steps(target, clean, current, candidates, rng)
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


def substitute_for(
    target: Target, x: Inputs, queries: int, rng: np.random.Generator
) -> Callable[[Inputs], np.ndarray] | None:
    """After Papernot et al., "Practical Black-Box Attacks against Machine Learning". It learns from the answers
    to mixtures of the inputs `x`, many of which lie near a boundary. `None` if they all get one answer.

    Returns:
        A function from inputs to logits of shape (rows, classes).
    """
    threat, rows = target.threat, inputs.count(x)
    models: list[Any]
    mix: Callable[[Inputs, Inputs, np.random.Generator], Inputs]
    if isinstance(threat, ContinuousThreat):
        queries = min(queries, _MOST_CELLS // threat.embed(inputs.take(x, slice(1))).size)
        trees = max(10, _MOST_TREES // (target.classes if target.classes > 2 else 1))
        boosted = HistGradientBoostingClassifier(
            max_iter=trees,
            max_leaf_nodes=12,
            learning_rate=0.2,
            l2_regularization=1,
            early_stopping=False,
            random_state=0,
        )
        models = [boosted, make_pipeline(StandardScaler(), _linear())]
        mix, features = _mixed_cells, lambda x: threat.embed(x).reshape(inputs.count(x), -1)
    elif getattr(x, "dtype", None) == np.dtype(object):
        models = [_linear()]
        words = HashingVectorizer(
            n_features=2**16, token_pattern=r"\w+|[^\w\s]", alternate_sign=False, binary=True
        )
        mix, features = _mixed_words, lambda x: words.transform(x.ravel())
    else:
        return None
    first, second = (inputs.take(x, rng.integers(rows, size=queries)) for _ in range(2))
    mixed = mix(first, second, rng)
    answers = target.ask(mixed, rng)
    table, held_out = features(mixed), queries // 10 + 1
    if len(set(answers[held_out:])) < 2:
        return None
    fitted = (model.fit(table[held_out:], answers[held_out:]) for model in models)
    model = max(fitted, key=lambda model: model.score(table[:held_out], answers[:held_out]))

    def logits(x: Inputs) -> np.ndarray:
        scores = model.decision_function(features(x))
        every = np.full((len(scores), target.classes), -1e3)
        every[:, model.classes_] = np.column_stack([0 * scores, scores]) if scores.ndim == 1 else scores
        return every

    return logits


def _linear() -> SGDClassifier:
    return SGDClassifier("log_loss", alpha=1e-5, max_iter=20, tol=None, average=True, random_state=0)


def _mixed_cells(first: Inputs, second: Inputs, rng: np.random.Generator) -> Inputs:
    share = rng.uniform(0, 0.5, inputs.count(first))
    return inputs.each(
        lambda a, b: np.where(rng.random(a.shape) < inputs.per_row(share, a), b, a), first, second
    )


def _mixed_words(first: np.ndarray, second: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    def some(text: str) -> list[str]:
        words = text.split()
        return [*compress(words, rng.random(len(words)) < rng.random())]

    pairs = zip(first.flat, second.flat, strict=True)
    mixed = [" ".join(some(a) + some(b))[: max(len(a), len(b))] for a, b in pairs]
    return np.array(mixed, object).reshape(first.shape)
