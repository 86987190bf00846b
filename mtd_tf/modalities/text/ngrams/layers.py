"""The layers of an n-gram member, in stock CPU ops. Importing this module registers every text layer."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

# As a module, since importing it loads Keras, and that in turn imports this one.
from mtd_tf.modalities.text import layers
from mtd_tf.modalities.text.folding import displayed_in_graph
from mtd_tf.modalities.text.markup import rendered_in_graph
from mtd_tf.modalities.text.ngrams.scanning import find, scan
from mtd_tf.modalities.text.ngrams.stretches import ending_in_graph, prefixes_of
from mtd_tf.modalities.text.ngrams.vocabulary import NO_LETTER, Vocabulary, unpacked_vocabulary

_GRID = 2.0**12
_OFFSET_STEP = 2.0


def _on_grid(weights: tf.Tensor) -> tf.Tensor:
    return weights + tf.stop_gradient(tf.round(weights * _GRID) / _GRID - weights)


@keras.saving.register_keras_serializable(package="mtd_tf")
class NgramScores(keras.layers.Layer):
    """Folds each string, and sums a weight per class over the known n-grams that it holds or nearly holds, each once.

    The whole text is read. Weights are multiples of 2^-12, so that sums up to 4,096 are exact in any order.

    Args:
        vocabulary: A packed `Vocabulary`. It holds the folding, which therefore never changes once trained.
        classes: The number of classes.
        benign: If given, this class has no weights and the others no negative ones. More n-grams can then
            only move the scores away from it, so a text with backspaces or overrides is read both as displayed and as
            written: some programs ignore them. A text with markup gets the higher scores of its two readings.
        lexicon: As for `WordVectors`.
        paces_by_class: Whether an n-gram's weights may grow at a different pace for each class.
    """

    def __init__(
        self,
        vocabulary: str,
        classes: int,
        benign: int | None = None,
        lexicon: str = "",
        paces_by_class: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.vocabulary, self.classes, self.benign, self.lexicon = vocabulary, classes, benign, lexicon
        self.index, self.paces_by_class = unpacked_vocabulary(vocabulary), paces_by_class
        self.supports_jit = False

    def build(self, input_shape: Any) -> None:
        size, floor = self.index.size, None if self.benign is None else keras.constraints.NonNeg()
        self.kernel = self.add_weight(
            name="kernel", shape=(size, self.classes), initializer="zeros", constraint=floor
        )
        # Adam moves every number equally fast, so this sets how fast each n-gram's weights grow.
        paces = keras.initializers.RandomUniform(0.75, 1.25)
        shape = (size, self.classes if self.paces_by_class else 1)
        self.paces = self.add_weight(name="paces", shape=shape, initializer=paces, trainable=False)

    def table(self, grams: tf.Tensor | None = None) -> tf.Tensor:
        """The weights of some n-grams, or of all."""
        if grams is None:
            rows = self.kernel * self.paces
        else:
            rows = layers.rows_of(self.kernel, grams) * tf.gather(self.paces, grams)
        if self.benign is not None:
            rows = tf.maximum(rows, 0.0) * (np.arange(self.classes) != self.benign)
        return _on_grid(rows)

    @property
    def shared_work(self) -> tuple[Any, ...]:
        """Layers for which this is equal read a text alike, so `call_together` can read it once for them all."""
        return type(self), self.vocabulary, self.classes, self.benign

    def call(self, texts: tf.Tensor) -> tf.Tensor:
        return self.call_together([self], texts)

    def call_together(self, peers: Sequence[Self], texts: tf.Tensor) -> tf.Tensor:
        """The scores of all `peers`, side by side."""

        def as_given(texts: tf.Tensor) -> tf.Tensor:
            return layers.run_by_run(partial(self._scores, peers), texts, (len(peers) * self.classes,))

        if not self.index.reads_markup:
            return as_given(texts)
        shown = rendered_in_graph(texts)
        if self.benign is None:
            return as_given(shown)
        # Plain-text mail shows what HTML would hide, such as a message between angle brackets.
        rows = tf.cast(tf.where(shown != texts)[:, 0], tf.int32)
        scores = as_given(tf.concat([shown, tf.gather(texts, rows)], 0))
        owners = tf.concat([tf.range(tf.size(texts)), rows], 0)
        return tf.math.unsorted_segment_max(scores, owners, tf.size(texts))

    def _as_read(self, texts: tf.Tensor) -> tf.Tensor:
        if not self.index.reads_displayed:
            return texts
        shown = displayed_in_graph(texts)
        if self.benign is None:
            return shown
        return tf.where(shown == texts, texts, tf.strings.join([shown, texts], f" {2 * NO_LETTER} "))

    def _scores(self, peers: Sequence[Self], texts: tf.Tensor) -> tf.Tensor:
        none, size = tf.zeros([0], tf.int64), max(1, self.index.size)
        pairs = scan(self.index, self._as_read(texts), self._with_grams, none, tf.TensorShape([None]))
        weights = tf.concat([peer.table(pairs % size) for peer in peers], 1)
        return tf.math.unsorted_segment_sum(weights, pairs // size, tf.size(texts))

    def _with_grams(self, pairs: tf.Tensor, symbols: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
        """Adds those of one piece to the distinct `pairs` of a row and a gram that it holds."""
        index, layout = self.index, self.index.layout
        # Two unknown symbols between the texts keep an n-gram from running on into the next, even by a skip.
        place = tf.range(tf.size(row, tf.int64)) + 2 * row
        end = place[-1] + layout.longest
        line = layout.unknown - tf.scatter_nd(place[:, None], layout.unknown - symbols, [end])
        parts = [tf.gather(line, place + at) * 2 ** (layout.bits * at) for at in range(layout.longest)]
        windows = tf.add_n(parts)[:, None]
        tails = tf.bitwise.bitwise_and(windows // 2**layout.bits, layout.tails)
        keys = tf.bitwise.bitwise_and(windows, layout.heads) + tails + layout.marks
        clue, is_known = find(index.clues, tf.reshape(keys, [-1]))
        known = tf.where(is_known)[:, 0]
        clue = tf.gather(clue, known)
        bounds = tf.constant(np.append(index.clue_starts, len(index.grams)), tf.int32)
        size = max(1, index.size)
        entries = tf.ragged.range(tf.gather(bounds, clue), tf.gather(bounds, clue + 1))
        gram = tf.cast(tf.gather(index.grams.astype(np.int32), entries.values), tf.int64)
        owner = tf.gather(row, tf.gather(known, layers.row_numbers(entries)) // len(layout.widths))
        return tf.unique(tf.concat([pairs, owner * size + gram], 0)).y

    def compute_output_spec(self, texts: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor((texts.shape[0], self.classes), dtype="float32")


@keras.saving.register_keras_serializable(package="mtd_tf")
class Offsets(keras.layers.Layer):
    """Adds a learned number to each class's score.

    Args:
        start: The numbers before training.
    """

    def __init__(self, start: list[float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.start = tuple(start)

    def build(self, input_shape: Any) -> None:
        self.bias = self.add_weight(name="bias", shape=(len(self.start),), initializer="zeros")

    def call(self, scores: tf.Tensor) -> tf.Tensor:
        return scores + (_OFFSET_STEP * self.bias + tf.constant(self.start, tf.float32))


@keras.saving.register_keras_serializable(package="mtd_tf")
class StretchScores(NgramScores):
    """Folds each string, and gives each class but `benign` the sum over its best stretch; see `stretches.py`.

    The arguments are those of `NgramScores`. A row of weights is that of the windows whose longest known start is
    that n-gram.
    """

    def build(self, input_shape: Any) -> None:
        self.kernel = self.add_weight(
            name="kernel", shape=(self.index.size, self.classes), initializer="zeros"
        )

    def table(self, grams: tf.Tensor | None = None) -> tf.Tensor:
        """The weights of the windows that start with some known n-grams, or with any. Others weigh nothing."""
        rows = tf.convert_to_tensor(self.kernel) if grams is None else tf.gather(self.kernel, grams)
        return _on_grid(rows * (np.arange(self.classes) != self.benign))

    def _scores(self, peers: Sequence[Self], texts: tf.Tensor) -> tf.Tensor:
        assert self.benign is not None
        best = _best_stretches(self.index, self.classes, self.benign, len(peers))
        return best(self._as_read(texts), *(tf.convert_to_tensor(peer.kernel) for peer in peers))


@lru_cache(maxsize=8)
def _best_stretches(index: Vocabulary, classes: int, benign: int, members: int) -> Any:
    """From texts and each member's kernel to scores. It is traced, and stored in an export, only once."""
    hostile = np.flatnonzero(np.arange(classes) != benign).astype(np.int32)
    width = members * len(hostile)

    def scores(texts: tf.Tensor, *kernels: tf.Tensor) -> tf.Tensor:
        tables, rows = [tf.reshape(kernel, [-1]) for kernel in kernels], tf.size(texts)

        def step(state: Any, symbols: tf.Tensor, row: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            grams = prefixes_of(index).in_graph(symbols, row)[:, None]
            cells = (tf.minimum(grams, index.size - 1) * classes + hostile)[..., None]
            is_known, row = tf.cast(grams < index.size, tf.float32), tf.concat([row[:1], row], 0)
            best, last = [], []
            for table, carried in zip(tables, tf.split(state[1], members, 1), strict=True):
                weights = tf.cast(_on_grid(tf.gather_nd(table, cells)) * is_known, tf.float64)
                # The best stretch that reached the end of the last piece goes on, as one more window.
                ending = ending_in_graph(tf.concat([carried, weights], 0), row, rows)
                best.append(tf.math.unsorted_segment_max(ending, row, rows))
                last.append(ending[-1:])
            return tf.maximum(state[0], tf.concat(best, 1)), tf.concat(last, 1)

        start = tuple(tf.zeros((count, width), tf.float64) for count in (rows, 1))
        best = tf.cast(scan(index, texts, step, start, (tf.TensorShape([None, width]),) * 2)[0], tf.float32)
        best = tf.reshape(best, (-1, len(hostile)))
        best = tf.concat([best[:, :benign], tf.zeros_like(best[:, :1]), best[:, benign:]], axis=1)
        return tf.reshape(best, (-1, members * classes))

    signature = [tf.TensorSpec([None], tf.string), *[tf.TensorSpec([index.size, classes])] * members]
    return tf.function(scores, input_signature=signature, autograph=False)
