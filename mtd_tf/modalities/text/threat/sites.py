"""A text's single edits, listed by the word or gap that they change, and the fewest that make another text.

The count reads only the strings, so it can judge any attack.
"""

from bisect import bisect_left
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mtd_tf.modalities.text.settings import PASSAGE
from mtd_tf.modalities.text.threat.lexicon import LONGEST_WORD, WORD, Lexicon

SwapsOf = Callable[[str], Sequence[str]]

_NEVER = 2**20


class Edit(NamedTuple):
    """Writes `new` in place of `text[start:end]`."""

    start: int
    end: int
    new: str
    is_swap: bool = False

    @property
    def is_simple(self) -> bool:
        """Whether it inserts, deletes or replaces one character."""
        return not self.is_swap and self.end - self.start < 2

    def on(self, text: str) -> str:
        return text[: self.start] + self.new + text[self.end :]

    def moved(self, by: int) -> Self:
        return type(self)(self.start + by, self.end + by, self.new, self.is_swap)


def applied(text: str, edits: Iterable[Edit]) -> str:
    """`text` after edits that are given from left to right."""
    for edit in reversed(list(edits)):
        text = edit.on(text)
    return text


def passage(text: str, start: int = 0) -> str:
    """Up to `PASSAGE` characters from `start` on. It cuts no word short enough to be swapped."""
    end = start + PASSAGE
    if end < len(text):
        words = WORD.finditer(text, end - 2 * LONGEST_WORD, end + 1)
        end = next((word.start() for word in words if word.end() > end), end)
    return text[start:end]


def openings(texts: np.ndarray) -> np.ndarray:
    """Each text's first passage. An edit of that is an edit of the text."""
    return np.array([*map(passage, texts)], object)


def fewest_edits(old: str, new: str, swaps_of: SwapsOf, alphabet: str | None, most: int) -> list[Edit] | None:
    """The shortest list of edits to separate parts of `old` that gives `new`; `None` if it is over `most`.

    This is the restricted Damerau-Levenshtein distance with one more move: a whole word of `old` becomes a
    whole word of `new`. With no `alphabet`, there are no character edits.
    """
    if old == new:
        return []
    # What both start and end with needs no edit, unless three or more could shift a swapped word along.
    start = _shared_start(old, new)
    rest = _shared_start(old[start:][::-1], new[start:][::-1])
    edits = _search(old[start : len(old) - rest], new[start : len(new) - rest], swaps_of, alphabet, most)
    if edits is not None:
        return [edit.moved(start) for edit in edits]
    may_shift = most > 2 and start + rest and len(old) <= PASSAGE
    return _search(old, new, swaps_of, alphabet, most) if may_shift else None


def _shared_start(old: str, new: str) -> int:
    """The length of a common start that ends between words, a character before any difference."""
    shared = bisect_left(range(len(old)), True, key=lambda at: not new.startswith(old[: at + 1]))
    size = max(0, shared - 1)
    while size and WORD.match(old[size - 1]):
        size -= 1
    return size


def _search(old: str, new: str, swaps_of: SwapsOf, alphabet: str | None, most: int) -> list[Edit] | None:
    # No edit changes a length by more than a word's, so a short list stays near the diagonal.
    reach = min(most * LONGEST_WORD, max(len(old), len(new)))
    if abs(len(old) - len(new)) > reach:
        return None
    table = _Table(old, new, swaps_of, alphabet, reach)
    return table.path() if table.cost(len(old), len(new)) <= most else None


class _Table:
    """Row `i`, column `j - i + reach` holds the fewest edits from `old[:i]` to `new[:j]`."""

    def __init__(self, old: str, new: str, swaps_of: SwapsOf, alphabet: str | None, reach: int) -> None:
        self.old, self.new, self.reach = old, new, reach
        self.alphabet, self.step = alphabet or "", _NEVER if alphabet is None else 1
        self.swaps = _swaps_between(old, new, swaps_of, reach)
        width = 2 * reach + 1

        def band(values: list[int], outside: int) -> np.ndarray:
            """Row `i` holds the values for the last character of each `new[:j]`."""
            padded = np.array([outside] * (reach + 1) + values + [outside] * (2 * reach), np.int64)
            return sliding_window_view(padded, width)

        letters = band([*map(ord, new)], -1)
        typing = band([1 if letter in self.alphabet else _NEVER for letter in new], _NEVER)
        self.rows = rows = np.full((len(old) + 1, width), _NEVER, np.int32)
        rows[0, reach] = 0
        for i, row in enumerate(rows):
            if i:
                same = letters[i] == ord(old[i - 1])
                np.minimum(row, rows[i - 1] + np.where(same, 0, typing[i]), out=row)
                np.minimum(row[:-1], rows[i - 1, 1:] + self.step, out=row[:-1])
            if i > 1:
                crossed = (letters[i] == ord(old[i - 2])) & (letters[i - 1] == ord(old[i - 1]))
                np.minimum(row, rows[i - 2] + self.step, out=row, where=crossed)
            for j, before, swap in self.swaps.get(i, ()):
                row[j - i + reach] = min(row[j - i + reach], self.cost(swap.start, before) + 1)
            inserted = typing[i].cumsum()
            row[:] = np.minimum.accumulate(row - inserted) + inserted

    def cost(self, i: int, j: int) -> int:
        is_inside = min(i, j) >= 0 and abs(j - i) <= self.reach
        return int(self.rows[i, j - i + self.reach]) if is_inside else _NEVER

    def path(self) -> list[Edit]:
        edits, i, j = [], len(self.old), len(self.new)
        while cost := self.cost(i, j):
            if i and j and self.old[i - 1] == self.new[j - 1] and self.cost(i - 1, j - 1) == cost:
                i, j = i - 1, j - 1
                continue
            edit = next(e for e in self._ending_at(i, j) if self.cost(e.start, j - len(e.new)) == cost - 1)
            edits.append(edit)
            i, j = edit.start, j - len(edit.new)
        return edits[::-1]

    def _ending_at(self, i: int, j: int) -> Iterable[Edit]:
        if self.step == 1:
            yield Edit(i - 1, i, "")
            if j and self.new[j - 1] in self.alphabet:
                yield from (Edit(start, i, self.new[j - 1]) for start in (i, i - 1))
            if min(i, j) > 1 and self.old[i - 2 : i] == self.new[j - 2 : j][::-1]:
                yield Edit(i - 2, i, self.new[j - 2 : j])
        yield from (swap for end, _, swap in self.swaps.get(i, ()) if end == j)


def _swaps_between(
    old: str, new: str, swaps_of: SwapsOf, reach: int
) -> dict[int, list[tuple[int, int, Edit]]]:
    """By their end in `old`: the swaps that write a word of `new`, each after that word's end and start."""
    spans: dict[str, list[tuple[int, int]]] = {}
    for word in WORD.finditer(new):
        spans.setdefault(word[0], []).append(word.span())
    return {
        word.end(): [
            (end, start, Edit(*word.span(), other, is_swap=True))
            for other in spans.keys() & swaps_of(word[0])
            for start, end in spans[other]
            if abs(end - word.end()) <= reach
        ]
        for word in WORD.finditer(old)
    }


class Site(NamedTuple):
    """A word; or a gap, with the words on its two sides, which an edit of it may join."""

    left: str
    middle: str
    right: str
    is_word: bool

    @property
    def text(self) -> str:
        return self.left + self.middle + self.right


def sites_of(text: str) -> list[tuple[int, Site]]:
    """Gaps and words in turn, each after the place where its `text` starts."""
    sites, left, end = [], "", 0
    for word in WORD.finditer(text):
        sites.append((end - len(left), Site(left, text[end : word.start()], word[0], False)))
        sites.append((word.start(), Site("", word[0], "", True)))
        left, end = word[0], word.end()
    return [*sites, (end - len(left), Site(left, text[end:], "", False))]


@dataclass(frozen=True)
class Rules:
    """Which single edits exist.

    Args:
        lexicon: The swaps and the alphabet.
        swaps: Whether words may be swapped.
        characters: Whether characters may be edited.
        any_meaning: Whether any word may also become one of the lexicon's telling words.
    """

    lexicon: Lexicon
    swaps: bool = True
    characters: bool = True
    any_meaning: bool = False

    @property
    def alphabet(self) -> str | None:
        return self.lexicon.alphabet if self.characters else None

    def swaps_of(self, word: str) -> tuple[str, ...]:
        if not self.swaps or len(word) > LONGEST_WORD:
            return ()
        return self.lexicon.swaps.get(word.lower(), ()) + (self.lexicon.telling if self.any_meaning else ())

    def swaps_at(self, site: Site) -> list[Edit]:
        words = self.swaps_of(site.middle) if site.is_word else ()
        return [Edit(0, len(site.middle), word, True) for word in words]

    def typos_at(self, site: Site, alphabet: str | None = None) -> Iterator[Edit]:
        """The character edits, counted from the start of `site.text`. `alphabet` narrows the lexicon's."""
        if not self.characters:
            return
        text, start = site.text, len(site.left)
        end = start + len(site.middle)
        yield from (Edit(place, place + 1, "") for place in range(start, end))
        for place in range(max(0, start - 1), min(end, len(text) - 1)):
            yield Edit(place, place + 2, text[place + 1] + text[place])
        for letter in self.lexicon.alphabet if alphabet is None else alphabet:
            yield from (Edit(place, place + 1, letter) for place in range(start, end))
            # Typing next to a word belongs to that word.
            for place in range(start + bool(site.left), end + 1 - bool(site.right)):
                yield Edit(place, place, letter)

    def every_edit(self, text: str) -> list[Edit]:
        return [
            edit.moved(start)
            for start, site in sites_of(text)
            for edit in (*self.swaps_at(site), *self.typos_at(site))
        ]

    def estimated_edits(self, text: str) -> int:
        swaps = sum(len(self.swaps_of(word)) for word in WORD.findall(text))
        return swaps + 2 * (len(text) + 1) * (len(self.lexicon.alphabet) + 2) * self.characters

    def random_edits(self, text: str, count: int, rng: np.random.Generator) -> list[Edit]:
        """Swaps and character edits, about equally often. Some may be the same, or change nothing."""
        words = [(word.span(), swaps) for word in WORD.finditer(text) if (swaps := self.swaps_of(word[0]))]
        edits = []
        for kind, where, what in rng.random((count, 3)).tolist():
            if words and (kind >= 0.5 or not self.characters):
                span, swaps = words[int(where * len(words))]
                edits.append(Edit(*span, swaps[int(what * len(swaps))], True))
            elif self.characters:
                place, alphabet = int(where * len(text)), self.lexicon.alphabet
                letter, pair = alphabet[int(what * len(alphabet))], text[place : place + 2]
                size, new = ((0, letter), (1, letter), (1, ""), (2, pair[::-1]))[int(8 * kind) % 4]
                edits.append(Edit(place, min(place + size, len(text)), new))
        return edits

    def likely_edits(self, text: str, known: Container[str], rng: np.random.Generator) -> list[Edit]:
        """For a model that we cannot look into, the likeliest first: edits that break a word or join two,
        then those that write a `known` word, then all that need no letter."""
        groups: tuple[list[Edit], ...] = ([], [], [], [])
        for start, site in sites_of(text):
            bare = [edit.moved(start) for edit in self.typos_at(site, " ")]
            groups[0].extend(bare[place] for place in rng.permutation(len(bare))[:2])
            if site.is_word and len(site.middle) <= LONGEST_WORD:
                real = (edit for edit in self.typos_at(site) if edit.on(site.middle).lower() in known)
                groups[1].extend(edit.moved(start) for edit in real)
            groups[2].extend(edit.moved(start) for edit in self.swaps_at(site))
            groups[3].extend(bare)
        return [group[place] for group in groups for place in rng.permutation(len(group))]
