"""The scores that n-gram members give to every single edit of some texts."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

import numpy as np

from mtd_tf.modalities.text.ngrams.edits import Page, Spans, keyboard_for
from mtd_tf.modalities.text.ngrams.member import Linear
from mtd_tf.modalities.text.ngrams.stretch_edits import StretchPage
from mtd_tf.modalities.text.ngrams.vocabulary import Vocabulary, in_runs, ranges
from mtd_tf.modalities.text.threat.lexicon import WORD
from mtd_tf.modalities.text.threat.sites import Edit, Rules
from mtd_tf.threats.base import EditGuide

_CHARACTERS_AT_ONCE = 2500
_MOST_SCORES_GUESSED = 32
"""With more members times classes, a guess for each letter costs too much, and places go by what they lose."""
_ALWAYS_TRIED = 4

Pages = Sequence[Page | StretchPage]
Matters = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""From rows, and the lowest and highest scores that some edits could give them, to whether those could do harm."""


@dataclass(frozen=True)
class SingleEdits:
    """Edits of a run of texts. Each text has at least one, which may change nothing."""

    row: np.ndarray
    scores: np.ndarray
    """(members, edits, classes)"""
    edit: Callable[[int], Edit]

    def worst(self, harm: np.ndarray) -> np.ndarray:
        """For each text, the number of its most harmful edit."""
        most = np.full(self.row.max() + 1, -np.inf, harm.dtype)
        np.maximum.at(most, self.row, harm)
        peaks = np.flatnonzero(~(harm < most[self.row]))
        return peaks[np.unique(self.row[peaks], return_index=True)[1]]


def harm(scores: np.ndarray, rows: np.ndarray, guide: EditGuide) -> np.ndarray:
    """What `guide` wants raised, for each edit. A loop over the few classes beats a reduction along them."""
    up, down = np.full((2, *scores.shape[:2]), -np.inf, np.float32)
    for label in range(scores.shape[2]):
        for top, side in ((up, guide.up), (down, guide.down)):
            barred = np.where(side[:, label], 0, -np.inf).astype(np.float32)
            np.maximum(top, scores[..., label] + barred[rows], out=top)
    return (guide.weights[:, rows] * (up - down)).sum(axis=0)


def single_edits(
    linears: Sequence[Linear],
    rules: Rules,
    texts: np.ndarray,
    guide: EditGuide | None = None,
    places: int | None = None,
    matters: Matters | None = None,
) -> Iterator[tuple[slice, SingleEdits]]:
    """Every single edit, for one run of rows after another.

    With a `guide`, `places` narrows each text's edits to the places and the swaps that promise most. Where all
    members score by stretches, `matters` leaves out those that are bound to do no harm.
    """
    groups = [
        (StretchPage if is_stretch else Page, vocabulary, np.hstack([linear.weights for linear in alike]))
        for (vocabulary, is_stretch), alike in groupby(linears, lambda one: (one.vocabulary, one.is_stretch))
    ]
    offsets, swaps = np.stack([linear.offsets for linear in linears]), _swap_table(rules)
    is_narrowed = guide is not None and places is not None
    in_words, alphabet = None, rules.alphabet or ""
    if is_narrowed and swaps.words:
        in_words = np.hstack([swaps.presence(vocabulary) @ weights for _, vocabulary, weights in groups])

    def scores(sums: np.ndarray) -> np.ndarray:
        return sums.reshape(-1, *offsets.shape).swapaxes(0, 1) + offsets[:, None]

    for run in in_runs(texts, _CHARACTERS_AT_ONCE * (4 if is_narrowed else 1)):
        pages = [page(vocabulary, texts[run], weights) for page, vocabulary, weights in groups]
        typed, (words, owner, new) = _character_spans(texts[run], rules), swaps.of(texts[run])
        stretches = [page for page in pages if isinstance(page, StretchPage)]
        if guide is not None and matters is not None and len(stretches) == len(pages):
            limits = _limits(stretches, texts[run], alphabet, typed, words, owner, new, swaps.words)
            low, high = map(scores, limits)
            rows = np.append(typed.row, words.row)
            is_kept = matters(run.start + rows, low, high)
            # Even where no edit can change the answer, the most harmful one is worth showing.
            is_kept[
                _leading(harm(low, run.start + rows, guide)[: len(typed.row)], typed.row, _ALWAYS_TRIED)
            ] = True
            of_word = is_kept[len(typed.row) :][owner]
            typed, owner, new = typed.take(is_kept[: len(typed.row)]), owner[of_word], new[of_word]
        left = _without(pages, typed)
        if guide is not None and places is not None:
            guess, width = left, 1
            if offsets.size <= _MOST_SCORES_GUESSED:
                guess, letters = _by_letter(pages, alphabet, typed, left, roughly=True)
                width = len(letters)
            guess = harm(scores(guess), run.start + typed.row.repeat(width), guide)
            kept = _leading(guess.reshape(-1, width).max(axis=1), typed.row, places)
            typed, left = typed.take(kept), left[kept]
            if in_words is not None:
                promise = scores(_without(pages, words)[owner] + in_words[new])
                rows = words.row[owner]
                kept = _leading(harm(promise, run.start + rows, guide), rows, places)
                owner, new = owner[kept], new[kept]
        swapped = [swaps.words[word] for word in new.tolist()]
        sums, row, edit = _tried(pages, texts[run], alphabet, typed, left, words.take(owner), swapped)
        yield run, SingleEdits(row, scores(sums), edit)


def _limits(
    pages: list[StretchPage],
    texts: np.ndarray,
    alphabet: str,
    typed: Spans,
    words: Spans,
    owner: np.ndarray,
    new: np.ndarray,
    swapped: list[str],
) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest sums that an edit could give, for each typed span and then for each word."""
    # An exchange takes in the next character too.
    pairs = typed._replace(end=np.minimum(typed.end + 1, np.array([*map(len, texts)])[typed.row]))
    found = []
    for page in pages:
        spans, spelled = page.folded(Spans(*map(np.append, pairs, words))), page.vocabulary.spell_all
        sizes = spans.end - spans.start + spelled(alphabet)[1].max(initial=0)
        np.maximum.at(sizes, len(typed.row) + owner, spelled(swapped)[1][new])
        found.append(page.limits(spans, sizes))
    low, high = map(np.hstack, zip(*found, strict=True))
    return low, high


def _tried(
    pages: Pages,
    texts: np.ndarray,
    alphabet: str,
    typed: Spans,
    left: np.ndarray,
    words: Spans,
    swapped: list[str],
) -> tuple[np.ndarray, np.ndarray, Callable[[int], Edit]]:
    """The sums after each edit, its row, and the edit by its number: typed letters, exchanges, and then swaps."""
    after_typing, letters = _by_letter(pages, alphabet, typed, left)

    pairs = typed.take((typed.start < typed.end) & (typed.end < np.array([*map(len, texts)])[typed.row]))
    starts = zip(pairs.row.tolist(), pairs.start.tolist(), strict=True)
    exchanged = [texts[row][at : at + 2][::-1] for row, at in starts]
    others = Spans(*map(np.append, pairs._replace(end=pairs.end + 1), words))
    new = [*exchanged, *swapped]
    gains = [page.written(page.folded(others), *page.vocabulary.spell_all(new)) for page in pages]

    def edit(number: int) -> Edit:
        if number < len(after_typing):
            span, letter = divmod(number, len(letters))
            return Edit(int(typed.start[span]), int(typed.end[span]), alphabet[letters[letter] :][:1])
        span = number - len(after_typing)
        return Edit(int(others.start[span]), int(others.end[span]), new[span], bool(span >= len(exchanged)))

    sums = np.concatenate([after_typing, _without(pages, others) + np.hstack(gains)])
    return sums, np.append(typed.row.repeat(len(letters)), others.row), edit


def _by_letter(
    pages: Pages,
    alphabet: str,
    spans: Spans,
    left: np.ndarray,
    *,
    roughly: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """The sums after typing in each span each letter that the pages tell apart, and those letters' numbers."""
    keyboards = [keyboard_for(page.vocabulary, alphabet) for page in pages]
    columns, letters = np.unique([keyboard.column for keyboard in keyboards], axis=1, return_index=True)
    gains = [
        (page.roughly_typed if roughly else page.typed)(page.folded(spans), keyboard).take(
            page_columns, axis=1
        )
        for page, keyboard, page_columns in zip(pages, keyboards, columns, strict=True)
    ]
    return (left[:, None] + np.concatenate(gains, axis=2)).reshape(-1, left.shape[1]), letters


def _without(pages: Pages, spans: Spans) -> np.ndarray:
    return np.hstack([page.without(page.folded(spans)) for page in pages])


def _leading(values: np.ndarray, rows: np.ndarray, most: int) -> np.ndarray:
    """The places of each row's `most` highest values. `rows` ascends."""
    order = np.argsort(rows * (np.ptp(values) + 1.0 if len(values) else 0) - values)
    return order[np.arange(len(rows)) - np.searchsorted(rows, rows) < most]


def _character_spans(texts: np.ndarray, rules: Rules) -> Spans:
    """Every gap and every character. Without character edits, only one gap, in which nothing is typed."""
    sizes = np.array([*map(len, texts)])
    row, place = ranges(0 * sizes, 2 * sizes + 1 if rules.characters else np.ones_like(sizes))
    return Spans(row, place // 2, (place + 1) // 2)


@lru_cache(maxsize=4096)
def _joins(character: str) -> bool:
    return WORD.fullmatch(2 * character) is not None


def _is_touched(word: re.Match[str]) -> bool:
    text, (start, end) = word.string, word.span()
    return _joins(text[max(0, start - 1) : start]) or _joins(text[end : end + 1])


class _SwapTable:
    """The words that swaps may write, by number."""

    def __init__(self, rules: Rules) -> None:
        lexicon = rules.lexicon
        written = {word for others in (*lexicon.swaps.values(), lexicon.telling) for word in others}
        self.rules, self.words = rules, sorted(written) if rules.swaps else []
        self._numbers = {word: number for number, word in enumerate(self.words)}
        self._swaps = lru_cache(maxsize=50_000)(self._numbered)
        self.presence = lru_cache(maxsize=8)(self._presence)

    def _presence(self, vocabulary: Vocabulary) -> np.ndarray:
        return vocabulary.presence(np.array(self.words, object))

    def _numbered(self, word: str, is_touched: bool) -> np.ndarray:
        """Beside a digit, a Chinese character cannot become a Latin word: the two would be one word."""
        swaps = (other for other in self.rules.swaps_of(word) if not (is_touched and _joins(other[0])))
        return np.array([self._numbers[other] for other in swaps], int)

    def of(self, texts: np.ndarray) -> tuple[Spans, np.ndarray, np.ndarray]:
        """The texts' words; and for each swap, which of those it replaces and what it writes."""
        found = [(row, word) for row, text in enumerate(texts) if self.words for word in WORD.finditer(text)]
        spans = Spans(*np.array([(row, *word.span()) for row, word in found], int).reshape(-1, 3).T)
        swaps = [self._swaps(word[0], _is_touched(word)) for _, word in found]
        owner = np.repeat(np.arange(len(swaps)), np.array([*map(len, swaps)], int))
        return spans, owner, np.concatenate([owner[:0], *swaps])


_swap_table = lru_cache(maxsize=4)(_SwapTable)
