"""Every single edit of a text, listed by the word, or the gap between words, that it changes."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtd_tf.modalities.text.threat.alignment import Edit
from mtd_tf.modalities.text.threat.lexicon import LONGEST_WORD, WORD, Lexicon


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
