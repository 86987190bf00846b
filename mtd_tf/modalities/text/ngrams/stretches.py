"""Scores a text by its best stretch, in NumPy and in a graph.

Each *window* of `longest` symbols has a weight, of either sign. A text's score is the highest sum over consecutive
windows, or 0. Only windows that lie wholly in the text count. Added text changes none of those, so it cannot lower the
score, and harmless parts of a long text do not add to it.
"""

from functools import lru_cache

import numpy as np
import tensorflow as tf
from scipy import sparse

from mtd_tf.modalities.text.ngrams.vocabulary import SHORTEST_NEAR, Vocabulary

LONGEST = SHORTEST_NEAR - 1
"""Longer n-grams catch no more, and one typo breaks more of them."""


class Prefixes:
    """Numbers each window by the longest known n-gram that it starts with, or by `vocabulary.size` if there is none.

    With the first symbol highest, the windows that start with an n-gram are one range of numbers. So one binary search
    stands for a look-up of every size.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        layout, self.size = vocabulary.layout, vocabulary.size
        self.longest, self._sizes = layout.longest, layout.sizes(vocabulary.keys)
        self.units = 1 << layout.bits * np.arange(layout.longest)[::-1]
        self._low = layout.symbols(vocabulary.keys) @ self.units
        self._high = self._low + self.units[self._sizes - 1]
        self.bounds = np.union1d(self._low, self._high)
        self.grams = np.full(len(self.bounds) + 1, self.size, np.int32)
        """For each place among `bounds`, the number of the windows that sort there."""
        for size in range(1, self.longest + 1):
            place, gram = self._starting(self.bounds, size)
            self.grams[place + 1] = gram

    def _starting(self, windows: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The windows that start with a known n-gram of that size, and those n-grams."""
        grams = np.flatnonzero(self._sizes == size)
        grams = grams[np.argsort(self._low[grams])]
        nearest = np.searchsorted(self._low[grams], windows, "right") - 1
        place = np.flatnonzero(windows < np.append(self._high[grams], 0)[nearest])
        return place, grams[nearest[place]]

    def contents(self) -> sparse.csr_array:
        """1 where a window of that number starts with an n-gram, of shape (`size` + 1, `size`)."""
        rows, columns = [], []
        for size in range(1, self.longest + 1):
            longer, gram = self._starting(self._low, size)
            rows.append(longer)
            columns.append(gram)
        cells = np.concatenate(rows), np.concatenate(columns)
        return sparse.csr_array((np.ones(len(cells[0]), np.float32), cells), (self.size + 1, self.size))

    def of(self, symbols: np.ndarray) -> np.ndarray:
        """The number of each whole window along the last axis."""
        count = max(0, symbols.shape[-1] - self.longest + 1)
        windows = sum(symbols[..., at : at + count] * unit for at, unit in enumerate(self.units))
        return self.grams[np.searchsorted(self.bounds, windows, "right")]

    def in_graph(self, symbols: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
        """The number of the window at each symbol of a line of texts. One that leaves its text gets `size`."""
        count, reach = tf.size(symbols), self.longest - 1
        padded = tf.pad(tf.cast(symbols, tf.int64), [(0, reach)])
        windows = tf.add_n([padded[at : at + count] * int(unit) for at, unit in enumerate(self.units)])
        grams = tf.gather(self.grams, tf.searchsorted(tf.constant(self.bounds), windows, "right"))
        is_whole = tf.pad(row, [(0, reach)], constant_values=-1)[reach:] == row
        return tf.where(is_whole, grams, self.size)


prefixes_of = lru_cache(maxsize=8)(Prefixes)


def best_ending(weights: np.ndarray) -> np.ndarray:
    """For each gap along the first axis, ends included: the highest sum of a stretch that ends there."""
    totals = np.zeros((len(weights) + 1, *weights.shape[1:]))
    np.cumsum(weights, axis=0, dtype=float, out=totals[1:])
    return totals - np.minimum.accumulate(totals)


def ending_in_graph(weights: tf.Tensor, row: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`best_ending` before each symbol of a line of texts. Weights, (symbols, outputs), end each text with 0."""
    # Each text starts below all that the texts before it reached, so one running minimum serves them all.
    gains = tf.cumsum(tf.math.unsorted_segment_sum(tf.nn.relu(weights), row, rows), exclusive=True)
    totals = tf.cumsum(weights, exclusive=True) - tf.gather(gains, row)
    # TensorFlow has no running minimum. Each round doubles how far back it looks. Flat slices are far quicker.
    _, lowest = tf.while_loop(
        lambda back, _: back < tf.size(totals),
        lambda back, low: (2 * back, tf.minimum(low, tf.concat([low[:back], low[:-back]], 0))),
        (weights.shape[1], tf.reshape(totals, [-1])),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None])),
    )
    return totals - tf.reshape(lowest, (-1, weights.shape[1]))
