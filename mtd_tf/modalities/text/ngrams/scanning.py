"""Folds texts into symbols inside a graph, a piece at a time, so that a long text needs little memory."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from mtd_tf.modalities.text.ngrams.vocabulary import Vocabulary

_SYMBOLS_AT_ONCE = 32_768
_PAGE_BITS = 7


def find(ascending: np.ndarray, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each value's place, and whether it is there."""
    table = tf.constant(np.append(ascending, np.iinfo(ascending.dtype).max), values.dtype)
    places = tf.searchsorted(table, values)
    return places, tf.gather(table, places) == values


@lru_cache(maxsize=8)
def _paged(index: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
    """Where each page of Unicode starts in a table of readings' numbers, and that table. Most pages share the first."""
    used, page = np.unique(index.codes >> _PAGE_BITS, return_inverse=True)
    starts, table = (
        np.zeros(used[-1] + 1, np.int32),
        np.full((len(used) + 1, 2**_PAGE_BITS), len(index.codes), np.int32),
    )
    starts[used] = np.arange(1, len(used) + 1) << _PAGE_BITS
    table[page + 1, index.codes % 2**_PAGE_BITS] = np.arange(len(index.codes))
    return starts, table.ravel()


def scan(index: Vocabulary, texts: tf.Tensor, step: Callable[..., Any], start: Any, shapes: Any) -> Any:
    """The state after `step(state, symbols, rows)` has seen all the texts' symbols in a line.

    Pieces overlap by one symbol less than a window, so each window lies wholly in exactly one piece.

    Args:
        start: The first state.
        shapes: The shapes that the state's tensors keep.
    """
    padded = " " + texts + " " if index.edge else texts
    decoded = tf.raw_ops.UnicodeDecode(input=padded, input_encoding="UTF-8", Tsplits=tf.int32)
    pages, places = _paged(index)
    page = tf.gather(pages, tf.bitwise.right_shift(decoded.char_values, _PAGE_BITS))
    place = tf.gather(places, page + tf.bitwise.bitwise_and(decoded.char_values, 2**_PAGE_BITS - 1))
    # Where in the line each character starts, and how far from there its reading is in `index.symbols`.
    bounds = tf.pad(tf.cumsum(tf.gather(index.lengths.astype(np.int32), place)), [(1, 0)])
    shifts = tf.gather(index.starts.astype(np.int32), place) - bounds[:-1]
    ends, total = bounds[1:], bounds[-1]
    row_ends = tf.gather(bounds, decoded.row_splits[1:])

    def next_piece(first: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        at = tf.range(first, tf.minimum(first + _SYMBOLS_AT_ONCE + index.layout.longest - 1, total))
        # Counting the characters that have ended is quicker than a search for each symbol's.
        low, high = tf.unstack(tf.searchsorted(ends, tf.stack([first, at[-1]]), "right"), 2)
        ended = tf.math.unsorted_segment_sum(
            tf.ones([high - low], tf.int32), ends[low:high] - first, tf.size(at)
        )
        symbols = tf.gather(index.symbols, at + tf.gather(shifts, low + tf.cumsum(ended)))
        rows = tf.searchsorted(row_ends, at, "right", tf.int64)
        return first + _SYMBOLS_AT_ONCE, step(state, symbols, rows)

    return tf.while_loop(
        lambda first, _: first < total,
        next_piece,
        (0, start),
        shape_invariants=(tf.TensorShape([]), shapes),
        parallel_iterations=1,
    )[1]
