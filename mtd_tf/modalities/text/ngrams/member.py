"""Builds n-gram members, and reads their weights back."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import keras
import numpy as np
import tensorflow as tf
from scipy import sparse

from mtd_tf.core.errors import InputError
from mtd_tf.defense.member import Member, as_member
from mtd_tf.modalities.text.ngrams.layers import NgramScores, Offsets, StretchScores
from mtd_tf.modalities.text.ngrams.start import fitted_start, leanings
from mtd_tf.modalities.text.ngrams.vocabulary import Vocabulary, unpacked_vocabulary
from mtd_tf.modalities.text.settings import TextSettings
from mtd_tf.modalities.text.threat.lexicon import Corpus

_PACE, _COMMONNESS_POWER = 0.3, 0.2
_AGAINST, _NEAR_PACE = 0.1, 1.5
_BENIGN_LEAD = 4.0
_SHARPNESS = (0.4, 3.0)
"""From the start's margins to logits, at a `clean_weight` of 0 and of 1. Training soon outweighs a faint start."""


@dataclass(frozen=True)
class Linear:
    """A member whose scores are `vocabulary.presence(texts) @ weights + offsets`.

    With a `benign` class it also counts the n-grams that backspaces and overrides hide; see `NgramScores`.
    If it `is_stretch`, the weights are those of windows, and the sum is over the best stretch; see `StretchScores`.
    """

    vocabulary: Vocabulary
    weights: np.ndarray
    offsets: np.ndarray
    benign: int | None = None
    is_stretch: bool = False


def ngram_scores(model: keras.Model) -> NgramScores | None:
    """The whole encoder of an n-gram member."""
    parts = as_member(model)
    layers = [] if parts is None else [*parts.encoder.layers[1:], *parts.body.layers[1:]]
    is_ours = [*map(type, layers)] in ([NgramScores, Offsets], [StretchScores, Offsets])
    return layers[0] if is_ours else None


def linears_of(models: Sequence[keras.Model]) -> list[Linear] | None:
    """The present weights, or `None` unless there are members and all read n-grams."""
    linears = []
    for model in models:
        if (layer := ngram_scores(model)) is None:
            return None
        offsets = model.body.layers[-1].call(tf.zeros(layer.classes))
        is_stretch = isinstance(layer, StretchScores)
        linears.append(Linear(layer.index, layer.table().numpy(), offsets.numpy(), layer.benign, is_stretch))
    return linears or None


@lru_cache(maxsize=1)
def packed_vocabulary(corpus: Corpus, settings: TextSettings, undone: tuple[str, ...]) -> str:
    options = {"min_count": settings.min_count, "most": settings.ngrams, "longest": settings.longest}
    packed = Vocabulary.fitted(corpus.texts, spaces=settings.spaces, undone=undone, **options).packed
    if not unpacked_vocabulary(packed).size:
        raise InputError("The training texts hold only spaces and punctuation. Check text.column.")
    return packed


@lru_cache(maxsize=1)
def _read(corpus: Corpus, settings: TextSettings, undone: tuple[str, ...]) -> tuple[str, sparse.csr_array]:
    packed = packed_vocabulary(corpus, settings, undone)
    return packed, unpacked_vocabulary(packed).presence(corpus.texts)


def assembled(layer: NgramScores, offsets: np.ndarray, name: str) -> Member:
    texts, scores = keras.Input((), dtype="string"), keras.Input((layer.classes,))
    body = keras.Model(scores, Offsets(offsets.tolist(), name="logits")(scores), name="body")
    return Member(keras.Model(texts, layer(texts), name="encoder"), body, name)


def ngram_member(
    corpus: Corpus,
    settings: TextSettings,
    classes: int,
    name: str,
    *,
    benign: int | None,
    lexicon: str,
    clean_weight: float = 1.0,
    undone: tuple[str, ...] = (),
) -> Member:
    """A member to train, in which n-grams that tell the classes apart learn faster.

    With a `benign` class, added text can never move it toward that class. Without, it starts from `fitted_start`.
    """
    vocabulary, presence = _read(corpus, settings, undone)
    layer = NgramScores(vocabulary, classes, benign, lexicon, paces_by_class=benign is None, name="ngrams")
    counts = presence.T @ np.eye(classes, dtype=np.float32)[corpus.y]
    paces, speaks_for = leanings(counts)
    if benign is None:
        sharpness = np.interp(clean_weight, (0, 1), _SHARPNESS)
        weights, offsets = (sharpness * part for part in fitted_start(presence, corpus.y, classes))
        # That an n-gram was never seen in a class says little, so it speaks mostly for the classes that it is in.
        paces = _AGAINST * paces + speaks_for
        # An attacker can write a rare n-gram as easily as a common one, and less is known of it.
        paces *= _PACE / paces.mean() * (counts.sum(axis=1, keepdims=True) / 5) ** _COMMONNESS_POWER
        paces[len(layer.index.keys) :] *= _NEAR_PACE
    else:
        offsets, paces = _BENIGN_LEAD * (np.arange(classes) == benign), paces / paces.mean()
    member = assembled(layer, offsets, name)
    layer.paces.assign(layer.paces * paces)
    if benign is None:
        # A gram that no text holds has neither weight nor pace.
        layer.kernel.assign(tf.math.divide_no_nan(weights.astype(np.float32), layer.paces))
    return member


def fitted_member(
    corpus: Corpus,
    settings: TextSettings,
    classes: int,
    name: str,
    *,
    penalty: float = 10.0,
    lexicon: str = "",
    undone: tuple[str, ...] = (),
) -> Member:
    """A member whose frozen weights are those of logistic regressions. No seed enters."""
    from sklearn.linear_model import LogisticRegression

    vocabulary, presence = _read(corpus, settings, undone)
    weights, offsets = np.zeros((presence.shape[1], classes)), np.zeros(classes)
    indices, starts = presence.indices.astype(np.int32), presence.indptr.astype(np.int32)
    presence = sparse.csr_array((presence.data, indices, starts), presence.shape)
    for label in range(classes):
        if len(np.unique(corpus.y == label)) == 2:
            linear = LogisticRegression(
                C=1 / penalty, solver="liblinear", dual=True, max_iter=10, random_state=0
            )
            with warnings.catch_warnings(action="ignore"):
                linear.fit(presence, corpus.y == label)
            weights[:, label], offsets[label] = linear.coef_[0], linear.intercept_[0]
    layer = NgramScores(vocabulary, classes, None, lexicon, name="ngrams", trainable=False)
    member = assembled(layer, offsets, name)
    layer.kernel.assign(weights)
    layer.paces.assign(np.ones(layer.paces.shape))
    return member
