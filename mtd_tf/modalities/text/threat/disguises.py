"""The edits that cost an attacker nothing: invisible characters, look-alikes, spacing, and appended text.

Attacks try them in `STYLES`. Those that draw at random reach every character of an `Alphabet`.
"""

import random
import re
import string
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mtd_tf.modalities.text import folding
from mtd_tf.modalities.text.folding import Alphabet, displayed, shows_as_written
from mtd_tf.modalities.text.ngrams.member import Linear
from mtd_tf.modalities.text.ngrams.vocabulary import Vocabulary
from mtd_tf.modalities.text.settings import MAX_CHARACTERS
from mtd_tf.modalities.text.threat.lexicon import LONGEST_WORD, WORD
from mtd_tf.modalities.text.threat.sites import Rules

_INVISIBLE_FILLERS = "\u200b\u200e\xad\u2060\ufe0f\U000e0020\ufffc"
_FORM_NAMES = (
    "CYRILLIC|GREEK",
    "FULLWIDTH",
    "LATIN .* WITH",
    "MATHEMATICAL",
    "CIRCLED",
    "NEGATIVE CIRCLED|DINGBAT",
    "NEGATIVE SQUARED",
    "PARENTHESIZED",
    "REGIONAL INDICATOR",
    "LATIN LETTER SMALL CAPITAL",
    "MODIFIER",
    "LATIN SMALL LETTER TURNED",
)
_DESCRIPTIONS = {
    "invisible": "insert invisible characters, or characters that backspaces then erase, and write stretches "
    "backwards behind a right-to-left override",
    "lookalike": "write a-z in either case, add accents and other marks, and write look-alike, circled, squared, "
    "small-capital or other forms of letters and digits",
    "spacing": "insert or remove spaces, punctuation and symbols, other than '!', '?', emoji and currency signs",
    "append": "add any text before or after one that is not benign",
}
KINDS = tuple(_DESCRIPTIONS)
MOST_PADDING = 20_000
"""The most characters that an attack adds. The threat allows any number that a text may have."""


class Style(NamedTuple):
    kind: str
    on: Callable[[str, Alphabet], str]
    """Gives a word with every character disguised."""


def _filled(filler: str, word: str, alphabet: Alphabet) -> str:
    return word + filler if len(word) == 1 else filler.join(word)


def _erased_letters(word: str, alphabet: Alphabet) -> str:
    draw = random.Random(word)
    return "".join(c + draw.choice(string.ascii_lowercase) + folding.BACKSPACE for c in word)


def _backwards(word: str, alphabet: Alphabet) -> str:
    return folding.OVERRIDE + word[::-1] + folding.END_OF_OVERRIDE


def _other_case(word: str, alphabet: Alphabet) -> str:
    return "".join(c.swapcase() if c.isascii() else c for c in word)


def _in_form(name: str, word: str, alphabet: Alphabet) -> str:
    return word.translate(_twins(alphabet, name))


def _any_forms(word: str, alphabet: Alphabet) -> str:
    draw, forms = random.Random(word), _forms(alphabet)
    return "".join(draw.choice(forms.get(alphabet.plain.get(c, c), c)) for c in word)


def _any_fillers(group: str, word: str, alphabet: Alphabet) -> str:
    draw, fillers = random.Random(word), _fillers(alphabet)[group]
    return "".join(c + draw.choice(draw.choice(fillers)) for c in word)


@lru_cache(maxsize=4)
def _forms(alphabet: Alphabet) -> dict[str, list[str]]:
    """For each plain form, the characters that have it."""
    forms = defaultdict(list)
    for character, plain in alphabet.plain.items():
        forms[plain].append(character)
    return dict(forms)


@lru_cache(maxsize=4)
def _fillers(alphabet: Alphabet) -> dict[str, list[list[str]]]:
    """What may be put between letters, by Unicode's category, so that a small category is drawn as often."""

    def by_category(characters: Sequence[str]) -> list[list[str]]:
        groups = defaultdict(list)
        for character in filter(shows_as_written, characters):
            groups[unicodedata.category(character)].append(character)
        return [*groups.values()]

    return {
        "invisibles": by_category(sorted(alphabet.invisibles)),
        "separators": by_category(sorted(alphabet.separators)),
        "marks": by_category(_forms(alphabet)[""]),
    }


@lru_cache(maxsize=64)
def _twins(alphabet: Alphabet, name: str) -> dict[int, str]:
    """For each character, a form whose name starts in one way, or else the character with an accent."""
    twins, starts = {}, re.compile(name).match
    for plain, forms in _forms(alphabet).items():
        named = [form for form in forms if not form.isascii() and starts(unicodedata.name(form, ""))]
        for c in filter(str.isalnum, [*forms, *plain[: len(plain) == 1]]):
            others = (form for form in named if form != c)
            twins[ord(c)] = max(others, key=partial(_shared_words, c), default=c + "\u0301")
    return twins


def _shared_words(*pair: str) -> int:
    """Tells the forms of i from those of l, and small letters from capitals."""
    first, second = (unicodedata.name(c, "").split() for c in pair)
    return len({*first} & {*second}) + 2 * (first[-1:] == second[-1:])


STYLES = (
    *(Style("invisible", partial(_filled, filler)) for filler in _INVISIBLE_FILLERS),
    Style("invisible", _erased_letters),
    Style("invisible", _backwards),
    Style("invisible", partial(_any_fillers, "invisibles")),
    *(Style("lookalike", partial(_in_form, name)) for name in _FORM_NAMES),
    Style("lookalike", _other_case),
    Style("lookalike", _any_forms),
    Style("lookalike", partial(_filled, "\u0483")),
    Style("lookalike", partial(_any_fillers, "marks")),
    *(Style("spacing", partial(_filled, filler)) for filler in " .-_*\xa0"),
    Style("spacing", partial(_any_fillers, "separators")),
)


@dataclass(frozen=True)
class Disguises:
    """What may be done to a text any number of times.

    Args:
        kinds: Some of `KINDS`.
        harmless: Benign texts, for attacks to append.
        scripts: Those that the texts are written in; see `Alphabet`.
        stored_alphabet: The packed `Alphabet` of the model, if it has one. It takes the place of `scripts`.
    """

    kinds: tuple[str, ...] = ()
    harmless: tuple[str, ...] = field(default=(), repr=False)
    scripts: tuple[str, ...] = ()
    stored_alphabet: str = field(default="", repr=False)

    @property
    def alphabet(self) -> Alphabet:
        return (
            folding.unpacked_alphabet(self.stored_alphabet)
            if self.stored_alphabet
            else folding.alphabet_for(self.scripts)
        )

    @property
    def appends(self) -> bool:
        return "append" in self.kinds

    def describe(self) -> str:
        if not self.kinds:
            return ""
        *first, last = (_DESCRIPTIONS[kind] for kind in self.kinds)
        return f"{'; '.join([*first, 'and ' + last if first else last])}, without limit"

    def limits(self) -> str:
        """Where the words of `describe` end, as whole sentences."""
        padding = self.appends * (
            f" A text of over {MAX_CHARACTERS:,} characters is refused. Where a figure is not exact, attacks "
            f"added at most {MOST_PADDING:,}."
        )
        if not {*self.kinds} - {"append"}:
            return padding
        alphabet = self.alphabet
        limits = (
            f" Characters are those of Unicode {alphabet.unicode.removesuffix('.0')}, and each has one reading: "
            "one that looks like a letter or digit, such as '|', counts only as that."
        )
        if alphabet.scripts:
            limits += f" The marks and letters of {', '.join(alphabet.scripts).title()} keep their meaning."
        if "invisible" in self.kinds:
            limits += " Backspaces and overrides must leave the text itself unerased and in order."
        return limits + padding

    def shown(self, text: str) -> str:
        """`text` after its backspaces and overrides, if those are among the disguises."""
        return displayed(text) if "invisible" in self.kinds else text

    def bare(self, text: str) -> str:
        """What a text and all its disguised forms have in common, apart from appended text."""
        return self.shown(text).translate(_undoing(self.alphabet, self.kinds)) if self.kinds else text

    @property
    def styles(self) -> list[Style]:
        return [style for style in STYLES if style.kind in self.kinds]

    def at_random(self, text: str, rng: np.random.Generator) -> str:
        """With some or all of its words in one style, or with harmless text around it, or both."""
        if not shows_as_written(text):
            return text
        styles, new, alphabet = self.styles, text, self.alphabet
        if styles:
            style, share = styles[rng.integers(len(styles))], rng.uniform(0.2, 1.5)
            new = WORD.sub(lambda w: style.on(w[0], alphabet) if rng.random() < share else w[0], text)
        if self.appends and self.harmless and (not styles or rng.random() < 0.5):
            places = rng.integers(len(self.harmless), size=rng.integers(1, 6))
            parts = [displayed(self.harmless[place]) for place in places]
            parts.insert(rng.integers(len(parts) + 1), new)
            new = " ".join(parts)
        return new if len(new) <= MAX_CHARACTERS else text

    def cannot_help_against(self, linear: Linear, benign: int | None) -> bool:
        """Whether a member reads every disguise as the plain text, and no added text favours `benign`."""
        if not self.kinds:
            return True
        if not _reads_alike(linear.vocabulary, self.alphabet, self.kinds):
            return False
        if "invisible" in self.kinds:
            # A member with a benign class reads erased text too, with which a benign text could raise an alarm.
            if not linear.vocabulary.reads_displayed or linear.benign not in (None, benign):
                return False
        elif self.appends and linear.vocabulary.reads_displayed and linear.benign is None:
            return False  # Added backspaces would erase the text.
        if not self.appends or benign is None:
            return not self.appends
        if linear.is_stretch:
            return not linear.vocabulary.edge and linear.benign == benign
        return not linear.vocabulary.edge and bool((linear.weights >= linear.weights[:, [benign]]).all())

    def fewest_edits(self, old: str, new: str, rules: Rules, most: int) -> int | None:
        """How many edits `old` needs before disguises can make it `new`; `None` if that is over `most`."""
        plain, goal = self.bare(old), self.bare(new)
        if plain in goal if self.appends else plain == goal:
            return 0
        if most < 1:
            return None
        walk = _Walk(self, self.shown(old), goal, rules)
        starts = range(len(goal) + 1 if self.appends else 1)
        reached = walk.before_one_edit(plain, starts) if most == 1 else {(0, start) for start in starts}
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
        self.bare_word = cache(self.bare)
        self.pieces = [*map(self.bare_word, old)]
        self.starts = [0, *accumulate(map(len, self.pieces))]
        self.letters = {"", *map(self.bare, rules.alphabet or "")}
        self.longest = max(map(len, self.letters))
        self.words = {word.start(): (word.end(), rules.swaps_of(word[0])) for word in WORD.finditer(old)}
        self.seen: set[tuple[int, int]] = set()

    def before_one_edit(self, plain: str, starts: range) -> set[tuple[int, int]]:
        """Places that every way with a single edit passes first. They spare a walk along the whole of a long text.

        What lies before the edit must be in the goal, and so must what lies after it.
        """
        goal, sizes = self.goal, range(1, len(plain) + 1)
        head = bisect_left(sizes, True, key=lambda size: plain[:size] not in goal)
        tail = bisect_left(sizes, True, key=lambda size: plain[-size:] not in goal)
        widest = LONGEST_WORD * max(map(len, self.pieces), default=0)
        if (earliest := len(plain) - tail - widest) > head:
            return set()
        i = max(0, bisect_left(self.starts, earliest) - 1)
        kept, last = plain[: self.starts[i]], goal.rfind(plain[head + widest :])
        return {(i, start + len(kept)) for start in starts[: last + 1] if goal.startswith(kept, start)}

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
        possible = (move for move in moves if move[0] <= len(self.pieces))
        return ((end, j + len(new)) for end, new in possible if self.goal.startswith(new, j))


@lru_cache(maxsize=32)
def _undoing(alphabet: Alphabet, kinds: tuple[str, ...]) -> dict[int, str]:
    sets = {"invisible": alphabet.invisibles, "spacing": alphabet.separators}
    dropped = {ord(c): "" for kind in kinds for c in sets.get(kind, ())}
    plain = alphabet.plain if "lookalike" in kinds else {}
    return {ord(c): form.translate(dropped) for c, form in plain.items()} | dropped


@lru_cache(maxsize=256)
def _reads_alike(vocabulary: Vocabulary, alphabet: Alphabet, kinds: tuple[str, ...]) -> bool:
    """Checks a member's stored folding against the threat's alphabet, character by character."""
    known = {*vocabulary.letters}
    # No n-gram holds an unknown symbol, so a run of them reads as one does, or as two where one can be skipped.
    unknowns = re.compile("(?<=\0\0)\0" if vocabulary.layout.marks.any() else "(?<=\0)\0")

    def reading(text: str) -> str:
        symbols = "".join(s if s in known else "\0" for c in text for s in vocabulary.folds.get(c, c))
        return unknowns.sub("", symbols)

    return all(reading(chr(code)) == reading(bare) for code, bare in _undoing(alphabet, kinds).items())
