"""Scores for a model that gives only labels, from a small model that learns to imitate it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.threats.base import ContinuousThreat

_MOST_CELLS = 4_000_000
_MOST_TREES = 120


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
        return [
            word
            for word, is_kept in zip(words, rng.random(len(words)) < rng.random(), strict=True)
            if is_kept
        ]

    mixed = [
        " ".join(some(a) + some(b))[: max(len(a), len(b))]
        for a, b in zip(first.flat, second.flat, strict=True)
    ]
    return np.array(mixed, object).reshape(first.shape)
