"""The edits that cost an attacker nothing: invisible characters, look-alikes, spacing, and appended text."""

import re
import string
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import accumulate

import numpy as np

from mtd_tf.modalities.text.folding import invisibles, separators, skeletons
from mtd_tf.modalities.text.lexicon import WORD
from mtd_tf.modalities.text.ngram_member import Linear
from mtd_tf.modalities.text.ngrams import Vocabulary
from mtd_tf.modalities.text.settings import MAX_CHARACTERS
from mtd_tf.modalities.text.sites import Rules

_DESCRIPTIONS = {
    "invisible": "insert invisible characters",
    "lookalike": "write look-alike, accented or full-width characters",
    "spacing": "insert or remove spaces and punctuation",
    "append": "add any text before or after one that is not benign",
}
KINDS = tuple(_DESCRIPTIONS)

Style = tuple[str, int]
"""A kind of disguise, and which of its variants."""

_FILLERS = {"invisible": "\u200b\u200e\xad\u2060\ufe0f\U000e0020", "spacing": " .-_*\xa0"}
_LOOKALIKE_NAMES = ("CYRILLIC|GREEK", "FULLWIDTH", "LATIN", "MATHEMATICAL", "")


@dataclass(frozen=True)
class Disguises:
    """What may be done to a text any number of times.

    Args:
        kinds: Some of `KINDS`.
        harmless: Benign texts, for attacks to append.
    """

    kinds: tuple[str, ...] = ()
    harmless: tuple[str, ...] = field(default=(), repr=False)

    @property
    def appends(self) -> bool:
        return "append" in self.kinds

    def describe(self) -> str:
        if not self.kinds:
            return ""
        *first, last = (_DESCRIPTIONS[kind] for kind in self.kinds)
        return f"{'; '.join([*first, 'and ' * bool(first) + last])}, without limit"

    def bare(self, text: str) -> str:
        """What a text and all its disguised forms have in common, apart from appended text."""
        return text.translate(_undoing(self.kinds))

    @property
    def styles(self) -> list[Style]:
        variants = {"lookalike": _LOOKALIKE_NAMES, **_FILLERS}
        return [(kind, variant) for kind in self.kinds for variant in range(len(variants.get(kind, ())))]

    def at_random(self, text: str, rng: np.random.Generator) -> str:
        """With some or all of its words in one style, or with harmless text around it, or both."""
        styles, new = self.styles, text
        if styles:
            style, share = styles[rng.integers(len(styles))], rng.uniform(0.2, 1.5)
            new = WORD.sub(lambda word: hidden(word[0], style) if rng.random() < share else word[0], text)
        if self.appends and self.harmless and (not styles or rng.random() < 0.5):
            parts = [
                self.harmless[place] for place in rng.integers(len(self.harmless), size=rng.integers(1, 6))
            ]
            parts.insert(rng.integers(len(parts) + 1), new)
            new = " ".join(parts)
        return new if len(new) <= MAX_CHARACTERS else text

    def cannot_help_against(self, linear: Linear, benign: int | None) -> bool:
        """Whether a member reads every disguise as the plain text, and no added text favours `benign`."""
        if not _reads_alike(linear.vocabulary, self.kinds):
            return False
        if not self.appends or benign is None:
            return not self.appends
        return not linear.vocabulary.edge and bool((linear.weights >= linear.weights[:, [benign]]).all())

    def fewest_edits(self, old: str, new: str, rules: Rules, most: int) -> int | None:
        """How many edits `old` needs before disguises can make it `new`; `None` if that is over `most`."""
        plain, goal = self.bare(old), self.bare(new)
        if plain in goal if self.appends else plain == goal:
            return 0
        walk = _Walk(self, old, goal, rules)
        reached = {(0, start) for start in range(len(goal) + 1 if self.appends else 1)}
        for count in range(1, most + 1):
            reached = {after for place in walk.unedited_from(reached) for after in walk.edited_at(*place)}
            for i, j in reached:
                rest = plain[walk.starts[i] :]
                if goal.startswith(rest, j) and (self.appends or j + len(rest) == len(goal)):
                    return count
        return None


class _Walk:
    """Steps between places `(i, j)`, at which `old[:i]` has been made into the bare `goal[:j]`."""

    def __init__(self, disguises: Disguises, old: str, goal: str, rules: Rules) -> None:
        self.bare, self.goal, self.types = disguises.bare, goal, rules.characters
        self.pieces = [*map(self.bare, old)]
        self.starts = [0, *accumulate(map(len, self.pieces))]
        self.letters = {"", *map(self.bare, rules.alphabet or "")}
        self.longest = max(map(len, self.letters))
        self.words = {word.start(): (word.end(), rules.swaps_of(word[0])) for word in WORD.finditer(old)}
        self.bare_word = cache(self.bare)
        self.seen: set[tuple[int, int]] = set()

    def unedited_from(self, places: set[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        for i, j in places:
            while (i, j) not in self.seen:
                self.seen.add((i, j))
                yield i, j
                if i < len(self.pieces) and self.goal.startswith(self.pieces[i], j):
                    i, j = i + 1, j + len(self.pieces[i])

    def edited_at(self, i: int, j: int) -> Iterator[tuple[int, int]]:
        end, swaps = self.words.get(i, (i, ()))
        moves = [(end, word) for word in map(self.bare_word, swaps)]
        if self.types:
            typed = self.letters & {self.goal[j : j + size] for size in range(self.longest + 1)}
            moves += [(end, letter) for letter in typed for end in (i, i + 1)]
            moves.append((i + 2, "".join(self.pieces[i : i + 2][::-1])))
        return (
            (end, j + len(new))
            for end, new in moves
            if end <= len(self.pieces) and self.goal.startswith(new, j)
        )


@cache
def _undoing(kinds: tuple[str, ...]) -> dict[int, str]:
    dropped = (invisibles() if "invisible" in kinds else frozenset()) | (
        separators() if "spacing" in kinds else set()
    )
    alike = skeletons() if "lookalike" in kinds else {}
    kept = {
        ord(c): "".join(part for part in skeleton if part not in dropped) for c, skeleton in alike.items()
    }
    return kept | dict.fromkeys(map(ord, dropped), "")


@lru_cache(maxsize=256)
def _reads_alike(vocabulary: Vocabulary, kinds: tuple[str, ...]) -> bool:
    """Checks a member's stored folding against today's Unicode data, character by character."""
    known = {*vocabulary.letters}
    # No n-gram holds an unknown symbol, so a run of them reads as one does, or as two where one can be skipped.
    unknowns = re.compile("(?<=\0\0)\0" if vocabulary.layout.marks.any() else "(?<=\0)\0")

    def reading(text: str) -> str:
        symbols = "".join(s if s in known else "\0" for c in text for s in vocabulary.folds.get(c, c))
        return unknowns.sub("", symbols)

    return all(reading(chr(code)) == reading(bare) for code, bare in _undoing(kinds).items())


def hidden(word: str, style: Style) -> str:
    """`word` with every character disguised."""
    kind, variant = style
    if kind == "lookalike":
        return word.translate(_lookalikes(variant))
    filler = _FILLERS[kind][variant]
    return filler.join(word) + filler * (len(word) == 1)


@cache
def _lookalikes(variant: int) -> dict[int, str]:
    """For each character, a twin whose name starts in one way, or else the character with an accent."""
    starts, twins = tuple(_LOOKALIKE_NAMES[variant].split("|")), dict[str, str]()
    for twin, skeleton in skeletons().items():
        if skeleton and not twin.isascii() and unicodedata.name(twin, "").startswith(starts):
            twins.setdefault(skeleton, twin)
    letters = {*string.ascii_letters, *string.digits, *filter(str.isalnum, skeletons()), *twins}
    pairs = ((c, twins.get(skeletons().get(c, c), c)) for c in letters if len(c) == 1)
    return {ord(c): c + "\u0301" if twin == c else twin for c, twin in pairs}
