"""What every single edit of a text does to its best stretch.

An edit rewrites a few windows. The best stretch then lies before them, lies after them, or meets them, so the new
score follows from those windows and from four numbers that are worked out once for each place.
"""

import numpy as np

from mtd_tf.modalities.text.ngrams.edits import Keyboard, Spans
from mtd_tf.modalities.text.ngrams.stretches import best_ending, prefixes_of
from mtd_tf.modalities.text.ngrams.vocabulary import Vocabulary


class StretchPage:
    """As `Page`, for members that score a text by its best stretch.

    Args:
        weights: Of the windows, of shape (grams, outputs).
    """

    def __init__(self, vocabulary: Vocabulary, texts: np.ndarray, weights: np.ndarray) -> None:
        self.vocabulary, self._prefixes = vocabulary, prefixes_of(vocabulary)
        self._weights = np.pad(weights, [(0, 1), (0, 0)])
        self._reach = vocabulary.layout.longest - 1
        self._symbols, _, self._at = vocabulary.read(texts)
        self._origin = 1 + np.cumsum([0, *(len(text) + 1 for text in texts)])
        self._first, self._stop = self._at[self._origin[:-1]], self._at[self._origin[1:] - 1]
        # By place: the best stretch that ends there, that starts there, anywhere before it, and anywhere after it.
        self._ending, self._starting, self._before, self._after = np.zeros(
            (4, len(self._symbols), weights.shape[1]), np.float32
        )
        for first, stop in zip(self._first, self._stop, strict=True):
            values = self._weights[self._prefixes.of(self._symbols[first:stop])]
            gaps = np.s_[first - self._reach : stop + 1]
            values = np.pad(values, [(self._reach, stop - first - len(values)), (0, 0)])
            ending, starting = best_ending(values), best_ending(values[::-1])
            self._ending[gaps], self._before[gaps] = ending, np.maximum.accumulate(ending)
            self._starting[gaps], self._after[gaps] = starting[::-1], np.maximum.accumulate(starting)[::-1]

    def folded(self, spans: Spans) -> Spans:
        """The same spans, as places among the symbols."""
        origin = self._origin[spans.row]
        return Spans(spans.row, self._at[origin + spans.start], self._at[origin + spans.end])

    def _apart_and_across(self, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
        """The best stretch that avoids the windows on each folded span, and the best if those weighed nothing."""
        start = spans.start - self._reach
        apart = np.maximum(self._before[start], self._after[spans.end])
        return apart, self._ending[start] + self._starting[spans.end]

    def without(self, spans: Spans) -> np.ndarray:
        """For each folded span: the scores of its text if the windows on it weighed nothing."""
        return np.maximum(*self._apart_and_across(spans))

    def limits(self, spans: Spans, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest scores that writing up to `sizes` symbols in each folded span could give."""
        apart, across = self._apart_and_across(spans)
        windows = (sizes + self._reach)[:, None].astype(np.float32)
        low, high = self._weights.min(axis=0), self._weights.max(axis=0)
        return np.maximum(apart, across + windows * low), np.maximum(apart, across + windows * high)

    def written(self, spans: Spans, symbols: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """What is gained over `without` by writing the next `sizes` of `symbols` in each folded span."""
        gains, begins = -self.without(spans), np.cumsum(sizes) - sizes
        for size in np.unique(sizes):
            alike = np.flatnonzero(sizes == size)
            gains[alike] += self._scores(spans.take(alike), symbols[begins[alike, None] + np.arange(size)])
        return gains

    def _scores(self, spans: Spans, new: np.ndarray) -> np.ndarray:
        reach, start = self._reach, spans.start - self._reach
        left, right = (self._symbols[at[:, None] + np.arange(reach)] for at in (start, spans.end))
        grams = self._prefixes.of(np.hstack([left, new, right]))
        # A window counts only if it lies wholly in the edited text.
        place = start[:, None] + np.arange(grams.shape[1])
        stop = self._stop[spans.row] + new.shape[1] - (spans.end - spans.start)
        grams[(place < self._first[spans.row, None]) | (place + reach >= stop[:, None])] = self._prefixes.size
        ending, best = self._ending[start], self._apart_and_across(spans)[0]
        for column in grams.T:
            ending = np.maximum(0, ending + self._weights.take(column, axis=0))
            np.maximum(best, ending, out=best)
        return np.maximum(best, ending + self._starting[spans.end])

    def typed(self, spans: Spans, keyboard: Keyboard) -> np.ndarray:
        """What is gained by each reading of `keyboard` in each folded span, of shape (spans, readings, outputs)."""
        readings = [*keyboard.singles[:, None], *keyboard.others]
        scores = [self._scores(spans, np.tile(reading, (len(spans.row), 1))) for reading in readings]
        return np.stack(scores, axis=1) - self.without(spans)[:, None]

    def roughly_typed(self, spans: Spans, keyboard: Keyboard) -> np.ndarray:
        """No guess: places go by what they lose."""
        return np.zeros((len(spans.row), keyboard.width, self._weights.shape[1]), np.float32)
