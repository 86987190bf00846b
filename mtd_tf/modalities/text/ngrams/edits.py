"""What every single edit of a text does to the n-grams in it, worked out without writing the edited texts.

An edit loses the n-grams that occur only across its span, and gains those across what it writes. For typed
letters the gains come from a table: for each n-gram with a hole in it, the letters that make a known one.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mtd_tf.modalities.text.ngrams.vocabulary import KeyIndex, Vocabulary, code_points, ranges

_MIDDLING = (4, 5, 6)


class Spans(NamedTuple):
    """Stretches `text[start:end]` of the texts in some rows."""

    row: np.ndarray
    start: np.ndarray
    end: np.ndarray

    def take(self, which: np.ndarray) -> "Spans":
        return Spans(*(part[which] for part in self))


class Keyboard:
    """The different ways in which a vocabulary reads the letters of an alphabet."""

    def __init__(self, vocabulary: Vocabulary, alphabet: str) -> None:
        readings = [tuple(vocabulary.spell(code_points(letter))[0].tolist()) for letter in alphabet]
        distinct = sorted({(), *readings}, key=lambda reading: (len(reading) != 1, reading))
        self.column = np.array([distinct.index(reading) for reading in (*readings, ())])
        """For each letter, and then for typing nothing: the number of its reading."""
        self.singles = np.array([reading[0] for reading in distinct if len(reading) == 1], int)
        self.others = [np.array(reading, int) for reading in distinct[len(self.singles) :]]
        self.width = len(distinct)

        layout, keys = vocabulary.layout, vocabulary.clues.repeat(vocabulary.clue_sizes)
        parts = layout.symbols(keys)
        entry, place = np.nonzero(np.isin(parts, self.singles))
        hole, holes = pd.factorize(keys[entry] | layout.unknown << layout.bits * place)
        self.holes = KeyIndex(holes)
        order = np.argsort(hole, kind="stable")
        grams = vocabulary.grams[entry[order]].astype(np.int32)
        columns = np.searchsorted(self.singles, parts[entry, place][order]).astype(np.int32)
        starts = np.append(0, np.bincount(hole).cumsum()).astype(np.int32)
        self.fillings = sparse.csr_array((grams, columns, starts), (len(holes), self.width))
        """The grams that each letter makes of each hole. A cell may have several, which must not be summed."""


keyboard_for = lru_cache(maxsize=8)(Keyboard)


@lru_cache(maxsize=64)
def _may_repeat(vocabulary: Vocabulary) -> np.ndarray:
    """One typed letter can give a gram twice only if that overlaps itself, like "abab", or is nearly held."""
    keys, layout = vocabulary.keys, vocabulary.layout
    sizes, shifts = layout.sizes(keys), range(1, layout.longest)
    overlaps = [(sizes > by) & (keys >> layout.bits * by == keys & layout.masks[sizes - by]) for by in shifts]
    return np.append(np.any(overlaps, axis=0), np.ones(vocabulary.size - len(keys), bool))


class Page:
    """Some texts as one vocabulary reads them, and what edits do to the sums of their n-grams' weights.

    Args:
        weights: Of shape (grams, outputs).
    """

    def __init__(self, vocabulary: Vocabulary, texts: np.ndarray, weights: np.ndarray) -> None:
        self.vocabulary, self.weights = vocabulary, weights
        self.symbols, rows, self._at = vocabulary.read(texts)
        self._origin = 1 + np.cumsum([0, *(len(text) + 1 for text in texts)])
        self.layout, self._reach = vocabulary.layout, vocabulary.layout.longest - 1
        self._windows = self.layout.windows(self.symbols)
        place, end, gram = vocabulary.occurrences(self._windows)
        # Each gram of each text, with the earliest end and the latest start of its occurrences.
        pair, distinct = pd.factorize(rows[place] * vocabulary.size + gram)
        self._first_end, self._last_start = np.full(len(distinct), len(self.symbols)), np.zeros_like(distinct)
        np.minimum.at(self._first_end, pair, end)
        np.maximum.at(self._last_start, pair, place)
        row, gram = np.divmod(distinct, vocabulary.size)
        self.sums, self._gram = _summed(row, gram, len(texts), weights), gram
        local, seen = pd.factorize(gram)
        self._local = np.full(vocabulary.size, len(seen), np.int32)
        self._local[seen] = np.arange(len(seen))
        self._pairs = np.full((len(texts), len(seen) + 1), -1, np.int32)
        self._pairs[row, local] = np.arange(len(gram))

        # Most grams hang on one stretch, and are lost to any span that touches it. Running totals give their sum.
        hangs = self._last_start < self._first_end
        self._begun, self._ended = (
            _summed(at[hangs], gram[hangs], len(self.symbols) + 1, weights).cumsum(axis=0, dtype=float)
            for at in (self._last_start + 1, self._first_end)
        )
        repeated = np.flatnonzero(~hangs)
        self._repeated = repeated[np.argsort(self._first_end[repeated])]
        ends = self._first_end[self._repeated]
        self._repeated_before = np.searchsorted(ends, np.arange(len(self._begun) + 1))

    def folded(self, spans: Spans) -> Spans:
        """The same spans, as places among the symbols."""
        origin = self._origin[spans.row]
        return Spans(spans.row, self._at[origin + spans.start], self._at[origin + spans.end])

    def without(self, spans: Spans) -> np.ndarray:
        """For each folded span: the sums of its text, less the n-grams that occur only across it."""
        sums = self.sums[spans.row] - (self._begun[spans.end] - self._ended[spans.start]).astype(np.float32)
        low = self._repeated_before[spans.start + 1]
        span, place = ranges(low, np.maximum(0, self._repeated_before[spans.end] - low))
        pair = self._repeated[place]
        lost = ~self._occurs_outside(pair, spans.start[span], spans.end[span])
        return sums - _summed(span[lost], self._gram[pair[lost]], len(low), self.weights)

    def _occurs_outside(self, pair: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return (self._first_end[pair] <= start) | (self._last_start[pair] >= end)

    def written(self, spans: Spans, symbols: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """What is gained by writing the next `sizes` of `symbols` in each folded span."""
        begins = len(self.symbols) + np.cumsum(sizes) - sizes
        reach = np.full(len(sizes), self._reach)
        pieces = np.c_[spans.start - reach, begins, spans.end].ravel(), np.c_[reach, sizes, reach].ravel()
        windows = self.layout.windows(np.append(self.symbols, symbols)[ranges(*pieces)[1]])
        left = np.cumsum(sizes + 2 * reach) - sizes - 2 * reach
        span, place = ranges(left, sizes + reach)
        keys = self.layout.keys(windows[place, None])
        # What ends in the left context was there before.
        keys *= self.layout.widths > ((left + reach)[span] - place)[:, None]
        asked, gram = self.vocabulary.find(keys)
        return _summed(*self._new(spans, span[asked // keys.shape[1]], gram), len(sizes), self.weights)

    def roughly_typed(self, spans: Spans, keyboard: Keyboard) -> np.ndarray:
        """A cheap guess at `typed`: from the n-grams of middling size and the skips, and blind to repeats."""
        count, around = len(spans.row), self._around(spans)
        is_middling = np.isin(self.layout.widths, _MIDDLING) & (self.layout.marks == 0)
        _, edit, gram = self._filled(around, keyboard, is_middling)
        gains = _summed(edit, gram, count * keyboard.width, self.weights)
        anyway = _summed(*self._skipping(spans, around), count, self.weights)
        return gains.reshape(count, keyboard.width, self.weights.shape[1]) + anyway[:, None]

    def typed(self, spans: Spans, keyboard: Keyboard) -> np.ndarray:
        """What is gained by each reading of `keyboard` in each folded span, of shape (spans, readings, outputs)."""
        count, size, around = len(spans.row), self.vocabulary.size, self._around(spans)
        span, edit, gram = self._filled(around, keyboard, self.layout.widths > 0)
        counts = self._lacks(spans, span, gram)

        suspects = np.flatnonzero(_may_repeat(self.vocabulary).take(gram) & counts)
        anyway = self._skipping(spans, around)
        is_repeat = pd.Index(edit[suspects] * size + gram[suspects]).duplicated()
        is_repeat |= pd.Index(span[suspects] * size + gram[suspects]).isin(anyway[0] * size + anyway[1])
        counts[suspects[is_repeat]] = False

        gains = _summed(edit, gram, count * keyboard.width, self.weights, counts)
        gains = gains.reshape(count, keyboard.width, self.weights.shape[1])
        gains += _summed(*anyway, count, self.weights)[:, None]
        for column, reading in enumerate(keyboard.others, len(keyboard.singles)):
            gains[:, column] = self.written(spans, np.tile(reading, count), np.full(count, len(reading)))
        return gains

    def _around(self, spans: Spans) -> np.ndarray:
        """The windows that have a hole in place of each span, by the number of symbols before the hole."""
        layout, before = self.layout, np.arange(self.layout.longest)
        left = self._windows[spans.start[:, None] - before] & layout.masks[before]
        right = self._windows[spans.end, None] & layout.masks[self._reach - before]
        return left | (right << layout.bits | layout.unknown) << layout.bits * before

    def _filled(
        self, around: np.ndarray, keyboard: Keyboard, shapes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The span, the edit and the gram of each filled hole, for a mask of shapes."""
        layout, places = self.layout, np.arange(self.layout.longest)[:, None]
        before, shape = np.nonzero((places < layout.widths) & (places != layout.skips) & shapes)
        asked, hole = keyboard.holes.find(layout.keys(around.take(before, axis=1), shape))
        found = keyboard.fillings[hole]
        span = np.repeat(asked // len(shape), np.diff(found.indptr))
        return span, span * keyboard.width + found.indices, found.data

    def _skipping(self, spans: Spans, around: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The span and the gram of what is gained whichever symbol is typed, by the shapes that skip it."""
        shapes = np.flatnonzero(self.layout.skips < self.layout.widths)
        asked, gram = self.vocabulary.find(self.layout.keys(around[:, self.layout.skips[shapes]], shapes))
        return self._new(spans, asked // max(1, len(shapes)), gram)

    def _new(self, spans: Spans, span: np.ndarray, gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each span's grams once, leaving out those that its text has elsewhere."""
        lacks, size = self._lacks(spans, span, gram), self.vocabulary.size
        return np.divmod(pd.unique(span[lacks] * size + gram[lacks]), size)

    def _lacks(self, spans: Spans, span: np.ndarray, gram: np.ndarray) -> np.ndarray:
        """Whether the text has the gram nowhere outside the span."""
        cells = (spans.row * self._pairs.shape[1]).take(span) + self._local.take(gram)
        pair = self._pairs.ravel().take(cells)
        lacks = pair < 0
        held = np.flatnonzero(~lacks)
        lacks[held] = ~self._occurs_outside(pair[held], spans.start[span[held]], spans.end[span[held]])
        return lacks


def _summed(
    row: np.ndarray, gram: np.ndarray, rows: int, weights: np.ndarray, counts: np.ndarray | None = None
) -> np.ndarray:
    values = np.ones(len(row), np.float32) if counts is None else counts.astype(np.float32)
    held = sparse.coo_array((values, (row, gram)), (rows, len(weights)))
    return (held @ weights).reshape(rows, weights.shape[1])
