"""The edits that cost an attacker nothing: invisible characters, look-alikes, spacing, leet, markup, appended text."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import accumulate, product
from typing import Self

import numpy as np

from mtd_tf.modalities.text import folding
from mtd_tf.modalities.text.folding import LEET, Alphabet, displayed, shows_as_written
from mtd_tf.modalities.text.markup import rendered
from mtd_tf.modalities.text.ngrams.member import Linear
from mtd_tf.modalities.text.ngrams.vocabulary import Vocabulary
from mtd_tf.modalities.text.settings import MAX_CHARACTERS
from mtd_tf.modalities.text.threat.lexicon import LONGEST_WORD, WORD
from mtd_tf.modalities.text.threat.sites import Rules
from mtd_tf.modalities.text.threat.styles import STYLES, Style

_DESCRIPTIONS = {
    "invisible": "insert invisible characters, backspaces and right-to-left overrides",
    "lookalike": "change the case of a-z, add accents, and use look-alike forms of letters and digits",
    "spacing": "insert or remove spaces, punctuation and symbols, other than '!', '?', emoji and currency signs",
    "leet": f"write {' '.join(dict.fromkeys(''.join(LEET.values())))} for letters",
    "markup": "add or remove HTML tags and comments, and write characters as entities",
    "append": "add any text before or after one that is not benign",
}
_IN_BRIEF = {
    "invisible": "invisible characters",
    "lookalike": "look-alike letters",
    "spacing": "spacing",
    "leet": "digits for letters",
    "markup": "HTML",
    "append": "text before or after it",
}
KINDS = tuple(_DESCRIPTIONS)
MOST_PADDING = 20_000
"""The most characters that an attack adds. The threat allows any number that a text may have."""


@dataclass(frozen=True)
class Disguises:
    """What may be done to a text any number of times.

    Args:
        kinds: Some of `KINDS`.
        harmless: Benign texts, for attacks to append.
        scripts: Those that the texts are written in; see `Alphabet`.
        stored_alphabet: The packed `Alphabet` of the model, if it has one. It takes the place of `scripts`.
        part_of: The kinds of a wider threat that these were picked from. Its limits hold for them too.
    """

    kinds: tuple[str, ...] = ()
    harmless: tuple[str, ...] = field(default=(), repr=False)
    scripts: tuple[str, ...] = ()
    stored_alphabet: str = field(default="", repr=False)
    part_of: tuple[str, ...] = ()

    @property
    def _whole(self) -> tuple[str, ...]:
        return self.part_of or self.kinds

    @property
    def limits_markup(self) -> bool:
        """Whether it matters what HTML would show."""
        return "markup" in self._whole

    @property
    def _only_as_shown(self) -> bool:
        """Whether a text counts as HTML shows it, and never as it is written."""
        return self.limits_markup and "append" not in self._whole

    def only(self, *kinds: str) -> Self:
        return replace(self, kinds=kinds, part_of=self._whole)

    @property
    def alphabet(self) -> Alphabet:
        alphabet = (
            folding.unpacked_alphabet(self.stored_alphabet)
            if self.stored_alphabet
            else folding.alphabet_for(self.scripts)
        )
        return alphabet.with_leet if "leet" in self._whole else alphabet

    @property
    def appends(self) -> bool:
        return "append" in self.kinds

    def describe(self) -> str:
        if not self.kinds:
            return ""
        *first, last = (_DESCRIPTIONS[kind] for kind in self.kinds)
        return f"{'; '.join([*first, 'and ' + last if first else last])}, without limit"

    def in_brief(self) -> str:
        *first, last = (_IN_BRIEF[kind] for kind in self.kinds)
        return f"{', '.join(first)} and {last}" if first else last

    def limits(self) -> str:
        """Where the words of `describe` end, as whole sentences."""
        padding = self.appends * (
            f" A text of over {MAX_CHARACTERS:,} characters is refused. Where a figure is not exact, attacks "
            f"added at most {MOST_PADDING:,} characters."
        )
        if not {*self.kinds} - {"append"}:
            return padding
        alphabet = self.alphabet
        limits = (
            f" Characters are those of Unicode {alphabet.unicode.removesuffix('.0')}, and each has one reading: "
            "one that stands for a letter or digit, such as '|', counts only as that."
        )
        if alphabet.scripts:
            limits += f" The marks and letters of {', '.join(alphabet.scripts).title()} keep their meaning."
        if "invisible" in self.kinds:
            limits += " Backspaces and overrides must leave the text as it was displayed."
        if "markup" in self.kinds:
            limits += (
                " A text counts as HTML shows it, and no edit may hide any of it in a tag or comment."
                if self._only_as_shown
                else " The message must stay whole, either all as HTML shows it or all as it is written."
            )
            limits += " Malformed tags and text in hidden elements are not covered."
        return limits + padding

    def shown(self, text: str) -> str:
        """`text` after its backspaces and overrides, if those are among the disguises."""
        return displayed(text) if "invisible" in self.kinds else text

    def readings(self, text: str) -> list[str]:
        """What `text` may count as: as HTML shows it, if markup is among the disguises, and as it is written."""
        forms = [rendered(text)] if "markup" in self.kinds else []
        if not forms or not self._only_as_shown:
            forms.append(text)
        return [*dict.fromkeys(map(self.shown, forms))]

    def without_markup(self, reading: str) -> str:
        """A disguise of one of the `readings` in which HTML hides nothing."""
        if "markup" not in self.kinds or rendered(reading) == reading:
            return reading
        if "spacing" in self.kinds:
            return reading.replace("&", " ").replace("<", " ")
        return reading.replace("&", "&amp;").replace("<", "&lt;")

    def counts_as_written(self, old: str, new: str) -> bool:
        """Whether the edits between two texts may be counted with no regard to what either shows."""
        if not self.limits_markup:
            return True
        if self._only_as_shown and (rendered(old), rendered(new)) != (old, new):
            return False
        return shows_as_written(old)

    def bare(self, text: str) -> str:
        """What a text and all its disguised forms have in common, apart from markup and appended text."""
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
        if not self._agrees_on_markup(linear, benign):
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

    def _agrees_on_markup(self, linear: Linear, benign: int | None) -> bool:
        """Whether a member takes every reading that a disguised text may count as, and no other could help."""
        if not linear.vocabulary.reads_markup:
            return "markup" not in self.kinds
        return self._only_as_shown if linear.benign is None else linear.benign == benign

    def fewest_edits(self, old: str, new: str, rules: Rules, most: int) -> int | None:
        """How many edits `old` needs before disguises can make it `new`; `None` if that is over `most`."""
        if "markup" in self.kinds:
            fewest = None
            for before, after in product(self.readings(old), self.readings(new)):
                if most >= 0 and (count := self._fewest_edits(before, after, rules, most)) is not None:
                    fewest, most = count, count - 1
            return fewest
        pairs = {(old, new), (rendered(old), rendered(new))} if self._only_as_shown else {(old, new)}
        counts = [count for pair in pairs if (count := self._fewest_edits(*pair, rules, most)) is not None]
        return max(counts) if len(counts) == len(pairs) else None

    def _fewest_edits(self, old: str, new: str, rules: Rules, most: int) -> int | None:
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
    unseen = frozenset(filter(shows_as_written, alphabet.invisibles))
    sets = {"invisible": alphabet.invisibles, "spacing": alphabet.separators, "markup": unseen}
    dropped = {ord(c): "" for kind in kinds for c in sets.get(kind, ())}
    plain = alphabet.plain if "lookalike" in kinds else {}
    leet = {**alphabet.leet} if "leet" in kinds else {}
    return leet | {ord(c): form.translate(leet).translate(dropped) for c, form in plain.items()} | dropped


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
