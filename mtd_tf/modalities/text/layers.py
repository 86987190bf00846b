"""The layer that turns strings into word vectors, with stock CPU ops and no lookup table to initialise."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.data.spaces import trimmed

UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
"""Thai, kana and Chinese characters. They are written without spaces, so each counts as a word."""
NOTHING = -1
EXACT, TYPO, PART = ROLES = range(3)
FIRST_TRUST = (1.0, 0.3, 0.3)
"""How much of a known word's vector a token gets in each role, before training."""

_SYMBOLS = r"!?\p{So}\p{Sc}"
_SHORTEST_REPAIRED = 4
_SHORTEST_PART = 3
_LONGEST_WORD = 32
_SHORT_VECTOR = 0.15
_BYTES_AT_ONCE = 32_768


def tokenise(texts: tf.Tensor) -> tf.RaggedTensor:
    """Lower-cased words, and each emoji, currency sign, `!` and `?`. Invisible characters are dropped."""
    texts = tf.strings.regex_replace(tf.strings.lower(texts, "utf-8"), r"[\p{Cf}\x{FE00}-\x{FE0F}]", "")
    texts = tf.strings.regex_replace(texts, rf"[^\pL\pM\pN{_SYMBOLS}]+", " ")
    return tf.strings.split(tf.strings.regex_replace(texts, f"[{UNSPACED}{_SYMBOLS}]", r" \0 "))


def row_numbers(ragged: tf.RaggedTensor) -> tf.Tensor:
    """The row of each value. `value_rowids` gives the same, but is slow to trace."""
    splits = ragged.row_splits
    return tf.searchsorted(splits, tf.range(splits[-1]), side="right", out_type=splits.dtype) - 1


def run_by_run(
    function: Callable[[tf.Tensor], tf.Tensor], texts: tf.Tensor, shape: tuple[int, ...]
) -> tf.Tensor:
    """`function(texts)`, which gives floats of `shape` for each row, on a few texts at a time.

    Reading takes up to a kilobyte for each character, so a graph must not read a large batch at once.
    """
    starts = tf.cumsum(tf.cast(tf.strings.length(texts), tf.int64) + 1, exclusive=True)
    ends = tf.cumsum(tf.unique_with_counts(starts // _BYTES_AT_ONCE).count)
    bounds = tf.concat([[0], ends[:-1], [tf.size(texts)]], 0)
    runs = tf.size(bounds) - 1
    _, parts = tf.while_loop(
        lambda run, _: run < runs,
        lambda run, parts: (run + 1, parts.write(run, function(texts[bounds[run] : bounds[run + 1]]))),
        (0, tf.TensorArray(tf.float32, runs, element_shape=(None, *shape), infer_shape=False)),
        parallel_iterations=1,
    )
    return parts.concat()


def _hashes(strings: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(strings, tf.int64.max)


class _Table:
    """From strings to numbers, by binary search among their hashes."""

    def __init__(self, entries: Mapping[str, int], missing: int) -> None:
        with tf.init_scope():
            hashes = _hashes(tf.constant(list(entries), tf.string)).numpy()
            order = np.argsort(hashes)
            self.hashes = tf.constant(np.append(hashes[order], tf.int64.max))
            self.numbers = tf.constant(np.append(np.array([*entries.values()])[order], missing), tf.int32)
        self.missing = missing

    def __call__(self, strings: tf.Tensor) -> tf.Tensor:
        hashes = _hashes(strings)
        places = tf.searchsorted(self.hashes, hashes)
        is_known = tf.gather(self.hashes, places) == hashes
        return tf.where(is_known, tf.gather(self.numbers, places), self.missing)


class WordIndex:
    """Gives each token one or two features. A feature is `role * size + word`, and 0 is the unknown token.

    A known token stands for itself. Any other is read as a typo of the commonest known word that is about one
    edit away. Failing that, it stands for the longest known words that it starts and ends with, so that
    joining two words hides neither.

    Args:
        vocabulary: The known words, the commonest first, with a space between them.
    """

    def __init__(self, vocabulary: str) -> None:
        words = {word: number for number, word in enumerate(vocabulary.split(), 1)}
        self.size = len(words) + 1
        # Two words are about one edit apart if they agree once each has lost at most one character.
        shortened: dict[str, int] = {}
        for word, number in words.items():
            if _SHORTEST_REPAIRED <= len(word) <= _LONGEST_WORD:
                for cut in range(len(word) + 1):
                    shortened.setdefault(word[:cut] + word[cut + 1 :], number)
        self._known, self._shortened = _Table(words, self.size), _Table(shortened, self.size)

    def features(self, tokens: tf.Tensor) -> tf.Tensor:
        """Of shape (tokens, 2). Where a token has one feature, the other is `NOTHING`."""
        exact = self._known(tokens)
        typo = self._where(exact == self.size, self._repaired, tokens)
        is_lost = (exact == self.size) & (typo == self.size)
        head = self._where(is_lost, lambda lost: self._longest_part(lost, leading=True), tokens)
        tail = self._where(is_lost, lambda lost: self._longest_part(lost, leading=False), tokens)
        first = tf.zeros_like(exact)
        for role, word in ((PART, head), (TYPO, typo), (EXACT, exact)):
            first = tf.where(word < self.size, role * self.size + word, first)
        return tf.stack([first, tf.where(tail < self.size, PART * self.size + tail, NOTHING)], axis=1)

    def _where(self, mask: tf.Tensor, find: Callable[[tf.Tensor], tf.Tensor], tokens: tf.Tensor) -> tf.Tensor:
        places = tf.where(mask)
        found = tf.minimum(find(tf.gather_nd(tokens, places)), self.size)
        return tf.tensor_scatter_nd_update(tf.fill(tf.shape(tokens), self.size), places, found)

    def _repaired(self, tokens: tf.Tensor) -> tf.Tensor:
        cuts = tf.ragged.range(tf.minimum(_length(tokens), _LONGEST_WORD) + 1)
        owners = row_numbers(cuts)
        whole, cut = tf.gather(tokens, owners), cuts.values
        length = tf.gather(_length(tokens), owners)
        rest = tf.minimum(cut + 1, length)
        shortened = _characters(whole, 0 * cut, cut) + _characters(whole, rest, length - rest)
        return tf.math.unsorted_segment_min(self._shortened(shortened), owners, tf.size(tokens))

    def _longest_part(self, tokens: tf.Tensor, *, leading: bool) -> tf.Tensor:
        longest_size = tf.clip_by_value(_length(tokens), _SHORTEST_PART, _LONGEST_WORD)
        sizes = tf.ragged.range(_SHORTEST_PART, longest_size)
        owners, size = row_numbers(sizes), sizes.values
        words = self._known(_characters(tf.gather(tokens, owners), 0 * size if leading else -size, size))
        ranked = tf.where(words < self.size, size * self.size + words, -1)
        longest = tf.math.unsorted_segment_max(ranked, owners, tf.size(tokens))
        return tf.where(longest < 0, self.size, longest % self.size)


def _length(strings: tf.Tensor) -> tf.Tensor:
    return tf.strings.length(strings, "UTF8_CHAR")


def _characters(strings: tf.Tensor, start: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(strings, start, count, "UTF8_CHAR")


def rows_of(weight: keras.Variable, places: tf.Tensor) -> tf.Tensor:
    """The product makes the gradient dense. In a sparse one, Keras's Adam squares each use of a row by
    itself, and so takes far too long a step for common words."""
    return tf.gather(1.0 * weight, places)


@keras.saving.register_keras_serializable(package="mtd_tf")
class WordVectors(keras.layers.Layer):
    """Maps a batch of strings to floats of shape (rows, length, width), with zeros after a text's end.

    Word `length + 1` is added to word 1, and so on, so that no part of a long text goes unread. A mistyped
    word gets a learned share of the vector of the word that it resembles.

    Args:
        vocabulary: The known words, the commonest first, with a space between them.
        length: Word positions.
        width: Numbers per word.
        sparsity: The weight in the loss of a penalty on the word vectors' lengths.
        lexicon: The threat's word swaps for the training data, packed. The layer only keeps it, so that the
            model can be audited where that data is not at hand.
    """

    def __init__(
        self, vocabulary: str, length: int, width: int, sparsity: float = 0, lexicon: str = "", **kwargs: Any
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.vocabulary, self.length, self.width = vocabulary, length, width
        self.sparsity, self.lexicon = sparsity, lexicon
        self.index, self.supports_jit = WordIndex(vocabulary), False

    def build(self, input_shape: Any) -> None:
        size, small = self.index.size, keras.initializers.RandomUniform(-0.01, 0.01)
        penalty = _Lengths(self.sparsity) if self.sparsity else None
        self.embeddings = self.add_weight(
            name="embeddings", shape=(size, self.width), initializer=small, regularizer=penalty
        )
        self.trust = self.add_weight(name="trust", shape=(len(ROLES) * size,), initializer="zeros")
        self.role_vectors = self.add_weight(name="roles", shape=(len(ROLES), self.width), initializer="zeros")

    def vectors(self, features: tf.Tensor) -> tf.Tensor:
        role, word = features // self.index.size, features % self.index.size
        share = tf.gather(FIRST_TRUST, role) + tf.where(role == EXACT, 0.0, rows_of(self.trust, features))
        return share[:, None] * rows_of(self.embeddings, word) + rows_of(self.role_vectors, role)

    def call(self, texts: tf.Tensor) -> tf.Tensor:
        return run_by_run(self._embedded, texts, (self.length, self.width))

    def _embedded(self, texts: tf.Tensor) -> tf.Tensor:
        tokens = tokenise(texts).with_row_splits_dtype(tf.int32)
        row, rows = row_numbers(tokens), tf.shape(texts)[0]
        position = (tf.range(tf.size(row)) - tf.gather(tokens.row_starts(), row)) % self.length
        features = self.index.features(tokens.values)
        used = tf.where(features != NOTHING)
        cells = tf.gather(row * self.length + position, used[:, 0])
        vectors = self.vectors(tf.gather_nd(features, used))
        sums = tf.math.unsorted_segment_sum(vectors, cells, rows * self.length)
        return tf.reshape(sums, (rows, self.length, self.width))

    def compute_output_spec(self, texts: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor((texts.shape[0], self.length, self.width), dtype="float32")


@keras.saving.register_keras_serializable(package="mtd_tf")
class TrimTexts(keras.layers.Layer):
    """Removes the spaces around each text for a user's network, as reading it from a file does."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_jit = False

    def call(self, texts: tf.Tensor) -> tf.Tensor:
        return trimmed(texts)

    def compute_output_spec(self, texts: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(texts.shape, "string")


class _Lengths(keras.regularizers.Regularizer):
    """Takes whole vectors to zero, as the group lasso does, but eases off for long ones."""

    def __init__(self, weight: float) -> None:
        self.weight = weight

    def __call__(self, vectors: tf.Tensor) -> tf.Tensor:
        lengths = tf.sqrt(tf.reduce_sum(tf.square(vectors), axis=1) + 1e-6)
        return self.weight * _SHORT_VECTOR * tf.reduce_sum(tf.math.log1p(lengths / _SHORT_VECTOR))
