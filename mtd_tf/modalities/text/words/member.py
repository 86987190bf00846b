"""A member that reads words: its vocabulary, the frozen vectors that a pool may share, and its body.

A body, as `settings.py` lists them, takes vectors of shape (positions, width), which are zero after a text's end.
The bags add the words up first. They are the cheapest, and their gradient is the same at every position, so
that adversarial training sees what any edit would do.
"""

import math
import warnings
from collections import Counter
from functools import lru_cache, partial

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor, layers
from scipy import sparse

from mtd_tf.core import inputs
from mtd_tf.modalities.text.layers import FIRST_TRUST, NOTHING, WordIndex, WordVectors, tokenise
from mtd_tf.modalities.text.settings import TextSettings
from mtd_tf.modalities.text.threat.lexicon import Corpus, Lexicon

_LONGEST_DEFAULT = 256
_TEXTS_AT_ONCE = 2048
_FEWEST_WORDS = 200
_FEWEST_TEXTS_PENALISED = 8000
_PENALTIES = ({"l1_ratio": 1, "C": 1.0}, {"l1_ratio": 1, "C": 3.0}, {"l1_ratio": 0, "C": 0.4})
_TOPIC_SCALE = 0.1


def fit_encoder(corpus: Corpus, settings: TextSettings, lexicon: Lexicon, *, shared: bool) -> keras.Model:
    vocabulary, length = _vocabulary(corpus, settings)
    # More data needs less of a prior. The floor keeps the penalty from silencing every word of a small set.
    sparsity = 0.0 if shared else settings.sparsity / max(len(corpus.texts), _FEWEST_TEXTS_PENALISED)
    words = WordVectors(vocabulary, length, settings.width, sparsity, lexicon.packed, name="words")
    texts = keras.Input((), dtype="string")
    encoder = keras.Model(texts, words(texts), name="encoder")
    if shared:
        words.embeddings.assign(_frozen_vectors(corpus, vocabulary, settings.width))
        encoder.trainable = False
    return encoder


def feature_counts(index: WordIndex, texts: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
    """How often each text has each feature, and its number of tokens."""
    blocks, lengths = [], []
    for batch in inputs.batches_of(texts, 16 * _TEXTS_AT_ONCE):
        tokens = tokenise(tf.constant(texts[batch], tf.string))
        distinct, places = tf.unique(tokens.values)
        features = index.features(distinct).numpy()[places.numpy()]
        token, slot = np.nonzero(features != NOTHING)
        cells = (tokens.value_rowids().numpy()[token].astype(np.int32), features[token, slot])
        shape = (batch.stop - batch.start, len(FIRST_TRUST) * index.size)
        blocks.append(sparse.csr_array((np.ones(len(token), np.float32), cells), shape))
        lengths.append(tokens.row_lengths().numpy())
    return sparse.vstack(blocks, "csr"), np.concatenate(lengths)


@lru_cache(maxsize=1)
def _vocabulary(corpus: Corpus, settings: TextSettings) -> tuple[str, int]:
    """The known words, and the number of positions."""
    counts: Counter[bytes] = Counter()
    lengths = []
    for batch in inputs.batches_of(corpus.texts, _TEXTS_AT_ONCE):
        for tokens in tokenise(tf.constant(corpus.texts[batch], tf.string)).numpy():
            counts.update(set(tokens))
            lengths.append(len(tokens))
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    # A handful of texts may repeat almost nothing, and would leave no word to learn from.
    known = max(_FEWEST_WORDS, sum(count >= settings.min_count for count in counts.values()))
    usual = int(np.clip(8 * math.ceil(np.quantile(lengths, 0.99) / 8), 8, _LONGEST_DEFAULT))
    return b" ".join(ranked[: min(known, settings.vocabulary)]).decode(), settings.length or usual


@lru_cache(maxsize=1)
def _frozen_vectors(corpus: Corpus, vocabulary: str, width: int) -> np.ndarray:
    """Each word's weights in a linear classifier, then its place among the main topics. No seed enters."""
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd

    index = WordIndex(vocabulary)
    folding = sparse.vstack([trust * sparse.eye_array(index.size) for trust in FIRST_TRUST])
    counts = sparse.csr_matrix(feature_counts(index, corpus.texts)[0] @ folding)
    weights = _linear_weights(counts, corpus.y)
    if weights.shape[1] > width // 2:
        directions, sizes, _ = randomized_svd(weights, width // 2, random_state=0)
        weights = directions * sizes
    topics = randomized_svd(normalize(counts.sqrt()), width - weights.shape[1], random_state=0)[2].T
    vectors = np.hstack([weights, _TOPIC_SCALE * normalize(topics)])
    return np.pad(vectors, ((0, 0), (0, width - vectors.shape[1]))).astype(np.float32)


def _linear_weights(counts: sparse.csr_matrix, y: np.ndarray) -> np.ndarray:
    """Of shape (words, classes), under the penalty that does best on a fifth of the training rows."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.multiclass import OneVsRestClassifier

    def fitted(penalty: dict[str, float], rows: np.ndarray | slice) -> OneVsRestClassifier:
        linear = LogisticRegression(solver="liblinear", random_state=0, **penalty)
        with warnings.catch_warnings(action="ignore"):
            return OneVsRestClassifier(linear).fit(counts[rows], y[rows])

    held = np.random.default_rng(0).permutation(len(y)) < max(1, len(y) // 5)
    best = max(_PENALTIES, key=lambda penalty: fitted(penalty, ~held).score(counts[held], y[held]))
    return np.vstack([linear.coef_ for linear in fitted(best, slice(None)).estimators_]).T


def total(x: KerasTensor) -> KerasTensor:
    """The sum over the positions, scaled so that its size does not grow with their number."""
    return layers.Rescaling(2 * x.shape[1] ** 0.5)(layers.GlobalAveragePooling1D()(x))


def dense_bag(x: KerasTensor, widths: tuple[int, ...], activation: str = "relu") -> KerasTensor:
    x = total(x)
    for width in widths:
        x = layers.Dense(width, activation=activation)(x)
    return x


def bag_gated(x: KerasTensor) -> KerasTensor:
    x = total(x)
    return layers.Multiply()([layers.Dense(48)(x), layers.Dense(48, activation="sigmoid")(x)])


def bag_skip(x: KerasTensor) -> KerasTensor:
    x = total(x)
    return layers.Concatenate()([x, layers.Dense(64, activation="silu")(x)])


def ngrams(x: KerasTensor) -> KerasTensor:
    """Has no hidden layer, and another encoder: see `ngrams/member.py`."""
    return x


stretch = ngrams
bag_wide = partial(dense_bag, widths=(128,), activation="gelu")
