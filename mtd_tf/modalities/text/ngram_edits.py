"""What every single edit of a text does to the n-grams in it, worked out without writing the edited texts.

An edit loses the n-grams that occur only across its span, and gains those across what it writes. For typed
letters the gains come from a table: for each n-gram with a hole in it, the letters that make a known one.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mtd_tf.modalities.text.ngrams import (
    BITS,
    LONGEST,
    MASKS,
    Vocabulary,
    code_points,
    keys_from,
    ranges,
    symbols_of,
)

_REACH = LONGEST - 1
_BEFORE, _AFTER = np.array(
    [(before, after) for before in range(LONGEST) for after in range(LONGEST - before)]
).T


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
        parts = symbols_of(vocabulary.keys)
        gram, place = np.nonzero(np.isin(parts, self.singles))
        hole, holes = pd.factorize(vocabulary.keys[gram] | MASKS[1] << BITS * place)
        self.holes = pd.Index(holes)
        cells = (hole, np.searchsorted(self.singles, parts[gram, place]))
        self.fillings = sparse.csr_array((gram + 1, cells), (len(holes) + 1, self.width), np.int32)
        """One more than the n-gram that each letter makes of each hole. The last row is empty."""


keyboard_for = lru_cache(maxsize=64)(Keyboard)


@lru_cache(maxsize=64)
def _overlaps_itself(vocabulary: Vocabulary) -> np.ndarray:
    """Only such an n-gram, like "abab", can be gained twice through one typed letter."""
    keys, sizes = vocabulary.keys, np.count_nonzero(symbols_of(vocabulary.keys), axis=1)
    shifts = range(1, LONGEST)
    return np.any([(sizes > by) & (keys >> BITS * by == keys & MASKS[sizes - by]) for by in shifts], axis=0)


class Page:
    """Some texts as one vocabulary reads them, and what edits do to the sums of their n-grams' weights.

    Args:
        weights: Of shape (n-grams, outputs).
    """

    def __init__(self, vocabulary: Vocabulary, texts: np.ndarray, weights: np.ndarray) -> None:
        self.vocabulary, self.weights = vocabulary, weights
        self.symbols, rows, self._at = vocabulary.read(texts)
        self._origin = 1 + np.cumsum([0, *(len(text) + 1 for text in texts)])
        self._keys = keys_from(self.symbols)
        grams = vocabulary.find(self._keys[:, None] & MASKS[1:])
        place, extra = np.nonzero(grams >= 0)
        row, gram = rows[place], grams[place, extra]
        # Each n-gram of each text, with the end of its first occurrence and the start of its last.
        pair, distinct = pd.factorize(row * vocabulary.size + gram)
        first, last = np.empty((2, len(distinct)), int)
        first[pair[::-1]], last[pair] = np.arange(len(pair))[::-1], place
        row, gram = row[first], gram[first]
        self.sums = _summed(row, gram, len(texts), weights)
        self._first_end = np.append(place[first] + extra[first] + 1, len(self.symbols))
        self._last_start, self._gram = np.append(last, -1), gram
        local, seen = pd.factorize(gram)
        self._local = np.full(vocabulary.size, len(seen), np.int32)
        self._local[seen] = np.arange(len(seen))
        self._pairs = np.full((len(texts), len(seen) + 1), -1, np.int32)
        self._pairs[row, local] = np.arange(len(gram))
        self._first_from = np.searchsorted(place[first], np.arange(len(self.symbols) + 1))

    def folded(self, spans: Spans) -> Spans:
        """The same spans, as places among the symbols."""
        origin = self._origin[spans.row]
        return Spans(spans.row, self._at[origin + spans.start], self._at[origin + spans.end])

    def without(self, spans: Spans) -> np.ndarray:
        """For each folded span: the sums of its text, less the n-grams that occur only across it."""
        low = self._first_from[spans.start - _REACH]
        span, pair = ranges(low, self._first_from[spans.end] - low)
        lost = ~self._outlasts(pair, spans.start[span], spans.end[span])
        return self.sums[spans.row] - _summed(span[lost], self._gram[pair[lost]], len(low), self.weights)

    def _outlasts(self, pair: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return (self._first_end[pair] <= start) | (self._last_start[pair] >= end)

    def written(self, spans: Spans, symbols: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """What is gained by writing the next `sizes` of `symbols` in each folded span."""
        begins = len(self.symbols) + np.cumsum(sizes) - sizes
        reach = np.full(len(sizes), _REACH)
        pieces = np.c_[spans.start - _REACH, begins, spans.end].ravel(), np.c_[reach, sizes, reach].ravel()
        keys = keys_from(np.append(self.symbols, symbols)[ranges(*pieces)[1]])
        window = np.cumsum(sizes + 2 * _REACH) - sizes - 2 * _REACH
        span, place = ranges(window, sizes + _REACH)
        # An n-gram that starts in the left context must reach past it.
        shortest = np.maximum(1, LONGEST - (place - window[span]))
        start, size = ranges(shortest, LONGEST + 1 - shortest)
        gram = self.vocabulary.find(keys[place[start]] & MASKS[size])
        span, gram = span[start[gram >= 0]], gram[gram >= 0]
        return self._gained(spans, span, span, gram, len(sizes), is_typed=False)

    def typed(self, spans: Spans, keyboard: Keyboard) -> np.ndarray:
        """What is gained by each reading of `keyboard` in each folded span, of shape (spans, readings, outputs)."""
        count = len(spans.row)
        before = self._keys[spans.start[:, None] - _BEFORE] & MASKS[_BEFORE]
        after = (self._keys[spans.end, None] & MASKS[_AFTER]) << BITS | MASKS[1]
        found = keyboard.fillings[keyboard.holes.get_indexer((before | after << BITS * _BEFORE).ravel())]
        span = np.repeat(np.arange(count, dtype=np.int32), np.diff(found.indptr[:: len(_BEFORE)]))
        edit = span * keyboard.width + found.indices
        gains = self._gained(spans, span, edit, found.data - 1, count * keyboard.width, is_typed=True)
        gains = gains.reshape(count, keyboard.width, self.weights.shape[1])
        for column, reading in enumerate(keyboard.others, len(keyboard.singles)):
            gains[:, column] = self.written(spans, np.tile(reading, count), np.full(count, len(reading)))
        return gains

    def _gained(
        self,
        spans: Spans,
        span: np.ndarray,
        edit: np.ndarray,
        gram: np.ndarray,
        edits: int,
        *,
        is_typed: bool,
    ) -> np.ndarray:
        """Sums each edit's n-grams, once each, leaving out those that its text has elsewhere."""
        pair = self._pairs.ravel().take(
            (spans.row * self._pairs.shape[1]).take(span) + self._local.take(gram)
        )
        counts = pair < 0
        held = np.flatnonzero(~counts)
        counts[held] = ~self._outlasts(pair[held], spans.start[span[held]], spans.end[span[held]])
        suspects = np.flatnonzero(_overlaps_itself(self.vocabulary).take(gram) if is_typed else counts)
        keys = edit[suspects].astype(np.int64) * self.vocabulary.size + gram[suspects]
        counts[suspects[pd.Index(keys).duplicated()]] = False
        return _summed(edit, gram, edits, self.weights, counts)


def _summed(
    row: np.ndarray, gram: np.ndarray, rows: int, weights: np.ndarray, counts: np.ndarray | None = None
) -> np.ndarray:
    values = np.ones(len(row), np.float32) if counts is None else counts.astype(np.float32)
    return (sparse.coo_array((values, (row, gram)), (rows, len(weights))) @ weights).reshape(
        rows, weights.shape[1]
    )
